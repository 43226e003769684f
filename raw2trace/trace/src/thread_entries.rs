//! Going through one thread in order, across its chunks.
//!
//! [`Entries`](crate::Entries) borrows a chunk that its caller holds. The iterator here must hold the chunk itself, so
//! it keeps indexes into that chunk where `Entries` keeps slices. What it gives borrows only from the trace, and so
//! stays valid when the next chunk is read.

use std::collections::VecDeque;
use std::iter::FusedIterator;
use std::ops::Range;

use crate::operand::OperandTable;
use crate::walk::SavedItems;
use crate::{
    Access, Address, Chunk, ChunkInfo, Executed, Flow, Instruction, InstructionId, Item, Marker, Pass,
    Result, Run, Step, ThreadId, Trace,
};

/// One of the things that [`Trace::entries`] gives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ThreadEntry<'t> {
    /// An instruction retired.
    Instruction(Executed<'t>),
    /// Something happened between two instructions.
    Marker(Marker),
    /// The latest instruction touched memory. These come only after [`ThreadEntries::with_accesses`].
    Access(Access),
}

/// An iterator over one thread's instructions and markers. [`Trace::entries`] makes it.
#[must_use = "iterators are lazy and do nothing unless consumed"]
pub struct ThreadEntries<'t> {
    trace: &'t Trace,
    /// The number of the first instruction that is wanted.
    from: u64,
    current: Option<ChunkCursor<'t>>,
    unread: &'t [ChunkInfo],
    wants_accesses: bool,
}

impl Trace {
    /// Returns a thread's instructions and markers in order, beginning with the markers just before its instruction
    /// number `from`.
    ///
    /// Each thread numbers its instructions from 0. If `from` is [`Thread::instructions`](crate::Thread::instructions),
    /// only the markers at the thread's end remain, and past that there is nothing. A thread that is not one of this
    /// trace's has no entries.
    ///
    /// Starting anywhere costs no more than reading a chunk or two, and the iterator holds one chunk at a time. To skip
    /// far ahead, make a new one. To go through a whole trace, [`Chunk::entries`] is quicker, and chunks can be read in
    /// parallel.
    ///
    /// # Errors
    ///
    /// Where the file is damaged, the iterator gives one error, as [`Trace::read`] would, and then ends.
    pub fn entries(&self, thread: ThreadId, from: u64) -> ThreadEntries<'_> {
        let unread = self.chunks_from(thread, from);
        ThreadEntries { trace: self, from, current: None, unread, wants_accesses: false }
    }
}

impl<'t> ThreadEntries<'t> {
    /// Makes the iterator give each instruction's memory accesses after the instruction, where the trace has them.
    ///
    /// # Panics
    ///
    /// This panics if the iterator is in the middle of a thread. Call it before the first `next`.
    pub fn with_accesses(self) -> Self {
        assert!(self.current.is_none(), "the iterator has begun");
        Self { wants_accesses: true, ..self }
    }

    fn read(&self, info: &'t ChunkInfo) -> Result<ChunkCursor<'t>> {
        let mut cursor = ChunkCursor::new(self.trace.read(info)?, self.from);
        let mut words = Vec::new();
        if self.wants_accesses
            && let Some(operands) = self.trace.operands()?
            && self.trace.read_words(&cursor.chunk, &mut words)?
        {
            let used = words_before(&cursor.chunk, operands, self.from);
            cursor.accesses = Some(RestOfAccesses { operands, words, used, of_latest: VecDeque::new() });
        }
        Ok(cursor)
    }

    /// Reads chunks until one has an entry to give.
    #[cold]
    fn next_in_later_chunk(&mut self) -> Option<Result<ThreadEntry<'t>>> {
        loop {
            // The finished chunk is freed before the next one is read.
            self.current = None;
            let info = self.unread.split_off_first()?;
            let cursor = match self.read(info) {
                Ok(cursor) => cursor,
                Err(error) => {
                    // To go on would hide the missing instructions from a caller that drops errors.
                    self.unread = &[];
                    return Some(Err(error));
                }
            };
            if let Some(entry) = self.current.insert(cursor).next() {
                return Some(Ok(entry));
            }
        }
    }
}

impl<'t> Iterator for ThreadEntries<'t> {
    type Item = Result<ThreadEntry<'t>>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        match self.current.as_mut().and_then(ChunkCursor::next) {
            Some(entry) => Some(Ok(entry)),
            None => self.next_in_later_chunk(),
        }
    }
}

impl FusedIterator for ThreadEntries<'_> {}

/// A chunk, and how far the iterator has come in it.
struct ChunkCursor<'t> {
    chunk: Chunk<'t>,
    /// The items after the current pass.
    items: SavedItems,
    pass: RestOfPass,
    block: RestOfBlock<'t>,
    /// The number of the next instruction.
    number: u64,
    /// Present if they are wanted, and the chunk has them.
    accesses: Option<RestOfAccesses<'t>>,
}

/// The accesses that are still to come in a chunk.
struct RestOfAccesses<'t> {
    operands: &'t OperandTable,
    words: Vec<u64>,
    /// How many words belong to the instructions so far.
    used: usize,
    of_latest: VecDeque<Access>,
}

