//! What is known about a 64-bit value: which of the call's inputs it is a sum of.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use crate::reports::diverge::code::FileId;

/// A value that a call finds and does not compute. It may be a pointer, or anything else.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Input {
    #[default]
    None,
    /// A general register at the call's start, by its number.
    Register(u8),
    /// The base of FS or GS.
    Segment(u8),
    /// Where a file was loaded.
    Module(FileId),
    /// Eight bytes of memory that the call has not written, by the two halves of their address.
    Memory(u32, u16),
    /// The result of the call's Nth syscall.
    Syscall(u32),
}

impl Input {
    pub const STACK: Self = Self::Register(4);

    /// One input that stands for all that a report calls alike.
    pub fn without_details(self) -> Self {
        match self {
            Self::Memory(..) => Self::Memory(0, 0),
            Self::Syscall(_) => Self::Syscall(0),
            other => other,
        }
    }

    pub fn address(self) -> Option<u64> {
        let Self::Memory(lower, upper) = self else { return None };
        Some((u64::from(upper) << 32) | u64::from(lower))
    }

    /// `None` for an address of more than 48 bits, which a program gets only by asking for it.
    pub fn at(address: u64) -> Option<Self> {
        Some(Self::Memory(address as u32, u16::try_from(address >> 32).ok()?))
    }
}

/// Stands for what rounding to an alignment has added to a value. It is a hash, and the default means nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rounding(u32);

/// `added[0] + added[1] - subtracted + constant + rounding`, and unless it is exact, plus something that depends on data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Value {
    /// The second is in use only if the first is.
    pub added: [Input; 2],
    pub subtracted: Input,
    pub constant: u64,
    pub rounding: Rounding,
    pub is_exact: bool,
}

impl Value {
    /// Anything at all.
    pub const DATA: Self = Self { is_exact: false, ..Self::constant(0) };

    pub const fn constant(constant: u64) -> Self {
        let rounding = Rounding(0);
        Self { added: [Input::None; 2], subtracted: Input::None, constant, rounding, is_exact: true }
    }

    pub const fn input(input: Input) -> Self {
        Self { added: [input, Input::None], ..Self::constant(0) }
    }

    #[inline]
    pub fn has_inputs(&self) -> bool {
        self.added[0] != Input::None || self.subtracted != Input::None
    }

    #[inline]
    pub fn as_constant(&self) -> Option<u64> {
        (self.is_exact && !self.has_inputs() && self.rounding == Rounding::default()).then_some(self.constant)
    }

    /// The input, if this is exactly that and a constant, perhaps rounded.
    #[inline]
    pub fn sole_input(&self) -> Option<Input> {
        let is_sole = self.is_exact && self.added[1] == Input::None && self.subtracted == Input::None;
        Some(self.added[0]).filter(|input| is_sole && *input != Input::None)
    }

    /// The segment, if this is a library's thread-local variable, whose offset is loaded from the GOT. A table in the
    /// program's own has a negative constant.
    #[inline]
    pub fn thread_local_base(&self) -> Option<Input> {
        let ([base @ Input::Segment(_), Input::Memory(..)] | [Input::Memory(..), base @ Input::Segment(_)]) =
            self.added
        else {
            return None;
        };
        (self.is_exact && self.subtracted == Input::None && self.constant.cast_signed() >= 0).then_some(base)
    }

    #[inline]
    pub fn plus_data(self) -> Self {
        Self { is_exact: false, ..self }
    }

    #[inline]
    pub fn plus(self, other: Self) -> Self {
        let constant = self.constant.wrapping_add(other.constant);
        let rounding = Rounding(self.rounding.0.wrapping_add(other.rounding.0));
        let is_exact = self.is_exact && other.is_exact;
        let sum = Self { constant, rounding, is_exact, ..if self.has_inputs() { self } else { other } };
        if !self.has_inputs() || !other.has_inputs() {
            return sum;
        }
        let added = [self.added[0], self.added[1], other.added[0], other.added[1]];
        sum.with_terms(added, [self.subtracted, other.subtracted, Input::None, Input::None])
    }

