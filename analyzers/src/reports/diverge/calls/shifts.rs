//! How far each of the reference's pointers has moved in another call, and whether its addresses have moved with them.

use super::pointers::{Input, PointerId};
use crate::reports::diverge::code::{Code, Token};
use crate::reports::diverge::granularity::{Granularity, Shift};
use crate::reports::diverge::parting::{DifferingOperand, find_operand};

/// By pointer.
pub struct Shifts(Vec<Shift>);

impl Shifts {
    pub fn new(of_own_module: Shift) -> Self {
        let mut shifts = vec![Shift(0); PointerId::OWN_MODULE.index()];
        shifts.push(of_own_module);
        Self(shifts)
    }

    /// Checks the next words of both calls. Without `pointers`, which has one for each word, no address may move.
    pub fn first_difference(
        &mut self,
        code: &Code,
        granularity: Granularity,
        tokens: &[Token],
        words: [&[u64]; 2],
        pointers: Option<&[PointerId]>,
    ) -> Option<DifferingOperand> {
        if pointers.map_or_else(|| words[0] == words[1], |pointers| self.all_move_alike(words, pointers)) {
            return None;
        }
        // Some words differ. They may be idle, or within the granularity.
        find_operand(code, tokens, |_, operand, word| {
            // A gather's first word is its mask, and its last an address. Of any other operand the first is one.
            let own = pointers.map_or(&[][..], |pointers| &pointers[word..word + operand.word_count()]);
            let pointer = own.iter().find(|pointer| **pointer != PointerId::NONE);
            let shift = pointer.map_or(Shift(0), |pointer| self.0[pointer.index()]);
            !granularity
                .are_alike(operand, words.map(|all| &all[word..]), |bytes| granularity.matches(bytes, shift))
        })
    }

    /// It also learns the shift of each pointer that is new.
    fn all_move_alike(&mut self, words: [&[u64]; 2], pointers: &[PointerId]) -> bool {
        let mut are_alike = true;
        for ((&first, &second), pointer) in words[0].iter().zip(words[1]).zip(pointers) {
            let shift = Shift::between(first, second);
            match self.0.get(pointer.index()) {
                Some(known) => are_alike &= *known == shift,
                None => self.0.push(shift),
            }
        }
        are_alike
    }

    /// Those of the pointers that have moved.
    pub fn moved(&self, inputs: &[Input]) -> impl Iterator<Item = Input> {
        self.0.iter().zip(inputs).filter(|(shift, _)| **shift != Shift(0)).map(|(_, input)| *input)
    }
}
