//! Expands a piece's body into words. Any bytes may be given: `None` means that they make no sense.

use super::differences::DifferenceReader;
use super::recipe::Slots;
use super::varint::{read, unzigzag};
use super::{Operation, Prefix, Recipe, SegmentBases, Slot, Sum, tag};

/// Where a recipe's parts begin in the lists of [`Definitions`], and how many of each a prefix of it has.
#[derive(Clone, Copy)]
struct Parts {
    first_latest: u32,
    first_operation: u32,
    first_word: u32,
    counts: Prefix,
}

/// What the piece has defined so far. All recipes share three lists, which keeps the busy ones close together.
#[derive(Default)]
struct Definitions {
    latest: Vec<u64>,
    operations: Vec<Operation>,
    words: Vec<Sum>,
    recipes: Vec<Parts>,
    prefixes: Vec<Parts>,
}

/// Appends exactly `count` words.
pub fn expand(mut body: &[u8], count: usize, words: &mut Vec<u64>) -> Option<()> {
    let end = words.len() + count;
    // An entry may go over the end before that is noticed.
    words.reserve(count + Recipe::MOST_WORDS);
    let (entry_bytes, values) = (read(&mut body)?, read(&mut body)?);
    let (mut entries, rest) = body.split_at_checked(entry_bytes as usize)?;
    let mut lengths = Vec::new();
    let mut differences = DifferenceReader::new(rest, values as usize, &mut lengths)?;
    let mut defined = Definitions::default();
    let mut slots = Slots::new(SegmentBases::default());
    let mut latest_literal = [0];
    while !entries.is_empty() && words.len() <= end {
        let tag = read(&mut entries)?;
        if tag == tag::LITERAL {
            for _ in 0..read(&mut entries).filter(|&count| count <= Recipe::MOST_WORDS as u64)? {
                differences.read(&mut latest_literal, &mut [0])?;
                words.extend(latest_literal);
            }
            continue;
        }
        let Some(number) = tag.checked_sub(tag::FIRST_RUN) else {
            entries = defined.read_definition(tag, entries, &mut slots)?;
            continue;
        };
        let Parts { first_latest, first_operation, first_word, counts } =
            *defined.prefixes.get(number as usize)?;
        let latest = &mut defined.latest[first_latest as usize..][..counts.values.into()];
        differences.read(latest, &mut slots.0[Slot::FIRST_VALUE..])?;
        slots.evaluate(
            &defined.operations[first_operation as usize..][..counts.operations.into()],
            &defined.words[first_word as usize..][..counts.words.into()],
            words,
        );
    }
    (words.len() == end && differences.is_finished()).then_some(())
}

impl Definitions {
    /// Reads an entry that gives no words, and returns what follows it.
    #[inline(never)]
    fn read_definition<'b>(
        &mut self,
        tag: u64,
        mut entries: &'b [u8],
        slots: &mut Slots,
    ) -> Option<&'b [u8]> {
        let bytes = &mut entries;
        match tag {
            tag::SEGMENT_BASES => slots.set_bases(SegmentBases { fs: read(bytes)?, gs: read(bytes)? }),
            tag::RECIPE => self.read_recipe(bytes)?,
            _ => {
                let recipe = *self.recipes.get(read(bytes)? as usize)?;
                let counts = read_counts(bytes, recipe.counts)?;
                self.prefixes.push(Parts { counts, ..recipe });
            }
        }
        Some(entries)
    }

    fn read_recipe(&mut self, bytes: &mut &[u8]) -> Option<()> {
        let limits = Prefix {
            values: Recipe::MOST_VALUES as u8,
            operations: Recipe::MOST_OPERATIONS as u8,
            words: Recipe::MOST_WORDS as u8,
        };
        let counts = read_counts(bytes, limits)?;
        // Each value serves an operation or a word, which use two at most. So no few bytes can ask for much memory.
        if usize::from(counts.values) > 2 * (usize::from(counts.operations) + usize::from(counts.words)) {
            return None;
        }
        self.recipes.push(Parts {
            first_latest: self.latest.len().try_into().ok()?,
            first_operation: self.operations.len().try_into().ok()?,
            first_word: self.words.len().try_into().ok()?,
            counts,
        });
        self.latest.resize(self.latest.len() + usize::from(counts.values), 0);
        for _ in 0..counts.operations {
            let (sum, left, right) = (read_sum(bytes)?, read_byte(bytes)?, read_byte(bytes)?);
            self.operations.push(Operation { sum, left, right, mask: unzigzag(read(bytes)?) });
        }
        for _ in 0..counts.words {
            self.words.push(read_sum(bytes)?);
        }
        Some(())
    }
}

#[inline]
fn read_byte(bytes: &mut &[u8]) -> Option<u8> {
    bytes.split_off_first().copied()
}

/// Reads the counts of a recipe or prefix, which has at least one word.
fn read_counts(bytes: &mut &[u8], limits: Prefix) -> Option<Prefix> {
    let mut count =
        |least: u8, most: u8| read(bytes)?.try_into().ok().filter(|count| (least..=most).contains(count));
    Some(Prefix {
        values: count(0, limits.values)?,
        operations: count(0, limits.operations)?,
        words: count(1, limits.words)?,
    })
}

#[inline]
fn read_sum(bytes: &mut &[u8]) -> Option<Sum> {
    let (base, index) = (Slot(read_byte(bytes)?), Slot(read_byte(bytes)?));
    let factor =
        if index == Slot::ZERO { 0 } else { unzigzag(read(bytes)?).cast_signed().try_into().ok()? };
    Some(Sum { base, index, factor, constant: unzigzag(read(bytes)?) })
}
