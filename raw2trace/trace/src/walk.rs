//! Going through a chunk in order.

use std::ops::Range;

use crate::{Address, Chunk, Flow, Instruction, InstructionId, Marker, Run, Step};

const MOST_UNROLLED: usize = 1 << 20;

/// What [`Chunk::items`] gives.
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
    /// The run.
    pub run: &'c Run,
    /// The number of its first instruction in the thread.
    pub number: u64,
    /// How many times in a row it ran. This is 1 except for a cycle of direct jumps, where it can be billions.
    pub times: u64,
    /// Where its last instruction sent control, even if a signal or interrupt came first or the chunk ends.
    /// `None` where that is not in the trace: at a syscall without kernel code, or before a gap.
    pub next: Option<Address>,
}

/// A chunk's passes and markers.
#[derive(Clone)]
pub struct Items<'c> {
    chunk: &'c Chunk<'c>,
    pass: usize,
    number: u64,
    markers: &'c [Marker],
    exits: &'c [(u32, Option<Address>)],
    repeats: &'c [(u32, u64)],
    /// Passes before this one have no exit or repeat, and another pass follows them.
    plain_until: usize,
    marker_at: u64,
}

impl<'c> Items<'c> {
    pub(crate) fn new(chunk: &'c Chunk<'c>) -> Self {
        let Chunk { markers, exits, repeats, .. } = chunk;
        let number = chunk.info.first_instruction;
        Self { chunk, pass: 0, number, markers, exits, repeats, plain_until: 0, marker_at: 0 }
    }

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

/// What [`Chunk::entries`] gives.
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
    /// The instruction's place in the trace's table.
    pub id: InstructionId,
    /// The instruction.
    pub instruction: &'c Instruction,
    /// Whether it is a branch that was taken.
    pub taken: bool,
    /// Where it sent control, which for a taken branch is its target. See [`Pass::next`].
    pub next: Option<Address>,
}

/// A chunk's instructions and markers. `for_each` is quicker than a `for` loop.
#[derive(Clone)]
pub struct Entries<'c> {
    items: Items<'c>,
    number: u64,
    /// What is left of the current block, the id of the first of that, and how the block ends.
    block: &'c [Instruction],
    id: InstructionId,
    taken: bool,
    /// What is left of the current turn of the current pass.
    steps: &'c [Step],
    /// The current pass, with the number of turns that have not begun.
    pass: Option<Pass<'c>>,
}

impl<'c> Entries<'c> {
    pub(crate) fn new(chunk: &'c Chunk<'c>, from: u64) -> Self {
        let (items, id) = (chunk.items(), InstructionId(0));
        let mut entries = Self { items, number: 0, block: &[], id, taken: false, steps: &[], pass: None };
        while entries.items.number < from {
            match entries.items.next() {
                Some(Item::Pass(pass)) if entries.items.number > from => {
                    let turns = (from - pass.number) / pass.run.instructions;
                    entries.number = pass.number + turns * pass.run.instructions;
                    entries.pass = Some(Pass { times: pass.times - turns, ..pass });
                    while entries.number < from && entries.next().is_some() {}
                }
                Some(_) => {}
                None => break,
            }
        }
        entries
    }

    #[inline]
    fn target_of_block(&self) -> Option<Address> {
        match (self.steps.first(), &self.pass) {
            (Some(step), _) => Some(self.items.chunk.trace.block(step.block)[0].address),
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
                self.block = chunk.trace.block(step.block);
                (self.id, self.taken) = (chunk.trace.block_start(step.block), step.taken);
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
        while is_too_long
            || !self.block.is_empty()
            || !self.steps.is_empty()
            || self.pass.is_some_and(|pass| pass.times > 0)
        {
            let Some(entry) = self.next() else { return state };
            state = visit(state, entry);
        }
        // Each run's instructions in one list leave one loop's end to predict for a pass, and not one for each block.
        let (mut unrolled, mut places) = (Vec::<Executed>::new(), vec![0..0; chunk.runs.len()]);
        for item in self.items {
            let pass = match item {
                Item::Pass(pass) => pass,
                Item::Marker(marker) => {
                    state = visit(state, Entry::Marker(marker));
                    continue;
                }
            };
            if places[pass.run.id.index()].is_empty() {
                if unrolled.len() > MOST_UNROLLED {
                    unrolled.clear();
                    places.fill(0..0);
                }
                places[pass.run.id.index()] = unroll(chunk, pass.run, &mut unrolled);
            }
            let Some((last, others)) = unrolled[places[pass.run.id.index()].clone()].split_last() else {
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

/// Appends a run's instructions, numbered from 0, and gives their place.
#[cold]
fn unroll<'c>(chunk: &'c Chunk, run: &Run, unrolled: &mut Vec<Executed<'c>>) -> Range<usize> {
    let start = unrolled.len();
    for step in chunk.steps(run) {
        let (block, first) = (chunk.trace.block(step.block), chunk.trace.block_start(step.block));
        if let Some(before) = unrolled[start..].last_mut() {
            before.next = Some(block[0].address);
        }
        for (instruction, id) in block.iter().zip(first.0..) {
            let taken =
                step.taken && (id - first.0) as usize + 1 == block.len() && instruction.flow != Flow::Next;
            let (number, next) = ((unrolled.len() - start) as u64, Some(instruction.end()));
            unrolled.push(Executed { number, id: InstructionId(id), instruction, taken, next });
        }
    }
    start..unrolled.len()
}
