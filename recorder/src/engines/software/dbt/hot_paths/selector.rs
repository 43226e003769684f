//! Decides when to take a sample, and which fragments in it deserve a hot path.
//!
//! Sampling and retranslating take the supervisor's time from packing, so both back off. Samples grow rarer while they
//! bring little, and each further path from one address needs many more visits than the one before.

use ptrec_raw::Address;
use rustc_hash::FxHashMap;

use super::growth::{self, HotPath};
use super::sample::LogSample;
use crate::engines::software::dbt::pack::{FragmentId, ThreadLog};
use crate::engines::software::dbt::runtime::ExitId;

/// A fragment is hot when it has had about this many visits. With fewer, more paths would never repay their
/// translation.
pub(super) const HOT_VISITS: u32 = 800;
/// After each attempt at a path from one address, the next needs this many times the visits.
pub(super) const RETRY_FACTOR: u32 = 16;
const MAX_ATTEMPTS: u8 = 5;
/// A fragment with fewer visits in a sample is ignored, since they could not show a favourite way.
const MIN_VISITS_IN_SAMPLE: usize = 3;
/// This bounds the time for which the supervisor serves no request.
const MAX_PATHS_PER_SAMPLE: usize = 24;

/// After a sample with more paths than this, the interval between samples is divided by [`INTERVAL_DIVISOR`]. After any
/// other it is about doubled.
const FEW_PATHS: usize = 2;
const INTERVAL_DIVISOR: u32 = 4;
/// In chunks. This bounds how long a new phase of the program goes unnoticed.
const MAX_INTERVAL: u32 = 64;

/// What is known of an address space's hot code.
#[derive(Default)]
pub struct HotPathSelector {
    /// How many chunks are left out between two samples.
    interval: u32,
    chunks_since_sample: u32,
    /// An estimate of each fragment's visits since it was last considered for a path.
    visits: FxHashMap<FragmentId, u32>,
    /// How often a path from each address has been tried.
    attempts: FxHashMap<Address, u8>,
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
        let sample = LogSample { ids, exits: &log.exits, fragments: &log.exits.fragments() };
        let chunks = std::mem::take(&mut self.chunks_since_sample);
        let paths = self.select_in(sample, chunks, is_live);
        self.interval = if paths.len() > FEW_PATHS {
            self.interval / INTERVAL_DIVISOR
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
        for (fragment, visits) in sample.busiest_fragments(MIN_VISITS_IN_SAMPLE) {
            if !is_live(fragment) {
                continue;
            }
            let remaining = visits.len().saturating_sub(absorbed.get(&fragment).copied().unwrap_or(0));
            let total = self.visits.entry(fragment).or_default();
            *total = total.saturating_add((remaining as u32).saturating_mul(chunks));

            let start = sample.fragments.start(fragment);
            let attempts = self.attempts.get(&start).copied().unwrap_or(0);
            let is_hot = attempts < MAX_ATTEMPTS && *total >= HOT_VISITS * RETRY_FACTOR.pow(attempts.into());
            // The visits in this sample would then say little about those that will remain.
            let is_mostly_absorbed = 2 * remaining < visits.len();
            if !is_hot || is_mostly_absorbed || paths.len() >= MAX_PATHS_PER_SAMPLE {
                continue;
            }
            *total = 0;
            self.attempts.insert(start, attempts + 1);
            let is_head = |address| self.attempts.contains_key(&address);
            let absorb = |fragment, count| *absorbed.entry(fragment).or_default() += count;
            paths.extend(growth::grow(sample, &visits, is_head, absorb));
        }
        paths
    }
}
