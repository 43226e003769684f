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
pub use exit_table::ExitTable;
#[cfg(test)]
pub use exit_table::TemplateStart;
#[cfg(test)]
pub use expand::{BATCH, Templates, expand_templates};
pub use fragments::{Exit, ExitKind, FragmentId, Fragments, NewFragment};
pub use log::ThreadLog;
pub use retire::Visit;
pub use scheduler::PackScheduler;
pub use template::TemplateBuilder;
