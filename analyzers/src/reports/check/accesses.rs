//! Checks that a chunk has the addresses of its instructions or says that it lacks them, and that its summary is right.

use anyhow::Result;
use ptrec_trace::{Access, Chunk, Marker, MarkerKind, Trace};

use super::Problems;
use crate::walk::AccessCounts;

pub(super) fn check(trace: &Trace, chunk: &Chunk, problems: &mut Problems) -> Result<()> {
    let Some(operands) = trace.operands()? else { return Ok(()) };
    let number = chunk.info().first_instruction;
    // Making a reader checks that the words fit the instructions.
    let (Some(summary), Some(mut reader)) = (trace.access_summary(chunk.info())?, trace.word_reader(chunk)?)
    else {
        let marks_loss = |it: &Marker| matches!(&it.kind, MarkerKind::Gap(gap) if gap.lacks_only_addresses());
        let is_marked = chunk.markers().iter().take_while(|it| it.position == number).any(marks_loss);
        problems.require(is_marked, number, || "a chunk lacks its addresses, and no gap says so".to_owned());
        return Ok(());
    };
    let mut counts = AccessCounts::default();
    let mut uncovered = None;
    let mut visit = |access: Access| {
        counts.count(access.kind);
        if !summary.covers(&access) {
            uncovered.get_or_insert(access);
        }
    };
    let mut batch = Vec::new();
    while let Some(passes) = reader.next_passes(&mut batch) {
        let mut words = batch.as_slice();
        // A pass with several turns is a batch by itself.
        while !words.is_empty() {
            let runs = chunk.passes()[passes.clone()].iter().map(|id| &chunk.runs()[id.index()]);
            for step in runs.flat_map(|run| chunk.steps(run)) {
                let first = trace.block_start(step.block).0;
                let ids = first..first + trace.block(step.block).len() as u32;
                operands.for_each_access(ids, &mut words, &mut visit);
            }
        }
        batch.clear();
    }
    if let Some(Access { kind, address, .. }) = uncovered {
        problems.require(false, number, || format!("a chunk's summary lacks its {kind} at {address}"));
    }
    for (what, found, stored) in
        [("reads", counts.reads, summary.reads), ("writes", counts.writes, summary.writes)]
    {
        problems.require(found == stored, number, || {
            format!("a chunk has {found} {what}, and its summary says {stored}")
        });
    }
    Ok(())
}
