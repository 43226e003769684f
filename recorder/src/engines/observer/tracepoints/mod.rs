//! Kernel tracepoints: which to record, and what their samples say.
//!
//! A sample's raw record goes into the recording as it is, with the tracepoint's format, and is decoded when it is
//! shown. Only what cannot be worked out later is added now: the names of kernel addresses, and the stacks.
//!
//! The kernel walks its own stack reliably. For user code it knows only frame pointers, which most programs lack. So
//! a sample has the user's registers and the top of the stack, as under `perf record --call-graph dwarf`. We unwind
//! that at once, while the mapped files still exist, and keep only the frames.

mod choice;
mod elf_file;
mod kernel_names;
mod live;
mod samples;
mod stacks;
mod unwind;

pub use choice::{EventRequest, SelectedTracepoint, choose};
pub use live::LivePrinter;
pub use samples::SampleReader;
pub use stacks::SampledStacks;
