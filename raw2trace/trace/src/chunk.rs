//! A decompressed chunk.

use std::ops::Range;

use crate::error::{Parsed, require};
use crate::section::MALFORMED;
use crate::stored::{self, WIDE_SYMBOL};
use crate::{Address, BlockId, ChunkInfo, Entries, Items, Marker, Trace, table_id};

table_id!(
    /// A position in [`Chunk::runs`]. It means nothing in another chunk.
    RunId
);

/// One block of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Step {
    /// The block.
    pub block: BlockId,
    /// Whether its last instruction was a taken branch. Only a conditional branch can be not taken.
    pub taken: bool,
}

/// Blocks that ran one after the other, all the user's or all the kernel's, with no marker between them.
///
/// A chunk passes through the same few runs again and again, so work out what you need once for each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    /// Its place in [`Chunk::runs`].
    pub id: RunId,
    /// Its first instruction's address.
    pub address: Address,
    /// How many instructions it has: at least one.
    pub instructions: u64,
    steps: Range<u32>,
}

/// A stretch of one thread's instructions and markers.
pub struct Chunk<'t> {
    pub(crate) trace: &'t Trace,
    pub(crate) info: &'t ChunkInfo,
    pub(crate) markers: Vec<Marker>,
    pub(crate) runs: Vec<Run>,
    steps: Vec<Step>,
    pub(crate) passes: Vec<RunId>,
    /// Positions in `passes`, ascending.
    pub(crate) exits: Vec<(u32, Option<Address>)>,
    pub(crate) repeats: Vec<(u32, u64)>,
}

const BAD_RUNS: &str = "a chunk's runs contradict the index or the tables of code";

impl<'t> Chunk<'t> {
    /// Its entry in the index.
    pub fn info(&self) -> &'t ChunkInfo {
        self.info
    }

    /// Its markers, in order.
    pub fn markers(&self) -> &[Marker] {
        &self.markers
    }

    /// Its distinct runs.
    pub fn runs(&self) -> &[Run] {
        &self.runs
    }

    /// The blocks of one of this chunk's runs.
    #[inline]
    pub fn steps(&self, run: &Run) -> &[Step] {
        &self.steps[run.steps.start as usize..run.steps.end as usize]
    }

    /// Its passes through runs, and its markers, in order.
    pub fn items(&self) -> Items<'_> {
        Items::new(self)
    }

    /// Its instructions and markers, in order.
    pub fn entries(&self) -> Entries<'_> {
        self.entries_from(0)
    }

    /// Like [`Self::entries`], from the markers just before the thread's instruction `number`.
    pub fn entries_from(&self, number: u64) -> Entries<'_> {
        Entries::new(self, number)
    }

    pub(crate) fn parse(
        trace: &'t Trace,
        info: &'t ChunkInfo,
        markers: Vec<Marker>,
        content: &[u8],
    ) -> Parsed<Self> {
        let (stored, symbols) = postcard::take_from_bytes::<stored::Runs>(content).or(Err(MALFORMED))?;
        let blocks = parse_blocks(&stored.blocks, trace.block_count()).ok_or(BAD_RUNS)?;
        let edges = parse_edges(&stored.steps, blocks.len()).ok_or(BAD_RUNS)?;
        let steps: Vec<Step> = edges
            .iter()
            .map(|edge| Step { block: blocks[*edge as usize / 2], taken: edge % 2 == 1 })
            .collect();
        let runs = parse_runs(trace, &stored.lengths, &steps).ok_or(BAD_RUNS)?;
        let last_edges: Vec<u32> = runs.iter().map(|run| edges[run.steps.end as usize - 1]).collect();
        let passes =
            parse_passes(symbols, &stored.additions, &last_edges, 2 * blocks.len()).ok_or(BAD_RUNS)?;
        let exits = absolute(stored.exits, passes.len()).ok_or(BAD_RUNS)?;
        let repeats = absolute(stored.repeats, passes.len()).ok_or(BAD_RUNS)?;
        let chunk = Self { trace, info, markers, runs, steps, passes, exits, repeats };
        require(chunk.count_instructions() == Some(info.instructions), BAD_RUNS)?;
        Ok(chunk)
    }

    fn count_instructions(&self) -> Option<u64> {
        let length = |id: &RunId| self.runs[id.index()].instructions;
        let once = self.passes.iter().try_fold(0u64, |sum, id| sum.checked_add(length(id)))?;
        self.repeats.iter().try_fold(once, |sum, &(pass, times)| {
            sum.checked_add(length(&self.passes[pass as usize]).checked_mul(times.checked_sub(1)?)?)
        })
    }
}

