//! Decodes a chunk's runs section. [`stored::Runs`] explains the encoding, and `write/chunk.rs` is the reverse.
//!
//! Every index is checked here, once, so that walking a chunk cannot fail. The functions give `None` for damage.

use super::passes::decode_passes;
use super::{Chunk, Run, Step};
use crate::code_table::CodeTable;
use crate::error::{Parsed, require};
use crate::section::MALFORMED;
use crate::stored::runs::{Edge, NEW_BLOCK, OLD_BLOCK_BASE, SAME_BLOCK_AS_LAST_TIME};
use crate::{BlockId, ChunkInfo, Marker, RunId, stored};

const BAD_RUNS: &str = "a chunk's runs contradict the index or the tables of code";

impl<'t> Chunk<'t> {
    pub(crate) fn decode(
        code: &'t CodeTable,
        info: &'t ChunkInfo,
        markers: Vec<Marker>,
        content: &[u8],
    ) -> Parsed<Self> {
        let (stored, selectors) = postcard::take_from_bytes::<stored::Runs>(content).or(Err(MALFORMED))?;
        let blocks = decode_blocks(&stored.blocks, code.block_count()).ok_or(BAD_RUNS)?;
        let edges = decode_edges(&stored.steps, blocks.len()).ok_or(BAD_RUNS)?;
        let steps: Vec<Step> = edges
            .iter()
            .map(|edge| Step { block: blocks[edge.block_index()], taken: edge.is_taken() })
            .collect();
        let runs = decode_runs(code, &stored.lengths, &steps).ok_or(BAD_RUNS)?;
        let last_edges: Vec<Edge> = runs.iter().map(|run| edges[run.steps.end as usize - 1]).collect();
        let (passes, first_turns) =
            decode_passes(selectors, &stored.additions, &runs, &last_edges, blocks.len()).ok_or(BAD_RUNS)?;
        let exits = absolute_indexes(stored.exits, passes.len()).ok_or(BAD_RUNS)?;
        let repeats = absolute_indexes(stored.repeats, passes.len()).ok_or(BAD_RUNS)?;
        let chunk = Self { code, info, markers, runs, steps, passes, exits, repeats };
        // After this check, a walk can number instructions without fear of overflow.
        require(chunk.count_instructions(first_turns) == Some(info.instructions), BAD_RUNS)?;
        Ok(chunk)
    }

    /// `first_turns` is the sum over the first turn of each pass.
    fn count_instructions(&self, first_turns: u64) -> Option<u64> {
        let length = |id: &RunId| self.runs[id.index()].instructions;
        self.repeats.iter().try_fold(first_turns, |sum, &(pass, times)| {
            let further_turns = times.checked_sub(1)?;
            sum.checked_add(length(&self.passes[pass as usize]).checked_mul(further_turns)?)
        })
    }
}

/// The ids of the chunk's blocks. `block_count` is that of the whole trace.
fn decode_blocks(distances: &[i64], block_count: usize) -> Option<Vec<BlockId>> {
    let mut block = 0u32;
    let next = |distance: &i64| {
        block = i64::from(block).checked_add(*distance)?.try_into().ok()?;
        ((block as usize) < block_count).then_some(BlockId(block))
    };
    distances.iter().map(next).collect()
}

/// The edge of each step. `block_count` is that of the chunk.
fn decode_edges(steps: &[u32], block_count: usize) -> Option<Vec<Edge>> {
    let mut previous = Edge::before_first(block_count);
    // For each edge, the block that followed it last time. Where none has, the index is out of range.
    let mut followers = vec![u32::MAX; previous.index() + 1];
    let mut first_unused = 0;
    let next = |step: &u32| {
        let (code, taken) = (step / 2, step % 2 == 1);
        let block = match code {
            SAME_BLOCK_AS_LAST_TIME => followers[previous.index()],
            NEW_BLOCK => first_unused,
            _ => code - OLD_BLOCK_BASE,
        };
        if block as usize >= block_count {
            return None;
        }
        first_unused += u32::from(code == NEW_BLOCK);
        followers[previous.index()] = block;
        previous = Edge::new(block, taken);
        Some(previous)
    };
    steps.iter().map(next).collect()
}

/// Cuts the steps into runs, none of which may be empty.
fn decode_runs(code: &CodeTable, lengths: &[u32], steps: &[Step]) -> Option<Vec<Run>> {
    let mut end = 0u32;
    let next = |(length, id): (&u32, u32)| {
        let start = end;
        end = start.checked_add(*length)?;
        let own = steps.get(start as usize..end as usize)?;
        let instructions = own.iter().map(|step| code.block(step.block).len() as u64).sum();
        let address = code.block(own.first()?.block)[0].address;
        Some(Run { id: RunId(id), address, instructions, steps: start..end })
    };
    lengths.iter().zip(0..).map(next).collect()
}

/// Turns each note's count of skipped passes into the index of its pass.
fn absolute_indexes<T>(mut notes: Vec<(u32, T)>, pass_count: usize) -> Option<Vec<(u32, T)>> {
    let mut next = 0u32;
    for (index, _) in &mut notes {
        *index = next.checked_add(*index).filter(|index| (*index as usize) < pass_count)?;
        next = *index + 1;
    }
    Some(notes)
}
