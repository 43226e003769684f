//! Going through one thread in order, across its chunks.
//!
//! [`Entries`](crate::Entries) borrows a chunk that its caller holds. The iterator here must hold the chunk itself, so
//! it keeps indexes into that chunk where `Entries` keeps slices. What it gives borrows only from the trace, and so
//! stays valid when the next chunk is read.

use std::iter::FusedIterator;
use std::ops::Range;

use crate::walk::SavedItems;
use crate::{
    Address, Chunk, ChunkInfo, Executed, Flow, Instruction, InstructionId, Item, Marker, Pass, Result,
    ThreadId, Trace,
};

/// One of the things that [`Trace::entries`] gives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ThreadEntry<'t> {
    /// An instruction retired.
    Instruction(Executed<'t>),
    /// Something happened between two instructions.
    Marker(Marker),
}

/// An iterator over one thread's instructions and markers. [`Trace::entries`] makes it.
#[must_use = "iterators are lazy and do nothing unless consumed"]
pub struct ThreadEntries<'t> {
    trace: &'t Trace,
    /// The number of the first instruction that is wanted.
    from: u64,
    current: Option<ChunkCursor<'t>>,
    unread: &'t [ChunkInfo],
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
        ThreadEntries { trace: self, from, current: None, unread: self.chunks_from(thread, from) }
    }
}

impl<'t> ThreadEntries<'t> {
    /// Reads chunks until one has an entry to give.
    #[cold]
    fn next_in_later_chunk(&mut self) -> Option<Result<ThreadEntry<'t>>> {
        loop {
            // The finished chunk is freed before the next one is read.
            self.current = None;
            let chunk = match self.trace.read(self.unread.split_off_first()?) {
                Ok(chunk) => chunk,
                Err(error) => {
                    // To go on would hide the missing instructions from a caller that drops errors.
                    self.unread = &[];
                    return Some(Err(error));
                }
            };
            if let Some(entry) = self.current.insert(ChunkCursor::new(chunk, self.from)).next() {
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
        let mut cursor = Self { items: items.save(), chunk, pass, block: RestOfBlock::default(), number };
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
