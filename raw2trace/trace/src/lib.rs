//! Reads ptrec's instruction traces.
//!
//! A [`Trace`] has tables of the code that ran, and for each [`Thread`] a series of chunks. Any chunk can be read
//! alone and on any thread. There are four ways in, from the cheapest to the most detailed:
//!
//! | Call | Gives |
//! |---|---|
//! | [`Trace::counts`] | how often each block of instructions ran, without order |
//! | [`Trace::markers`] | syscalls, signals, kernel segments and gaps, without the instructions |
//! | [`Chunk::items`] | runs of blocks and the markers between them, in order |
//! | [`Chunk::entries`] | each instruction and marker, in order |
//!
//! ```no_run
//! use ptrec_trace::{Entry, Trace};
//!
//! let trace = Trace::open("out/trace.itr")?;
//! for chunk in trace.chunks() {
//!     for entry in trace.read(chunk)?.entries() {
//!         if let Entry::Instruction(executed) = entry {
//!             println!("{}", executed.instruction.address);
//!         }
//!     }
//! }
//! # Ok::<(), ptrec_trace::Error>(())
//! ```
//!
//! `docs/format.md` describes the file.
#![deny(unsafe_code)]

mod chunk;
mod code;
mod demangle;
mod error;
mod index;
mod inference;
mod loss;
mod marker;
mod section;
mod setup;
mod stored;
pub mod symbols;
mod trace;
mod walk;
#[doc(hidden)]
pub mod write;

pub use chunk::{Chunk, Run, RunId, Step};
pub use code::{
    BlockId, Encoding, EncodingId, Flow, Instruction, InstructionId, Mode, Module, ModuleId, ModuleKind,
    SymbolsId,
};
pub use demangle::demangle;
pub use error::{Error, Result};
pub use index::{BlockCount, ChunkInfo, Context, Group, Info, MachineId, Thread, ThreadId};
pub use loss::UnmarkedLoss;
/// Another name for [`KernelSegment`].
pub use marker::KernelSegment as Segment;
pub use marker::{Gap, GapCause, KernelSegment, Marker, MarkerKind, Syscall, Time, Transaction};
pub use ptrec_raw::{Abi, Address, FatalSignal, Pid, Registers, StackFrame, TRACE_FILE, Tid, TracepointHit};
pub use section::FORMAT_VERSION;
pub use setup::{Part, Setup, Variable};
pub use trace::Trace;
pub use walk::{Entries, Entry, Executed, Item, Items, Pass};

/// Defines the type of a position in one of a trace's tables.
macro_rules! table_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub struct $name(pub u32);

        impl $name {
            /// The position, for a table of your own that runs parallel to the trace's.
            #[inline]
            pub const fn index(self) -> usize {
                self.0 as usize
            }
        }
    };
}
use table_id;
