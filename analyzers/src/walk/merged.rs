//! The quick way through passes, for a walk with a stack whose analyzer does not look at the code.
//!
//! Most passes stay in one function and leave the stack alone. Each run therefore has a key for the function that it
//! lies in, and one for the function in which it leaves control. While these agree, a pass costs one comparison. All
//! instructions from one change of the function or the stack to the next reach the analyzer as one stretch.

use std::ops::Range;

use anyhow::Result;
use ptrec_trace::{Items, Pass};

use super::analyzer::{Analyzer, Needs};
use super::moves::{self, Move};
use super::prepared::{PreparedChunk, RunPart};
use super::stretch::Stretch;
use super::walker::Walker;
use super::words::Addresses;
use crate::selectors::Space;
use crate::stack::{CodeSpan, Stack, StackChange, UsualChange};

/// A batch of so many moves fits the CPU's first cache.
const MOVES_IN_BATCH: usize = 256;

/// Parts with equal keys can be merged, unless a call or a return lies between them.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Key(u32);

impl Key {
    /// These two match nothing, not even each other.
    const SEVERAL_PARTS: Self = Self(u32::MAX);
    const CHANGES_STACK: Self = Self(u32::MAX - 1);

    fn of(part: &RunPart) -> Self {
        Self((part.span.function.index() as u32) << 1 | u32::from(part.is_in_space))
    }
}

/// What the loop over passes needs to know of a run.
pub(super) struct RunKeys {
    whole: Key,
    entry: Key,
    exit: Key,
    /// The indexes of its parts in the chunk.
    first_part: u32,
    last_part: u32,
}

impl RunKeys {
    /// `parts` are the run's. There is at least one.
    pub fn new(parts: &[RunPart]) -> Self {
        let (first, last) = (&parts[0], &parts[parts.len() - 1]);
        Self {
            whole: if parts.len() == 1 { Key::of(first) } else { Key::SEVERAL_PARTS },
            entry: Key::of(first),
            exit: if last.span.exit.changes_stack() { Key::CHANGES_STACK } else { Key::of(last) },
            first_part: first.index,
            last_part: last.index,
        }
    }
}

/// Takes passes that end no later than `end`, after one through the run `latest`, and gives the run of the last.
///
/// Wherever the function or the stack may change, `cross` gets the parts before and after, and the number of the next
/// instruction. Once it has returned false, no further pass with such a place is taken.
#[inline(always)]
fn take_passes<'p>(
    prepared: &'p PreparedChunk,
    items: &mut Items,
    end: u64,
    mut latest: &'p RunKeys,
    mut cross: impl FnMut(&RunPart, &RunPart, u64) -> bool,
) -> &'p RunKeys {
    let (parts, keys) = (prepared.all_parts(), &prepared.keys[..]);
    let mut goes_on = true;
    items.take_plain_passes(end, |run, mut number| {
        let run = &keys[run.index()];
        if run.whole != latest.exit {
            if !goes_on {
                return false;
            }
            let mut previous = &parts[latest.last_part as usize];
            let mut following = &parts[run.first_part as usize..run.last_part as usize + 1];
            if run.entry == latest.exit
                && let Some(first) = following.split_off_first()
            {
                previous = first;
                number += first.span.length;
            }
            for part in following {
                goes_on = cross(previous, part, number);
                previous = part;
                number += part.span.length;
            }
        }
        latest = run;
        true
    });
    latest
}

/// Lists the moves of about one batch. The rest is as in [`take_passes`].
#[inline(never)]
fn list_moves<'p>(
    prepared: &'p PreparedChunk,
    items: &mut Items,
    end: u64,
    latest: &'p RunKeys,
    stack: &mut Stack,
    moves: &mut Vec<Move>,
) -> &'p RunKeys {
    moves.clear();
    take_passes(prepared, items, end, latest, |from, to, number| {
        moves::follow(stack, &from.span, &to.span, number, moves);
        moves.len() < MOVES_IN_BATCH
    })
}

impl<A: Analyzer> Walker<'_, '_, A> {
    /// Walks the passes that follow `walked`, up to the next marker or edge of the window.
    #[inline(never)]
    pub(super) fn merge_passes(&mut self, prepared: &PreparedChunk, items: &mut Items, walked: Pass) {
        // Where the instructions begin that the analyzer has not been given.
        let mut start = walked.number + walked.run.instructions;
        let is_in_window = start >= self.window.start;
        let end = if is_in_window { self.window.end } else { self.window.start };
        let selects = is_in_window && self.context_is_selected && self.needs != Needs::Markers;
        if start >= end {
            return;
        }
        let mut latest = &prepared.keys[walked.run.id.index()];
        let selects_all = selects && self.filter.code.named.is_none() && self.filter.code.space == Space::All;
        if self.dispatcher.analyzer.wants_moves() && selects_all {
            while let Some(stack) = &mut self.state.context.stack {
                latest = list_moves(prepared, items, end, latest, stack, &mut self.moves);
                let Some(last) = self.moves.last() else { break };
                self.dispatcher.analyzer.moves(start, &self.moves, &self.state.context);
                start = last.number;
            }
        } else {
            latest = take_passes(prepared, items, end, latest, |from, to, number| {
                if selects {
                    self.give(from, start..number);
                }
                self.follow(&from.span, &to.span, number);
                start = number;
                true
            });
        }
        let reached = items.number();
        let last = &prepared.all_parts()[latest.last_part as usize];
        if self.selects(last) && is_in_window {
            self.give(last, start..reached);
        }
        if let Some(stack) = &mut self.state.context.stack {
            stack.leave_by(last.span.exit);
        }
        self.reached = reached;
    }

    #[inline(always)]
    fn follow(&mut self, from: &CodeSpan, to: &CodeSpan, number: u64) {
        let Some(stack) = &mut self.state.context.stack else { return };
        let Some(change) = stack.follow_usual(&from.exit, to) else {
            return stack.follow(from.exit, to, &mut |change| self.dispatcher.stack_changed(change, number));
        };
        if change != UsualChange::Call {
            self.dispatcher.stack_changed(StackChange::Return(from.function), number);
        }
        if change != UsualChange::Return {
            self.dispatcher.stack_changed(StackChange::Call(to.function), number);
        }
    }

    /// Gives the analyzer these instructions of the part's function, if the code filter accepts them.
    #[inline(always)]
    fn give(&mut self, part: &RunPart, numbers: Range<u64>) {
        if numbers.is_empty() || !part.is_in_space || self.dispatcher.lacks_named_frames() {
            return;
        }
        let stretch = Stretch {
            trace: self.filter.trace,
            number: numbers.start,
            length: numbers.end - numbers.start,
            times: 1,
            steps: &[],
            skip: 0,
            exit: None,
            function: part.span.function,
            part: None,
            addresses: Addresses::Unread,
            words: &[],
        };
        let outcome: Result<()> = self.dispatcher.analyzer.instructions(&stretch, &self.state.context);
        self.dispatcher.keep_error(outcome);
    }
}
