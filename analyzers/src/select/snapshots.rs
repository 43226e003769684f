//! Which instructions belong to which snapshot.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use ptrec_trace::{MarkerKind, ThreadId, Time, Trace};

use crate::walk::in_batches;

#[derive(Default)]
pub(crate) struct Snapshot {
    pub end: Time,
    /// What it adds to the snapshots before it.
    pub threads: BTreeMap<ThreadId, Range<u64>>,
}

/// The snapshots, by number.
pub(crate) fn snapshots(trace: &Trace) -> Result<BTreeMap<u32, Snapshot>> {
    let (mut snapshots, mut reached) = (BTreeMap::<u32, Snapshot>::new(), vec![0; trace.threads().len()]);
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

/// A snapshot of a whole CPU marks only the thread that ran last. Time places the others.
fn divide_by_time(trace: &Trace, snapshots: &mut BTreeMap<u32, Snapshot>) -> Result<()> {
    let mut ordered: Vec<(&u32, &mut Snapshot)> = snapshots.iter_mut().collect();
    ordered.iter_mut().for_each(|(_, snapshot)| snapshot.threads.clear());
    for thread in trace.threads() {
        let (mut current, mut start, mut marked) = (0, 0, 0);
        for chunk in trace.chunks_of(thread.id) {
            for marker in trace.markers(chunk)? {
                if let MarkerKind::Snapshot(number) = marker.kind {
                    marked = number;
                }
                let is_over = |(number, snapshot): &(&u32, &mut Snapshot)| {
                    marker.time > snapshot.end || (marker.time == snapshot.end && marked == **number)
                };
                while current + 1 < ordered.len() && is_over(&ordered[current]) {
                    let numbers = std::mem::replace(&mut start, marker.position)..marker.position;
                    ordered[current].1.threads.extend((!numbers.is_empty()).then_some((thread.id, numbers)));
                    current += 1;
                }
            }
        }
        let rest = start..thread.instructions;
        ordered[current].1.threads.extend((!rest.is_empty()).then_some((thread.id, rest)));
    }
    Ok(())
}
