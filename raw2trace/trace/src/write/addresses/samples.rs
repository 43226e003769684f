//! Takes a few samples of each site's words, and of the words that might predict them.
//!
//! It follows the blocks through the chunk's `Excerpts`, and notes only where their words are. A block's samples are
//! spread over all the times that it ran there, at uneven distances so that they cannot fall in step with a loop. At its
//! first sample, each of its sites picks the other sites that are worth trying as its base.

use super::excerpts::Excerpts;
use crate::addresses::sites::Sites;
use crate::stored::addresses::Site;

/// How many bases are tried for a site.
pub(super) const CANDIDATES: usize = 5;
/// The first candidates are the same for all: nothing, the site itself, and the word before.
const FIXED_CANDIDATES: usize = 3;
/// The others are picked from the sites of this many words before, in no more than as many passes.
const WORDS_SEARCHED: usize = 24;
/// No site has more samples.
pub(super) const MOST_SAMPLES: usize = 64;
/// The position of a block that has not run. No word is there.
const NOWHERE: u32 = 1 << 31;

/// A word minus the latest word of each candidate.
pub(super) type Sample = [u64; CANDIDATES];

/// What was seen of one site.
pub(super) struct SiteSamples<'s> {
    pub candidates: [Site; CANDIDATES],
    /// There is one at least.
    pub samples: &'s [Sample],
}

/// The samples of a chunk.
pub(super) struct Samples<'c> {
    sites: &'c Sites<'c>,
    words: &'c [u64],
    /// By index of block.
    plans: Vec<Plan>,
    /// These two are by [`Site`].
    blocks: Vec<u32>,
    candidates: Vec<[Site; CANDIDATES]>,
    /// The samples of all sites, one site after another.
    samples: Vec<Sample>,
    random: u64,
}

/// What changes each time that a block runs.
#[derive(Clone, Copy)]
struct BlockState {
    /// The index in the chunk of its first word last time, and the time before.
    positions: [u32; 2],
    /// How many more times it runs before its next sample.
    countdown: u32,
    word_count: u32,
}

#[derive(Clone, Copy)]
struct Plan {
    /// Where its first site's samples begin, how many each site has, and how many each will have.
    first: usize,
    taken: u32,
    wanted: u32,
    /// How often it ran in the excerpts.
    count: u32,
    /// Its executions are cut into `wanted` stretches, with a sample in each. This is the index of the latest one picked.
    picked: u32,
}

/// An execution of a block.
#[derive(Clone, Copy)]
struct Execution {
    pass: usize,
    /// Its index among the blocks of its run, and among those of the chunk.
    step: usize,
    block: usize,
    /// The index in the chunk of its first word.
    position: u32,
}

impl<'c> Samples<'c> {
    pub fn take(sites: &'c Sites, words: &'c [u64]) -> Self {
        let (mut plans, mut blocks, mut total) = (Vec::new(), vec![0; Site::FIRST.index()], 0);
        let excerpts = Excerpts::of(sites);
        for ((block, &count), index) in sites.blocks.iter().zip(&excerpts.counts).zip(0..) {
            // A block that runs more often repays a better choice.
            let wanted = (2 + block.count.isqrt() / 2).min(count).min(MOST_SAMPLES as u32);
            plans.push(Plan { first: total, taken: 0, wanted, count, picked: 0 });
            blocks.resize(block.sites.end as usize, index);
            total += wanted as usize * block.sites.len();
        }
        let candidates = vec![[Site::NOTHING; CANDIDATES]; blocks.len()];
        let samples = vec![[0; CANDIDATES]; total];
        let mut all = Self { sites, words, plans, blocks, candidates, samples, random: 0 };
        all.follow_blocks(&excerpts);
        // Each sample has the indexes of its words so far. Here the CPU can wait for many of those words at once.
        for sample in &mut all.samples {
            let [word, bases @ ..] = sample.map(|index| word_at(words, index as usize));
            sample[0] = word;
            for (distance, base) in sample[1..].iter_mut().zip(bases) {
                *distance = word.wrapping_sub(base);
            }
        }
        all
    }

