//! Builds one piece after another.
//!
//! [`PieceWriter::add`] runs for every fragment that the program runs. It only writes each value's difference from the
//! last time.

use rustc_hash::FxHashMap;

use super::differences::DifferenceWriter;
use super::varint::{self, write_all, zigzag};
use super::{AddressPiece, Prefix, Recipe, SegmentBases, Slot, Span, Sum, tag};
use crate::StreamOffset;

/// The caller's name for a recipe, by which a piece defines it only once.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RecipeKey(pub u32);

/// The caller's name for a prefix.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PrefixKey(pub u32);

/// A prefix that the present piece knows.
#[derive(Clone, Copy)]
pub struct DefinedPrefix {
    tag: u32,
    first_latest: u32,
    prefix: Prefix,
}

#[derive(Clone, Copy)]
struct DefinedRecipe {
    number: u32,
    /// Where its values are in [`PieceWriter::latest`].
    first_latest: u32,
}

/// A recipe's entry, which is made once and copied into each piece that needs it.
#[derive(Clone)]
pub struct EncodedRecipe {
    entry: Box<[u8]>,
    values: usize,
}

/// Collects a thread's address words.
#[derive(Default)]
pub struct PieceWriter {
    entries: Vec<u8>,
    differences: DifferenceWriter,
    spans: Vec<Span>,
    psb: Option<StreamOffset>,
    /// How many of the period's words are in earlier pieces.
    period_words_taken: u64,
    /// How many words the piece has, and how many of those are in `spans`.
    words: u64,
    words_in_spans: u64,
    bases: SegmentBases,
    /// The bases that a reader of the piece so far would know.
    written_bases: SegmentBases,
    latest_literal: u64,
    /// What each recipe's values were when they were last logged.
    latest: Vec<u64>,
    recipes: FxHashMap<RecipeKey, DefinedRecipe>,
    prefixes: FxHashMap<PrefixKey, DefinedPrefix>,
    recipe_count: u32,
    prefix_count: u32,
}

impl EncodedRecipe {
    /// Encodes one that is within the limits.
    pub fn new(recipe: &Recipe) -> Self {
        let Recipe { values, operations, words } = recipe;
        let mut entry = Vec::new();
        write_all(&mut entry, &[tag::RECIPE, *values as u64, operations.len() as u64, words.len() as u64]);
        for operation in operations {
            write_sum(&mut entry, &operation.sum);
            entry.extend([operation.left, operation.right]);
            varint::write(&mut entry, zigzag(operation.mask));
        }
        for word in words {
            write_sum(&mut entry, word);
        }
        Self { entry: entry.into(), values: *values }
    }
}

fn write_sum(entry: &mut Vec<u8>, sum: &Sum) {
    entry.extend([sum.base.0, sum.index.0]);
    if sum.index != Slot::ZERO {
        varint::write(entry, zigzag(i64::from(sum.factor).cast_unsigned()));
    }
    varint::write(entry, zigzag(sum.constant));
}

impl PieceWriter {
    /// The words from now on belong to the packets that begin at this PSB.
    pub fn begin_period(&mut self, psb: StreamOffset) {
        self.end_span();
        self.psb = Some(psb);
        self.period_words_taken = 0;
    }

    /// The bases that recipes use from now on.
    pub fn segment_bases(&self) -> SegmentBases {
        self.bases
    }

    /// Changes them. No [`DefinedPrefix`] may be kept across this.
    pub fn set_segment_bases(&mut self, bases: SegmentBases) {
        self.bases = bases;
        if !self.prefixes.is_empty() {
            self.write_bases();
        }
    }

    /// Adds words as they are.
    pub fn add_literal(&mut self, words: &[u64]) {
        for entry in words.chunks(Recipe::MOST_WORDS) {
            write_all(&mut self.entries, &[tag::LITERAL, entry.len() as u64]);
            for &word in entry {
                self.differences.write(std::slice::from_mut(&mut self.latest_literal), std::iter::once(word));
            }
        }
        self.words += words.len() as u64;
    }

