//! Finds a chunk's calls and returns that have no partner in it.
//!
//! The converter does this for every pass, so that loop is short and has no branch that depends on the program. It keeps
//! a shadow stack of return addresses. Each pass writes two slots above the top, whether or not it makes as many calls,
//! and then moves the top by its calls less its returns. Slots that the chunk has not written are empty, so a return
//! from an earlier call shows as a mismatch, and needs no test of its own.

use std::ops::Range;

use super::{CallEffect, Link, MOST_LEVELS};
use crate::stored::runs::Edge;
use crate::{Address, BlockId, Flow, ModuleId, RunId};

/// A chunk has no effect if one of its runs has more calls.
const MOST_CALLS: usize = 2;
/// How far the depth may change in the first try, whose shadow stack is quicker to set up.
const USUAL_LEVELS: usize = 1 << 10;
/// An effect may have this many calls and returns, and one more for so many passes. A longer one would save no time.
const FREE_ENTRIES: usize = 1024;
const PASSES_FOR_AN_ENTRY: usize = 32;

/// How control enters and leaves a block.
#[derive(Clone, Copy, Debug)]
pub struct BlockEnds {
    module: ModuleId,
    start: Address,
    end: Address,
    flow: Flow,
    /// Where its last instruction goes if it is a direct branch, and else its end.
    target: Address,
}

impl BlockEnds {
    /// A block at these addresses, whose last instruction has this flow and direct target.
    #[inline]
    pub fn new(module: ModuleId, addresses: Range<Address>, flow: Flow, target: Option<Address>) -> Self {
        let Range { start, end } = addresses;
        Self { module, start, end, flow, target: target.unwrap_or(end) }
    }

    fn is_call(&self) -> bool {
        matches!(self.flow, Flow::Call | Flow::IndirectCall)
    }
}

/// An address of user code with its module, in one word.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Place(u64);

impl Place {
    const EMPTY: Self = Self(0);
    const ADDRESS_BITS: u32 = 47;

    fn new(module: ModuleId, address: Address) -> Option<Self> {
        let fits = address.0 >> Self::ADDRESS_BITS == 0 && module.0 >> (64 - Self::ADDRESS_BITS) == 0;
        (fits && address.0 != 0).then(|| Self(u64::from(module.0) << Self::ADDRESS_BITS | address.0))
    }
}

/// What a pass through a run does to the shadow stack.
#[derive(Clone, Copy, Default)]
#[repr(align(32))]
struct RunEffect {
    start: Place,
    /// The return addresses of its calls.
    pushed: [Place; MOST_CALLS],
    /// Its calls less its returns.
    rise: i32,
    /// -1 if it ends in a return, and else 0.
    return_mask: i32,
}

/// A chunk's path. Edges name blocks by their index in `ids` and `blocks`.
pub(crate) struct ChunkPath<'a> {
    pub ids: &'a [BlockId],
    pub blocks: &'a [BlockEnds],
    /// The edge of each step, and where each run's steps end.
    pub edges: &'a [Edge],
    pub run_ends: &'a [u32],
    pub passes: &'a [RunId],
    pub repeats: &'a [(u32, u64)],
    /// Each pair of a pass's last edge and the next pass's run.
    pub successions: &'a [(Edge, RunId)],
}

enum Failure {
    TooDeep,
    WrongReturn,
}

/// The shadow stack after the last pass. Its levels are indexes.
struct Shadow {
    /// The passes that unmatched returns led to.
    landings: Vec<usize>,
    /// The index of the last pass that began at each level, plus 1.
    last_passes: Vec<u32>,
    lowest: usize,
    top: usize,
}

