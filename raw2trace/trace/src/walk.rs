//! Going through a chunk in order.
//!
//! These loops run once for every pass or instruction of a trace, so each has a short common path. [`Items`] works out
//! in advance how far it can go before it meets a marker, an exit or a repeat, and until then only reads the next run's
//! id. [`Entries`] is built on it. Its `next` must find its way back into a block, a run and a pass at each call, which
//! its `fold` avoids.

use std::ops::Range;

use crate::{Address, Chunk, Flow, Instruction, InstructionId, Marker, Run, RunId, Step};

/// How many instructions [`Entries::fold`] keeps unrolled before it starts afresh. More would take more memory, and fewer
/// would make it unroll the same runs more often. A chunk with a longer run is not unrolled at all.
const MOST_UNROLLED: usize = 1 << 20;

impl Chunk<'_> {
    /// Returns the chunk's passes through runs, and its markers, in order.
    pub fn items(&self) -> Items<'_> {
        Items::new(self)
    }

    /// Returns the chunk's instructions and markers, in order.
    pub fn entries(&self) -> Entries<'_> {
        self.entries_from(0)
    }

    /// Like [`Self::entries`], but begins with the markers just before the thread's instruction `number`.
    pub fn entries_from(&self, number: u64) -> Entries<'_> {
        Entries::new(self, number)
    }
}

/// One of the things that [`Chunk::items`] gives.
#[derive(Clone, Copy, Debug)]
pub enum Item<'c> {
    /// Instructions ran.
    Pass(Pass<'c>),
    /// Something else happened.
    Marker(&'c Marker),
}

/// One pass through a run, or several in a row.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Pass<'c> {
    /// The run whose blocks were executed.
    pub run: &'c Run,
    /// The number of its first instruction in the thread.
    pub number: u64,
    /// How many times in a row it ran. This is 1 except for a cycle of direct jumps, where it can be billions.
    pub times: u64,
    /// Where its last instruction sent control, even if a signal or interrupt came first or the chunk ends.
    /// `None` where that is not in the trace: at a syscall without kernel code, or before a gap.
    pub next: Option<Address>,
}

/// An iterator over a chunk's passes and markers. [`Chunk::items`] makes it.
#[derive(Clone)]
pub struct Items<'c> {
    chunk: &'c Chunk<'c>,
    /// The index of the next pass.
    pass: usize,
    /// The number of the next instruction.
    number: u64,
    /// The markers that are still to come. So are the exits and repeats.
    markers: &'c [Marker],
    exits: &'c [(u32, Option<Address>)],
    repeats: &'c [(u32, u64)],
    /// Passes before this one have no exit or repeat, and another pass follows them.
    plain_until: usize,
    /// The position of the next marker.
    marker_at: u64,
}

/// How far an [`Items`] has come, in a form that does not borrow the chunk.
pub(crate) struct SavedItems {
    pass: usize,
    number: u64,
    markers_left: usize,
    exits_left: usize,
    repeats_left: usize,
    plain_until: usize,
    marker_at: u64,
}

impl SavedItems {
    /// `chunk` must be the one that the saved iterator went through.
    #[inline]
    pub fn resume<'c>(&self, chunk: &'c Chunk<'c>) -> Items<'c> {
        Items {
            chunk,
            pass: self.pass,
            number: self.number,
            markers: &chunk.markers[chunk.markers.len() - self.markers_left..],
            exits: &chunk.exits[chunk.exits.len() - self.exits_left..],
            repeats: &chunk.repeats[chunk.repeats.len() - self.repeats_left..],
            plain_until: self.plain_until,
            marker_at: self.marker_at,
        }
    }
}

impl<'c> Items<'c> {
    fn new(chunk: &'c Chunk<'c>) -> Self {
        let Chunk { markers, exits, repeats, .. } = chunk;
        let number = chunk.info.first_instruction;
        // With both limits at 0, the first item takes the slow path, which sets them.
        Self { chunk, pass: 0, number, markers, exits, repeats, plain_until: 0, marker_at: 0 }
    }

    /// The number of the next instruction.
    #[doc(hidden)]
    #[inline]
    pub fn number(&self) -> u64 {
        self.number
    }

    #[inline]
    pub(crate) fn save(&self) -> SavedItems {
        SavedItems {
            pass: self.pass,
            number: self.number,
            markers_left: self.markers.len(),
            exits_left: self.exits.len(),
            repeats_left: self.repeats.len(),
            plain_until: self.plain_until,
            marker_at: self.marker_at,
        }
    }

