//! What an analyzer implements.

use anyhow::Result;
use ptrec_trace::{AccessSummary, BlockCount, Chunk, ChunkInfo, Items, Marker};

use super::moves::Move;
use super::stretch::Stretch;
use crate::context::ThreadContext;
use crate::stack::StackChange;

/// What an analyzer must see. The less it needs, the more of the work is skipped or runs in parallel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Needs {
    /// Each thread's markers, in order, and no instructions.
    Markers,
    /// Instructions and markers, in order within each chunk. Chunks run in parallel, each with its own analyzer.
    Chunks,
    /// Instructions and markers, in order within each thread. Threads run in parallel.
    Threads,
    /// As [`Self::Threads`], with the call stack.
    ///
    /// A call's cost includes its callees, so `--module` and `--function` hold back no instructions unless
    /// `--callees` is given. Ask [`Selection::has_function`](crate::Selection::has_function).
    Stack,
}

/// Something that is told what ran. Implement only the methods that you need.
///
/// To answer several questions in one pass, write one analyzer that holds the others and forwards to them.
#[allow(unused_variables, reason = "the defaults ignore their arguments")]
pub trait Analyzer {
    /// Selected instructions ran.
    ///
    /// # Errors
    ///
    /// An error ends the analysis, which returns it.
    fn instructions(&mut self, stretch: &Stretch, context: &ThreadContext) -> Result<()> {
        Ok(())
    }

    /// A selected marker came. A marker is selected if the instruction before it is. A gap is selected wherever it
    /// lies in the chosen range of a chosen thread, since selected code may be missing there.
    ///
    /// # Errors
    ///
    /// An error ends the analysis, which returns it.
    fn marker(&mut self, marker: &Marker, context: &ThreadContext) -> Result<()> {
        Ok(())
    }

    /// A marker came that is not selected, and is no [crossing](ThreadContext::is_crossing).
    fn unselected_marker(&mut self, marker: &Marker) {}

    /// The stack changed just before instruction `number`, whether or not that is selected.
    ///
    /// # Errors
    ///
    /// An error ends the analysis, which returns it.
    fn stack_changed(&mut self, change: StackChange, number: u64) -> Result<()> {
        Ok(())
    }

    /// Whether a chunk's instructions may matter, given the counts of its group. If not, only its markers come.
    ///
    /// This is a hint. A walk that follows calls or selects code by name reads every chunk.
    fn wants_chunk(&self, counts_of_group: impl Iterator<Item = BlockCount>) -> bool {
        true
    }

    /// Whether it asks more of a stretch than its numbers and its function. If not, a walk with a stack may join
    /// stretches.
    #[doc(hidden)]
    #[inline]
    fn wants_code(&self) -> bool {
        true
    }

    /// Whether it can take moves in place of stretches and changes of the stack. It must then not want code.
    #[doc(hidden)]
    #[inline]
    fn wants_moves(&self) -> bool {
        false
    }

    /// All instructions from number `start` to the last of these moves ran, and all selectors choose them.
    #[doc(hidden)]
    fn moves(&mut self, start: u64, moves: &[Move], context: &ThreadContext) {}

    /// Whether it must be told of all that happened before the selection. If not, a walk with a stack may begin just
    /// before that, with one change for each call that is under way.
    #[doc(hidden)]
    fn wants_history(&self) -> bool {
        true
    }

    /// Whether stretches must come with their [accesses](Stretch::accesses), which take time to decompress.
    fn wants_accesses(&self) -> bool {
        false
    }

    /// Whether a chunk with this summary may matter to an analyzer that wants accesses. If not, only its markers come.
    ///
    /// A walk that follows calls or selects code by name still gives its instructions, without accesses.
    fn wants_addresses(&self, summary: &AccessSummary) -> bool {
        true
    }

    /// This chunk's instructions come next. Its runs are cut into this many parts.
    #[doc(hidden)]
    fn begin_chunk(&mut self, chunk: &Chunk, parts: usize) {}

    /// Whether only this chunk's markers matter. It is a hint, as [`Self::wants_chunk`] is.
    #[doc(hidden)]
    fn skips_chunk(&self, chunk: &ChunkInfo) -> bool {
        false
    }

    /// Lets the analyzer take the next passes with [`Items::take_plain_passes`], in a loop of its own. Those that it
    /// leaves come as stretches. Each run is one part, and all that comes before instruction `end` is selected.
    #[doc(hidden)]
    fn take_passes(&mut self, items: &mut Items, end: u64, context: &ThreadContext) {}
}
