//! How often each instruction ran, for questions that need no order.
//!
//! A trace stores, for each group of a thread's chunks, how often each block ran. Reading those is far quicker than a
//! walk, so they are used for every group that is selected as a whole. Only the chunks of the other groups are walked:
//! those that a window cuts, or in which the context filter may change its answer. `--space`, `--module` and
//! `--function` depend on the instruction alone, so they apply to the sums afterwards. `--callees` depends on the
//! stack, and needs a walk through every thread.
//!
//! Stored counts come from a file, so sums saturate.

use std::ops::Range;

use anyhow::Result;
use ptrec_trace::{ChunkInfo, Flow, Group, InstructionId, Thread, ThreadId};
use rustc_hash::FxHashMap;

use super::analyzer::{Analyzer, Needs};
use super::stretch::Stretch;
use super::words::WordBuffers;
use crate::code::Functions;
use crate::context::ThreadContext;
use crate::filter::TraceFilter;
use crate::parallel::{Progress, in_batches};

/// How often each of a trace's instructions ran in a selection.
pub struct Counts {
    /// By [`InstructionId`].
    executed: Vec<u64>,
    taken: Vec<u64>,
    by_thread: Vec<ThreadCount>,
}

/// One thread's selected instructions.
#[derive(Clone, Copy, Default)]
pub(crate) struct ThreadCount {
    pub user: u64,
    pub kernel: u64,
}

/// How often some code ran, and how often it ended in a taken branch.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct BranchCount {
    pub executed: u64,
    pub taken: u64,
}

impl Counts {
    /// Each instruction that ran, and how often.
    pub fn executed(&self) -> impl Iterator<Item = (InstructionId, u64)> {
        (0..).map(InstructionId).zip(self.executed.iter().copied()).filter(|(_, count)| *count > 0)
    }

    /// How often an instruction was a taken branch.
    ///
    /// # Panics
    ///
    /// May panic if the id is another trace's.
    pub fn taken(&self, instruction: InstructionId) -> u64 {
        self.taken[instruction.index()]
    }

    /// How many instructions ran in all.
    pub fn total(&self) -> u64 {
        self.by_thread
            .iter()
            .fold(0, |sum, thread| sum.saturating_add(thread.user).saturating_add(thread.kernel))
    }

    pub(crate) fn of_thread(&self, thread: ThreadId) -> ThreadCount {
        self.by_thread[thread.index()]
    }

    /// Sums the counts into a table of this length, at the index that `index_of` gives for each instruction.
    pub(crate) fn sums(&self, length: usize, index_of: impl Fn(InstructionId) -> usize) -> Vec<u64> {
        let mut sums = vec![0; length];
        for (id, count) in self.executed() {
            sums[index_of(id)] += count;
        }
        sums
    }

    pub(crate) fn of<'t>(filter: &TraceFilter<'t>) -> Result<Self> {
        let trace = filter.trace;
        let mut counts = Self {
            executed: vec![0; trace.instructions().len()],
            taken: vec![0; trace.instructions().len()],
            by_thread: vec![ThreadCount::default(); trace.threads().len()],
        };
        // With `--callees`, the walk has chosen by name already.
        let chooses_by_name = filter.code.named.is_some() && !filter.code.callees;
        let functions = chooses_by_name.then(|| filter.functions()).transpose()?;
        let run = |job: &Job<'t>| Ok((job.thread.id, job.count(filter)?));
        in_batches(&jobs(filter), run, |(thread, slices)| {
            for (ids, count) in slices {
                counts.add(filter, functions, thread, ids, count);
            }
            Ok(())
        })?;
        Ok(counts)
    }

    /// Adds consecutive instructions of one block. With `functions`, it leaves out those that are not named.
    fn add(
        &mut self,
        filter: &TraceFilter,
        functions: Option<&Functions>,
        thread: ThreadId,
        ids: Range<u32>,
        count: BranchCount,
    ) {
        let address = filter.trace.instruction(InstructionId(ids.start)).address;
        if !filter.code.has_address(address) {
            return;
        }
        let of_thread = &mut self.by_thread[thread.index()];
        let total = if address.is_kernel() { &mut of_thread.kernel } else { &mut of_thread.user };
        let last = InstructionId(ids.end - 1);
        let is_named = |id: &InstructionId| functions.is_none_or(|all| filter.code.has_function(all.of(*id)));
        for id in ids.map(InstructionId).filter(is_named) {
            *total = total.saturating_add(count.executed);
            self.executed[id.index()] = self.executed[id.index()].saturating_add(count.executed);
            if id == last && filter.trace.instruction(id).flow != Flow::Next {
                self.taken[id.index()] = self.taken[id.index()].saturating_add(count.taken);
            }
        }
    }
}

/// Counts blocks, and the parts of blocks that the selection cuts, by the ids of their instructions.
#[derive(Default)]
struct SliceCounter(FxHashMap<Range<u32>, BranchCount>);

impl Analyzer for SliceCounter {
    fn instructions(&mut self, stretch: &Stretch, _: &ThreadContext) -> Result<()> {
        for slice in stretch.slices() {
            let count = self.0.entry(slice.ids).or_default();
            count.executed += stretch.times();
            count.taken += if slice.taken { stretch.times() } else { 0 };
        }
        Ok(())
    }
}

struct Job<'t> {
    thread: &'t Thread,
    method: Method<'t>,
}

enum Method<'t> {
    ReadStored(&'t Group),
    Walk(&'t [ChunkInfo]),
}

fn jobs<'t>(filter: &TraceFilter<'t>) -> Vec<Job<'t>> {
    let trace = filter.trace;
    if filter.code.callees {
        let job = |thread| Job { thread, method: Method::Walk(super::chunks(filter, thread, Needs::Stack)) };
        return filter.threads().map(job).collect();
    }
    let mut jobs = Vec::new();
    for group in trace.groups() {
        let thread = &trace.threads()[group.thread.index()];
        let window = filter.windows.of(group.thread);
        let chunks = &trace.chunks()[group.chunks.clone()];
        let is_inside =
            |chunk: &ChunkInfo| window.start <= chunk.range().start && chunk.range().end <= window.end;
        let overlaps =
            |chunk: &&ChunkInfo| window.start < chunk.range().end && chunk.range().start < window.end;
        if filter.context.accepts_all_of(thread.id) && chunks.iter().all(is_inside) {
            jobs.push(Job { thread, method: Method::ReadStored(group) });
            continue;
        }
        for chunk in chunks.iter().filter(overlaps) {
            jobs.push(Job { thread, method: Method::Walk(std::slice::from_ref(chunk)) });
        }
    }
    jobs
}

impl<'t> Job<'t> {
    fn count(&self, filter: &TraceFilter<'t>) -> Result<Vec<(Range<u32>, BranchCount)>> {
        let trace = filter.trace;
        match self.method {
            Method::ReadStored(group) => {
                let counts = trace.counts(group)?.into_iter().map(|stored| {
                    let start = trace.block_start(stored.block).0;
                    let ids = start..start + trace.block(stored.block).len() as u32;
                    (ids, BranchCount { executed: stored.executed, taken: stored.taken })
                });
                Ok(counts.collect())
            }
            Method::Walk(chunks) => {
                let mut counter = SliceCounter::default();
                let buffers = &WordBuffers::default();
                super::walk(
                    filter,
                    self.thread,
                    chunks,
                    Needs::Chunks,
                    &mut counter,
                    &Progress::HIDDEN,
                    buffers,
                )?;
                Ok(counter.0.into_iter().collect())
            }
        }
    }
}
