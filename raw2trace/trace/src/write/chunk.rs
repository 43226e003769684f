//! Compresses one chunk. It needs nothing but its draft, so any thread can do it.

use std::hash::Hash;
use std::io;

use ptrec_raw::stored::Stored;
use rustc_hash::FxHashMap;

use crate::section::{self, Kind, Offset, serialize};
use crate::stored::{self, WIDE_SYMBOL, v1};
use crate::{Address, BlockId, ChunkInfo, Context, Marker, MarkerKind, RunId, Step, ThreadId};

const LEVEL: i32 = 1;

/// A chunk before compression.
#[derive(Clone, Debug, Default)]
pub struct ChunkDraft {
    /// Whose it is.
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
    /// What ran.
    pub passes: Vec<RunId>,
    /// Places in `passes`, ascending, where [`Pass::next`](crate::Pass::next) is not the next pass's address.
    pub exits: Vec<(u32, Option<Address>)>,
    /// Places in `passes`, ascending, where [`Pass::times`](crate::Pass::times) is not 1.
    pub repeats: Vec<(u32, u64)>,
    /// The markers, with positions and times that never go back. None lies inside a pass.
    pub markers: Vec<Marker>,
}

/// A compressed chunk.
pub struct EncodedChunk {
    pub(super) info: ChunkInfo,
    pub(super) markers: Vec<u8>,
    pub(super) runs: Vec<u8>,
    /// How often each block was left not taken, and taken.
    pub(super) counts: Vec<(BlockId, [u64; 2])>,
    pub(super) is_last: bool,
}

impl ChunkDraft {
    /// Compresses it.
    pub fn encode(self) -> io::Result<EncodedChunk> {
        let mut stored = stored::Runs::default();
        let (blocks, edges) = self.encode_steps(&mut stored);
        let last_edges: Vec<u32> = self.run_ends.iter().map(|end| edges[*end as usize - 1]).collect();
        let (symbols, mut run_counts) =
            encode_passes(&self.passes, &last_edges, 2 * blocks.len(), &mut stored);
        for &(pass, times) in &self.repeats {
            let count = &mut run_counts[self.passes[pass as usize].index()];
            *count = count.saturating_add(times - 1);
        }
        let mut counts: Vec<_> = blocks.into_iter().map(|block| (block, [0u64; 2])).collect();
        let mut edges = edges.as_slice();
        for (length, count) in stored.lengths.iter().zip(run_counts) {
            for edge in edges.split_off(..*length as usize).unwrap_or_default() {
                let sum = &mut counts[*edge as usize / 2].1[*edge as usize % 2];
                *sum = sum.saturating_add(count);
            }
        }
        (stored.exits, stored.repeats) = (relative(self.exits), relative(self.repeats));
        let runs = section::encode(Kind::RUNS, &[&serialize(&stored)?, &symbols], LEVEL)?;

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
            markers: Offset::default(),
            runs: Offset::default(),
        };
        let is_last = self.markers.last().is_some_and(|it| matches!(it.kind, MarkerKind::ThreadEnd { .. }));
        Ok(EncodedChunk { markers: encode_markers(self.markers, &info)?, info, runs, counts, is_last })
    }

    /// Gives the chunk's blocks, and each step's edge: twice its place among them, plus 1 if it was taken.
    fn encode_steps(&self, stored: &mut stored::Runs) -> (Vec<BlockId>, Vec<u32>) {
        let (mut blocks, mut places) = (Vec::new(), FxHashMap::default());
        let (mut edges, mut followers) = (Vec::with_capacity(self.steps.len()), Vec::new());
        for step in &self.steps {
            let (place, is_new) = number(&mut places, step.block);
            if is_new {
                stored
                    .blocks
                    .push(i64::from(step.block.0) - blocks.last().map_or(0, |it: &BlockId| it.0.into()));
                blocks.push(step.block);
                followers.extend([u32::MAX; 2]);
            }
            let before = edges.last().map(|edge| std::mem::replace(&mut followers[*edge as usize], place));
            let code = if before == Some(place) { 0 } else { if is_new { 1 } else { place + 2 } };
            stored.steps.push(2 * code + u32::from(step.taken));
            edges.push(2 * place + u32::from(step.taken));
        }
        let starts = std::iter::once(&0).chain(&self.run_ends);
        stored.lengths = self.run_ends.iter().zip(starts).map(|(end, start)| end - start).collect();
        (blocks, edges)
    }
}

/// Numbers keys in order of first appearance, and says whether this one is new.
fn number<K: Hash + Eq>(numbers: &mut FxHashMap<K, u32>, key: K) -> (u32, bool) {
    let next = numbers.len() as u32;
    let number = *numbers.entry(key).or_insert(next);
    (number, number == next)
}

/// Gives a symbol for each pass, and how often each run was used.
///
/// A symbol is the run's place among those that have followed the same edge. Common runs tend to appear early,
/// so most symbols are small whatever the edge, and one entropy code suits them all.
fn encode_passes(
    passes: &[RunId],
    last_edges: &[u32],
    edges: usize,
    stored: &mut stored::Runs,
) -> (Vec<u8>, Vec<u64>) {
    let (mut list_lengths, mut choices) = (vec![0u32; edges + 1], FxHashMap::default());
    let (mut symbols, mut counts) = (Vec::with_capacity(passes.len()), vec![0; last_edges.len()]);
    let (mut edge, mut unused) = (edges as u32, 0);
    // A single probe answers nearly every look-up.
    let recent_bits = passes.len().clamp(2, 1 << 14).ilog2();
    let mut recent = vec![(u64::MAX, 0); 1 << recent_bits];
    for run in passes {
        let key = u64::from(edge) << 32 | u64::from(run.0);
        let slot = &mut recent[(key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - recent_bits)) as usize];
        if slot.0 != key {
            let choice = choices.entry(key).or_insert_with(|| {
                stored.additions.push(if run.0 == unused { 0 } else { run.0 + 1 });
                unused += u32::from(run.0 == unused);
                list_lengths[edge as usize] += 1;
                list_lengths[edge as usize] - 1
            });
            *slot = (key, *choice);
        }
        let mut choice = slot.1;
        while choice >= WIDE_SYMBOL.into() {
            symbols.push(WIDE_SYMBOL);
            choice -= u32::from(WIDE_SYMBOL);
        }
        symbols.push(choice as u8);
        counts[run.index()] += 1;
        edge = last_edges[run.index()];
    }
    (symbols, counts)
}

fn relative<T>(mut notes: Vec<(u32, T)>) -> Vec<(u32, T)> {
    let mut next = 0;
    for (position, _) in &mut notes {
        (*position, next) = (*position - next, *position + 1);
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
