//! A chunk's passes, with each cycle of direct jumps taken apart into its turns.
//!
//! A cycle can turn billions of times. Unless it touches memory, every turn does the same, and soon leaves the model as
//! it found it. From there on one turn stands for many.

use std::ops::{ControlFlow, Range};

use ptrec_trace::{Address, Chunk, Run};

use super::predictor::RETURN_STACK_DEPTH;

/// The caches settle after two turns, and a cycle with a call has filled the return stack after these.
const SETTLING_TURNS: u64 = RETURN_STACK_DEPTH as u64;

/// One execution of a run.
#[derive(Clone, Copy)]
pub struct Turn<'c> {
    pub run: &'c Run,
    /// The number of its first instruction.
    pub number: u64,
    /// How many turns it stands for.
    pub weight: u64,
    /// Where its last instruction sent control.
    pub next: Option<Address>,
}

pub trait TurnVisitor {
    /// Breaks to stop after this turn.
    fn visit(&mut self, turn: Turn) -> ControlFlow<()>;

    /// Whether the turns of a cycle through this run may differ.
    fn varies(&mut self, run: &Run) -> bool;

    /// These turns lie before the first one that is visited.
    fn skip(&mut self, _: &Run, _turns: u64) {}
}

/// Visits the turns that begin in `numbers`. No turn stands for others on both sides of instruction `edge`.
///
/// Returns the number at which it stopped.
#[inline(always)]
pub fn visit_turns(chunk: &Chunk, numbers: Range<u64>, edge: u64, visitor: &mut impl TurnVisitor) -> u64 {
    let (runs, passes) = (chunk.runs(), chunk.passes());
    let (mut exits, mut repeats) = (chunk.exits(), chunk.repeats());
    let (mut index, mut number) = (0, chunk.info().first_instruction);
    while index < passes.len() && number < numbers.end {
        // Nearly all passes are one turn that leads to the next pass. They get a loop that asks nothing else.
        let noted = [exits.first().map(|it| it.0), repeats.first().map(|it| it.0)];
        let special = noted.into_iter().flatten().min().map_or(passes.len() - 1, |pass| pass as usize);
        let mut run = &runs[passes[index].index()];
        if number >= numbers.start {
            for following in &passes[index + 1..=special] {
                let following = &runs[following.index()];
                let flow = visitor.visit(Turn { run, number, weight: 1, next: Some(following.address) });
                number += run.instructions;
                if flow.is_break() || number >= numbers.end {
                    return number.min(numbers.end);
                }
                run = following;
            }
            index = special;
        }
        let following = passes.get(index + 1).map(|it| runs[it.index()].address);
        let next = take_note(&mut exits, index).unwrap_or(following);
        let times = take_note(&mut repeats, index).unwrap_or(1);
        let pass = Turn { run, number, weight: times, next };
        if let ControlFlow::Break(end) = visit_pass(pass, &numbers, edge, visitor) {
            return end.min(numbers.end);
        }
        index += 1;
        number += times * run.instructions;
    }
    numbers.end
}

/// Takes the first of the exits or repeats, if it is about this pass.
fn take_note<T: Copy>(notes: &mut &[(u32, T)], pass: usize) -> Option<T> {
    notes.first().filter(|note| note.0 as usize == pass)?;
    notes.split_off_first().map(|note| note.1)
}

/// For any pass. Its weight is the number of its turns.
#[inline(never)]
fn visit_pass(
    pass: Turn,
    numbers: &Range<u64>,
    edge: u64,
    visitor: &mut impl TurnVisitor,
) -> ControlFlow<u64> {
    let Turn { run, weight: times, .. } = pass;
    let skipped = numbers.start.saturating_sub(pass.number).div_ceil(run.instructions).min(times);
    if skipped > 0 {
        visitor.skip(run, skipped);
    }
    let mut done = skipped;
    let mut number = pass.number + done * run.instructions;
    let varies = done < times && visitor.varies(run);
    while done < times && number < numbers.end {
        let limit = if number < edge { edge.min(numbers.end) } else { numbers.end };
        let alike =
            if varies || done - skipped < SETTLING_TURNS { 1 } else { (limit - number) / run.instructions };
        // The last turn leads elsewhere, and so stands alone.
        let weight = alike.min(times - done - 1).max(1);
        done += weight;
        let next = if done == times { pass.next } else { Some(run.address) };
        let flow = visitor.visit(Turn { run, number, weight, next });
        number += weight * run.instructions;
        flow.map_break(|()| number)?;
    }
    ControlFlow::Continue(())
}
