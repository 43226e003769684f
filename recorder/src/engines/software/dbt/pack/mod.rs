//! What each exit of a fragment means, and the packer, which turns logs of exits into PT packets.

mod addresses;
mod exit_table;
mod expand;
mod fragments;
mod log;
mod retire;
mod scheduler;
mod syscall_record;
mod template;
mod valued_entries;

pub use addresses::FragmentAddresses;
pub use exit_table::{ExitTable, ExitWriter};
#[cfg(test)]
pub use expand::expand_templates;
pub use fragments::{Exit, ExitKind, FragmentId, Fragments};
pub use log::ThreadLog;
pub use retire::Visit;
pub use scheduler::PackScheduler;
pub use template::TemplateBuilder;
