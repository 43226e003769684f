//! Which instructions belong to which snapshot.
//!
//! A `Snapshot` marker ends each thread's part of a snapshot, so that part reaches back to the marker before. A
//! snapshot of whole CPUs marks only the threads that ran last, and then the markers' times divide the others.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use ptrec_trace::{MarkerKind, ThreadId, Time, Trace};

use crate::parallel::in_batches;

#[derive(Default)]
pub(crate) struct Snapshot {
    pub end: Time,
    /// What it adds to the snapshots before it.
    pub threads: BTreeMap<ThreadId, Range<u64>>,
}

impl Snapshot {
    fn add(&mut self, thread: ThreadId, numbers: Range<u64>) {
        if !numbers.is_empty() {
            self.threads.insert(thread, numbers);
        }
    }
}

/// The snapshots, by number.
pub(crate) fn snapshots(trace: &Trace) -> Result<BTreeMap<u32, Snapshot>> {
    let mut snapshots = BTreeMap::<u32, Snapshot>::new();
    // For each thread, where its latest snapshot ended.
    let mut reached = vec![0; trace.threads().len()];
    let ends_in = |chunk: &ptrec_trace::ChunkInfo| {
        let mut markers = trace.markers(chunk)?;
        markers.retain(|marker| matches!(marker.kind, MarkerKind::Snapshot(_)));
        Ok((chunk.thread, markers))
    };
    in_batches(trace.chunks(), ends_in, |(thread, markers)| {
        for marker in markers {
            let MarkerKind::Snapshot(number) = marker.kind else { continue };
            let start = std::mem::replace(&mut reached[thread.index()], marker.position);
            let snapshot = snapshots.entry(number).or_default();
            snapshot.end = snapshot.end.max(marker.time);
            snapshot.threads.entry(thread).or_insert(start..start).end = marker.position;
        }
        Ok(())
    })?;
    let is_all_marked =
        trace.threads().iter().all(|thread| reached[thread.id.index()] == thread.instructions);
    if !is_all_marked && snapshots.values().any(|snapshot| snapshot.end > Time(0)) {
        divide_by_time(trace, &mut snapshots)?;
    }
    Ok(snapshots)
}

/// Cuts each thread at its first marker after each snapshot's end. There must be a snapshot.
fn divide_by_time(trace: &Trace, snapshots: &mut BTreeMap<u32, Snapshot>) -> Result<()> {
    let mut ordered: Vec<(&u32, &mut Snapshot)> = snapshots.iter_mut().collect();
    for (_, snapshot) in &mut ordered {
        snapshot.threads.clear();
    }
    for thread in trace.threads() {
        // The index of the snapshot that is being filled, and the thread's first instruction in it.
        let mut current = 0;
        let mut start = 0;
        let mut last_marked = 0;
        for chunk in trace.chunks_of(thread.id) {
            for marker in trace.markers(chunk)? {
                if let MarkerKind::Snapshot(number) = marker.kind {
                    last_marked = number;
                }
                let is_over = |(number, snapshot): &(&u32, &mut Snapshot)| {
                    marker.time > snapshot.end || (marker.time == snapshot.end && last_marked == **number)
                };
                while current + 1 < ordered.len() && is_over(&ordered[current]) {
                    ordered[current].1.add(thread.id, start..marker.position);
                    start = marker.position;
                    current += 1;
                }
            }
        }
        ordered[current].1.add(thread.id, start..thread.instructions);
    }
    Ok(())
}
