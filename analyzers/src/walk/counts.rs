//! How often each instruction ran, for questions that need no order.

use std::ops::Range;

use anyhow::Result;
use ptrec_trace::{ChunkInfo, Flow, Group, InstructionId, Thread, ThreadId};
use rustc_hash::FxHashMap;

use super::{Analyzer, Needs, Place, Stretch, Walker, in_batches};
use crate::Selection;

/// How often each of a trace's instructions ran in a selection.
pub struct Counts {
    executed: Vec<u64>,
    taken: Vec<u64>,
    /// For each thread, the user's instructions and the kernel's.
    by_thread: Vec<[u64; 2]>,
}

impl Counts {
    /// Each instruction that ran, and how often.
    pub fn executed(&self) -> impl Iterator<Item = (InstructionId, u64)> {
        (0..).map(InstructionId).zip(self.executed.iter().copied()).filter(|(_, count)| *count > 0)
    }

    /// How often an instruction was a taken branch.
    pub fn taken(&self, instruction: InstructionId) -> u64 {
        self.taken[instruction.index()]
    }

    /// How many instructions ran in all.
    pub fn total(&self) -> u64 {
        self.by_thread.iter().flatten().fold(0, |sum, count| sum.saturating_add(*count))
    }

    pub(crate) fn of_thread(&self, thread: ThreadId) -> [u64; 2] {
        self.by_thread[thread.index()]
    }
}

/// Consecutive instructions, how often they ran, and how often the last was taken.
type SliceCount = (Range<u32>, [u64; 2]);

#[derive(Default)]
struct Tally(FxHashMap<Range<u32>, [u64; 2]>);

impl Analyzer for Tally {
    fn instructions(&mut self, stretch: &Stretch, _: &Place) -> Result<()> {
        for slice in stretch.slices() {
            let [executed, taken] = self.0.entry(slice.ids).or_default();
            *executed += stretch.times();
            *taken += if slice.taken { stretch.times() } else { 0 };
        }
        Ok(())
    }
}

enum Job<'t> {
    Read(&'t Group),
    Walk(&'t [ChunkInfo]),
}

impl<'t> Selection<'t> {
    /// Reads the stored counts, and walks only the chunks that the selection cuts.
    pub fn counts(&self) -> Result<Counts> {
        let trace = self.trace();
        let zeros = vec![0; trace.instructions().len()];
        let mut counts =
            Counts { executed: zeros.clone(), taken: zeros, by_thread: vec![[0; 2]; trace.threads().len()] };
        let filter = self.code.as_ref().filter(|_| !self.callees).map(|_| self.functions()).transpose()?;
        let add = |(thread, tally): (ThreadId, Vec<SliceCount>)| {
            for (ids, [executed, taken]) in tally {
                let (last, address) = (ids.end - 1, trace.instruction(InstructionId(ids.start)).address);
                let is_named =
                    |&id: &u32| filter.is_none_or(|all| self.has_function(all.of(InstructionId(id))));
                for id in ids.filter(|id| self.has_address(address) && is_named(id)) {
                    let total = &mut counts.by_thread[thread.index()][usize::from(address.is_kernel())];
                    *total = total.saturating_add(executed);
                    counts.executed[id as usize] = counts.executed[id as usize].saturating_add(executed);
                    if id == last && trace.instruction(InstructionId(id)).flow != Flow::Next {
                        counts.taken[id as usize] = counts.taken[id as usize].saturating_add(taken);
                    }
                }
            }
            Ok(())
        };
        in_batches(&self.counting_jobs(), |(thread, job)| Ok((thread.id, self.count(thread, job)?)), add)?;
        Ok(counts)
    }

    fn counting_jobs(&self) -> Vec<(&'t Thread, Job<'t>)> {
        let trace = self.trace();
        if self.callees {
            return self.threads().map(|it| (it, Job::Walk(self.chunks_to_walk(it, Needs::Stack)))).collect();
        }
        let mut jobs = Vec::new();
        for group in trace.groups() {
            let (thread, window) = (&trace.threads()[group.thread.index()], self.window(group.thread));
            let chunks = &trace.chunks()[group.chunks.clone()];
            let is_inside =
                |chunk: &ChunkInfo| window.start <= chunk.range().start && chunk.range().end <= window.end;
            let overlaps =
                |chunk: &ChunkInfo| window.start < chunk.range().end && chunk.range().start < window.end;
            if self.context.accepts_all_of(thread.id) && chunks.iter().all(is_inside) {
                jobs.push((thread, Job::Read(group)));
            } else {
                jobs.extend(
                    chunks
                        .chunks(1)
                        .filter(|chunk| overlaps(&chunk[0]))
                        .map(|chunk| (thread, Job::Walk(chunk))),
                );
            }
        }
        jobs
    }

    fn count(&self, thread: &'t Thread, job: &Job<'t>) -> Result<Vec<SliceCount>> {
        let trace = self.trace();
        match *job {
            Job::Read(group) => {
                let counts = trace.counts(group)?.into_iter().map(|count| {
                    let start = trace.block_start(count.block).0;
                    (start..start + trace.block(count.block).len() as u32, [count.executed, count.taken])
                });
                Ok(counts.collect())
            }
            Job::Walk(chunks) => {
                let mut tally = Tally::default();
                Walker::new(self, thread, Needs::Chunks, &mut tally)?.walk(chunks, || {})?;
                Ok(tally.0.into_iter().collect())
            }
        }
    }
}
