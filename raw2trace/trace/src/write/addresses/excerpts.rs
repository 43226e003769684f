//! Picks the parts of a chunk in which samples are taken.
//!
//! To follow every block would take half as long as to store the words. So only a few batches in a row are followed now
//! and then, and those in which a block runs for the first time, so that none goes without a sample.

use crate::addresses::sites::{Batch, Batches, Sites};

/// An excerpt has this many batches. At its start the latest words of all sites are out of date, so it must not be short.
const BATCHES_IN_EXCERPT: usize = 4;
/// An excerpt begins after each this many batches.
const PERIOD: usize = 23;

pub(super) struct Excerpts {
    /// In order, each with the index in the chunk of its first word.
    pub batches: Vec<(Batch, u32)>,
    /// How often each of [`Sites::blocks`] ran in them, which is once at least.
    pub counts: Vec<u32>,
}

struct RunState {
    words: u32,
    /// Whether no pass has gone through it yet.
    is_new: bool,
}

impl Excerpts {
    pub fn of(sites: &Sites) -> Self {
        let words_of =
            |run| sites.steps(run).iter().map(|it| sites.blocks[*it as usize].sites.len() as u32).sum();
        let mut runs: Vec<RunState> =
            sites.runs().map(|run| RunState { words: words_of(run), is_new: true }).collect();
        let mut is_new_block = vec![true; sites.blocks.len()];
        let mut turns = vec![0; runs.len()];
        let mut chosen = Vec::new();
        let (mut position, mut excerpt_end) = (0, 0);
        let mut batches = Batches::default();
        for (batch, index) in std::iter::from_fn(|| batches.next(sites)).zip(0..) {
            let passes = &sites.passes.runs[batch.passes.clone()];
            let (mut words, mut has_new_block) = (0, false);
            for &id in passes {
                let run = &mut runs[id.index()];
                words += run.words;
                if run.is_new {
                    run.is_new = false;
                    for block in sites.steps(id) {
                        has_new_block |= std::mem::take(&mut is_new_block[*block as usize]);
                    }
                }
            }
            if index % PERIOD == 0 || has_new_block {
                excerpt_end = index + BATCHES_IN_EXCERPT;
            }
            // A pass with words has no more turns than a chunk has words.
            let times = batch.turns as u32;
            if index < excerpt_end {
                passes.iter().for_each(|run| turns[run.index()] += times);
                chosen.push((batch, position));
            }
            position += words * times;
        }
        let mut counts = vec![0; sites.blocks.len()];
        for (run, turns) in sites.runs().zip(turns) {
            sites.steps(run).iter().for_each(|block| counts[*block as usize] += turns);
        }
        Self { batches: chosen, counts }
    }
}
