//! Finds the pointer that each address of a call is an offset from.
//!
//! Addresses alone cannot tell another buffer from another index. In `f(&inputs[i])` with `inputs[i] = i`, the load of
//! the input and a lookup in a table move equally far from call to call, and only the second is a leak. The
//! instructions can tell, so this follows the values in registers and memory through the call, as sums of its inputs.
//!
//! An input becomes a *pointer* at the first access that is exactly that input plus a small constant. That access shows
//! how far the pointer has moved in another call. Each later address that is the pointer plus anything must have moved
//! equally far, and an address that comes from no pointer must not have moved at all. An address that depends on data
//! therefore never decides a shift, and is always checked against one.
//!
//! Calls that are compared run the same instructions, so only the first is followed.

mod effect;
mod memory;
mod state;
mod value;

use ptrec_trace::AccessKind;
use ptrec_trace::operand::Extent;
use rustc_hash::FxHashSet;

use crate::reports::diverge::code::{Code, FileId, Token};
use effect::Effect;
use state::{Location, State};
pub use value::Input;

/// Pointers are numbered in the order of their first use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PointerId(u32);

impl PointerId {
    /// For an absolute address, and for a word that is no address.
    pub const NONE: Self = Self(0);
    /// For an address that could not be traced to a pointer. It must not move either.
    pub const UNKNOWN: Self = Self(1);
    /// The module of the function itself. Its shift is that of the function's first instruction.
    pub const OWN_MODULE: Self = Self(2);

    #[inline]
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy)]
pub struct Rules<'a> {
    /// Whether only the stack, thread-local storage and modules may move.
    pub same_buffers: bool,
    /// Whether addresses that pass for the same may differ a little, so that they load different values.
    pub is_coarse: bool,
    /// Inputs that are no buffers, and must not move.
    pub pinned: &'a FxHashSet<Input>,
}

pub struct Tracker<'a> {
    code: &'a Code<'a>,
    rules: Rules<'a>,
    /// By token.
    effects: Vec<Option<Box<Effect>>>,
    state: State,
}

impl<'a> Tracker<'a> {
    /// Begins before the first instruction of a function in this file.
    pub fn new(code: &'a Code<'a>, file: FileId, rules: Rules<'a>) -> Self {
        let state = State::new(file);
        Self { code, rules, effects: (0..code.token_count()).map(|_| None).collect(), state }
    }

    /// The input that each pointer so far is, by id.
    pub fn pointers(&self) -> &[Input] {
        &self.state.pointers
    }

    /// Whether the call has replaced this pointer in memory with one that depends on data, for the next call to use.
    pub fn has_recomputed(&self, pointer: Input) -> bool {
        let stored = pointer.address().map(|address| self.state.memory.load(address, 8));
        stored.is_some_and(|value| value.sole_input().is_none() && value.as_constant().is_none())
    }

    /// Follows the call's next instructions, and appends a pointer for each of their words.
    pub fn follow(&mut self, tokens: &[Token], mut words: &[u64], pointers: &mut Vec<PointerId>) {
        for &token in tokens {
            let Some(instruction) = self.code.instruction(token) else { continue };
            let effect = self.effects[token.index()].get_or_insert_with(|| Box::new(Effect::of(instruction)));
            let (mut read, mut written) = (Location::default(), Location::default());
            let own_words = words;
            for (&operand, sum) in instruction.operands.iter().zip(&effect.addresses) {
                let address = self.state.sum(sum);
                let pointer = self.state.pointer_of(&address, operand, words, self.rules);
                match operand.extent {
                    Extent::Whole => pointers.push(pointer),
                    Extent::Bounded => pointers.extend([pointer; 2]),
                    Extent::Gathered { elements } => {
                        pointers.push(PointerId::NONE);
                        pointers.extend(std::iter::repeat_n(pointer, elements.into()));
                    }
                    _ => pointers.extend([pointer, PointerId::NONE]),
                }
                let is_fixed = address.sole_input().is_some() || address.as_constant().is_some();
                let is_certain = !self.rules.is_coarse || is_fixed;
                let location = if operand.kind == AccessKind::Write { &mut written } else { &mut read };
                *location = Location { address: words[0], size: operand.size.into(), is_certain };
                words = &words[operand.word_count()..];
            }
            if !self.state.execute(effect, read, written) && written.size > 0 {
                self.state.store_data(instruction.operands, own_words);
            }
        }
    }
}