impl RestOfAccesses<'_> {
    fn retire(&mut self, id: InstructionId) {
        let mut words = &self.words[self.used..];
        self.of_latest.extend(self.operands.accesses(id, &mut words));
        self.used = self.words.len() - words.len();
    }
}

/// How many of a chunk's words belong to the instructions before this one.
fn words_before(chunk: &Chunk, operands: &OperandTable, number: u64) -> usize {
    let in_first = |run: &Run, mut instructions: u64| {
        let words = |step: &Step| {
            let ids = chunk.code.block_ids(step.block);
            let length = instructions.min(ids.len() as u64);
            instructions -= length;
            operands.word_count(ids.start..ids.start + length as u32)
        };
        chunk.steps(run).iter().map(words).sum::<usize>()
    };
    let in_runs: Vec<usize> = chunk.runs.iter().map(|run| in_first(run, run.instructions)).collect();
    let mut words = 0;
    for item in chunk.items() {
        let Item::Pass(Pass { run, number: first, times, .. }) = item else { continue };
        let before = number.saturating_sub(first);
        let turns = times.min(before / run.instructions);
        words += turns as usize * in_runs[run.id.index()];
        if turns < times {
            return words + in_first(run, before % run.instructions);
        }
    }
    words
}

/// What is left of the current pass, after the current block.
#[derive(Default)]
struct RestOfPass {
    /// The indexes of its run's steps in the chunk.
    run: Range<u32>,
    /// Those of them that are left in the current turn.
    turn: Range<u32>,
    turns_not_begun: u64,
    /// Where the last turn sends control.
    next: Option<Address>,
}

/// What is left of the current block.
#[derive(Default)]
struct RestOfBlock<'t> {
    instructions: &'t [Instruction],
    /// The id of the first of those.
    id: InstructionId,
    taken: bool,
    /// Where the block's last instruction sends control.
    next: Option<Address>,
}

impl RestOfPass {
    fn new(pass: &Pass) -> Self {
        Self { run: pass.run.steps.clone(), turn: 0..0, turns_not_begun: pass.times, next: pass.next }
    }

    /// The index of the step that comes next, if the pass has one.
    #[inline]
    fn peek(&self) -> Option<u32> {
        if self.turn.is_empty() {
            (self.turns_not_begun > 0).then_some(self.run.start)
        } else {
            Some(self.turn.start)
        }
    }

    #[inline]
    fn next_block<'t>(&mut self, chunk: &Chunk<'t>) -> Option<RestOfBlock<'t>> {
        if self.turn.is_empty() {
            self.turns_not_begun = self.turns_not_begun.checked_sub(1)?;
            self.turn = self.run.clone();
        }
        let step = chunk.steps[self.turn.next()? as usize];
        let next = match self.peek() {
            Some(index) => Some(chunk.code.block(chunk.steps[index as usize].block)[0].address),
            None => self.next,
        };
        let instructions = chunk.code.block(step.block);
        Some(RestOfBlock { instructions, id: chunk.code.block_start(step.block), taken: step.taken, next })
    }
}

impl<'t> ChunkCursor<'t> {
    /// A cursor at the markers just before instruction `from`, or at the chunk's start if that is later.
    fn new(chunk: Chunk<'t>, from: u64) -> Self {
        let mut items = chunk.items();
        let (pass, number) = match items.skip_to(from) {
            Some(pass) => (RestOfPass::new(&pass), pass.number),
            None => (RestOfPass::default(), from),
        };
        let (items, block) = (items.save(), RestOfBlock::default());
        let mut cursor = Self { chunk, items, pass, block, number, accesses: None };
        // Whole turns have been skipped, so less than one turn is left to skip.
        while cursor.number < from
            && let Some(mut block) = cursor.pass.next_block(&cursor.chunk)
        {
            let skipped = (from - cursor.number).min(block.instructions.len() as u64);
            block.instructions = &block.instructions[skipped as usize..];
            block.id.0 += skipped as u32;
            cursor.number += skipped;
            cursor.block = block;
        }
        cursor
    }

    #[inline]
    fn next(&mut self) -> Option<ThreadEntry<'t>> {
        if let Some(access) = self.accesses.as_mut().and_then(|rest| rest.of_latest.pop_front()) {
            return Some(ThreadEntry::Access(access));
        }
        loop {
            if let Some(instruction) = self.block.instructions.split_off_first() {
                let is_last = self.block.instructions.is_empty();
                let executed = Executed {
                    number: self.number,
                    id: self.block.id,
                    instruction,
                    taken: is_last && self.block.taken && instruction.flow != Flow::Next,
                    next: if is_last { self.block.next } else { Some(instruction.end()) },
                };
                if let Some(accesses) = &mut self.accesses {
                    accesses.retire(executed.id);
                }
                self.number += 1;
                self.block.id.0 += 1;
                return Some(ThreadEntry::Instruction(executed));
            }
            if let Some(block) = self.pass.next_block(&self.chunk) {
                self.block = block;
                continue;
            }
            let mut items = self.items.resume(&self.chunk);
            let item = items.next()?;
            self.items = items.save();
            match item {
                Item::Marker(marker) => return Some(ThreadEntry::Marker(marker.clone())),
                Item::Pass(pass) => {
                    self.number = pass.number;
                    self.pass = RestOfPass::new(&pass);
                }
            }
        }
    }
}