    /// Skips all that comes before instruction `number`, except for the markers just before it.
    ///
    /// If the instruction lies inside a pass, that pass is taken too, and is returned without the turns that end before
    /// the instruction. There may be billions of those, so they are not counted one by one.
    pub(crate) fn skip_to(&mut self, number: u64) -> Option<Pass<'c>> {
        while self.number < number {
            if let Item::Pass(pass) = self.next()?
                && self.number > number
            {
                let turns = (number - pass.number) / pass.run.instructions;
                let number = pass.number + turns * pass.run.instructions;
                return Some(Pass { number, times: pass.times - turns, ..pass });
            }
        }
        None
    }

    /// Offers `take` the next passes, each with its number, until it declines one. They have one turn each, and end
    /// before the next marker and no later than instruction `end`. It may stop sooner.
    #[doc(hidden)]
    #[inline(always)]
    pub fn take_plain_passes(&mut self, end: u64, mut take: impl FnMut(RunId, u64) -> bool) {
        let (runs, end) = (&self.chunk.runs[..], end.min(self.marker_at));
        let (mut pass, mut number) = (self.pass, self.number);
        for &run in self.chunk.passes.get(pass..self.plain_until).unwrap_or_default() {
            let after = number + runs[run.index()].instructions;
            if after > end || !take(run, number) {
                break;
            }
            (pass, number) = (pass + 1, after);
        }
        (self.pass, self.number) = (pass, number);
    }

    /// The slow path, for markers, passes with an exit or a repeat, and the last pass. It sets the fast path's limits.
    #[cold]
    fn next_special(&mut self) -> Option<Item<'c>> {
        let passes = &self.chunk.passes;
        let item = if self.pass == passes.len()
            || self.markers.first().is_some_and(|it| it.position <= self.number)
        {
            Item::Marker(self.markers.split_off_first()?)
        } else {
            let run = &self.chunk.runs[passes[self.pass].index()];
            let following = passes.get(self.pass + 1).map(|id| self.chunk.runs[id.index()].address);
            let times = take_note(&mut self.repeats, self.pass).unwrap_or(1);
            let next = take_note(&mut self.exits, self.pass).unwrap_or(following);
            let pass = Pass { run, number: self.number, times, next };
            self.pass += 1;
            self.number += times * run.instructions;
            Item::Pass(pass)
        };
        let noted = [self.exits.first().map(|it| it.0), self.repeats.first().map(|it| it.0)];
        let first_noted = noted.into_iter().flatten().min();
        self.plain_until = first_noted.map_or(passes.len().saturating_sub(1), |pass| pass as usize);
        self.marker_at = self.markers.first().map_or(u64::MAX, |marker| marker.position);
        Some(item)
    }
}

/// Takes the first of the exits or repeats, if it is about this pass.
fn take_note<T: Copy>(notes: &mut &[(u32, T)], pass: usize) -> Option<T> {
    notes.first().filter(|note| note.0 as usize == pass)?;
    notes.split_off_first().map(|note| note.1)
}

impl<'c> Iterator for Items<'c> {
    type Item = Item<'c>;

    #[inline]
    fn next(&mut self) -> Option<Item<'c>> {
        if self.pass >= self.plain_until || self.number >= self.marker_at {
            return self.next_special();
        }
        let Chunk { passes, runs, .. } = self.chunk;
        let (run, following) = (&runs[passes[self.pass].index()], &runs[passes[self.pass + 1].index()]);
        let pass = Pass { run, number: self.number, times: 1, next: Some(following.address) };
        self.pass += 1;
        self.number += run.instructions;
        Some(Item::Pass(pass))
    }
}

/// One of the things that [`Chunk::entries`] gives.
#[derive(Clone, Copy, Debug)]
pub enum Entry<'c> {
    /// An instruction retired.
    Instruction(Executed<'c>),
    /// Something else happened.
    Marker(&'c Marker),
}

/// One execution of an instruction.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Executed<'c> {
    /// Its number in the thread, from 0.
    pub number: u64,
    /// The instruction's index in [`Trace::instructions`](crate::Trace::instructions).
    pub id: InstructionId,
    /// The instruction's address, length and kind of branch.
    pub instruction: &'c Instruction,
    /// Whether it is a branch that was taken.
    pub taken: bool,
    /// Where it sent control, which for a taken branch is its target. See [`Pass::next`].
    pub next: Option<Address>,
}

/// An iterator over a chunk's instructions and markers. [`Chunk::entries`] makes it.
///
/// `for_each` and `fold` are quicker than a `for` loop.
#[derive(Clone)]
pub struct Entries<'c> {
    items: Items<'c>,
    /// The number of the next instruction.
    number: u64,
    /// What is left of the current block.
    block: &'c [Instruction],
    /// The id of the first instruction in `block`.
    id: InstructionId,
    /// Whether the current block ends in a taken branch.
    taken: bool,
    /// What is left of the current turn of the current pass.
    steps: &'c [Step],
    /// The current pass, with the number of turns that have not begun.
    pass: Option<Pass<'c>>,
}

