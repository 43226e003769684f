//! The addresses of a thread's loads and stores, as a recording holds them.
//!
//! Each memory operand of a retired instruction has a fixed number of 64-bit *address words*. Most have one, which is
//! the address. A thread's words are one sequence, which is cut into [`AddressPiece`]s that each read alone.
//!
//! Working out every word would slow the recorder down. So a piece holds the few register values that a fragment has
//! logged, with a [`Recipe`] that derives the fragment's words from them. The converter, which has many threads, does
//! the deriving. `docs/recording-format.md` gives the bytes.

mod differences;
mod read;
mod recipe;
#[cfg(test)]
mod tests;
mod varint;
mod write;

pub use recipe::{Operation, Prefix, Recipe, SegmentBases, Slot, Sum};
pub use write::{DefinedPrefix, EncodedRecipe, PieceWriter, PrefixKey, RecipeKey};

use crate::StreamOffset;

/// A reader refuses a piece with more words than this, which bounds its memory.
pub const MOST_WORDS_IN_PIECE: u64 = 8 << 20;

/// Consecutive address words of one thread.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AddressPiece {
    /// Whose words they are, in order.
    pub spans: Vec<Span>,
    /// The entries and values that give the words.
    pub body: Vec<u8>,
}

/// Consecutive words of one *period*, which is the packets from one PSB+ to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// Where the period begins. `None` if its packets are not in the recording.
    pub psb: Option<StreamOffset>,
    /// How many of the period's words came before these.
    pub first: u64,
    /// How many words there are.
    pub words: u32,
}

/// A piece's body does not give the words that its spans promise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a piece of memory addresses is damaged")]
pub struct DamagedPiece;

/// The number that begins an entry of a body.
mod tag {
    pub const LITERAL: u64 = 0;
    pub const SEGMENT_BASES: u64 = 1;
    pub const RECIPE: u64 = 2;
    pub const PREFIX: u64 = 3;
    /// This and all greater tags say that a prefix has run.
    pub const FIRST_RUN: u64 = 4;
}

impl AddressPiece {
    /// How many words its spans promise.
    pub fn word_count(&self) -> u64 {
        self.spans.iter().map(|span| u64::from(span.words)).sum()
    }

    /// Appends the words of all its spans. If that fails, `words` is left as it was.
    pub fn expand(&self, words: &mut Vec<u64>) -> Result<(), DamagedPiece> {
        let (before, count) = (words.len(), self.word_count());
        if count > MOST_WORDS_IN_PIECE {
            return Err(DamagedPiece);
        }
        read::expand(&self.body, count as usize, words).ok_or_else(|| {
            words.truncate(before);
            DamagedPiece
        })
    }
}