fn parse_blocks(distances: &[i64], block_count: usize) -> Option<Vec<BlockId>> {
    let mut block = 0u32;
    let next = |distance: &i64| {
        block = i64::from(block).checked_add(*distance)?.try_into().ok()?;
        ((block as usize) < block_count).then_some(BlockId(block))
    };
    distances.iter().map(next).collect()
}

/// An edge is twice a block's place in the chunk's blocks, plus 1 if it was left by a taken branch.
fn parse_edges(steps: &[u32], blocks: usize) -> Option<Vec<u32>> {
    let mut followers = vec![u32::MAX; 2 * blocks + 1];
    let (mut previous, mut unused) = (2 * blocks, 0);
    let next = |step: &u32| {
        let block = match step / 2 {
            0 => followers[previous],
            1 => unused,
            code => code - 2,
        };
        unused += u32::from(step / 2 == 1);
        followers[previous] = block;
        previous = ((block as usize) < blocks).then(|| 2 * block + step % 2)? as usize;
        Some(previous as u32)
    };
    steps.iter().map(next).collect()
}

fn parse_runs(trace: &Trace, lengths: &[u32], steps: &[Step]) -> Option<Vec<Run>> {
    let mut end = 0u32;
    let next = |(length, id): (&u32, u32)| {
        let start = end;
        end = start.checked_add(*length)?;
        let own = steps.get(start as usize..end as usize)?;
        let instructions = own.iter().map(|step| trace.block(step.block).len() as u64).sum();
        let address = trace.block(own.first()?.block)[0].address;
        Some(Run { id: RunId(id), address, instructions, steps: start..end })
    };
    lengths.iter().zip(0..).map(next).collect()
}

/// Each symbol picks from the runs that have followed the last edge of the pass before.
fn parse_passes(symbols: &[u8], additions: &[u32], last_edges: &[u32], edges: usize) -> Option<Vec<RunId>> {
    let mut lists: Vec<Vec<(RunId, u32)>> = vec![Vec::new(); edges + 1];
    let (mut additions, mut unused) = (additions.iter(), 0);
    let mut passes = Vec::with_capacity(symbols.len());
    let (mut edge, mut carried) = (edges as u32, 0);
    for &symbol in symbols {
        let (list, choice) = (&mut lists[edge as usize], carried + usize::from(symbol));
        carried = if symbol == WIDE_SYMBOL { choice } else { 0 };
        if symbol == WIDE_SYMBOL {
            continue;
        }
        if choice == list.len() {
            let addition = *additions.next()?;
            let run = RunId(addition.checked_sub(1).unwrap_or(unused));
            unused += u32::from(addition == 0);
            list.push((run, *last_edges.get(run.index())?));
        }
        let (run, last_edge) = *list.get(choice)?;
        passes.push(run);
        edge = last_edge;
    }
    Some(passes)
}

fn absolute<T>(mut notes: Vec<(u32, T)>, passes: usize) -> Option<Vec<(u32, T)>> {
    let mut next = 0u32;
    for (position, _) in &mut notes {
        *position = next.checked_add(*position).filter(|position| (*position as usize) < passes)?;
        next = *position + 1;
    }
    Some(notes)
}
