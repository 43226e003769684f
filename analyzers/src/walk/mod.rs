//! Runs analyzers over the selected part of a trace.
//!
//! This file divides the work into jobs: a thread each, or a chunk each where an analyzer allows it. `walker` takes
//! one analyzer through one job, `reading` decides how much of each chunk it needs, and `prepared` does the part which
//! can run ahead on another core. `counts`, `access_counts` and `first_use` answer questions that can skip most of a trace.

mod access_counts;
mod analyzer;
mod counts;
mod first_use;
mod prepared;
mod reading;
mod stretch;
mod walker;
mod words;

use anyhow::Result;
use ptrec_trace::{ChunkInfo, Thread};

use crate::filter::TraceFilter;
use crate::parallel::{Progress, in_batches};
pub(crate) use access_counts::AccessCounts;
pub use analyzer::{Analyzer, Needs};
pub(crate) use counts::BranchCount;
pub use counts::Counts;
pub(crate) use first_use::{FirstUse, first_uses};
pub use stretch::{Retired, Stretch};
use walker::Walker;
use words::WordBuffers;

/// Makes an analyzer with `begin` for each job, runs the jobs in parallel, and hands them to `finish` in order.
pub(crate) fn in_parallel<'t, A: Analyzer + Send>(
    filter: &TraceFilter<'t>,
    needs: Needs,
    begin: impl Fn(&'t Thread) -> Result<A> + Sync,
    finish: impl FnMut(A) -> Result<()>,
) -> Result<()> {
    if needs == Needs::Stack {
        // Otherwise each job that starts before the names are there would read them too.
        filter.functions()?;
    }
    // If code is chosen by name, whether a marker is selected depends on the code before it, which may be in another
    // chunk.
    let by_chunk = needs == Needs::Chunks && filter.code.named.is_none();
    let chunks_in_a_job = if by_chunk { 1 } else { usize::MAX };
    let mut jobs = Vec::new();
    for thread in filter.threads() {
        jobs.extend(chunks(filter, thread, needs).chunks(chunks_in_a_job).map(|chunks| (thread, chunks)));
    }
    let progress = progress(filter, "Reading", needs);
    let buffers = WordBuffers::default();
    let run = |&(thread, chunks): &(&'t Thread, &'t [ChunkInfo])| {
        let mut analyzer = begin(thread)?;
        Walker::new(filter, thread, needs, &mut analyzer)?.walk_with(chunks, &progress, &buffers)?;
        Ok(analyzer)
    };
    in_batches(&jobs, run, finish)
}

/// Runs one analyzer over one thread, on the calling thread. `progress` advances by one for each chunk.
pub(crate) fn one_thread<'t>(
    filter: &TraceFilter<'t>,
    thread: &'t Thread,
    needs: Needs,
    analyzer: &mut impl Analyzer,
    progress: &Progress,
) -> Result<()> {
    Walker::new(filter, thread, needs, analyzer)?.walk(chunks(filter, thread, needs), progress)
}

/// The progress of walks over all selected threads.
pub(crate) fn progress(filter: &TraceFilter, activity: &'static str, needs: Needs) -> Progress {
    let total = filter.threads().map(|thread| chunks(filter, thread, needs).len() as u64).sum();
    filter.progress(activity, total)
}

/// The chunks that a walk through a thread must read.
pub(crate) fn chunks<'t>(filter: &TraceFilter<'t>, thread: &Thread, needs: Needs) -> &'t [ChunkInfo] {
    let window = filter.windows.of(thread.id);
    // The stack at the window's start depends on all that ran before.
    let start = if needs == Needs::Stack || filter.code.callees { 0 } else { window.start };
    let chunks = filter.trace.chunks_from(thread.id, start);
    // A chunk that begins at the window's end may hold the markers of the window's last instruction.
    &chunks[..chunks.partition_point(|chunk| chunk.first_instruction <= window.end)]
}
