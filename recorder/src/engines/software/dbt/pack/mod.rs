//! What each exit of a fragment means, and the packer, which turns logs of exits into PT packets.

mod exit_table;
mod expand;
mod fragments;
mod log;
mod scheduler;
mod syscall_record;
mod template;

pub use exit_table::{ExitTable, ExitWriter};
#[cfg(test)]
pub use expand::expand_templates;
pub use fragments::{Exit, ExitKind, FragmentId, Fragments};
pub use log::ThreadLog;
pub use scheduler::PackScheduler;
pub use template::TemplateBuilder;