impl<'c> Entries<'c> {
    fn new(chunk: &'c Chunk<'c>, from: u64) -> Self {
        let mut items = chunk.items();
        let pass = items.skip_to(from);
        let number = pass.map_or(from, |pass| pass.number);
        let mut entries =
            Self { items, number, block: &[], id: InstructionId(0), taken: false, steps: &[], pass };
        // Whole turns have been skipped, so less than one turn is left to skip.
        while entries.number < from && entries.next().is_some() {}
        entries
    }

    /// Where the current block's last instruction sends control.
    #[inline]
    fn target_of_block(&self) -> Option<Address> {
        match (self.steps.first(), &self.pass) {
            (Some(step), _) => Some(self.items.chunk.code.block(step.block)[0].address),
            (None, Some(pass)) if pass.times > 0 => Some(pass.run.address),
            (None, pass) => pass.as_ref()?.next,
        }
    }
}

impl<'c> Iterator for Entries<'c> {
    type Item = Entry<'c>;

    #[inline]
    fn next(&mut self) -> Option<Entry<'c>> {
        let chunk = self.items.chunk;
        loop {
            if let Some(instruction) = self.block.split_off_first() {
                let (number, id, is_last) = (self.number, self.id, self.block.is_empty());
                self.number += 1;
                self.id.0 += 1;
                let taken = is_last && self.taken && instruction.flow != Flow::Next;
                let next = if is_last { self.target_of_block() } else { Some(instruction.end()) };
                return Some(Entry::Instruction(Executed { number, id, instruction, taken, next }));
            }
            if let Some(step) = self.steps.split_off_first() {
                self.block = chunk.code.block(step.block);
                (self.id, self.taken) = (chunk.code.block_start(step.block), step.taken);
            } else if let Some(pass) = self.pass.as_mut().filter(|pass| pass.times > 0) {
                pass.times -= 1;
                self.steps = chunk.steps(pass.run);
            } else {
                match self.items.next()? {
                    Item::Marker(marker) => return Some(Entry::Marker(marker)),
                    Item::Pass(pass) => (self.number, self.pass) = (pass.number, Some(pass)),
                }
            }
        }
    }

    /// `for_each` and the like come here, and get nested loops in place of one that asks at every instruction.
    #[inline]
    fn fold<B, F: FnMut(B, Entry<'c>) -> B>(mut self, mut state: B, mut visit: F) -> B {
        let chunk = self.items.chunk;
        let is_too_long = chunk.runs.iter().any(|run| run.instructions > MOST_UNROLLED as u64);
        // The nested loops begin only between passes, so `next` finishes one that has begun.
        while is_too_long
            || !self.block.is_empty()
            || !self.steps.is_empty()
            || self.pass.is_some_and(|pass| pass.times > 0)
        {
            let Some(entry) = self.next() else { return state };
            state = visit(state, entry);
        }
        // With all of a run's instructions in one list, the CPU has one loop's end to predict for each pass, and not one
        // for each block.
        let mut unrolled = Vec::<Executed>::new();
        // Where each run is in `unrolled`. The range is empty until the run is first used.
        let mut ranges = vec![0..0; chunk.runs.len()];
        for item in self.items {
            let pass = match item {
                Item::Pass(pass) => pass,
                Item::Marker(marker) => {
                    state = visit(state, Entry::Marker(marker));
                    continue;
                }
            };
            if ranges[pass.run.id.index()].is_empty() {
                if unrolled.len() > MOST_UNROLLED {
                    unrolled.clear();
                    ranges.fill(0..0);
                }
                ranges[pass.run.id.index()] = unroll(chunk, pass.run, &mut unrolled);
            }
            let Some((last, others)) = unrolled[ranges[pass.run.id.index()].clone()].split_last() else {
                continue;
            };
            for turn in 0..pass.times {
                let first = pass.number + turn * pass.run.instructions;
                for executed in others {
                    state = visit(
                        state,
                        Entry::Instruction(Executed { number: first + executed.number, ..*executed }),
                    );
                }
                let next = if turn + 1 < pass.times { Some(pass.run.address) } else { pass.next };
                state =
                    visit(state, Entry::Instruction(Executed { number: first + last.number, next, ..*last }));
            }
        }
        state
    }
}

/// Appends a run's instructions, numbered from 0, and gives their indexes.
#[cold]
fn unroll<'c>(chunk: &'c Chunk, run: &Run, unrolled: &mut Vec<Executed<'c>>) -> Range<usize> {
    let start = unrolled.len();
    for step in chunk.steps(run) {
        let (block, first) = (chunk.code.block(step.block), chunk.code.block_start(step.block));
        if let Some(before) = unrolled[start..].last_mut() {
            before.next = Some(block[0].address);
        }
        for (instruction, id) in block.iter().zip(first.0..) {
            let is_last = (id - first.0) as usize + 1 == block.len();
            let taken = is_last && step.taken && instruction.flow != Flow::Next;
            let number = (unrolled.len() - start) as u64;
            let next = Some(instruction.end());
            unrolled.push(Executed { number, id: InstructionId(id), instruction, taken, next });
        }
    }
    start..unrolled.len()
}
