//! Decides when to take a sample, and which fragments in it deserve a hot path.
//!
//! Sampling and retranslating take the supervisor's time from packing, so both back off. Samples grow rarer while they
//! bring little, and each further path from one address needs many more visits than the one before.

use std::cmp::Reverse;

use ptrec_raw::Address;
use rustc_hash::FxHashMap;

use super::growth::{self, HotPath};
use super::sample::{LogSample, Visits};
use crate::engines::software::dbt::pack::{FragmentId, ThreadLog};
use crate::engines::software::dbt::runtime::ExitId;

/// A fragment is hot when it has had about this many visits. With fewer, more paths would never repay their
/// translation.
pub(super) const HOT_VISITS: u32 = 800;
/// After each attempt at a path from one address, the next needs this many times the visits.
pub(super) const RETRY_FACTOR: u32 = 8;
const MAX_ATTEMPTS: u8 = 5;
/// A fragment with fewer visits in a sample is ignored, since they could not show a favourite way.
const MIN_VISITS_IN_SAMPLE: usize = 3;
/// This bounds the time for which the supervisor serves no request.
const MAX_PATHS_PER_SAMPLE: usize = 64;

/// After a sample with more paths than this, the interval between samples is divided by [`INTERVAL_DIVISOR`]. After any
/// other it is about doubled.
const FEW_PATHS: usize = 2;
const INTERVAL_DIVISOR: u32 = 4;
/// In chunks. Sampling a chunk takes as long as packing it, and a large program always has more paths to find.
const MIN_INTERVAL: u32 = 3;
/// This bounds how long a new phase of the program goes unnoticed.
const MAX_INTERVAL: u32 = 64;

/// What is known of an address space's hot code.
#[derive(Default)]
pub struct HotPathSelector {
    /// How many chunks are left out between two samples.
    interval: u32,
    chunks_since_sample: u32,
    /// By [`FragmentId`].
    heat: Vec<Heat>,
    /// How often a path from each address has been tried.
    attempts: FxHashMap<Address, u8>,
}

/// A sample of a large program names thousands of fragments, so this is small and found without hashing.
#[derive(Clone, Copy, Default)]
struct Heat {
    /// An estimate of its visits since it was last considered for a path.
    visits: u32,
    /// Its visits in the present sample, and 0 between samples.
    in_sample: u16,
    /// While visits are gathered, 1 more than its place among the sample's hot fragments. Otherwise 0.
    rank: u16,
}

impl HotPathSelector {
    /// Counts the chunk that the supervisor is about to pack, and returns whether a sample is due.
    pub fn count_chunk(&mut self, log: &ThreadLog) -> bool {
        // The supervisor may come back to a chunk that it has left half packed.
        self.chunks_since_sample += u32::from(log.is_at_chunk_start());
        self.chunks_since_sample > self.interval
    }

    /// The paths that are worth translating, given the exits of a chunk.
    pub fn select(
        &mut self,
        log: &ThreadLog,
        ids: &[ExitId],
        is_live: impl Fn(FragmentId) -> bool,
    ) -> Vec<HotPath> {
        let sample = LogSample { ids, fragments: &log.exits.fragments() };
        let chunks = std::mem::take(&mut self.chunks_since_sample);
        let paths = self.select_in(sample, chunks, is_live);
        self.interval = if paths.len() > FEW_PATHS {
            (self.interval / INTERVAL_DIVISOR).max(MIN_INTERVAL)
        } else {
            MAX_INTERVAL.min(2 * self.interval + 1)
        };
        paths
    }

