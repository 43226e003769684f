//! Simulates one thread, with the first level of the next few chunks under way on other cores.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use ptrec_trace::{Chunk, ChunkInfo, MarkerKind, Trace};
use rayon::ScopeFifo;

use super::branches::{ChunkBranches, Predictor};
use super::costs::Occurrence;
use super::first_level::FirstLevel;
use super::geometry::Caches;
use super::hierarchy::{FirstLevelLog, Hierarchy};
use crate::parallel::Progress;

/// The stages that run in order cannot keep more cores busy, and each chunk takes memory.
const MOST_CHUNKS_AHEAD: usize = 5;

/// What the simulations of all threads share.
pub struct Shared<'t> {
    trace: &'t Trace,
    caches: Caches,
    progress: Progress,
    /// Logs are used again, because the kernel takes longer to supply new pages than we take to fill them.
    spare_logs: Mutex<Vec<FirstLevelLog>>,
}

impl<'t> Shared<'t> {
    /// `progress` advances by one for each chunk.
    pub fn new(trace: &'t Trace, caches: Caches, progress: Progress) -> Self {
        Self { trace, caches, progress, spare_logs: Mutex::default() }
    }
}

/// If another thread has panicked, its scope passes that on.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A part of a chunk that has gone through the first level. Nearly always it is the whole chunk.
struct Part<'t> {
    chunk: Chunk<'t>,
    numbers: Range<u64>,
    branches: ChunkBranches,
    log: FirstLevelLog,
}

impl<'t> Part<'t> {
    /// It begins at instruction `start`, and ends at the next exec, at the window's end, or where its log is full.
    fn new(shared: &Shared<'t>, info: &'t ChunkInfo, start: u64, window: &Range<u64>) -> Result<Self> {
        let trace = shared.trace;
        let chunk = trace.read(info)?;
        let limit = info.range().end.min(window.end);
        let limit = execs(&chunk).find(|&position| position > start).map_or(limit, |exec| exec.min(limit));
        let mut log = lock(&shared.spare_logs).pop().unwrap_or_default();
        let end = FirstLevel::new(trace, &chunk, shared.caches, &mut log)?.run(start..limit, window.start);
        Ok(Self { branches: ChunkBranches::of(trace, &chunk), chunk, numbers: start..end, log })
    }
}

fn execs<'c>(chunk: &'c Chunk) -> impl Iterator<Item = u64> + 'c {
    let markers = chunk.markers().iter().filter(|marker| matches!(marker.kind, MarkerKind::Exec { .. }));
    markers.map(|marker| marker.position)
}

/// The making of a part. Whoever comes first does it, so nobody waits for a job that no core has begun.
struct Job<'t> {
    info: &'t ChunkInfo,
    start: u64,
    state: Mutex<JobState<'t>>,
}

enum JobState<'t> {
    Waiting,
    Done(Result<Box<Part<'t>>>),
    Taken,
}

impl<'t> Job<'t> {
    fn new(info: &'t ChunkInfo, start: u64) -> Arc<Self> {
        Arc::new(Self { info, start, state: Mutex::new(JobState::Waiting) })
    }

    fn run_ahead(&self, shared: &Shared<'t>, window: &Range<u64>) {
        if let Ok(mut state) = self.state.try_lock()
            && matches!(*state, JobState::Waiting)
        {
            *state = JobState::Done(Part::new(shared, self.info, self.start, window).map(Box::new));
        }
    }

    fn take(&self, shared: &Shared<'t>, window: &Range<u64>) -> Result<Part<'t>> {
        let state = std::mem::replace(&mut *lock(&self.state), JobState::Taken);
        match state {
            JobState::Done(part) => part.map(|part| *part),
            _ => Part::new(shared, self.info, self.start, window),
        }
    }
}

pub struct Pipeline<'p, 's, 't> {
    scope: &'p ScopeFifo<'s>,
    shared: &'s Shared<'t>,
    /// The instructions whose events may count. Those before them warm the model.
    window: Range<u64>,
    jobs: VecDeque<Arc<Job<'t>>>,
    /// Those that have no job yet.
    chunks: &'t [ChunkInfo],
    /// `None` while it is as at the start.
    model: Option<(Hierarchy, Predictor)>,
}

impl<'p, 's, 't> Pipeline<'p, 's, 't> {
    /// The chunks must be a thread's first ones, and begin before the window's end.
    pub fn new(
        scope: &'p ScopeFifo<'s>,
        shared: &'s Shared<'t>,
        chunks: &'t [ChunkInfo],
        window: Range<u64>,
    ) -> Self {
        Self { scope, shared, window, jobs: VecDeque::new(), chunks, model: None }
    }

    /// Simulates the next part, and tells `found` of its events in no particular order.
    /// Returns the number after its last instruction, or `None` if there was none left.
    pub fn advance(&mut self, found: &mut impl FnMut(Occurrence)) -> Result<Option<u64>> {
        self.begin_jobs();
        let Some(job) = self.jobs.pop_front() else { return Ok(None) };
        let shared = self.shared;
        let Part { chunk, numbers, branches, log } = job.take(shared, &self.window)?;
        if numbers.end < job.info.range().end.min(self.window.end) {
            let rest = self.begin(job.info, numbers.end);
            self.jobs.push_front(rest);
        } else {
            shared.progress.advance(1);
        }
        self.forget_at_exec(&chunk, numbers.start);
        if !numbers.is_empty() {
            let new = || (Hierarchy::new(shared.caches, shared.trace.has_accesses()), Predictor::new());
            let (hierarchy, predictor) = self.model.get_or_insert_with(new);
            hierarchy.run(&log, found);
            predictor.run(&chunk, &branches, numbers.clone(), found);
        }
        self.forget_at_exec(&chunk, numbers.end);
        lock(&shared.spare_logs).push(log);
        Ok(Some(numbers.end))
    }

    /// In a new program, the same addresses are other memory.
    fn forget_at_exec(&mut self, chunk: &Chunk, number: u64) {
        if execs(chunk).any(|position| position == number) {
            self.model = None;
        }
    }

    fn begin_jobs(&mut self) {
        while self.jobs.len() <= rayon::current_num_threads().min(MOST_CHUNKS_AHEAD)
            && let Some(info) = self.chunks.split_off_first()
        {
            let job = self.begin(info, info.first_instruction);
            self.jobs.push_back(job);
        }
    }

    fn begin(&self, info: &'t ChunkInfo, start: u64) -> Arc<Job<'t>> {
        let job = Job::new(info, start);
        // A pool of one thread may be this thread.
        if rayon::current_num_threads() > 1 {
            let (job, shared, window) = (Arc::clone(&job), self.shared, self.window.clone());
            self.scope.spawn_fifo(move |_| job.run_ahead(shared, &window));
        }
        job
    }
}
