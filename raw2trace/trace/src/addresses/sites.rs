//! Which site each word of a chunk comes from.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::stored::addresses::{MOST_WORDS_IN_CHUNK, Prediction, Site};
use crate::{BlockId, RunId, Step};

/// About this many words make a batch, so that they fit in the first-level cache.
const WORDS_IN_BATCH: usize = 2048;

/// A chunk's passes, as its draft and its decoded form both have them.
#[derive(Clone, Copy)]
pub(crate) struct Passes<'c> {
    pub runs: &'c [RunId],
    /// The passes that stand for several turns, by ascending index, with how many.
    pub repeats: &'c [(u32, u64)],
}

/// A block that has words.
pub(crate) struct BlockSites {
    pub id: BlockId,
    /// The numbers of its sites.
    pub sites: Range<u32>,
    /// How often it ran in the chunk.
    pub count: u32,
}

/// A chunk's sites.
pub(crate) struct Sites<'c> {
    pub passes: Passes<'c>,
    /// The blocks that have words, in order of first step.
    pub blocks: Vec<BlockSites>,
    /// How many words the chunk has, and how many it would have if each run had one turn.
    pub word_count: usize,
    pub words_in_runs: usize,
    /// The blocks of all runs, one run after another, as indexes into `blocks`.
    steps: Vec<u32>,
    /// Where each run's are in that list.
    runs: Vec<Range<u32>>,
}

impl<'c> Sites<'c> {
    /// Gives `None` if the chunk would have more words than the format allows.
    pub fn new<'s>(
        runs: impl ExactSizeIterator<Item = &'s [Step]>,
        passes: Passes<'c>,
        words_of: impl Fn(BlockId) -> usize,
    ) -> Option<Self> {
        let mut turns = vec![0u64; runs.len()];
        for run in passes.runs {
            turns[run.index()] += 1;
        }
        for &(pass, times) in passes.repeats {
            let turns = &mut turns[passes.runs[pass as usize].index()];
            *turns = turns.checked_add(times - 1)?;
        }
        let (blocks, steps) = Default::default();
        let mut sites = Self { passes, blocks, word_count: 0, words_in_runs: 0, steps, runs: Vec::new() };
        let mut indexes = FxHashMap::default();
        for (steps, turns) in runs.zip(turns) {
            let start = sites.steps.len() as u32;
            for &Step { block, .. } in steps {
                if let Some(index) =
                    *indexes.entry(block).or_insert_with(|| sites.add_block(block, words_of(block)))
                {
                    sites.add_step(index, turns)?;
                }
            }
            sites.runs.push(start..sites.steps.len() as u32);
        }
        Some(sites)
    }

    /// Gives the block's index, if it has words.
    fn add_block(&mut self, id: BlockId, words: usize) -> Option<u32> {
        let first = self.end().0;
        // If this saturates, the block's first step is refused.
        let sites = first..first.saturating_add(words.try_into().unwrap_or(u32::MAX));
        (words > 0).then(|| {
            self.blocks.push(BlockSites { id, sites, count: 0 });
            self.blocks.len() as u32 - 1
        })
    }

    /// Adds a block to the latest run, which has this many turns in all.
    fn add_step(&mut self, index: u32, turns: u64) -> Option<()> {
        let block = &mut self.blocks[index as usize];
        // Each run of a sound chunk is used, so the limit on words bounds all else.
        let words = usize::try_from(turns).ok().filter(|turns| *turns > 0)?.checked_mul(block.sites.len())?;
        self.word_count = self.word_count.checked_add(words).filter(|sum| *sum <= MOST_WORDS_IN_CHUNK)?;
        self.words_in_runs += block.sites.len();
        block.count += turns as u32;
        self.steps.push(index);
        Some(())
    }

    /// The site after the last. Its index is the length of a table by site.
    pub fn end(&self) -> Site {
        self.blocks.last().map_or(Site::FIRST, |block| Site(block.sites.end))
    }

    /// Each real site, with how often it ran.
    pub fn counts(&self) -> impl Iterator<Item = (Site, usize)> {
        self.blocks
            .iter()
            .flat_map(|block| block.sites.clone().map(|site| (Site(site), block.count as usize)))
    }

    pub fn runs(&self) -> impl Iterator<Item = RunId> + use<> {
        (0..self.runs.len() as u32).map(RunId)
    }

    /// A run's blocks, as indexes into [`Self::blocks`].
    #[inline]
    pub fn steps(&self, run: RunId) -> &[u32] {
        let steps = &self.runs[run.index()];
        &self.steps[steps.start as usize..steps.end as usize]
    }

    /// The sites of a run's words.
    fn of_run(&self, run: RunId) -> impl Iterator<Item = Site> {
        self.steps(run).iter().flat_map(|block| self.blocks[*block as usize].sites.clone().map(Site))
    }

    /// Gives `visit` the words of each run in turn. `predictions` are by [`Site`].
    pub fn for_each_run(&self, predictions: &[Prediction], mut visit: impl FnMut(&[RunWord])) {
        let mut is_base = vec![false; predictions.len()];
        for prediction in predictions {
            is_base[prediction.base.index()] = true;
        }
        let mut words = Vec::<RunWord>::new();
        for run in self.runs() {
            words.clear();
            for site in self.of_run(run) {
                let mut prediction = predictions[site.index()];
                // Only a run's first word needs the entry for the previous word, which is kept at the end of each pass.
                if let Some(previous) = words.last_mut().filter(|_| prediction.base == Site::PREVIOUS) {
                    prediction.base = previous.site;
                    previous.is_constant = false;
                }
                let is_constant =
                    prediction.base == Site::NOTHING && prediction.width == 0 && !is_base[site.index()];
                words.push(RunWord { site, prediction, is_constant });
            }
            visit(&words);
        }
    }
}

/// One word of a run.
pub(crate) struct RunWord {
    pub site: Site,
    pub prediction: Prediction,
    /// Whether it is its offset unless it is corrected, and no other word depends on it. More than half of all words
    /// are, and a pass deals with all of its own at once.
    pub is_constant: bool,
}

/// Consecutive passes, of which each has the same number of turns.
pub(crate) struct Batch {
    /// Their indexes. A pass that has several turns comes alone.
    pub passes: Range<usize>,
    /// This is 0 for a repeated pass without words, which may turn billions of times.
    pub turns: u64,
}

/// Goes through a chunk's passes, a batch at a time.
#[derive(Default)]
pub(crate) struct Batches {
    next_pass: usize,
    next_repeat: usize,
}

impl Batches {
    pub fn next(&mut self, sites: &Sites) -> Option<Batch> {
        let Passes { runs, repeats } = sites.passes;
        let first = self.next_pass;
        let first_run = *runs.get(first)?;
        let mut turns = 1;
        match repeats.get(self.next_repeat).map(|&(pass, times)| (pass as usize, times)) {
            Some((pass, times)) if pass == first => {
                turns = if sites.steps(first_run).is_empty() { 0 } else { times };
                self.next_pass += 1;
                self.next_repeat += 1;
            }
            repeat => {
                let usual = 1 + WORDS_IN_BATCH * runs.len() / sites.word_count.max(runs.len());
                self.next_pass = repeat.map_or(runs.len(), |(pass, _)| pass).min(first + usual);
            }
        }
        Some(Batch { passes: first..self.next_pass, turns })
    }
}
