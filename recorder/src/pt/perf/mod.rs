//! The kernel's perf interface: events, their rings, and the records in them.

mod events;
mod record;
mod ring;
mod waker;

pub use events::{SyscallTracepoints, Tracing, open_kernel_dummy, open_patch_watch, open_sideband};
pub use record::{AuxFlags, Body, PerfRecord, SyscallSample};
pub use ring::{PacketRing, RecordRing};
pub use waker::Waker;
