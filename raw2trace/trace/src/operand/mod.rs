//! What is static about a memory operand, and how *address words* supply the rest.
//!
//! Each time that an instruction retires, each of its memory operands has a fixed number of 64-bit words. Most have one,
//! which is the address. So a thread's words are one plain sequence, and its instructions say how to cut that up.
//!
//! This module is for ptrec's own crates, and promises no stable interface.

mod table;

pub use table::{InstructionAccesses, OperandTable, word_count};

use crate::{Access, AccessKind, Address};

/// The reason of the gap at the start of a chunk whose instructions are there, and whose addresses are not.
pub const ADDRESSES_LOST: &str = "memory addresses were lost";

/// A mask has a bit for each element, and fits in one word.
pub const MOST_ELEMENTS: u8 = 64;

/// One way in which an instruction uses memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MemoryOperand {
    /// What it does there.
    pub kind: AccessKind,
    /// The bytes of one element, which are at least 1. An operand of [`Extent::Whole`] is one element.
    pub size: u32,
    /// Which bytes it touches.
    pub extent: Extent,
}

/// Which bytes an operand touches, and the address words that say so.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Extent {
    /// One element. Its word is the address.
    Whole,
    /// Any bytes from one element to another. The two words are their addresses, in either order.
    Bounded,
    /// The turns of a `rep`. The words are the first element's address, and how far the pointer moved, as a signed number.
    Repeated,
    /// The active elements of a vector. The words are the vector's address, and a mask with a bit for each element.
    Masked {
        /// How many the vector has.
        elements: u8,
    },
    /// As many elements as are active, packed together as by `vpcompressd`. The words are those of [`Self::Masked`].
    Packed {
        /// How many the vector has.
        elements: u8,
    },
    /// The active elements of a gather or scatter. The words are the mask, and then every element's address, active or not.
    Gathered {
        /// How many the vector has.
        elements: u8,
    },
}

impl MemoryOperand {
    /// How many address words each execution has.
    #[inline]
    pub fn word_count(self) -> usize {
        match self.extent {
            Extent::Whole => 1,
            Extent::Bounded | Extent::Repeated | Extent::Masked { .. } | Extent::Packed { .. } => 2,
            Extent::Gathered { elements } => 1 + usize::from(elements),
        }
    }

    /// The accesses of one execution. A `rep` without turns has none, and so has a vector without active elements.
    ///
    /// `words` must begin with this operand's, and may have any values.
    #[inline]
    pub fn accesses(self, words: &[u64]) -> OperandAccesses<'_> {
        let active = |mask: u64, elements: u8| mask & low_bits(elements.into());
        let left = match self.extent {
            Extent::Whole | Extent::Bounded => 1,
            Extent::Repeated => u64::from(words[1] != 0),
            Extent::Masked { elements } => active(words[1], elements),
            Extent::Packed { elements } => low_bits(active(words[1], elements).count_ones()),
            Extent::Gathered { elements } => active(words[0], elements),
        };
        OperandAccesses { operand: self, words, left }
    }
}

/// A mask of the first `count` elements.
#[inline]
pub fn low_bits(count: u32) -> u64 {
    1u64.checked_shl(count).map_or(u64::MAX, |bit| bit - 1)
}

/// The iterator that [`MemoryOperand::accesses`] makes.
#[derive(Clone)]
pub struct OperandAccesses<'a> {
    operand: MemoryOperand,
    words: &'a [u64],
    /// A bit for each element that is still to come. An operand that is no vector has only bit 0.
    left: u64,
}

impl Iterator for OperandAccesses<'_> {
    type Item = Access;

    #[inline]
    fn next(&mut self) -> Option<Access> {
        if self.left == 0 {
            return None;
        }
        let MemoryOperand { kind, size: element_size, extent } = self.operand;
        let size = u64::from(element_size);
        let first = self.left.trailing_zeros();
        let address = Address(self.words[0]);
        let one = Access { kind, address, size, element_size, descending: false, inexact: false };
        let mut elements = 1;
        let access = match extent {
            Extent::Whole => one,
            Extent::Bounded => Access {
                address: Address(address.0.min(self.words[1])),
                size: address.0.abs_diff(self.words[1]).saturating_add(size),
                inexact: true,
                ..one
            },
            Extent::Repeated => {
                let moved = self.words[1].cast_signed();
                let descending = moved < 0;
                // A pointer that goes down ends one element below the last that it has touched.
                let lowest = if descending {
                    address.0.wrapping_add_signed(moved).wrapping_add(size)
                } else {
                    address.0
                };
                Access { address: Address(lowest), size: moved.unsigned_abs(), descending, ..one }
            }
            Extent::Masked { .. } | Extent::Packed { .. } => {
                elements = (self.left >> first).trailing_ones();
                let address = Address(address.0.wrapping_add(u64::from(first) * size));
                Access { address, size: u64::from(elements) * size, ..one }
            }
            Extent::Gathered { .. } => Access { address: Address(self.words[1 + first as usize]), ..one },
        };
        self.left &= !low_bits(first + elements);
        Some(access)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each access's address and size, for elements of four bytes.
    fn touched(extent: Extent, words: &[u64]) -> Vec<(u64, u64)> {
        let operand = MemoryOperand { kind: AccessKind::Read, size: 4, extent };
        assert_eq!(operand.word_count(), words.len());
        operand.accesses(words).map(|access| (access.address.0, access.size)).collect()
    }

    #[test]
    fn a_rep_is_one_access_in_either_direction() {
        assert_eq!(touched(Extent::Repeated, &[100, 12]), [(100, 12)]);
        assert_eq!(touched(Extent::Repeated, &[100, 12u64.wrapping_neg()]), [(92, 12)]);
        assert_eq!(touched(Extent::Repeated, &[100, 0]), []);
    }

    #[test]
    fn a_vector_touches_only_its_active_elements() {
        assert_eq!(
            touched(Extent::Masked { elements: 8 }, &[100, 0b1_1000_1101]),
            [(100, 4), (108, 8), (128, 4)]
        );
        assert_eq!(touched(Extent::Masked { elements: 64 }, &[100, u64::MAX]), [(100, 256)]);
        assert_eq!(touched(Extent::Packed { elements: 4 }, &[100, 0b1_1010]), [(100, 8)]);
        assert_eq!(touched(Extent::Gathered { elements: 3 }, &[0b101, 30, 20, 10]), [(30, 4), (10, 4)]);
        assert_eq!(touched(Extent::Masked { elements: 8 }, &[100, 0]), []);
    }

    #[test]
    fn bounds_come_in_either_order() {
        assert_eq!(touched(Extent::Bounded, &[100, 60]), [(60, 44)]);
        assert_eq!(touched(Extent::Bounded, &[0, u64::MAX]), [(0, u64::MAX)]);
    }
}
