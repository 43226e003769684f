//! Builds a module's tables of functions, variables and source lines from its ELF file.
//!
//! The converter calls [`from_elf`] on each recorded file, and stores the result in the trace. The reports add what
//! a separate [`DebugFile`] knows. Names only help people to read a trace, so a damaged table costs its names and is
//! never an error. The recorder asks [`needed_ranges`] which parts of a large file to keep for that.
//!
//! This crate is internal to ptrec and promises no stable interface.
#![forbid(unsafe_code)]

mod bytes;
mod functions;
mod kernel;
mod lines;
mod module;
mod needed;
mod stubs;
mod variables;

pub use bytes::ElfBytes;
pub use kernel::KERNEL_IMAGE;
pub use module::{DebugFile, ElfSymbols, from_elf};
pub use needed::needed_ranges;
pub use variables::variables;
