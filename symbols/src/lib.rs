//! Builds a module's tables of functions, variables and source lines from its ELF file.
//!
//! The converter calls [`from_elf`] on each recorded file, and stores the result in the trace. The reports add what
//! a separate [`DebugFile`] knows. Names only help people to read a trace, so a damaged table costs its names and is
//! never an error.
//!
//! This crate is internal to ptrec and promises no stable interface.
#![forbid(unsafe_code)]

mod functions;
mod kernel;
mod lines;
mod module;
mod stubs;
mod variables;

pub use kernel::KERNEL_IMAGE;
pub use module::{DebugFile, from_elf};
pub use variables::variables;
