//! What the drainer hands to the processor, and putting its records in order of time.
//!
//! Each ring is in order, but a thread moves between CPUs, so its records are spread over all rings: it may map code on
//! one CPU and fork on another. A round reads the clock, and then empties the rings one after the other. Only what
//! happened before that reading is sure to be in this round or an earlier one, whichever ring it is in. So records up
//! to that time are sorted and handled, and later ones wait for the next round. perf does the same with
//! `PERF_RECORD_FINISHED_ROUND` and its `ordered_events`.

use std::ops::Range;

use ptrec_raw::perf::{RawRecord, SampleId};

use crate::perf::{Nanos, PerfClock, StreamBatch};

/// What a ring's records are about. Each kind has rings of its own, so that a flood of one loses none of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RingKind {
    /// Mappings, names, forks, exits, context switches and syscalls.
    Sideband { cpu: u32 },
    /// The samples of `-e`.
    Tracepoints { cpu: u32 },
    /// Changes to the kernel's code.
    TextPokes,
}

/// What the rings held.
pub struct Round {
    pub clock: PerfClock,
    /// All that happened before this time is in this round or an earlier one.
    pub complete_until: Nanos,
    /// The bytes of each ring that had any.
    pub records: Vec<(RingKind, Vec<u8>)>,
    /// Rings that may have lost records, and will not say so themselves in time.
    pub overflowed: Vec<RingKind>,
    /// Who had each CPU when PT began on it.
    pub itrace_starts: Vec<SampleId>,
    pub batches: Vec<StreamBatch>,
    /// The time in which PT has been on. An end that has not come yet is the greatest time.
    pub traced: Range<Nanos>,
    pub is_last: bool,
}

/// A record that waits for earlier ones from other CPUs.
pub struct QueuedRecord {
    time: Nanos,
    pub ring: RingKind,
    kind: u32,
    misc: u16,
    content: Vec<u8>,
}

impl QueuedRecord {
    pub fn raw(&self) -> RawRecord<'_> {
        RawRecord { kind: self.kind, misc: self.misc, content: &self.content }
    }
}

/// Merges the records of all rings by time.
#[derive(Default)]
pub struct RecordQueue(Vec<QueuedRecord>);

impl RecordQueue {
    pub fn push(&mut self, time: Nanos, ring: RingKind, RawRecord { kind, misc, content }: RawRecord) {
        self.0.push(QueuedRecord { time, ring, kind, misc, content: content.to_vec() });
    }

    /// Takes the records from before this time. Those with equal times stay in the order in which they came.
    pub fn take_before(&mut self, limit: Nanos) -> Vec<QueuedRecord> {
        self.0.sort_by_key(|record| record.time);
        let due = self.0.partition_point(|record| record.time < limit);
        self.0.drain(..due).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push(queue: &mut RecordQueue, time: u64, cpu: u32, content: &[u8]) {
        queue.push(Nanos(time), RingKind::Sideband { cpu }, RawRecord { kind: 0, misc: 0, content });
    }

    fn take_before(queue: &mut RecordQueue, time: u64) -> Vec<u8> {
        queue.take_before(Nanos(time)).into_iter().flat_map(|record| record.content).collect()
    }

    #[test]
    fn a_record_from_during_a_round_waits_for_an_earlier_one_from_the_next() {
        let mut queue = RecordQueue::default();
        // The round began at 100. CPU 0 wrote `d` just after its ring was emptied, and CPU 1 wrote `e` just before.
        push(&mut queue, 90, 0, b"b");
        push(&mut queue, 90, 0, b"c");
        push(&mut queue, 80, 1, b"a");
        push(&mut queue, 110, 1, b"e");
        assert_eq!(take_before(&mut queue, 100), b"abc");
        push(&mut queue, 105, 0, b"d");
        assert_eq!(take_before(&mut queue, 200), b"de");
    }
}
