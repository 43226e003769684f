//! Where certain instructions first ran.

use anyhow::Result;
use ptrec_trace::{BlockCount, BlockId, InstructionId, ThreadId, Time, Trace};

use super::{Analyzer, Needs, Place, Stretch};
use crate::Selection;

/// The first time that a thread ran an instruction with this key.
#[derive(Clone, Copy)]
pub(crate) struct FirstUse {
    pub key: u32,
    pub time: Time,
    pub thread: ThreadId,
    pub number: u64,
    pub instruction: InstructionId,
}

struct Search<'a> {
    trace: &'a Trace,
    keys: &'a [Option<u32>],
    seen: Vec<bool>,
    /// The blocks known to hold nothing new.
    is_spent: Vec<bool>,
    found: Vec<FirstUse>,
}

impl Search<'_> {
    fn has_news(&self, block: BlockId) -> bool {
        let keys = &self.keys[self.trace.block_start(block).index()..][..self.trace.block(block).len()];
        !self.is_spent[block.index()] && keys.iter().flatten().any(|&key| !self.seen[key as usize])
    }
}

impl Analyzer for Search<'_> {
    fn instructions(&mut self, stretch: &Stretch, place: &Place) -> Result<()> {
        let mut has_news = false;
        for step in stretch.steps() {
            if !self.is_spent[step.block.index()] {
                self.is_spent[step.block.index()] = !self.has_news(step.block);
                has_news |= !self.is_spent[step.block.index()];
            }
        }
        let one_turn = if has_news { stretch.length as usize } else { 0 };
        for retired in stretch.instructions().take(one_turn) {
            if let Some(key) = self.keys[retired.id.index()]
                && !std::mem::replace(&mut self.seen[key as usize], true)
            {
                let (time, thread) = (place.time, place.thread.id);
                self.found.push(FirstUse {
                    key,
                    time,
                    thread,
                    number: retired.number,
                    instruction: retired.id,
                });
            }
        }
        Ok(())
    }

    fn wants_chunk(&self, mut counts_of_group: impl Iterator<Item = BlockCount>) -> bool {
        self.found.len() < self.seen.len() && counts_of_group.any(|count| self.has_news(count.block))
    }
}

impl Selection<'_> {
    /// For each thread and key, the first use. `keys` has an entry below `key_count`, or none, for each instruction.
    pub(crate) fn first_uses(&self, keys: &[Option<u32>], key_count: usize) -> Result<Vec<FirstUse>> {
        let trace = self.trace();
        let begin = |_| {
            let is_spent = vec![false; trace.block_count()];
            Ok(Search { trace, keys, seen: vec![false; key_count], is_spent, found: Vec::new() })
        };
        let mut found = Vec::new();
        self.analyze(Needs::Threads, begin, |search| {
            found.extend(search.found);
            Ok(())
        })?;
        Ok(found)
    }
}
