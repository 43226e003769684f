//! What is known about the code that ran: its names, its source and its text.

mod debug_files;
mod decode;
mod disassemble;
pub(crate) mod features;
mod functions;
mod image;
mod jumps;
mod thunks;
mod tracepoints;

pub use decode::opcode;
pub(crate) use decode::{UNKNOWN, category, decode, form};
pub(crate) use disassemble::{Disassembler, Syntax};
pub(crate) use functions::FunctionPosition;
pub use functions::{Function, FunctionId, Functions};
pub(crate) use image::Image;
pub(crate) use jumps::{Jumps, Landing, ThreadJumps};
pub(crate) use tracepoints::Tracepoints;
