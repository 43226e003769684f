//! The kernel's perf interface: events, their rings, and the records in them.

pub mod access;
pub mod budget;
pub mod clock;
pub mod code;
pub mod events;
pub mod obstacle;
pub mod pmu;
pub mod record;
mod ring;
pub mod source;
mod syscalls;
pub mod timeline;
mod waker;
pub mod writer;

pub use events::{Tracing, open_kernel_dummy, open_patch_watch, open_sideband};
pub use obstacle::Obstacle;
pub use ptrec_raw::perf::{AuxFlags, Body};
pub use ring::{PacketRing, RecordRing};
pub use syscalls::{SyscallSample, SyscallTracepoints};
pub use waker::Waker;
