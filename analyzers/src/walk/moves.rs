//! Changes of the stack in batches, for analyzers that only add up what each call cost.
//!
//! A program may call or return every few instructions. With the stack's work in one loop and the analyzer's in
//! another, each is short and keeps its state in registers.

use crate::code::FunctionId;
use crate::stack::{CodeSpan, Stack, StackChange, Transfer, UsualChange};

/// Control goes from one function to another, or the stack changes, or both.
#[derive(Clone, Copy)]
pub struct Move {
    /// The number of the next instruction.
    pub(crate) number: u64,
    /// The function of all instructions since the move before, of which there may be none.
    pub(crate) from: FunctionId,
    pub(crate) to: FunctionId,
    /// Whether `from` leaves the stack, and whether `to` then comes onto it.
    pub(crate) leaves: bool,
    pub(crate) enters: bool,
    /// Whether that is by a call. Its first instruction is then selected.
    pub(crate) is_call: bool,
}

/// Takes the stack from one span to the next, and lists the moves.
#[inline(always)]
pub(super) fn follow(stack: &mut Stack, from: &CodeSpan, to: &CodeSpan, number: u64, moves: &mut Vec<Move>) {
    let change = stack.follow_usual(&from.exit, to);
    let leaves = matches!(change, Some(UsualChange::Return | UsualChange::Replace));
    let enters = matches!(change, Some(UsualChange::Call | UsualChange::Replace));
    moves.push(Move { number, from: from.function, to: to.function, leaves, enters, is_call: enters });
    if change.is_none() {
        follow_unusual(stack, from.exit, to, number, moves);
    }
}

#[inline(never)]
fn follow_unusual(stack: &mut Stack, transfer: Transfer, to: &CodeSpan, number: u64, moves: &mut Vec<Move>) {
    stack.follow(transfer, to, &mut |change| {
        let (function, enters, is_call) = match change {
            StackChange::Call(function) => (function, true, true),
            StackChange::Resume(function) => (function, true, false),
            StackChange::Return(function) | StackChange::Suspend(function) => (function, false, false),
        };
        moves.push(Move { number, from: function, to: function, leaves: !enters, enters, is_call });
    });
}
