//! A decompressed chunk.

mod decode;
mod passes;

use std::ops::Range;

use crate::code_table::CodeTable;
use crate::{Address, BlockId, ChunkInfo, Marker, RunId};

/// One block of a [`Run`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Step {
    /// The block that ran.
    pub block: BlockId,
    /// Whether its last instruction was a taken branch. Only a conditional branch can be not taken.
    pub taken: bool,
}

/// Blocks that ran one after the other, all the user's or all the kernel's, with no marker between them.
///
/// A chunk passes through the same few runs again and again, so work out what you need once for each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    /// The run's index in [`Chunk::runs`].
    pub id: RunId,
    /// The address of its first instruction.
    pub address: Address,
    /// How many instructions it has. There is at least one.
    pub instructions: u64,
    /// The indexes of its steps in the chunk.
    pub(crate) steps: Range<u32>,
}

/// Consecutive instructions and markers of one thread. [`Trace::read`](crate::Trace::read) gives it.
pub struct Chunk<'t> {
    pub(crate) code: &'t CodeTable,
    pub(crate) info: &'t ChunkInfo,
    pub(crate) markers: Vec<Marker>,
    pub(crate) runs: Vec<Run>,
    /// The steps of all runs, one run after another.
    pub(crate) steps: Vec<Step>,
    /// The run of each pass, in order of time.
    pub(crate) passes: Vec<RunId>,
    /// The passes that did not send control to the next pass, by ascending index, with where they sent it.
    pub(crate) exits: Vec<(u32, Option<Address>)>,
    /// The passes that stand for several turns, by ascending index, with how many.
    pub(crate) repeats: Vec<(u32, u64)>,
}

impl<'t> Chunk<'t> {
    /// Returns the chunk's entry in the trace's index.
    pub fn info(&self) -> &'t ChunkInfo {
        self.info
    }

    /// Returns the chunk's markers, in order.
    pub fn markers(&self) -> &[Marker] {
        &self.markers
    }

    /// Returns the chunk's distinct runs, in order of first use.
    pub fn runs(&self) -> &[Run] {
        &self.runs
    }

    /// The run of each pass, in order of time.
    #[doc(hidden)]
    pub fn passes(&self) -> &[RunId] {
        &self.passes
    }

    /// The passes that stand for several turns, by ascending index, with how many.
    #[doc(hidden)]
    pub fn repeats(&self) -> &[(u32, u64)] {
        &self.repeats
    }

    /// The passes that did not send control to the next pass, by ascending index, with where they sent it.
    #[doc(hidden)]
    pub fn exits(&self) -> &[(u32, Option<Address>)] {
        &self.exits
    }

    /// Returns the blocks of one of this chunk's runs.
    ///
    /// # Panics
    ///
    /// This may panic if the run belongs to another chunk.
    #[inline]
    pub fn steps(&self, run: &Run) -> &[Step] {
        &self.steps[run.steps.start as usize..run.steps.end as usize]
    }
}