impl ChunkPath<'_> {
    /// The effect and the jumps, unless the chunk has kernel code or a call that may not return in the usual way.
    pub(super) fn effect(&self) -> Option<(CallEffect, Vec<Link>)> {
        let (&first, &last) = self.passes.first().zip(self.passes.last())?;
        let mut jumps = Vec::new();
        let runs = (0..self.run_ends.len() as u32).map(|run| self.run_effect(RunId(run), &mut jumps));
        let runs: Vec<RunEffect> = runs.collect::<Option<_>>()?;
        for &(edge, run) in self.successions.iter().filter(|it| it.0.block_index() < self.blocks.len()) {
            self.note_link(edge, self.steps(run)[0], &mut jumps)?;
        }
        for &(pass, _) in self.repeats {
            let run = self.passes[pass as usize];
            let steps = self.steps(run);
            if runs[run.index()].pushed[0] != Place::EMPTY || runs[run.index()].return_mask != 0 {
                return None;
            }
            self.note_link(steps[steps.len() - 1], steps[0], &mut jumps)?;
        }
        jumps.sort_unstable();
        jumps.dedup();

        let is_level = runs.iter().all(|run| run.pushed[0] == Place::EMPTY && run.return_mask == 0);
        let shadow = match follow(&runs, if is_level { &[] } else { self.passes }, USUAL_LEVELS) {
            Err(Failure::TooDeep) => follow(&runs, self.passes, MOST_LEVELS - MOST_CALLS),
            outcome => outcome,
        };
        let Shadow { landings, last_passes, lowest, top } = shadow.ok()?;
        let last = *self.steps(last).last()?;
        let top = top + usize::from(self.block(last).flow == Flow::Return)
            - usize::from(self.block(last).is_call());
        if landings.len() + (top - lowest) > FREE_ENTRIES + self.passes.len() / PASSES_FOR_AN_ENTRY {
            return None;
        }
        // The call that leads to a level is in the last pass that began below it.
        let call_to = |level: usize| {
            let below = (level - MOST_CALLS..level).max_by_key(|below| last_passes[*below])?;
            self.call_in((last_passes[below] as usize).checked_sub(1)?, level - below - 1)
        };
        let first_block = |run| self.id(self.steps(run)[0]);
        let effect = CallEffect {
            first: first_block(first),
            returns: landings.into_iter().map(|pass| first_block(self.passes[pass])).collect(),
            calls: (lowest + 1..=top).map(call_to).collect::<Option<_>>()?,
            last: self.id(last),
        };
        Some((effect, jumps))
    }

    fn steps(&self, run: RunId) -> &[Edge] {
        let start = run.index().checked_sub(1).map_or(0, |before| self.run_ends[before]);
        &self.edges[start as usize..self.run_ends[run.index()] as usize]
    }

    fn block(&self, edge: Edge) -> &BlockEnds {
        &self.blocks[edge.block_index()]
    }

    fn id(&self, edge: Edge) -> BlockId {
        self.ids[edge.block_index()]
    }

    fn run_effect(&self, run: RunId, jumps: &mut Vec<Link>) -> Option<RunEffect> {
        let steps = self.steps(run);
        let first = self.block(steps[0]);
        let mut effect = RunEffect { start: Place::new(first.module, first.start)?, ..RunEffect::default() };
        for (index, &edge) in steps.iter().enumerate() {
            let block = self.block(edge);
            if block.is_call() {
                *effect.pushed.get_mut(effect.rise as usize)? = Place::new(block.module, block.end)?;
                effect.rise += 1;
            }
            match steps.get(index + 1) {
                Some(_) if block.flow == Flow::Return => return None,
                Some(&next) => self.note_link(edge, next, jumps)?,
                None if block.flow == Flow::Return => {
                    (effect.rise, effect.return_mask) = (effect.rise - 1, -1)
                }
                None => {}
            }
        }
        Some(effect)
    }

    /// Notes the way from one block to the next if it is a jump. It fails at a call that is no ordinary one.
    #[inline]
    fn note_link(&self, edge: Edge, next: Edge, jumps: &mut Vec<Link>) -> Option<()> {
        let (from, to) = (self.block(edge), self.block(next));
        let expected = if edge.is_taken() { from.target } else { from.end };
        let is_listed = match from.flow {
            Flow::Call => return (to.start == from.target && to.start != from.end).then_some(()),
            Flow::IndirectCall => return (to.start != from.end).then_some(()),
            Flow::Return => false,
            Flow::IndirectJump | Flow::FarJump => true,
            Flow::Jump => to.start != from.target || to.module != from.module,
            _ => to.start != expected || to.module != from.module,
        };
        if is_listed {
            jumps.push(Link { from: self.id(edge), to: self.id(next) });
        }
        Some(())
    }

    /// The call at this index among those of a pass.
    fn call_in(&self, pass: usize, index: usize) -> Option<Link> {
        let steps = self.steps(self.passes[pass]);
        let step = (0..steps.len()).filter(|step| self.block(steps[*step]).is_call()).nth(index)?;
        let next = steps.get(step + 1).or_else(|| self.steps(*self.passes.get(pass + 1)?).first())?;
        Some(Link { from: self.id(steps[step]), to: self.id(*next) })
    }
}

/// Takes a shadow stack through the passes, with room for this many levels up and down.
fn follow(runs: &[RunEffect], passes: &[RunId], room: usize) -> Result<Shadow, Failure> {
    // A level's slot has the address to which a call from it returns.
    let mut slots = vec![Place::EMPTY; 2 * room + MOST_CALLS];
    let mut last_passes = vec![0; 2 * room];
    let mut landings = Vec::new();
    let (mut lowest, mut top, mut pass) = (room, room, 0);
    loop {
        (pass, top) = follow_matching(runs, passes, pass, top, &mut slots, &mut last_passes);
        if !(MOST_CALLS..2 * room).contains(&top) {
            return Err(Failure::TooDeep);
        }
        if pass == passes.len() {
            return Ok(Shadow { landings, last_passes, lowest, top });
        }
        if top >= lowest {
            return Err(Failure::WrongReturn);
        }
        landings.push(pass);
        lowest = top;
    }
}

/// Goes on from the pass at index `first` until there is no room, or a later pass is not where a return should lead.
/// Gives the index of that pass, and the top. It is a function of its own so that all its state stays in registers.
#[inline(never)]
fn follow_matching(
    runs: &[RunEffect],
    passes: &[RunId],
    first: usize,
    mut top: usize,
    slots: &mut [Place],
    last_passes: &mut [u32],
) -> (usize, usize) {
    let slots = &mut slots[..last_passes.len() + MOST_CALLS];
    let (mut pass, mut return_mask) = (first, 0u64);
    while pass < passes.len() && top < last_passes.len() {
        let run = &runs[passes[pass].index()];
        if (slots[top].0 ^ run.start.0) & return_mask != 0 {
            break;
        }
        pass += 1;
        slots[top..top + MOST_CALLS].copy_from_slice(&run.pushed);
        last_passes[top] = pass as u32;
        top = top.wrapping_add_signed(run.rise as isize);
        return_mask = i64::from(run.return_mask).cast_unsigned();
    }
    (pass, top)
}
