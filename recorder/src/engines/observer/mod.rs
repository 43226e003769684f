//! Watches a whole machine, or a family of processes, through perf events on each CPU. It stops no thread.
//! `docs/whole-machines.md` describes what it records.
//!
//! Each CPU has a ring for the sideband, and as the settings ask one for tracepoints, one for the kernel's patches, and
//! a PT event. Three threads form the pipeline that `perf` describes: the drainer empties the rings in rounds, the
//! processor handles their records in order of time and keeps the code that they mention, and the writer takes the
//! packets. `round` explains the ordering, and `threads` the start.

mod drainer;
mod processes;
mod processor;
mod report;
mod ring;
mod round;
mod scope;
mod settings;
mod threads;
mod tracepoints;

pub use scope::Scope;
pub use settings::ObserverSettings;
pub use threads::Observer;
pub use tracepoints::{EventRequest, SampledStacks, choose as choose_tracepoints};
