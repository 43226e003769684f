//! The sections that hold memory accesses.
//!
//! A *site* is one address word of one block, so a chunk's passes say from which site each of its words comes. A site's
//! word is predicted as its *base*, which is nothing or an earlier word, plus a constant. For most sites that is right
//! every time, and they cost nothing more. A site that varies has a *column* with one number of fixed width for each
//! time that it ran. Whatever is still wrong is put right by a *correction*. So any words can be stored with any choice
//! of predictions, and the choice decides only the size.

use ptrec_raw::stored::Stored;
use serde::{Deserialize, Serialize};

use super::v1;
use crate::error::{Parsed, require};
use crate::operand::{MemoryOperand, low_bits};
use crate::section::{MALFORMED, take_list};

/// The most address words that a chunk may have.
pub const MOST_WORDS_IN_CHUNK: usize = 1 << 24;

/// Reads the section that has the operands of each encoding.
pub(crate) fn load_operands(mut content: &[u8], encodings: usize) -> Parsed<Vec<Vec<MemoryOperand>>> {
    Ok(take_list::<Vec<v1::MemoryOperand>>(&mut content, encodings)?.load())
}

/// An index into the table of latest words, which a writer and a reader keep alike. Each site has an entry there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Site(pub u32);

impl Site {
    /// The base whose word is always 0.
    pub const NOTHING: Self = Self(0);
    /// The base that is the word just before, of whichever site.
    pub const PREVIOUS: Self = Self(1);
    /// The first real site.
    pub const FIRST: Self = Self(2);

    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// How a site's words are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Prediction {
    pub base: Site,
    /// What is added to the base, as a rule.
    pub offset: u64,
    /// The bytes of each number in its column, which it lacks if this is 0.
    pub width: u8,
    /// Those numbers count in units of 2 to this power.
    pub shift: u8,
}

impl Prediction {
    /// The bits that a column supplies.
    pub fn field(self) -> u64 {
        low_bits(8 * u32::from(self.width)) << self.shift
    }

    /// What is added to the base where the column has 0. The offset lies in the middle of what a column can reach.
    pub fn lowest(self) -> u64 {
        let field = self.field();
        self.offset.wrapping_sub(field & !(field >> 1))
    }
}

/// What a chunk's section of words begins with. Each list has an entry for each site.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Predictions {
    /// [`Site::NOTHING`], [`Site::PREVIOUS`], or else how far back the base is, counted on from those and in a circle.
    bases: Vec<u32>,
    /// Without a base, each is relative to the last such offset.
    offsets: Vec<i64>,
    /// The width, plus [`SHIFT_FACTOR`] times the shift.
    shapes: Vec<u8>,
}

const SHIFT_FACTOR: u8 = 16;
/// The largest shift that a shape has room for.
pub(crate) const LARGEST_SHIFT: u8 = 15;

impl Predictions {
    /// `predictions` are by [`Site`].
    pub fn store(predictions: &[Prediction]) -> Self {
        let predictions = &predictions[Site::FIRST.index()..];
        let count = predictions.len() as u32;
        let mut stored = Self::default();
        let mut absolute = 0;
        for (prediction, site) in predictions.iter().zip(Site::FIRST.0..) {
            let Prediction { base, mut offset, width, shift } = *prediction;
            if base == Site::NOTHING {
                offset = offset.wrapping_sub(std::mem::replace(&mut absolute, offset));
            }
            let is_real = base.0 >= Site::FIRST.0;
            stored.bases.push(if is_real { Site::FIRST.0 + (site + count - base.0) % count } else { base.0 });
            stored.offsets.push(offset.cast_signed());
            stored.shapes.push(width + SHIFT_FACTOR * shift);
        }
        stored
    }

    /// Takes the predictions of the sites before `end` off the front of a section's content, and gives them by [`Site`].
    pub fn take(content: &mut &[u8], end: Site) -> Parsed<Vec<Prediction>> {
        let count = end.index() - Site::FIRST.index();
        let bases: Vec<u32> = take_list(content, count)?;
        let offsets: Vec<i64> = take_list(content, count)?;
        let shapes: Vec<u8> = take_list(content, count)?;
        require([bases.len(), offsets.len(), shapes.len()] == [count; 3], MALFORMED)?;
        let count = count as u32;
        let mut absolute = 0u64;
        let load = |(((base, offset), shape), index): (((u32, i64), u8), u32)| {
            let base = match base.checked_sub(Site::FIRST.0) {
                None => Site(base),
                Some(back) => Site(Site::FIRST.0 + (index + count - back % count) % count),
            };
            let mut offset = offset.cast_unsigned();
            if base == Site::NOTHING {
                absolute = absolute.wrapping_add(offset);
                offset = absolute;
            }
            let (width, shift) = (shape % SHIFT_FACTOR, shape / SHIFT_FACTOR);
            require(8 * width + shift <= 64, MALFORMED)?;
            Ok(Prediction { base, offset, width, shift })
        };
        let real = bases.into_iter().zip(offsets).zip(shapes).zip(0..).map(load);
        std::iter::repeat_n(Ok(Prediction::default()), Site::FIRST.index()).chain(real).collect()
    }
}

/// What follows the predictions. The columns come after it.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Corrections {
    /// How many words lie between the one that was last corrected, or the chunk's start, and this one.
    skips: Vec<u32>,
    /// What is added to it.
    amounts: Vec<i64>,
}

impl Corrections {
    /// Each of `corrections` is the index of a word and the amount. They are in order.
    pub fn store(corrections: &[(usize, u64)]) -> Self {
        let mut stored = Self::default();
        let mut next = 0;
        for &(index, amount) in corrections {
            stored.skips.push((index - next) as u32);
            stored.amounts.push(amount.cast_signed());
            next = index + 1;
        }
        stored
    }

    /// Takes them off the front of the content of a section with this many words. The reverse of [`Self::store`].
    pub fn take(content: &mut &[u8], words: usize) -> Parsed<Vec<(usize, u64)>> {
        let (skips, amounts): (Vec<u32>, Vec<i64>) = (take_list(content, words)?, take_list(content, words)?);
        require(skips.len() == amounts.len(), MALFORMED)?;
        let mut next = 0;
        let load = |(skip, amount): (u32, i64)| {
            next += skip as usize + 1;
            require(next <= words, MALFORMED).map(|()| (next - 1, amount.cast_unsigned()))
        };
        skips.into_iter().zip(amounts).map(load).collect()
    }
}
