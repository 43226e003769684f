//! The instruction numbers that are selected in each thread.

use std::ops::Range;

use ptrec_trace::{ThreadId, Trace};

/// For each thread, one range of instruction numbers, or none if the thread is left out.
///
/// A thread that ran no instruction has an empty window and is still selected, since its markers may matter.
#[derive(Clone)]
pub(crate) struct Windows(Vec<Option<Range<u64>>>);

impl Windows {
    /// Selects no thread.
    pub fn none(trace: &Trace) -> Self {
        Self(vec![None; trace.threads().len()])
    }

    /// Selects these instructions of one thread.
    pub fn only(trace: &Trace, thread: ThreadId, numbers: Range<u64>) -> Self {
        let mut windows = Self::none(trace);
        windows.set(thread, numbers);
        windows
    }

    pub fn has_thread(&self, thread: ThreadId) -> bool {
        self.0[thread.index()].is_some()
    }

    /// Empty for a thread that is left out.
    pub fn of(&self, thread: ThreadId) -> Range<u64> {
        self.0[thread.index()].clone().unwrap_or_default()
    }

    pub fn set(&mut self, thread: ThreadId, numbers: Range<u64>) {
        self.0[thread.index()] = Some(numbers);
    }

    /// Cuts a thread's window to these numbers, and leaves the thread out if nothing remains.
    pub fn intersect(&mut self, thread: ThreadId, numbers: Range<u64>) {
        let before = self.of(thread);
        let common = numbers.start.max(before.start)..numbers.end.min(before.end);
        self.0[thread.index()] = (!common.is_empty()).then_some(common);
    }
}
