//! Expands a piece's body into words. Any bytes may be given: `None` means that they make no sense.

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
    latest_literal: u64,
}

/// Appends exactly `count` words.
pub fn expand(mut body: &[u8], count: usize, words: &mut Vec<u64>) -> Option<()> {
    let end = words.len() + count;
    // An entry may go over the end before that is noticed.
    words.reserve(count + Recipe::MOST_WORDS);
    let mut defined = Definitions::default();
    let mut slots = Slots::new(SegmentBases::default());
    while !body.is_empty() && words.len() <= end {
        let tag = read(&mut body)?;
        let Some(number) = tag.checked_sub(tag::FIRST_RUN) else {
            body = defined.read_other_entry(tag, body, &mut slots, words)?;
            continue;
        };
        let Parts { first_latest, first_operation, first_word, counts } =
            *defined.prefixes.get(number as usize)?;
        let latest = &mut defined.latest[first_latest as usize..][..counts.values.into()];
        for (slot, latest) in slots.0[Slot::FIRST_VALUE..].iter_mut().zip(latest) {
            *latest = latest.wrapping_add(unzigzag(read(&mut body)?));
            *slot = *latest;
        }
        slots.evaluate(
            &defined.operations[first_operation as usize..][..counts.operations.into()],
            &defined.words[first_word as usize..][..counts.words.into()],
            words,
        );
    }
    (words.len() == end).then_some(())
}

impl Definitions {
    /// Reads an entry that is not the run of a prefix, and returns what follows it.
    #[inline(never)]
    fn read_other_entry<'b>(
        &mut self,
        tag: u64,
        mut body: &'b [u8],
        slots: &mut Slots,
        words: &mut Vec<u64>,
    ) -> Option<&'b [u8]> {
        let bytes = &mut body;
        match tag {
            tag::LITERAL => {
                for _ in 0..read(bytes).filter(|&count| count <= Recipe::MOST_WORDS as u64)? {
                    self.latest_literal = self.latest_literal.wrapping_add(unzigzag(read(bytes)?));
                    words.push(self.latest_literal);
                }
            }
            tag::SEGMENT_BASES => slots.set_bases(SegmentBases { fs: read(bytes)?, gs: read(bytes)? }),
            tag::RECIPE => self.read_recipe(bytes)?,
            _ => {
                let recipe = *self.recipes.get(read(bytes)? as usize)?;
                let counts = read_counts(bytes, recipe.counts)?;
                self.prefixes.push(Parts { counts, ..recipe });
            }
        }
        Some(body)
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

fn read_byte(bytes: &mut &[u8]) -> Option<u8> {
    read(bytes)?.try_into().ok()
}

/// Reads the counts of a recipe or prefix, which has at least one word.
fn read_counts(bytes: &mut &[u8], limits: Prefix) -> Option<Prefix> {
    Some(Prefix {
        values: read_byte(bytes).filter(|&count| count <= limits.values)?,
        operations: read_byte(bytes).filter(|&count| count <= limits.operations)?,
        words: read_byte(bytes).filter(|count| (1..=limits.words).contains(count))?,
    })
}

fn read_sum(bytes: &mut &[u8]) -> Option<Sum> {
    Some(Sum {
        base: Slot(read_byte(bytes)?),
        index: Slot(read_byte(bytes)?),
        factor: unzigzag(read(bytes)?).cast_signed().try_into().ok()?,
        constant: unzigzag(read(bytes)?),
    })
}
