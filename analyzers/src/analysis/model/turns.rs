//! A chunk's passes, with each cycle of direct jumps taken apart into its turns.
//!
//! A cycle can turn billions of times. Unless it touches memory, every turn does the same, and soon leaves the model as
//! it found it. From there on one turn stands for many.

use std::ops::{ControlFlow, Range};

use ptrec_trace::{Address, Chunk, Item, Pass, Run};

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
    for item in chunk.items() {
        let Item::Pass(pass) = item else { continue };
        let Pass { run, number, times, next, .. } = pass;
        if number >= numbers.end {
            break;
        }
        if times != 1 || number < numbers.start {
            if let ControlFlow::Break(end) = visit_cycle(pass, &numbers, edge, visitor) {
                return end.min(numbers.end);
            }
        } else if visitor.visit(Turn { run, number, weight: 1, next }).is_break() {
            return numbers.end.min(number + run.instructions);
        }
    }
    numbers.end
}

#[cold]
fn visit_cycle(
    pass: Pass,
    numbers: &Range<u64>,
    edge: u64,
    visitor: &mut impl TurnVisitor,
) -> ControlFlow<u64> {
    let Pass { run, times, .. } = pass;
    let skipped = numbers.start.saturating_sub(pass.number).div_ceil(run.instructions).min(times);
    visitor.skip(run, skipped);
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
