//! Compresses one chunk. It needs nothing but its draft, so any thread can do it.
//!
//! [`stored::runs`] explains the encoding, and `chunk/decode.rs` is the reverse.

use std::io;

use ptrec_raw::stored::Stored;
use rustc_hash::FxHashMap;

use super::addresses::{self, BlockOperands, ChunkAddresses, EncodedAddresses};
use crate::addresses::sites::{Passes, Sites};
use crate::operand::word_count;
use crate::section::{self, Kind, Offset, serialize};
use crate::stored::runs::{Edge, NEW_BLOCK, OLD_BLOCK_BASE, SAME_BLOCK_AS_LAST_TIME, WIDE_SELECTOR};
use crate::stored::{self, v1};
use crate::{Address, BlockId, ChunkInfo, Context, Marker, MarkerKind, RunId, Step, ThreadId};

/// zstd's level for chunks. They are most of a trace, so a higher one would slow every conversion.
const LEVEL: i32 = 1;

/// The most entries in the cache of recent selectors. More would miss less often, and take longer to set up.
const MOST_RECENT_SELECTORS: usize = 1 << 14;
/// 2^64 divided by the golden ratio. The top bits of a product with it depend on all bits of the other factor.
const HASH_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// A chunk before compression.
#[derive(Clone, Debug, Default)]
pub struct ChunkDraft {
    /// The thread that it belongs to.
    pub thread: ThreadId,
    /// The number of its first instruction.
    pub first_instruction: u64,
    /// How many instructions its passes have.
    pub instructions: u64,
    /// How many of them are the kernel's.
    pub kernel_instructions: u64,
    /// The thread's state at its start.
    pub start: Context,
    /// The steps of all runs, one run after another. Runs are in order of first use, and each is used.
    pub steps: Vec<Step>,
    /// Where each run's steps end.
    pub run_ends: Vec<u32>,
    /// The run of each pass, in order of time.
    pub passes: Vec<RunId>,
    /// Indexes into `passes`, ascending, where [`Pass::next`](crate::Pass::next) is not the next pass's address.
    pub exits: Vec<(u32, Option<Address>)>,
    /// Indexes into `passes`, ascending, where [`Pass::times`](crate::Pass::times) is not 1.
    pub repeats: Vec<(u32, u64)>,
    /// The markers, with positions and times that never go back. None lies inside a pass.
    pub markers: Vec<Marker>,
    /// Its addresses. In a trace with accesses, a chunk that has instructions and lacks these must begin with
    /// [`Gap::addresses_lost`](crate::Gap::addresses_lost).
    pub addresses: Option<ChunkAddresses>,
}

/// A compressed chunk.
pub struct EncodedChunk {
    pub(super) info: ChunkInfo,
    pub(super) markers: Vec<u8>,
    pub(super) runs: Vec<u8>,
    pub(super) addresses: Option<EncodedAddresses>,
    pub(super) counts: Vec<(BlockId, EdgeCounts)>,
    /// Whether its thread ends in it.
    pub(super) is_last: bool,
}

/// How often a block was left in each of the two ways.
#[derive(Clone, Copy, Default)]
pub(super) struct EdgeCounts {
    pub not_taken: u64,
    pub taken: u64,
}

impl ChunkDraft {
    /// Compresses it.
    pub fn encode(mut self) -> io::Result<EncodedChunk> {
        match self.addresses.take() {
            Some(ChunkAddresses { words, operands }) => self.encode_with(&operands, &words),
            None => self.encode_path(None),
        }
    }