    #[inline]
    pub fn minus(self, other: Self) -> Self {
        let constant = self.constant.wrapping_sub(other.constant);
        let rounding = Rounding(self.rounding.0.wrapping_sub(other.rounding.0));
        let difference = Self { constant, rounding, is_exact: self.is_exact && other.is_exact, ..self };
        if !other.has_inputs() {
            return difference;
        }
        difference.with_terms(
            [self.added[0], self.added[1], other.subtracted, Input::None],
            [self.subtracted, other.added[0], other.added[1], Input::None],
        )
    }

    /// Cancels inputs that are both added and subtracted, as in `source - destination + destination`.
    fn with_terms(mut self, mut added: [Input; 4], mut subtracted: [Input; 4]) -> Self {
        for input in subtracted.iter_mut().filter(|input| **input != Input::None) {
            if let Some(same) = added.iter_mut().find(|added| *added == input) {
                (*same, *input) = (Input::None, Input::None);
                // What rounding took off that input stays in the sum, and depends on the input.
                self.is_exact &= std::mem::take(&mut self.rounding) == Rounding::default();
            }
        }
        let [mut added, mut subtracted] =
            [added, subtracted].map(|inputs| inputs.into_iter().filter(|input| *input != Input::None));
        self.added = [(); 2].map(|()| added.next().unwrap_or_default());
        self.subtracted = subtracted.next().unwrap_or_default();
        if added.next().or(subtracted.next()).is_some() { Self::DATA } else { self }
    }

    /// After `and` with `-2^N` or `or` with `2^N - 1`, which move a pointer only a little.
    pub fn rounded(self, mask: u64) -> Self {
        if self.sole_input().is_none() {
            return self.plus_data();
        }
        Self { rounding: self.rounding_by(mask), ..self }
    }

    /// After `and` with `2^N - 1`. Some code aligns its frame by subtracting the stack pointer's low bits, which are no
    /// secret. Those of any other input may be.
    pub fn low_bits(self, mask: u64) -> Self {
        let is_stack = self.sole_input() == Some(Input::STACK);
        if is_stack { Self { rounding: self.rounding_by(mask), ..Self::constant(0) } } else { Self::DATA }
    }

    /// Two roundings that get one hash are taken to have moved equally far, which can only make calls differ.
    fn rounding_by(self, mask: u64) -> Rounding {
        Rounding(FxBuildHasher.hash_one((self.added[0], self.rounding, self.constant, mask)) as u32 | 1)
    }

    /// One of two values, chosen by data, as by `cmov`.
    pub fn or_else(self, other: Self) -> Self {
        if self == other {
            self
        } else if (self.added, self.subtracted, self.rounding)
            == (other.added, other.subtracted, other.rounding)
        {
            self.plus_data()
        } else {
            Self::DATA
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOURCE: Value = Value::input(Input::Register(6));
    const TARGET: Value = Value::input(Input::Register(7));

    #[test]
    fn a_difference_of_pointers_cancels() {
        let next = TARGET.plus(Value::constant(8));
        assert_eq!(SOURCE.minus(TARGET).plus(next), SOURCE.plus(Value::constant(8)));
        assert_eq!(next.minus(TARGET).as_constant(), Some(8));
    }

    #[test]
    fn the_low_bits_of_an_input_are_data() {
        let rounded = TARGET.rounded(!63);
        assert_eq!(rounded.sole_input(), Some(Input::Register(7)));
        for offset in [TARGET.minus(rounded), rounded.minus(TARGET)] {
            assert_eq!(SOURCE.plus(offset), SOURCE.plus_data());
        }
        assert_eq!(SOURCE.minus(TARGET).plus(rounded), SOURCE.plus_data());
    }

    #[test]
    fn the_stack_can_be_aligned_by_its_own_low_bits_and_restored() {
        let stack = Value::input(Input::STACK);
        let size = stack.low_bits(31).plus(Value::constant(0x740));
        assert_eq!(stack.minus(size).sole_input(), Some(Input::STACK));
        assert_ne!(stack.minus(size).rounding, stack.rounding);
        assert_eq!(stack.minus(size).plus(size), stack);
        assert_eq!(TARGET.low_bits(31), Value::DATA);
    }

    #[test]
    fn a_choice_is_never_exact() {
        assert_eq!(SOURCE.or_else(TARGET), Value::DATA);
        assert_eq!(SOURCE.or_else(SOURCE.plus(Value::constant(1))).sole_input(), None);
    }
}