    /// The prefix that has been defined with this key. It is valid until the piece is taken.
    #[inline]
    pub fn defined(&self, key: PrefixKey) -> Option<DefinedPrefix> {
        self.prefixes.get(&key).copied()
    }

    /// Makes a prefix of a recipe known to the piece.
    pub fn define(
        &mut self,
        key: PrefixKey,
        prefix: Prefix,
        recipe_key: RecipeKey,
        recipe: &EncodedRecipe,
    ) -> DefinedPrefix {
        self.write_bases();
        let mut defined = DefinedPrefix { tag: 0, first_latest: 0, prefix };
        if prefix.words > 0 {
            let DefinedRecipe { number, first_latest } = match self.recipes.get(&recipe_key) {
                Some(known) => *known,
                None => self.define_recipe(recipe_key, recipe),
            };
            let Prefix { values, operations, words } = prefix;
            write_all(
                &mut self.entries,
                &[tag::PREFIX, number.into(), values.into(), operations.into(), words.into()],
            );
            defined = DefinedPrefix { tag: tag::FIRST_RUN as u32 + self.prefix_count, first_latest, prefix };
            self.prefix_count += 1;
        }
        self.prefixes.insert(key, defined);
        defined
    }

    /// The keys mean other things from now on.
    pub fn forget_keys(&mut self) {
        self.recipes.clear();
        self.prefixes.clear();
    }

    /// Adds the words of one run of a prefix. `None` if the number of values is not the prefix's.
    #[inline]
    pub fn add(&mut self, defined: DefinedPrefix, values: impl ExactSizeIterator<Item = u64>) -> Option<()> {
        let count = usize::from(defined.prefix.values);
        if values.len() != count {
            return None;
        }
        if defined.prefix.words > 0 {
            varint::write(&mut self.entries, defined.tag.into());
            self.differences.write(&mut self.latest[defined.first_latest as usize..][..count], values);
            self.words += u64::from(defined.prefix.words);
        }
        Some(())
    }

    /// About how long the piece's body is so far.
    pub fn byte_count(&self) -> usize {
        self.entries.len() + self.differences.byte_count()
    }

    /// How many words the piece has so far.
    pub fn word_count(&self) -> u64 {
        self.words
    }

    /// Ends the piece, unless it has no words.
    pub fn take(&mut self) -> Option<AddressPiece> {
        if self.words == 0 {
            return None;
        }
        self.end_span();
        let mut body = Vec::with_capacity(self.byte_count() + 2 * size_of::<u64>());
        write_all(&mut body, &[self.entries.len() as u64, self.differences.count() as u64]);
        body.append(&mut self.entries);
        self.differences.finish(&mut body);
        (self.words, self.words_in_spans, self.latest_literal) = (0, 0, 0);
        (self.recipe_count, self.prefix_count) = (0, 0);
        self.written_bases = SegmentBases::default();
        self.latest.clear();
        self.forget_keys();
        Some(AddressPiece { spans: std::mem::take(&mut self.spans), body })
    }

    fn end_span(&mut self) {
        let words = self.words - self.words_in_spans;
        if words > 0 {
            self.spans.push(Span { psb: self.psb, first: self.period_words_taken, words: words as u32 });
        }
        self.period_words_taken += words;
        self.words_in_spans = self.words;
    }

    fn write_bases(&mut self) {
        if self.written_bases != self.bases {
            write_all(&mut self.entries, &[tag::SEGMENT_BASES, self.bases.fs, self.bases.gs]);
            self.written_bases = self.bases;
        }
    }

    fn define_recipe(&mut self, key: RecipeKey, recipe: &EncodedRecipe) -> DefinedRecipe {
        self.entries.extend_from_slice(&recipe.entry);
        let defined = DefinedRecipe { number: self.recipe_count, first_latest: self.latest.len() as u32 };
        self.recipe_count += 1;
        self.latest.resize(self.latest.len() + recipe.values, 0);
        self.recipes.insert(key, defined);
        defined
    }
}