    /// Compresses it with these addresses in place of its own.
    pub fn encode_with(self, operands: &BlockOperands, words: &[u64]) -> io::Result<EncodedChunk> {
        if self.passes.is_empty() && words.is_empty() {
            return self.encode_path(None);
        }
        let runs = self.run_ends.iter().enumerate().map(|(run, end)| {
            let start = run.checked_sub(1).map_or(0, |before| self.run_ends[before]);
            &self.steps[start as usize..*end as usize]
        });
        let passes = Passes { runs: &self.passes, repeats: &self.repeats };
        let sites =
            Sites::new(runs, passes, |block| operands.get(&block).map_or(0, |own| word_count(own)))
                .ok_or_else(|| io::Error::other("a chunk has more addresses than the trace format allows"))?;
        let addresses = addresses::encode(&sites, operands, words)?;
        self.encode_path(Some(addresses))
    }

    fn encode_path(self, addresses: Option<EncodedAddresses>) -> io::Result<EncodedChunk> {
        let mut stored = stored::Runs::default();
        let (blocks, edges) = self.encode_steps(&mut stored);
        let last_edges: Vec<Edge> = self.run_ends.iter().map(|end| edges[*end as usize - 1]).collect();
        let (selectors, mut run_counts) = encode_passes(&self.passes, &last_edges, blocks.len(), &mut stored);
        for &(pass, times) in &self.repeats {
            let count = &mut run_counts[self.passes[pass as usize].index()];
            *count = count.saturating_add(times - 1);
        }
        let counts = count_edges(blocks, &edges, &stored.lengths, &run_counts);
        stored.exits = relative_indexes(self.exits);
        stored.repeats = relative_indexes(self.repeats);
        // The selectors are compressed apart, so that they get an entropy code of their own.
        let runs = section::encode(Kind::RUNS, &[&serialize(&stored)?, &selectors], LEVEL)?;

        let count =
            |wanted: fn(&MarkerKind) -> bool| self.markers.iter().filter(|it| wanted(&it.kind)).count();
        let info = ChunkInfo {
            thread: self.thread,
            first_instruction: self.first_instruction,
            instructions: self.instructions,
            kernel_instructions: self.kernel_instructions,
            syscalls: count(|kind| matches!(kind, MarkerKind::Syscall { .. })) as u64,
            gaps: count(|kind| matches!(kind, MarkerKind::Gap(_))) as u64,
            end_time: self.markers.last().map_or(self.start.time, |marker| marker.time),
            start: self.start,
            // The writer fills these in, when it knows where the sections go.
            markers: Offset::default(),
            runs: Offset::default(),
            addresses: None,
        };
        let is_last = self.markers.last().is_some_and(|it| matches!(it.kind, MarkerKind::ThreadEnd { .. }));
        let markers = encode_markers(self.markers, &info)?;
        Ok(EncodedChunk { info, markers, runs, addresses, counts, is_last })
    }

    /// Stores the blocks, steps and lengths of the runs. Gives the chunk's blocks, and each step's edge.
    fn encode_steps(&self, stored: &mut stored::Runs) -> (Vec<BlockId>, Vec<Edge>) {
        let mut blocks: Vec<BlockId> = Vec::new();
        let mut block_indexes = FxHashMap::default();
        let mut edges: Vec<Edge> = Vec::with_capacity(self.steps.len());
        // For each edge, the index of the block that followed it last time.
        let mut followers = Vec::new();
        for step in &self.steps {
            let first_unused = blocks.len() as u32;
            let index = *block_indexes.entry(step.block).or_insert(first_unused);
            if index == first_unused {
                let previous_id = blocks.last().map_or(0, |block| block.0);
                stored.blocks.push(i64::from(step.block.0) - i64::from(previous_id));
                blocks.push(step.block);
                followers.extend([u32::MAX; 2]);
            }
            let last_time = edges.last().map(|edge| std::mem::replace(&mut followers[edge.index()], index));
            let code = if last_time == Some(index) {
                SAME_BLOCK_AS_LAST_TIME
            } else if index == first_unused {
                NEW_BLOCK
            } else {
                OLD_BLOCK_BASE + index
            };
            stored.steps.push(2 * code + u32::from(step.taken));
            edges.push(Edge::new(index, step.taken));
        }
        let starts = std::iter::once(&0).chain(&self.run_ends);
        stored.lengths = self.run_ends.iter().zip(starts).map(|(end, start)| end - start).collect();
        (blocks, edges)
    }
}

