//! Runs analyzers over a selection.

mod counts;
mod first_use;
mod listing;
mod place;
mod plan;
mod recorder;
mod stretch;
mod syscalls;
mod walker;

use anyhow::Result;
use ptrec_cli::progress_bar;
use ptrec_trace::{BlockCount, ChunkInfo, Marker, Thread};
use rayon::prelude::*;

pub use counts::Counts;
pub(crate) use first_use::FirstUse;
pub(crate) use listing::{Order, Sink};
pub use place::Place;
pub(crate) use recorder::RecorderShare;
pub use stretch::{Retired, Stretch};
pub(crate) use syscalls::{CallSink, MadeCall, SyscallFollower};
use walker::Walker;

use crate::{Selection, StackChange};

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
    /// `--callees` is given. Ask [`Selection::has_function`].
    Stack,
}

/// Something that is told what ran. An error from any method ends the analysis.
#[allow(unused_variables, reason = "the defaults ignore their arguments")]
pub trait Analyzer {
    /// Selected instructions ran.
    fn instructions(&mut self, stretch: &Stretch, place: &Place) -> Result<()> {
        Ok(())
    }

    /// A selected marker came. It is selected with the instruction before it, and a gap with its window alone.
    fn marker(&mut self, marker: &Marker, place: &Place) -> Result<()> {
        Ok(())
    }

    /// A marker came that is not selected, and is no [crossing](Place::is_crossing).
    fn unselected_marker(&mut self, marker: &Marker) {}

    /// The stack changed just before instruction `number`, whether or not that is selected.
    fn stack_changed(&mut self, change: StackChange, number: u64) -> Result<()> {
        Ok(())
    }

    /// Whether a chunk's instructions may matter, given the counts of its group. If not, only its markers come.
    fn wants_chunk(&self, counts_of_group: impl Iterator<Item = BlockCount>) -> bool {
        true
    }
}

impl<'t> Selection<'t> {
    /// Runs analyzers in parallel. `begin` makes one for each thread or chunk, and `finish` gets them in order.
    pub fn analyze<A: Analyzer + Send>(
        &self,
        needs: Needs,
        begin: impl Fn(&'t Thread) -> Result<A> + Sync,
        mut finish: impl FnMut(A) -> Result<()>,
    ) -> Result<()> {
        if needs == Needs::Stack {
            self.functions()?;
        }
        // Whether a marker is selected depends on the code before it, which may be in another chunk.
        let by_chunk = needs == Needs::Chunks && self.code.is_none();
        let mut jobs = Vec::new();
        for thread in self.threads() {
            let chunks = self.chunks_to_walk(thread, needs);
            jobs.extend(chunks.chunks(if by_chunk { 1 } else { usize::MAX }).map(|chunks| (thread, chunks)));
        }
        let progress = self.progress("Reading", needs);
        let run = |&(thread, chunks): &(&'t Thread, &'t [ChunkInfo])| {
            let mut analyzer = begin(thread)?;
            Walker::new(self, thread, needs, &mut analyzer)?.walk(chunks, &progress)?;
            Ok(analyzer)
        };
        in_batches(&jobs, run, &mut finish)
    }

    /// Runs one analyzer over one thread, on the calling thread.
    pub fn walk(&self, thread: &'t Thread, needs: Needs, analyzer: &mut impl Analyzer) -> Result<()> {
        self.walk_with_progress(thread, needs, analyzer, &|| {})
    }

    /// A bar for walks over all threads.
    pub(crate) fn progress(&self, activity: &'static str, needs: Needs) -> impl Fn() + Sync + use<> {
        let chunks = self.threads().map(|thread| self.chunks_to_walk(thread, needs).len() as u64);
        let bar = progress_bar(activity, chunks.sum());
        move || bar.inc(1)
    }

    pub(crate) fn walk_with_progress(
        &self,
        thread: &'t Thread,
        needs: Needs,
        analyzer: &mut impl Analyzer,
        advanced: &dyn Fn(),
    ) -> Result<()> {
        Walker::new(self, thread, needs, analyzer)?.walk(self.chunks_to_walk(thread, needs), advanced)
    }

    fn chunks_to_walk(&self, thread: &Thread, needs: Needs) -> &'t [ChunkInfo] {
        let window = self.window(thread.id);
        let start = if needs == Needs::Stack || self.callees { 0 } else { window.start };
        let chunks = self.trace().chunks_from(thread.id, start);
        &chunks[..chunks.partition_point(|chunk| chunk.first_instruction <= window.end)]
    }
}

/// Maps in parallel and consumes in order, with only a few results in memory at once.
pub(crate) fn in_batches<J: Sync, R: Send>(
    jobs: &[J],
    run: impl Fn(&J) -> Result<R> + Sync,
    mut consume: impl FnMut(R) -> Result<()>,
) -> Result<()> {
    for batch in jobs.chunks(8 * rayon::current_num_threads()) {
        batch
            .par_iter()
            .with_max_len(1)
            .map(&run)
            .collect::<Result<Vec<R>>>()?
            .into_iter()
            .try_for_each(&mut consume)?;
    }
    Ok(())
}
