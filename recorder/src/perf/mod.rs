//! Linux's perf interface, as the `pt` engine and the observer use it: events, rings, clocks and copies of code.
//!
//! A PT event has two ring buffers. The CPU writes packets into the *AUX area*. The kernel writes `PERF_RECORD_*`
//! records into the *data ring*: where the unit stopped, and the *sideband* that a decoder needs besides the packets,
//! such as mappings and context switches. Neither writer ever waits for us, and no traced thread is stopped to help.
//! So whatever is not taken in time is lost, and the work here is to lose little and to mark every loss.
//!
//! Both users therefore run the same pipeline of three threads, ordered from most to least urgent:
//!
//! 1. The *drainer* empties all rings in rounds. It only moves bytes into our own memory, and never waits for a file.
//! 2. The *copier* (in the observer, the *processor*) copies the code that the sideband mentions, before the program
//!    can change or delete it.
//! 3. The *writer* compresses and writes the packets. They pass through the second thread, so that the code they
//!    refer to reaches the recording before them.
//!
//! The modules depend downward in this list, and on nothing in the recorder but `linux` and `output`:
//!
//! | Module | Job |
//! |---|---|
//! | `access` | finds out what is permitted here, by trying it |
//! | `stream` | turns a PT event's two rings into a stream of the recording |
//! | `code` | keeps copies of user and kernel code, each with the time from which it holds |
//! | `rings` | maps the rings, sizes them, and waits for them |
//! | `events` | opens events, and parses their records |
//! | `clock`, `unavailable`, `host` | perf's time, explanations of failures, and facts about this machine |

pub mod access;
mod clock;
pub mod code;
pub mod events;
mod host;
mod rings;
mod stream;
mod unavailable;

pub use clock::{Nanos, PerfClock};
pub use events::{EventTarget, Pmu, PtConfig, PtTerms};
pub use host::{cpu_model, our_tid, read_tracefs};
pub use rings::{DataRing, Poller, RingBudget, RingSizes, SMALLEST_AUX_AREA, is_hung_up};
pub use stream::{
    Backlog, DrainStatus, MappingChange, MissedMappings, PtEvent, PtStream, Rename, Sideband, StreamBatch,
    UNEXPECTED_SAMPLE_WARNING, start_writer,
};
pub use unavailable::{ParanoidLevel, Unavailable};