/// Stores the additions. Gives the selectors of the passes, and how many passes each run has.
fn encode_passes(
    passes: &[RunId],
    last_edges: &[Edge],
    block_count: usize,
    stored: &mut stored::Runs,
) -> (Vec<u8>, Vec<u64>) {
    let mut selectors = Vec::with_capacity(passes.len());
    let mut run_counts = vec![0; last_edges.len()];
    let mut edge = Edge::before_first(block_count);
    let mut first_unused = 0;
    // The reader has a list of runs for each edge. Here only its length and each run's index in it are needed.
    let mut list_lengths = vec![0u32; edge.index() + 1];
    let mut choices = FxHashMap::default();
    // This direct-mapped cache stands in front of `choices`, and answers nearly every look-up with a single probe.
    let recent_bits = passes.len().clamp(2, MOST_RECENT_SELECTORS).ilog2();
    let mut recent = vec![(u64::MAX, 0); 1 << recent_bits];
    for run in passes {
        let key = u64::from(edge.0) << 32 | u64::from(run.0);
        let (recent_key, recent_choice) =
            &mut recent[(key.wrapping_mul(HASH_MULTIPLIER) >> (u64::BITS - recent_bits)) as usize];
        if *recent_key != key {
            *recent_key = key;
            *recent_choice = *choices.entry(key).or_insert_with(|| {
                stored.additions.push(if run.0 == first_unused { 0 } else { run.0 + 1 });
                first_unused += u32::from(run.0 == first_unused);
                list_lengths[edge.index()] += 1;
                list_lengths[edge.index()] - 1
            });
        }
        let mut choice = *recent_choice;
        while choice >= WIDE_SELECTOR.into() {
            selectors.push(WIDE_SELECTOR);
            choice -= u32::from(WIDE_SELECTOR);
        }
        selectors.push(choice as u8);
        run_counts[run.index()] += 1;
        edge = last_edges[run.index()];
    }
    (selectors, run_counts)
}

/// Spreads how often each run was used over its blocks.
fn count_edges(
    blocks: Vec<BlockId>,
    mut edges: &[Edge],
    run_lengths: &[u32],
    run_counts: &[u64],
) -> Vec<(BlockId, EdgeCounts)> {
    let mut counts: Vec<_> = blocks.into_iter().map(|block| (block, EdgeCounts::default())).collect();
    for (&length, &count) in run_lengths.iter().zip(run_counts) {
        for edge in edges.split_off(..length as usize).unwrap_or_default() {
            let (_, sums) = &mut counts[edge.block_index()];
            let sum = if edge.is_taken() { &mut sums.taken } else { &mut sums.not_taken };
            *sum = sum.saturating_add(count);
        }
    }
    counts
}

/// Turns each note's index of a pass into the number of passes since the note before.
fn relative_indexes<T>(mut notes: Vec<(u32, T)>) -> Vec<(u32, T)> {
    let mut next = 0;
    for (index, _) in &mut notes {
        let skipped = *index - next;
        next = *index + 1;
        *index = skipped;
    }
    notes
}

fn encode_markers(markers: Vec<Marker>, chunk: &ChunkInfo) -> io::Result<Vec<u8>> {
    let mut stored = stored::Markers::default();
    let (mut position, mut time) = (chunk.first_instruction, chunk.start.time);
    for marker in markers {
        stored.positions.push(marker.position - position);
        stored.times.push(marker.time.0 - time.0);
        stored.kinds.push(v1::MarkerKind::store(&marker.kind));
        (position, time) = (marker.position, marker.time);
    }
    section::encode_list(Kind::MARKERS, &[&serialize(&stored)?], LEVEL, stored.kinds.len())
}
