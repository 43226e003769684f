//! Whether two executions of an operand touched the same memory.

use ptrec_cli::parse_size;
use ptrec_trace::Access;
use ptrec_trace::operand::{Extent, MemoryOperand};

const LARGEST: u64 = 1 << 30;
/// No vector is longer.
const VECTOR_BYTES: u64 = 64;

/// How far something lies further on in the second side than in the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shift(pub i64);

impl Shift {
    #[inline]
    pub fn between(first: u64, second: u64) -> Self {
        Self(second.wrapping_sub(first).cast_signed())
    }

    #[inline]
    pub fn applied_to(self, address: u64) -> u64 {
        address.wrapping_add_signed(self.0)
    }

    /// `alignment` is a power of two.
    pub fn keeps_alignment(self, alignment: u64) -> bool {
        self.0.cast_unsigned() & (alignment - 1) == 0
    }
}

/// The addresses of the first and the last of some consecutive bytes.
#[derive(Clone, Copy)]
pub struct Bytes {
    pub first: u64,
    last: u64,
}

impl Bytes {
    pub fn of(access: Access) -> Self {
        Self { first: access.address.0, last: access.address.0.wrapping_add(access.size).wrapping_sub(1) }
    }
}

/// The size of the aligned units, such as cache lines, within which addresses count as the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Granularity(u64);

impl Granularity {
    pub const BYTE: Self = Self(1);

    pub fn parse(text: &str) -> Result<Self, String> {
        let bytes = parse_size(text).ok().filter(|bytes| bytes.is_power_of_two() && *bytes <= LARGEST);
        bytes.map(Self).ok_or_else(|| "expected a power of two up to 1G, such as 1, 64 or 4K".to_owned())
    }

    pub fn bytes(self) -> u64 {
        self.0
    }

    /// Whether the first side's bytes, once shifted, lie in the same units as the second's.
    #[inline]
    pub fn matches(self, [first, second]: [Bytes; 2], shift: Shift) -> bool {
        (shift.applied_to(first.first) ^ second.first) | (shift.applied_to(first.last) ^ second.last) < self.0
    }

    /// Pairs the accesses of two executions, and asks `matches` about each pair. The words begin with the operand's.
    #[inline]
    pub fn are_alike(
        self,
        operand: MemoryOperand,
        words: [&[u64]; 2],
        mut matches: impl FnMut([Bytes; 2]) -> bool,
    ) -> bool {
        let [first, mut second] = words.map(|words| operand.accesses(words).map(Bytes::of));
        match operand.extent {
            // A `rep` is a loop, whose time shows its number of turns at any granularity.
            Extent::Repeated if words[0][1] != words[1][1] => false,
            // A vector then lies in one unit or two, so holes in its mask do not show.
            Extent::Masked { .. } if self.0 >= VECTOR_BYTES => {
                let join = |all: Bytes, next: Bytes| Bytes { last: next.last, ..all };
                match (first.reduce(join), second.reduce(join)) {
                    (Some(first), Some(second)) => matches([first, second]),
                    (first, second) => first.is_none() && second.is_none(),
                }
            }
            _ => {
                let mut first = first;
                first.all(|first| second.next().is_some_and(|second| matches([first, second])))
                    && second.next().is_none()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use ptrec_trace::AccessKind;

    use super::*;

    /// For elements of four bytes: whether the executions are alike to the byte, and to the cache line.
    fn alike(extent: Extent, first: &[u64], second: &[u64]) -> [bool; 2] {
        let operand = MemoryOperand { kind: AccessKind::Read, size: 4, extent };
        [Granularity::BYTE, Granularity(64)]
            .map(|it| it.are_alike(operand, [first, second], |bytes| it.matches(bytes, Shift(0))))
    }

    #[test]
    fn an_access_that_crosses_into_another_line_differs() {
        assert_eq!(alike(Extent::Whole, &[64], &[124]), [false, true]);
        assert_eq!(alike(Extent::Whole, &[64], &[125]), [false, false]);
    }

    #[test]
    fn the_turns_of_a_rep_count_at_any_granularity() {
        assert_eq!(alike(Extent::Repeated, &[64, 4], &[64, 8]), [false, false]);
        assert_eq!(alike(Extent::Repeated, &[64, 0], &[999, 0]), [true, true]);
    }

    #[test]
    fn only_active_elements_count() {
        let (masked, gathered) = (Extent::Masked { elements: 16 }, Extent::Gathered { elements: 2 });
        assert_eq!(alike(masked, &[64, 0b101], &[64, 0b111]), [false, true]);
        assert_eq!(alike(masked, &[124, 0b1], &[124, 0b11]), [false, false]);
        assert_eq!(alike(masked, &[64, 0], &[64, 1]), [false, false]);
        assert_eq!(alike(gathered, &[0b01, 64, 500], &[0b01, 64, 900]), [true, true]);
        assert_eq!(alike(gathered, &[0b01, 64, 500], &[0b11, 64, 500]), [false, false]);
    }
}
