//! Takes a few samples of each site's words, and of the words that might predict them.
//!
//! A site's samples are spread over all the times that it ran, at uneven distances so that they cannot fall in step
//! with a loop. At its first sample, a site also picks the other sites that are worth trying as its base.

use crate::stored::addresses::Site;

/// How many bases are tried for a site.
pub(super) const CANDIDATES: usize = 5;
/// The first candidates are the same for all: nothing, the site itself, and the word before.
const FIXED_CANDIDATES: usize = 3;
/// The others are picked from the sites of this many words before.
const WORDS_SEARCHED: usize = 24;
/// No site has more samples.
pub(super) const MOST_SAMPLES: usize = 64;

/// A word minus the latest word of each candidate.
pub(super) type Sample = [u64; CANDIDATES];

/// What was seen of one site.
pub(super) struct SiteSamples<'s> {
    pub site: Site,
    /// How often it ran.
    pub count: u32,
    pub candidates: [Site; CANDIDATES],
    /// There is one at least.
    pub samples: &'s [Sample],
}

pub(super) struct Sampler<'c> {
    /// These three are by [`Site`].
    counts: &'c [u32],
    states: Vec<State>,
    plans: Vec<Plan>,
    /// The samples of all sites, one site after another.
    samples: Vec<Sample>,
    random: u64,
}

/// What every word updates.
#[derive(Clone, Copy, Default)]
struct State {
    latest: u64,
    /// The low bits of how far its word moved last time.
    step: u32,
    /// How many more words go by before its next sample.
    countdown: u32,
}

#[derive(Clone, Copy, Default)]
struct Plan {
    candidates: [Site; CANDIDATES],
    /// Where its samples begin, how many it has, and how many it will have.
    first: u32,
    taken: u32,
    wanted: u32,
    /// Its words are cut into `wanted` stretches, with a sample in each. This is the index of the latest sample's word.
    position: u32,
}

impl<'c> Sampler<'c> {
    pub fn new(counts: &'c [u32]) -> Self {
        let mut total = 0;
        let plan = |count: &u32| {
            // A site that runs more often repays a better choice.
            let wanted = (2 + count.isqrt() / 2).min(*count).min(MOST_SAMPLES as u32);
            total += wanted;
            Plan { first: total - wanted, wanted, ..Plan::default() }
        };
        let plans = counts.iter().map(plan).collect();
        let (states, samples) = (vec![State::default(); counts.len()], vec![[0; CANDIDATES]; total as usize]);
        let mut sampler = Self { counts, states, plans, samples, random: 0 };
        for site in Site::FIRST.index()..counts.len() {
            sampler.states[site].countdown = sampler.place_next_sample(site);
        }
        sampler
    }

    #[inline(never)]
    pub fn add(&mut self, sites: &[Site], words: &[u64]) {
        let mut index = 0;
        while let Some(unsampled) = update(&mut self.states, &sites[index..], &words[index..]) {
            index += unsampled;
            if let Some(previous) = index.checked_sub(1) {
                self.states[Site::PREVIOUS.index()].latest = words[previous];
            }
            self.sample(sites[index], words[index], &sites[index.saturating_sub(WORDS_SEARCHED)..index]);
        }
        if let Some(last) = words.last() {
            self.states[Site::PREVIOUS.index()].latest = *last;
        }
    }

    /// Takes a sample, and leaves the word itself for [`update`].
    fn sample(&mut self, site: Site, word: u64, recent: &[Site]) {
        if self.plans[site.index()].taken == 0 {
            self.plans[site.index()].candidates = self.candidates(site, word, recent);
        }
        let plan = &mut self.plans[site.index()];
        self.samples[(plan.first + plan.taken) as usize] =
            plan.candidates.map(|base| word.wrapping_sub(self.states[base.index()].latest));
        plan.taken += 1;
        let position = plan.position;
        let is_done = plan.taken == plan.wanted;
        self.states[site.index()].countdown =
            if is_done { u32::MAX } else { self.place_next_sample(site.index()) - position };
    }

    /// Picks the word of a site's next sample, and gives its index among the site's words.
    fn place_next_sample(&mut self, site: usize) -> u32 {
        // Knuth's linear congruential generator. Its seed is fixed, so that the same words give the same bytes.
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let plan = &mut self.plans[site];
        let start_of = |stretch: u32| stretch * self.counts[site] / plan.wanted;
        let (start, end) = (start_of(plan.taken), start_of(plan.taken + 1));
        plan.position = start + (((self.random >> 32) * u64::from(end - start)) >> 32) as u32;
        plan.position
    }

    /// A good base has just moved as far as this site has, or else is near it.
    fn candidates(&self, site: Site, word: u64, recent: &[Site]) -> [Site; CANDIDATES] {
        let step = word.wrapping_sub(self.states[site.index()].latest) as u32;
        let mut best = [(u32::MAX, Site::NOTHING); CANDIDATES - FIXED_CANDIDATES];
        for &other in recent.iter().rev() {
            let state = &self.states[other.index()];
            let distance = (word.abs_diff(state.latest) >> 6).checked_ilog2().map_or(0, |bits| bits + 1);
            let rank = if step != 0 && state.step == step { 0 } else { 1 + distance };
            if rank < best[1].0 && other != site && other != best[0].1 {
                best[1] = (rank, other);
                if rank < best[0].0 {
                    best.swap(0, 1);
                }
            }
        }
        [Site::NOTHING, site, Site::PREVIOUS, best[0].1, best[1].1]
    }

    /// After all words, the samples of each real site.
    pub fn sites(&self) -> impl Iterator<Item = SiteSamples<'_>> {
        (Site::FIRST.0..self.plans.len() as u32).map(Site).map(|site| {
            let Plan { candidates, first, taken, .. } = self.plans[site.index()];
            let samples = &self.samples[first as usize..][..taken as usize];
            SiteSamples { site, count: self.counts[site.index()], candidates, samples }
        })
    }
}

/// Follows the words up to the first that is to be sampled, and gives its index.
#[inline]
fn update(states: &mut [State], sites: &[Site], words: &[u64]) -> Option<usize> {
    sites.iter().zip(words).position(|(site, &word)| {
        let state = &mut states[site.index()];
        let Some(countdown) = state.countdown.checked_sub(1) else { return true };
        *state = State { latest: word, step: word.wrapping_sub(state.latest) as u32, countdown };
        false
    })
}
