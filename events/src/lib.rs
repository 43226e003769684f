//! What ptrec and ptreport share about events: tracepoints' formats, the filter language, and Linux's names.
//!
//! This crate is internal to ptrec and promises no stable interface.
#![forbid(unsafe_code)]

mod condition;
mod field;
mod filter;
pub mod line;
pub mod linux;
mod msr;
mod print_format;
mod tracepoint;

pub use condition::Condition;
pub use field::{Field, Meaning, Value};
pub use filter::Filter;
pub use tracepoint::{Tracepoint, names_tracepoint, unknown_tracepoint};

/// Says that there is no such name, and which are nearest.
pub fn unknown<'a>(what: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> anyhow::Error {
    match ptrec_cli::nearest_names(name, known).join(", ") {
        nearest if nearest.is_empty() => anyhow::anyhow!("no {what} is named '{name}'"),
        nearest => anyhow::anyhow!("no {what} is named '{name}'; the nearest names are: {nearest}"),
    }
}
