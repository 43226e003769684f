//! How a fragment's address words follow from the values that it logs.
//!
//! A recipe is a small program without branches. It works on 256 numbered slots, which hold zero, the two segment bases,
//! the logged values and the results of its operations. A thread may leave a fragment early, so values, operations and
//! words are each in the order of the instructions that need them, and any [`Prefix`] can be evaluated alone.

/// One of the numbers that a recipe works on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slot(pub u8);

impl Slot {
    /// Always 0.
    pub const ZERO: Self = Self(0);
    /// The base of FS.
    pub const FS: Self = Self(1);
    /// The base of GS.
    pub const GS: Self = Self(2);
    pub(super) const FIRST_VALUE: usize = 3;
    pub(super) const FIRST_RESULT: usize = Self::FIRST_VALUE + Recipe::MOST_VALUES;

    /// The slot of a logged value. `None` if no recipe has that many.
    pub fn of_value(index: usize) -> Option<Self> {
        (index < Recipe::MOST_VALUES).then(|| Self((Self::FIRST_VALUE + index) as u8))
    }

    /// The slot of an operation's result. `None` if no recipe has that many.
    pub fn of_result(index: usize) -> Option<Self> {
        (index < Recipe::MOST_OPERATIONS).then(|| Self((Self::FIRST_RESULT + index) as u8))
    }
}

/// `base + index * factor + constant`, which wraps at 64 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "the formula says it all")]
pub struct Sum {
    pub base: Slot,
    pub index: Slot,
    pub factor: i32,
    pub constant: u64,
}

/// `(sum << left >> right) & mask`, where the right shift keeps the sign.
///
/// This one form covers 32-bit arithmetic, extensions, shifts and masks, so evaluating it takes no branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the formula says it all")]
pub struct Operation {
    pub sum: Sum,
    pub left: u8,
    pub right: u8,
    pub mask: u64,
}

/// All that is needed to derive one fragment's words.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recipe {
    /// How many values the whole fragment logs.
    pub values: usize,
    /// Each puts its result into the next slot.
    pub operations: Vec<Operation>,
    /// The address words.
    pub words: Vec<Sum>,
}

/// How much of a recipe belongs to the first instructions of its fragment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "each counts the field of that name in the recipe")]
pub struct Prefix {
    pub values: u8,
    pub operations: u8,
    pub words: u8,
}

/// What a thread adds to addresses that name FS or GS.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "they are the registers' names")]
pub struct SegmentBases {
    pub fs: u64,
    pub gs: u64,
}

/// The numbers in all slots. A [`Slot`] cannot be out of their range.
pub(super) struct Slots(pub [u64; 256]);

impl Slots {
    pub fn new(bases: SegmentBases) -> Self {
        let mut slots = Self([0; 256]);
        slots.set_bases(bases);
        slots
    }

    pub fn set_bases(&mut self, bases: SegmentBases) {
        self.0[usize::from(Slot::FS.0)] = bases.fs;
        self.0[usize::from(Slot::GS.0)] = bases.gs;
    }

    /// Appends the words, once the values are in their slots.
    #[inline(always)]
    pub fn evaluate(&mut self, operations: &[Operation], sums: &[Sum], words: &mut Vec<u64>) {
        for (slot, operation) in (Slot::FIRST_RESULT..self.0.len()).zip(operations) {
            self.0[slot] = operation.apply_to(self.sum(&operation.sum));
        }
        words.extend(sums.iter().map(|sum| self.sum(sum)));
    }

    #[inline]
    fn sum(&self, sum: &Sum) -> u64 {
        let scaled = self.0[usize::from(sum.index.0)].wrapping_mul(i64::from(sum.factor).cast_unsigned());
        self.0[usize::from(sum.base.0)].wrapping_add(scaled).wrapping_add(sum.constant)
    }
}

impl Operation {
    /// Its result, if its sum has this value.
    #[inline]
    pub fn apply_to(&self, sum: u64) -> u64 {
        let shifted = sum.wrapping_shl(self.left.into()).cast_signed().wrapping_shr(self.right.into());
        shifted.cast_unsigned() & self.mask
    }
}

impl Recipe {
    /// The most values that a fragment may log.
    pub const MOST_VALUES: usize = 127;
    /// As many as there are slots left.
    pub const MOST_OPERATIONS: usize = 256 - Slot::FIRST_RESULT;
    /// The most words that a fragment may have.
    pub const MOST_WORDS: usize = 255;

    /// All of it as it stands. `None` if it is over a limit.
    pub fn whole(&self) -> Option<Prefix> {
        let count = |count: usize, limit: usize| (count <= limit).then_some(count as u8);
        Some(Prefix {
            values: count(self.values, Self::MOST_VALUES)?,
            operations: count(self.operations.len(), Self::MOST_OPERATIONS)?,
            words: count(self.words.len(), Self::MOST_WORDS)?,
        })
    }

    /// Drops all that follows a prefix.
    pub fn truncate(&mut self, prefix: Prefix) {
        self.values = prefix.values.into();
        self.operations.truncate(prefix.operations.into());
        self.words.truncate(prefix.words.into());
    }

    /// The words of one of its prefixes, from the values that were logged for that.
    pub fn evaluate(
        &self,
        prefix: Prefix,
        values: impl Iterator<Item = u64>,
        bases: SegmentBases,
    ) -> Vec<u64> {
        let mut slots = Slots::new(bases);
        for (slot, value) in slots.0[Slot::FIRST_VALUE..Slot::FIRST_RESULT].iter_mut().zip(values) {
            *slot = value;
        }
        let mut words = Vec::new();
        slots.evaluate(
            &self.operations[..prefix.operations.into()],
            &self.words[..prefix.words.into()],
            &mut words,
        );
        words
    }
}
