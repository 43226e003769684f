//! Where certain instructions first ran.
//!
//! The caller sorts instructions into classes, and gives each class a key. Once a thread has shown a key, all blocks
//! that have only known keys are of no more interest. So the search soon skips whole groups of chunks.

use anyhow::Result;
use ptrec_trace::{BlockCount, BlockId, InstructionId, ThreadId, Time, Trace};

use super::analyzer::{Analyzer, Needs};
use super::stretch::Stretch;
use crate::context::ThreadContext;
use crate::filter::TraceFilter;

/// The first time that a thread ran an instruction with this key.
#[derive(Clone, Copy)]
pub(crate) struct FirstUse {
    pub key: u32,
    pub time: Time,
    pub thread: ThreadId,
    pub number: u64,
    pub instruction: InstructionId,
}

struct FirstUseSearch<'a> {
    trace: &'a Trace,
    keys: &'a [Option<u32>],
    /// By key.
    seen: Vec<bool>,
    /// The blocks known to hold nothing new.
    is_exhausted: Vec<bool>,
    found: Vec<FirstUse>,
}

impl FirstUseSearch<'_> {
    fn has_new_key(&self, block: BlockId) -> bool {
        let keys = &self.keys[self.trace.block_start(block).index()..][..self.trace.block(block).len()];
        !self.is_exhausted[block.index()] && keys.iter().flatten().any(|&key| !self.seen[key as usize])
    }
}

impl Analyzer for FirstUseSearch<'_> {
    fn instructions(&mut self, stretch: &Stretch, context: &ThreadContext) -> Result<()> {
        let mut has_new_key = false;
        for step in stretch.steps() {
            if !self.is_exhausted[step.block.index()] {
                self.is_exhausted[step.block.index()] = !self.has_new_key(step.block);
                has_new_key |= !self.is_exhausted[step.block.index()];
            }
        }
        if !has_new_key {
            return Ok(());
        }
        // Further turns of a cycle only repeat the first.
        for retired in stretch.instructions().take(stretch.length as usize) {
            if let Some(key) = self.keys[retired.id.index()]
                && !self.seen[key as usize]
            {
                self.seen[key as usize] = true;
                self.found.push(FirstUse {
                    key,
                    time: context.time,
                    thread: context.thread.id,
                    number: retired.number,
                    instruction: retired.id,
                });
            }
        }
        Ok(())
    }

    fn wants_chunk(&self, mut counts_of_group: impl Iterator<Item = BlockCount>) -> bool {
        self.found.len() < self.seen.len() && counts_of_group.any(|count| self.has_new_key(count.block))
    }
}

/// For each thread and key, the first use. `keys` has an entry below `key_count`, or none, for each instruction.
pub(crate) fn first_uses(
    filter: &TraceFilter,
    keys: &[Option<u32>],
    key_count: usize,
) -> Result<Vec<FirstUse>> {
    let trace = filter.trace;
    let begin = |_| {
        let is_exhausted = vec![false; trace.block_count()];
        Ok(FirstUseSearch { trace, keys, seen: vec![false; key_count], is_exhausted, found: Vec::new() })
    };
    let mut found = Vec::new();
    super::in_parallel(filter, Needs::Threads, begin, |search| {
        found.extend(search.found);
        Ok(())
    })?;
    Ok(found)
}
