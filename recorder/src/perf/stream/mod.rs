//! From a PT event's two rings to a stream of the recording: packets, and the events between them.

mod drain;
mod event;
mod sideband;
mod timeline;
mod writer;

pub use drain::PtStream;
pub use event::PtEvent;
pub use sideband::{DrainStatus, MappingChange, MissedMappings, Rename, Sideband, UNEXPECTED_SAMPLE_WARNING};
pub use writer::{Backlog, StreamBatch, start_writer};
