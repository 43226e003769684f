//! ptrec's recording folder, and Intel PT packets.
//!
//! This crate is internal to ptrec and promises no stable interface. Outside tools use `ptrec-trace`.
//! `docs/recording.md` describes the folder.
#![forbid(unsafe_code)]

mod error;
mod event;
mod expansion;
mod folder;
mod frame;
mod ids;
pub mod loss;
pub mod packet;
#[cfg(feature = "perf")]
pub mod perf;
mod read;
mod record;
mod settings;
pub mod stored;
mod task;
mod write;

pub use error::{Error, Result};
pub use event::{Abi, Event, EventKind, FatalSignal, GapCause, Registers, StackFrame, TracepointHit};
pub use expansion::{LARGEST_EXPANSION, pad_for_expansion};
pub use folder::{FORMAT_VERSION, TRACE_FILE, is_recording, try_is_recording};
pub use ids::{Address, Generation, ImageId, Pid, SpaceId, StreamId, StreamOffset, Ticks, Tid};
pub use read::{MOST_THREADS, Recording, StoredSlice, StreamFile, StreamItem, StreamSlice};
pub use record::{CodeRecord, CodeSource, CpuModel, Hardware, Header, Record};
pub use settings::{RecordedSettings, digest_of_variable};
pub use task::{TaskEvent, TaskEventKind};
pub use write::{RecordingWriter, StreamWriter};

pub use ptrec_files::{PrivateFolder, sudo_user}; // TEMPORARY
pub use {read::StreamSlice as Slice, record::CodeRecord as Code, settings::RecordedSettings as Settings}; // TEMPORARY
