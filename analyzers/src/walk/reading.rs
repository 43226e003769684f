//! Decides how much of each chunk a walk decompresses.
//!
//! Markers are always read, since they keep the thread's context right. Instructions are not, if the analyzer needs only
//! markers, or says that nothing in the chunk's group or summary matters to it. Addresses are read only on request.

use std::cell::OnceCell;
use std::ops::Range;

use ptrec_trace::{BlockCount, BlockId, ChunkInfo, Group, Trace};

use super::analyzer::{Analyzer, Needs};

/// How much of a chunk is decompressed besides its markers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reading {
    Instructions,
    /// The instructions, and their addresses.
    Addresses,
}

pub(super) struct ReadingPlan<'t> {
    trace: &'t Trace,
    needs: Needs,
    /// What is read of a chunk that the analyzer does not want.
    least: Option<Reading>,
    window: Range<u64>,
    counts: GroupCounts,
}

impl<'t> ReadingPlan<'t> {
    /// A walk that follows calls or selects code by name `uses_functions`, and so depends on every instruction.
    pub fn new(trace: &'t Trace, needs: Needs, uses_functions: bool, window: Range<u64>) -> Self {
        let least = uses_functions.then_some(Reading::Instructions);
        Self { trace, needs, least, window, counts: GroupCounts::default() }
    }

    /// How much of a chunk must be read, if more than its markers.
    pub fn reading(&mut self, chunk: &ChunkInfo, analyzer: &impl Analyzer) -> Option<Reading> {
        let Self { trace, needs, least, .. } = *self;
        // The counts are read only if the analyzer looks at them.
        let counts = std::iter::once_with(|| self.counts.of(trace, chunk)).flatten().copied();
        if needs == Needs::Markers
            || (least.is_none() && (analyzer.skips_chunk(chunk) || !analyzer.wants_chunk(counts)))
        {
            return least;
        }
        let is_in_window = chunk.range().start < self.window.end && self.window.start < chunk.range().end;
        if !(is_in_window && analyzer.wants_accesses() && trace.has_accesses()) {
            return Some(Reading::Instructions);
        }
        // If the summary is damaged, the chunk may have any address.
        match trace.access_summary(chunk) {
            Ok(Some(summary)) if !analyzer.wants_addresses(&summary) => least,
            _ => Some(Reading::Addresses),
        }
    }
}

/// The stored counts of the group that was asked about last.
#[derive(Default)]
struct GroupCounts {
    /// An index into the trace's groups.
    group: usize,
    counts: OnceCell<Vec<BlockCount>>,
}

impl GroupCounts {
    fn of(&mut self, trace: &Trace, chunk: &ChunkInfo) -> &[BlockCount] {
        let key = |chunk: &ChunkInfo| (chunk.thread, chunk.first_instruction);
        let begins_no_later = |group: &Group| key(&trace.chunks()[group.chunks.start]) <= key(chunk);
        let group = trace.groups().partition_point(begins_no_later) - 1;
        if self.group != group {
            *self = Self { group, counts: OnceCell::new() };
        }
        // If the counts are damaged, any block may have run in the group.
        let every_block = |_| {
            let blocks = (0..trace.block_count() as u32).map(BlockId);
            blocks.map(|block| BlockCount { block, executed: 1, taken: 0 }).collect()
        };
        self.counts.get_or_init(|| trace.counts(&trace.groups()[group]).unwrap_or_else(every_block))
    }
}