    /// `chunks` is how many chunks the sample stands for.
    pub(super) fn select_in(
        &mut self,
        sample: LogSample,
        chunks: u32,
        is_live: impl Fn(FragmentId) -> bool,
    ) -> Vec<HotPath> {
        let mut paths = Vec::new();
        // How many of each fragment's visits will run inside the paths that have been chosen so far.
        let mut absorbed = FxHashMap::<FragmentId, usize>::default();
        for (fragment, visits) in self.hot_fragments(sample, chunks, is_live) {
            if paths.len() == MAX_PATHS_PER_SAMPLE {
                break;
            }
            self.heat[fragment.0 as usize].visits = 0;
            // The visits in this sample would then say little about those that will remain.
            if 2 * absorbed.get(&fragment).copied().unwrap_or(0) > visits.len() {
                continue;
            }
            *self.attempts.entry(sample.fragments.start(fragment)).or_default() += 1;
            let is_head = |address| self.attempts.contains_key(&address);
            let absorb = |fragment, count| *absorbed.entry(fragment).or_default() += count;
            paths.extend(growth::grow(sample, &visits, is_head, absorb));
        }
        for (fragment, count) in absorbed {
            let heat = &mut self.heat[fragment.0 as usize];
            heat.visits = heat.visits.saturating_sub((count as u32).saturating_mul(chunks));
        }
        paths
    }

    /// Adds a sample to the estimates. Returns the fragments that are hot now with their visits in it, the busiest first.
    fn hot_fragments(
        &mut self,
        sample: LogSample,
        chunks: u32,
        is_live: impl Fn(FragmentId) -> bool,
    ) -> Vec<(FragmentId, Visits)> {
        // Syscalls are counted under one more id.
        let no_fragment = FragmentId(sample.fragments.count() as u32);
        self.heat.resize(sample.fragments.count() + 1, Heat::default());
        let fragment_of = |&id| sample.fragments.exit(id).map_or(no_fragment, |exit| exit.fragment);
        let visited: Vec<_> = sample.ids.iter().map(fragment_of).collect();

        // Whether a fragment is new to the list is hard to predict. So each is stored, and only some are kept.
        let mut frequent = vec![no_fragment; visited.len() / MIN_VISITS_IN_SAMPLE + 1];
        let mut kept = 0;
        for &fragment in &visited {
            let heat = &mut self.heat[fragment.0 as usize];
            heat.in_sample += 1;
            frequent[kept] = fragment;
            kept += usize::from(usize::from(heat.in_sample) == MIN_VISITS_IN_SAMPLE);
        }
        frequent.truncate(kept);
        frequent.retain(|&fragment| {
            fragment != no_fragment && self.warm(fragment, chunks, sample) && is_live(fragment)
        });
        frequent
            .sort_unstable_by_key(|fragment| (Reverse(self.heat[fragment.0 as usize].in_sample), fragment.0));
        for (rank, fragment) in (1..).zip(&frequent) {
            self.heat[fragment.0 as usize].rank = rank;
        }

        let mut hot: Vec<_> = frequent.into_iter().map(|fragment| (fragment, Visits::new())).collect();
        for (entry, fragment) in visited.iter().enumerate() {
            let heat = &mut self.heat[fragment.0 as usize];
            heat.in_sample = 0;
            if let Some(index) = heat.rank.checked_sub(1) {
                hot[usize::from(index)].1.push(entry as u16);
            }
        }
        for (fragment, _) in &hot {
            self.heat[fragment.0 as usize].rank = 0;
        }
        hot
    }

    /// Adds a fragment's visits in the sample to its estimate, and returns whether that makes it hot.
    fn warm(&mut self, fragment: FragmentId, chunks: u32, sample: LogSample) -> bool {
        let heat = &mut self.heat[fragment.0 as usize];
        heat.visits = heat.visits.saturating_add(u32::from(heat.in_sample).saturating_mul(chunks));
        heat.visits >= HOT_VISITS && {
            let attempts = self.attempts.get(&sample.fragments.start(fragment)).copied().unwrap_or(0);
            attempts < MAX_ATTEMPTS && heat.visits >= HOT_VISITS * RETRY_FACTOR.pow(attempts.into())
        }
    }
}
