//! Compresses a chunk's address words. `stored/addresses.rs` explains the encoding.
//!
//! It goes through the words twice. The first time it makes the summary, and takes the samples from which `choose`
//! picks each site's prediction. The second time it stores what those predictions leave over.

mod choose;
mod samples;
mod summarize;

use std::io;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::BlockId;
use crate::addresses::sites::{Batches, Sites};
use crate::operand::MemoryOperand;
use crate::section::{self, Kind, serialize};
use crate::stored::addresses::{Corrections, Prediction, Predictions, Site};
use samples::Sampler;
use summarize::Summarizer;

/// zstd's level for words. Higher ones gain little on them, and take much longer.
const LEVEL: i32 = 1;

/// Each block's operands, in order. A block that is absent has none.
pub type BlockOperands = FxHashMap<BlockId, Arc<[MemoryOperand]>>;

/// A chunk's addresses before compression.
#[derive(Clone, Debug, Default)]
pub struct ChunkAddresses {
    /// Exactly the words of the chunk's passes, with every turn of a repeat.
    pub words: Vec<u64>,
    /// They must agree with what [`Writer::declare_accesses`](super::Writer::declare_accesses) is told.
    pub operands: BlockOperands,
}

/// A chunk's two sections about its accesses.
pub(super) struct EncodedAddresses {
    pub summary: Vec<u8>,
    pub words: Vec<u8>,
}

pub(super) fn encode(sites: &Sites, operands: &BlockOperands, words: &[u64]) -> io::Result<EncodedAddresses> {
    if sites.word_count != words.len() {
        let (expected, given) = (sites.word_count, words.len());
        return Err(io::Error::other(format!(
            "a chunk's instructions have {expected} addresses, not {given}"
        )));
    }
    let mut summarizer = Summarizer::new(sites, operands);
    let mut sampler = Sampler::new(&sites.counts);
    for_each_batch(sites, words, |sites, words| {
        summarizer.add(sites, words);
        sampler.add(sites, words);
    });
    let predictions: Vec<Prediction> = sampler.sites().map(choose::prediction).collect();

    let mut writer = WordWriter::new(&predictions, &sites.counts[Site::FIRST.index()..]);
    for_each_batch(sites, words, |sites, words| writer.add(sites, words));
    let (corrections, columns) = writer.finish();
    // Each part gets an entropy code of its own.
    let parts: [&[u8]; 3] =
        [&serialize(&Predictions::store(&predictions))?, &serialize(&corrections)?, &columns];
    Ok(EncodedAddresses {
        summary: section::encode(Kind::SUMMARY, &[&serialize(&summarizer.finish().stored())?], LEVEL)?,
        words: section::encode_list(Kind::WORDS, &parts, LEVEL, predictions.len())?,
    })
}

/// Gives `visit` some words at a time, with the site of each.
fn for_each_batch(sites: &Sites, mut words: &[u64], mut visit: impl FnMut(&[Site], &[u64])) {
    let mut batches = Batches::default();
    while let Some((_, sites)) = batches.next(sites) {
        let own;
        (own, words) = words.split_at(sites.len());
        visit(sites, own);
    }
}

/// A whole word is stored whatever a column's width is, so this many spare bytes follow each column for a while.
const SPARE_BYTES: usize = size_of::<u64>();

/// Fills the columns, and collects the corrections.
struct WordWriter {
    /// By [`Site`].
    writers: Vec<SiteWriter>,
    latest: Vec<u64>,
    /// It begins with spare bytes, into which the sites without a column write.
    columns: Vec<u8>,
    corrections: Corrections,
    /// How many words have been added, and the index of the one after the last that was corrected.
    added: usize,
    after_corrected: usize,
}

/// A site's [`Prediction`] in the form that is quickest to apply.
#[derive(Clone, Copy, Default)]
struct SiteWriter {
    lowest: u64,
    /// The bits that its column does not supply.
    outside: u64,
    base: Site,
    /// Where the next number of its column goes.
    cursor: u32,
    width: u32,
    shift: u32,
}

impl WordWriter {
    fn new(predictions: &[Prediction], counts: &[u32]) -> Self {
        let mut writers = vec![SiteWriter::default(); Site::FIRST.index()];
        let mut length = SPARE_BYTES;
        for (prediction, count) in predictions.iter().zip(counts) {
            let Prediction { base, width, shift, .. } = *prediction;
            let (lowest, outside) = (prediction.lowest(), !prediction.field());
            let cursor = if width == 0 { 0 } else { length as u32 };
            writers.push(SiteWriter {
                lowest,
                outside,
                base,
                cursor,
                width: width.into(),
                shift: shift.into(),
            });
            length += if width == 0 { 0 } else { usize::from(width) * *count as usize + SPARE_BYTES };
        }
        let (latest, columns) = (vec![0; writers.len()], vec![0; length]);
        Self { writers, latest, columns, corrections: Corrections::default(), added: 0, after_corrected: 0 }
    }

    #[inline(never)]
    fn add(&mut self, sites: &[Site], words: &[u64]) {
        let (writers, columns) = (self.writers.as_mut_slice(), self.columns.as_mut_slice());
        let latest = &mut self.latest[..writers.len()];
        for (index, (site, &word)) in sites.iter().zip(words).enumerate() {
            let writer = &mut writers[site.index()];
            let rest = word.wrapping_sub(latest[writer.base.index()]).wrapping_sub(writer.lowest);
            latest[site.index()] = word;
            latest[Site::PREVIOUS.index()] = word;
            let cursor = writer.cursor as usize;
            columns[cursor..cursor + SPARE_BYTES].copy_from_slice(&(rest >> writer.shift).to_le_bytes());
            writer.cursor += writer.width;
            if rest & writer.outside != 0 {
                let skip = self.added + index - self.after_corrected;
                self.after_corrected += skip + 1;
                correct(&mut self.corrections, skip, rest & writer.outside);
            }
        }
        self.added += words.len();
    }

    /// Gives the corrections, and the columns without their spare bytes.
    fn finish(mut self) -> (Corrections, Vec<u8>) {
        let (mut start, mut length) = (SPARE_BYTES, 0);
        for end in self.writers.iter().filter(|it| it.width > 0).map(|it| it.cursor as usize) {
            self.columns.copy_within(start..end, length);
            length += end - start;
            start = end + SPARE_BYTES;
        }
        self.columns.truncate(length);
        (self.corrections, self.columns)
    }
}

#[cold]
fn correct(corrections: &mut Corrections, skip: usize, amount: u64) {
    corrections.skips.push(skip as u32);
    corrections.amounts.push(amount.cast_signed());
}
