//! Work on all cores whose results are needed in order.

use anyhow::Result;
use rayon::prelude::*;

/// More jobs in a batch keep the cores busy while a long one finishes, and hold more results in memory.
const JOBS_PER_CORE: usize = 8;

/// Maps in parallel and consumes in order, with only a few results in memory at once.
pub(crate) fn in_batches<J: Sync, R: Send>(
    jobs: &[J],
    run: impl Fn(&J) -> Result<R> + Sync,
    mut consume: impl FnMut(R) -> Result<()>,
) -> Result<()> {
    for batch in jobs.chunks(JOBS_PER_CORE * rayon::current_num_threads()) {
        let results: Vec<R> = batch.par_iter().with_max_len(1).map(&run).collect::<Result<_>>()?;
        for result in results {
            consume(result)?;
        }
    }
    Ok(())
}

/// How far a long job has come. It is a bar on standard error if the user asked for one, and else nothing.
pub(crate) struct Progress(Option<Box<dyn Fn(u64) + Sync>>);

impl Progress {
    pub const HIDDEN: Self = Self(None);

    /// The bar shows only on a terminal, and clears itself when this is dropped.
    pub fn bar(activity: &'static str, total: u64) -> Self {
        let bar = ptrec_cli::progress_bar(activity, total);
        Self(Some(Box::new(move |steps| bar.inc(steps))))
    }

    pub fn advance(&self, steps: u64) {
        if let Some(advance) = &self.0 {
            advance(steps);
        }
    }
}
