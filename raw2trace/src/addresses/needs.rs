//! Counts the words that a path's instructions need. It looks at each run once, and then only adds up passes.

use std::ops::Range;

use ptrec_trace::RunId;

use crate::decode::{Bodies, DecodedPath, NoteKind};

pub struct Needs<'p> {
    path: &'p DecodedPath,
    /// The words of each run. `None` if it has an unknown instruction.
    runs: Vec<Option<u32>>,
}

impl<'p> Needs<'p> {
    pub fn of(path: &'p DecodedPath, bodies: &Bodies) -> Self {
        let blocks: Vec<Option<u32>> = (path.blocks.iter())
            .map(|block| {
                Some(bodies.operands(block.body)?.iter().map(|operand| operand.word_count() as u32).sum())
            })
            .collect();
        let run = |run| path.runs.get(run).iter().map(|edge| blocks[edge.block()]).sum();
        Self { path, runs: path.runs.ids().map(run).collect() }
    }

    /// The words of these passes, with every turn of a loop. `None` if that is unknown.
    pub fn of_passes(&self, passes: Range<usize>) -> Option<u64> {
        let of_run = |run: &RunId| self.runs[run.index()].map(u64::from);
        let mut words: u64 = self.path.passes[passes.clone()].iter().map(of_run).sum::<Option<u64>>()?;
        for note in self.path.notes_at(passes) {
            if let NoteKind::Repeat(turns) = note.kind {
                words = words.checked_add(of_run(&self.path.passes[note.pass])?.checked_mul(turns - 1)?)?;
            }
        }
        Some(words)
    }
}
