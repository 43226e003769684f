//! The records of Linux's perf interface, as they lie in a ring or in a `perf.data` file.
//!
//! `linux/perf_event.h` and perf_event_open(2) define them. A record does not describe itself: which fields it has
//! depends on the attributes of the event that wrote it. So reading takes two steps. [`Fields::record`] cuts off one
//! [`RawRecord`] by its header, and the event's [`RecordFormat`] parses that into a [`SampleId`] and a [`PerfRecord`].
//!
//! The recorder reads its rings with this module, and the converter reads perf's files. Those may be damaged, so
//! every read is checked, and a malformed record gives `None`.

mod fields;
mod format;
mod record;
#[cfg(test)]
mod tests;

pub use fields::Fields;
pub use format::RecordFormat;
/// The constants and structures of `linux/perf_event.h`.
pub use perf_event_open_sys::bindings;
pub use record::{AuxFlags, Mmap, PerfRecord, RawRecord, Sample, SampleId};
