//! Copies of the code that PT's packets refer to.
//!
//! Packets say only which way each branch went, so a decoder needs the very bytes that ran. Nothing stops the program
//! or the kernel when they map or change code, and we hear of it a moment later, or not at all. So each copy is recorded
//! with what is known about when it began to hold (`log::ValidFrom`). Where the bytes or that time are in doubt, the
//! range is recorded as unknown, and running it is a gap in the trace. A gap is always preferred to a guess.

mod kernel;
mod log;
mod paging;
mod user;

pub use kernel::{Kallsyms, Kcore, KernelCode, KernelCodeEvent};
pub use user::{AddressSpaceReader, UserCode};
