//! Decodes a chunk's address words.
//!
//! Everything is checked before the first word, so that reading cannot fail. Each word then takes the same few steps,
//! without a branch: a site that has no column reads one all the same, and keeps none of its bits.

use std::ops::Range;

use super::sites::{Batches, Passes, Sites};
use crate::Chunk;
use crate::error::{Parsed, require};
use crate::operand::OperandTable;
use crate::section::{Kind, Section};
use crate::stored::addresses::{Corrections, Prediction, Predictions, Site};

const BAD_WORDS: &str = "a chunk's addresses contradict its instructions";

/// Gives a chunk's address words, a few passes at a time.
pub struct WordReader<'c> {
    sites: Sites<'c>,
    batches: Batches,
    /// By [`Site`].
    readers: Vec<SiteReader>,
    latest: Vec<u64>,
    /// The section's content, and then as many zeros as let a whole word be read anywhere in it.
    content: Vec<u8>,
    corrections: Corrections,
    /// How many corrections have been made, and the index of the word after the last of them.
    corrected: (usize, usize),
    /// How many words have been given.
    given: usize,
}

/// A site's [`Prediction`] in the form that is quickest to apply.
#[derive(Clone, Copy, Default)]
struct SiteReader {
    lowest: u64,
    field: u64,
    base: Site,
    /// Where the next number of its column is in the content.
    cursor: u32,
    width: u32,
    shift: u32,
}

impl<'c> WordReader<'c> {
    /// `section` is `None` for a chunk without instructions.
    pub(crate) fn new(chunk: &'c Chunk, operands: &OperandTable, section: Option<Section>) -> Parsed<Self> {
        let runs = chunk.runs().iter().map(|run| chunk.steps(run));
        let passes = Passes { runs: &chunk.passes, repeats: &chunk.repeats };
        let words_of = |block| operands.word_count(chunk.code.block_ids(block));
        let sites = Sites::new(runs, passes, words_of).ok_or(BAD_WORDS)?;
        let mut reader = Self {
            sites,
            batches: Batches::default(),
            readers: vec![SiteReader::default(); Site::FIRST.index()],
            latest: Vec::new(),
            content: Vec::new(),
            corrections: Corrections::default(),
            corrected: (0, 0),
            given: 0,
        };
        if let Some(section) = section {
            reader.parse(&section)?;
        }
        reader.latest.resize(reader.readers.len(), 0);
        Ok(reader)
    }

    fn parse(&mut self, section: &Section) -> Parsed<()> {
        require(self.sites.site_count() <= section.most_entries(), BAD_WORDS)?;
        let mut content = section.content_with_room(Kind::WORDS, size_of::<u64>())?;
        let mut rest = content.as_slice();
        let predictions = Predictions::take(&mut rest, self.sites.site_count())?;
        self.corrections = Corrections::take(&mut rest, self.sites.word_count)?;
        let corrected: u64 = self.corrections.skips.iter().map(|skip| u64::from(*skip) + 1).sum();
        require(corrected <= self.sites.word_count as u64, BAD_WORDS)?;

        let mut cursor = content.len() - rest.len();
        for (prediction, count) in predictions.into_iter().zip(&self.sites.counts[Site::FIRST.index()..]) {
            let Prediction { base, width, shift, .. } = prediction;
            self.readers.push(SiteReader {
                lowest: prediction.lowest(),
                field: prediction.field(),
                base,
                // All sites without a column read the same place, which so stays in the cache.
                cursor: if width == 0 { 0 } else { cursor as u32 },
                width: width.into(),
                shift: shift.into(),
            });
            cursor += usize::from(width) * *count as usize;
        }
        require(cursor <= content.len(), BAD_WORDS)?;
        content.extend([0; size_of::<u64>()]);
        self.content = content;
        Ok(())
    }

    /// How many words the chunk has.
    pub fn word_count(&self) -> usize {
        self.sites.word_count
    }

    /// Appends the words of the next few passes, with all their turns, and gives the indexes of those passes.
    /// A pass that has several turns comes alone.
    pub fn next_passes(&mut self, words: &mut Vec<u64>) -> Option<Range<usize>> {
        let (passes, sites) = self.batches.next(&self.sites)?;
        let start = words.len();
        words.resize(start + sites.len(), 0);
        let words = &mut words[start..];

        let (made, after_last) = &mut self.corrected;
        while let Some(&skip) = self.corrections.skips.get(*made)
            && let Some(word) = words.get_mut(*after_last + skip as usize - self.given)
        {
            *word = self.corrections.amounts[*made].cast_unsigned();
            *after_last += skip as usize + 1;
            *made += 1;
        }
        self.given += words.len();
        add_predictions(sites, words, &mut self.readers, &mut self.latest, &self.content);
        Some(passes)
    }
}

/// `words` holds the corrections at first.
#[inline(never)]
fn add_predictions(
    sites: &[Site],
    words: &mut [u64],
    readers: &mut [SiteReader],
    latest: &mut [u64],
    content: &[u8],
) {
    let latest = &mut latest[..readers.len()];
    for (site, word) in sites.iter().zip(words) {
        let reader = &mut readers[site.index()];
        let cursor = reader.cursor as usize;
        let bytes = content[cursor..cursor + size_of::<u64>()].try_into().expect("it is a word long");
        reader.cursor += reader.width;
        let from_column = (u64::from_le_bytes(bytes) << reader.shift) & reader.field;
        let distance = word.wrapping_add(reader.lowest).wrapping_add(from_column);
        *word = latest[reader.base.index()].wrapping_add(distance);
        latest[site.index()] = *word;
        latest[Site::PREVIOUS.index()] = *word;
    }
}
