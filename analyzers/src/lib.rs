//! The reports behind the `ptreport` command, and the interface that they are built on.
//!
//! A [`Selection`] is the part of a trace that some [`Selectors`] choose. Questions that need no order read its
//! [`Counts`]. Others implement [`Analyzer`], and say by their [`Needs`] how much of the work can run in parallel.
//! `examples/opcode_pairs.rs` is a whole analyzer.
#![deny(unsafe_code)]

mod code;
mod command;
mod export;
mod linux;
mod output;
mod reports;
mod select;
mod stack;
mod time;
mod walk;

pub use code::{Function, FunctionId, Functions, opcode};
#[doc(hidden)]
pub use command::{Command, main, run};
pub use select::{Selection, Selectors};
pub use stack::StackChange;
pub use walk::{Analyzer, Counts, Needs, Place, Retired, Stretch};