    /// The samples of each real site.
    pub fn of_sites(&self) -> impl Iterator<Item = SiteSamples<'_>> {
        let mut rest = self.samples.as_slice();
        self.sites.counts().map(move |(site, _)| {
            let samples;
            (samples, rest) = rest.split_at(self.plans[self.blocks[site.index()] as usize].wanted as usize);
            SiteSamples { candidates: self.candidates[site.index()], samples }
        })
    }

    #[inline(never)]
    fn follow_blocks(&mut self, excerpts: &Excerpts) {
        let sites = self.sites;
        let state = |block: usize| {
            let word_count = sites.blocks[block].sites.len() as u32;
            BlockState { positions: [NOWHERE; 2], countdown: self.pick_next(block), word_count }
        };
        let mut states: Vec<BlockState> = (0..sites.blocks.len()).map(state).collect();
        for &(ref batch, mut position) in &excerpts.batches {
            for _ in 0..batch.turns {
                for (run, pass) in sites.passes.runs[batch.passes.clone()].iter().zip(batch.passes.start..) {
                    for (step, &block) in sites.steps(*run).iter().enumerate() {
                        let block = block as usize;
                        if states[block].countdown == 0 {
                            states[block].countdown =
                                self.sample(&states, Execution { pass, step, block, position });
                        }
                        let state = &mut states[block];
                        state.countdown -= 1;
                        state.positions = [position, state.positions[0]];
                        position += state.word_count;
                    }
                }
            }
        }
    }

    /// Samples each site of a block. Gives how many executions later its next sample is.
    #[cold]
    #[inline(never)]
    fn sample(&mut self, states: &[BlockState], execution: Execution) -> u32 {
        let Plan { first, taken, wanted, picked, .. } = self.plans[execution.block];
        if taken == 0 {
            self.pick_candidates(states, execution);
        }
        for (index, site) in self.sites.blocks[execution.block].sites.clone().map(Site).enumerate() {
            let position = execution.position as usize + index;
            let latest = |base| match base {
                Site::NOTHING => NOWHERE as usize,
                Site::PREVIOUS => position.wrapping_sub(1),
                _ => self.history(states, execution, site, base)[0],
            };
            let mut indexes = self.candidates[site.index()].map(|base| latest(base) as u64);
            indexes[0] = position as u64;
            self.samples[first + index * wanted as usize + taken as usize] = indexes;
        }
        self.plans[execution.block].taken += 1;
        if taken + 1 == wanted { u32::MAX } else { self.pick_next(execution.block) - picked }
    }

    /// Picks the execution of a block's next sample, and gives its index.
    fn pick_next(&mut self, block: usize) -> u32 {
        // A linear congruential generator. Its seed is fixed, so that the same words give the same bytes.
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let plan = &mut self.plans[block];
        let start_of = |stretch: u32| stretch * plan.count / plan.wanted;
        let (start, end) = (start_of(plan.taken), start_of(plan.taken + 1));
        plan.picked = start + (((self.random >> 32) * u64::from(end - start)) >> 32) as u32;
        plan.picked
    }

    /// A good base has just moved as far as the site has, or else is near it.
    fn pick_candidates(&mut self, states: &[BlockState], execution: Execution) {
        let sites = self.sites;
        let (runs, own) = (sites.passes.runs, &sites.blocks[execution.block].sites);
        let in_earlier_passes = runs[..execution.pass].iter().rev().take(WORDS_SEARCHED);
        let earlier = sites.steps(runs[execution.pass])[..execution.step].iter().rev();
        let earlier = earlier.chain(in_earlier_passes.flat_map(|run| sites.steps(*run).iter().rev()));
        let earlier = earlier.flat_map(|block| sites.blocks[*block as usize].sites.clone().rev());
        // Each site of the latest words, newest first, with its word and how far that has moved.
        let seen = |site, other| {
            let [latest, before] =
                self.history(states, execution, site, other).map(|index| word_at(self.words, index));
            (other, latest, latest.wrapping_sub(before))
        };
        let mut recent: Vec<_> =
            earlier.take(WORDS_SEARCHED).map(|other| seen(Site(own.start), Site(other))).collect();
        recent.reverse();
        recent.extend(own.clone().map(|site| seen(Site(own.end), Site(site))));

        for (site, index) in own.clone().map(Site).zip(recent.len() - own.len()..) {
            let (_, word, step) = recent[index];
            let mut best = [(u32::MAX, Site::NOTHING); CANDIDATES - FIXED_CANDIDATES];
            for &(other, latest, its_step) in recent[..index].iter().rev().take(WORDS_SEARCHED) {
                let distance = u64::BITS - (word.abs_diff(latest) >> 6).leading_zeros();
                let rank = if step != 0 && its_step == step { 0 } else { 1 + distance };
                if rank < best[1].0 && other != site && other != best[0].1 {
                    best[1] = (rank, other);
                    if rank < best[0].0 {
                        best.swap(0, 1);
                    }
                }
            }
            self.candidates[site.index()] = [Site::NOTHING, site, Site::PREVIOUS, best[0].1, best[1].1];
        }
    }

    /// Where the latest two words of `other` are, when the execution has come to `site`.
    fn history(&self, states: &[BlockState], execution: Execution, site: Site, other: Site) -> [usize; 2] {
        let block = self.blocks[other.index()] as usize;
        let [latest, before] = states[block].positions;
        let has_run_again = block == execution.block && other.0 < site.0;
        let positions = if has_run_again { [execution.position, latest] } else { [latest, before] };
        positions.map(|position| (position + other.0 - self.sites.blocks[block].sites.start) as usize)
    }
}

/// Where there has been no word, a base is 0.
fn word_at(words: &[u64], index: usize) -> u64 {
    words.get(index).copied().unwrap_or(0)
}
