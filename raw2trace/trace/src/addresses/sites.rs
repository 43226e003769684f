//! Which site each word of a chunk comes from.
//!
//! A pass has about ten words, and the CPU can seldom predict how many. A loop over each pass's words would spend most
//! of its time on that. So the sites of many passes are first copied into one list, without a branch that depends on
//! their number, and the real work is a single loop over that list.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::stored::addresses::{MOST_WORDS_IN_CHUNK, Site};
use crate::{BlockId, RunId, Step};

/// A batch ends with the pass that brings it to this many words. It and its words then fit in the first-level cache.
const WORDS_IN_BATCH: usize = 2048;
/// This many sites are copied for each pass, whether or not it has as many.
const COPIED_AT_ONCE: usize = 32;

/// A chunk's passes, as its draft and its decoded form both have them.
#[derive(Clone, Copy)]
pub(crate) struct Passes<'c> {
    pub runs: &'c [RunId],
    /// The passes that stand for several turns, by ascending index, with how many.
    pub repeats: &'c [(u32, u64)],
}

/// A chunk's sites.
pub(crate) struct Sites<'c> {
    pub passes: Passes<'c>,
    /// The chunk's blocks in order of first step, each with its first site.
    pub blocks: Vec<(BlockId, Site)>,
    /// How often each site ran, by [`Site`].
    pub counts: Vec<u32>,
    /// How many words the chunk has.
    pub word_count: usize,
    /// The sites of all runs, one run after another, and then padding.
    of_runs: Vec<Site>,
    /// Where each run's sites are in that list.
    run_ranges: Vec<Range<u32>>,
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
        let mut sites = Self {
            passes,
            blocks: Vec::new(),
            counts: vec![0; Site::FIRST.index()],
            word_count: 0,
            of_runs: Vec::new(),
            run_ranges: Vec::with_capacity(runs.len()),
        };
        let mut of_blocks = FxHashMap::<BlockId, Range<usize>>::default();
        for (steps, turns) in runs.zip(turns) {
            let start = sites.of_runs.len() as u32;
            for step in steps {
                let first = sites.counts.len();
                let own = of_blocks.entry(step.block).or_insert_with(|| {
                    sites.blocks.push((step.block, Site(first as u32)));
                    first..first + words_of(step.block)
                });
                sites.add(own.clone(), turns)?;
            }
            sites.run_ranges.push(start..sites.of_runs.len() as u32);
        }
        sites.of_runs.extend([Site::NOTHING; COPIED_AT_ONCE]);
        Some(sites)
    }

    /// Adds a block's sites to the latest run, which has this many turns in all.
    fn add(&mut self, sites: Range<usize>, turns: u64) -> Option<()> {
        if sites.is_empty() {
            return Some(());
        }
        // Each run of a sound chunk is used, so this bounds the lists too.
        let words = usize::try_from(turns).ok().filter(|turns| *turns > 0)?.checked_mul(sites.len())?;
        self.word_count = self.word_count.checked_add(words).filter(|sum| *sum <= MOST_WORDS_IN_CHUNK)?;
        self.counts.resize(self.counts.len().max(sites.end), 0);
        for site in sites {
            self.counts[site] += turns as u32;
            self.of_runs.push(Site(site as u32));
        }
        Some(())
    }

    /// How many real sites there are.
    pub fn site_count(&self) -> usize {
        self.counts.len() - Site::FIRST.index()
    }
}

/// Goes through a chunk's passes, a batch at a time.
#[derive(Default)]
pub(crate) struct Batches {
    next_pass: usize,
    next_repeat: usize,
    /// The sites of the latest batch, and more after them.
    buffer: Vec<Site>,
}

impl Batches {
    /// Gives the indexes of the next passes, and the site of each of their words.
    pub fn next(&mut self, sites: &Sites) -> Option<(Range<usize>, &[Site])> {
        let Passes { runs, repeats } = sites.passes;
        let first = self.next_pass;
        let first_run = runs.get(first)?;
        let repeat = repeats.get(self.next_repeat).map(|&(pass, times)| (pass as usize, times));
        let length = match repeat {
            Some((pass, times)) if pass == first => self.repeated(sites, *first_run, times),
            _ => self.plain(sites, &runs[first..repeat.map_or(runs.len(), |(pass, _)| pass)]),
        };
        Some((first..self.next_pass, &self.buffer[..length]))
    }

    /// Takes as many of these passes as make a batch. Gives the number of their words.
    fn plain(&mut self, sites: &Sites, passes: &[RunId]) -> usize {
        let mut length = 0;
        let mut left = passes.iter();
        while length < WORDS_IN_BATCH
            && let Some(run) = left.next()
        {
            let range = &sites.run_ranges[run.index()];
            let (start, count) = (range.start as usize, (range.end - range.start) as usize);
            if self.buffer.len() < length + count + COPIED_AT_ONCE {
                self.buffer.resize(WORDS_IN_BATCH + count + COPIED_AT_ONCE, Site::NOTHING);
            }
            let mut copied = 0;
            loop {
                let from = &sites.of_runs[start + copied..][..COPIED_AT_ONCE];
                self.buffer[length + copied..][..COPIED_AT_ONCE].copy_from_slice(from);
                copied += COPIED_AT_ONCE;
                if copied >= count {
                    break;
                }
            }
            length += count;
        }
        self.next_pass += passes.len() - left.len();
        length
    }

    /// Makes a batch of all turns of one pass. Gives the number of their words.
    #[cold]
    fn repeated(&mut self, sites: &Sites, run: RunId, times: u64) -> usize {
        let range = &sites.run_ranges[run.index()];
        let turn = &sites.of_runs[range.start as usize..range.end as usize];
        // A run without words may turn billions of times.
        self.buffer = if turn.is_empty() { Vec::new() } else { turn.repeat(times as usize) };
        self.next_pass += 1;
        self.next_repeat += 1;
        self.buffer.len()
    }
}
