//! Compresses a chunk's address words. `stored/addresses.rs` explains the encoding.
//!
//! `samples` looks at a few words of each site, and `choose` picks the site's prediction from those. `words` then goes
//! through all words once: it stores what the predictions leave over, and makes the summary on its way.

mod choose;
mod excerpts;
mod samples;
mod words;

use std::io;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::BlockId;
use crate::addresses::sites::Sites;
use crate::operand::MemoryOperand;
use crate::section::{self, Kind, serialize};
use crate::stored::addresses::{Corrections, Prediction, Predictions, Site};
use samples::Samples;
use words::Leftovers;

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
    let mut predictions = vec![Prediction::default(); Site::FIRST.index()];
    predictions.extend(Samples::take(sites, words).of_sites().map(choose::prediction));
    let Leftovers { corrections, columns, summary } = Leftovers::of(sites, operands, &predictions, words);
    let (predictions, corrections) = (Predictions::store(&predictions), Corrections::store(&corrections));
    // Each part gets an entropy code of its own.
    let parts: [&[u8]; 3] = [&serialize(&predictions)?, &serialize(&corrections)?, &columns];
    Ok(EncodedAddresses {
        summary: section::encode(Kind::SUMMARY, &[&serialize(&summary.stored())?], LEVEL)?,
        words: section::encode_list(Kind::WORDS, &parts, LEVEL, sites.words_in_runs)?,
    })
}
