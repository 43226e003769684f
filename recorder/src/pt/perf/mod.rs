//! The kernel's perf interface: events, their rings, and the records in them.

pub mod events;
pub mod record;
mod ring;
mod syscalls;
mod waker;

pub use events::{Tracing, open_kernel_dummy, open_patch_watch, open_sideband};
pub use ptrec_raw::perf::{AuxFlags, Body};
pub use ring::{PacketRing, RecordRing};
pub use syscalls::{SyscallSample, SyscallTracepoints};
pub use waker::Waker;
