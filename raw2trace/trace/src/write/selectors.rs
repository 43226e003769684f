//! Turns a chunk's passes into selectors. [`stored::runs`](crate::stored::runs) says what those are.

use super::id_table::HASH_MULTIPLIER;
use crate::RunId;
use crate::stored::runs::{Edge, WIDE_SELECTOR};

/// The table is this many times as large as its content, at least, so that nearly every first probe succeeds.
const SLOTS_FOR_EACH_PAIR: usize = 3;
/// A table of this many slots is quick to set up, so a chunk with enough passes gets one even for few pairs.
const CHEAP_SLOTS: usize = 1 << 15;

/// What [`encode_passes`] gives.
pub(super) struct EncodedPasses {
    pub selectors: Vec<u8>,
    pub additions: Vec<u32>,
    /// The edge and the run of each addition.
    pub successions: Vec<(Edge, RunId)>,
    /// How many passes each run has.
    pub run_counts: Vec<u64>,
}

/// A run after an edge.
#[derive(Clone, Copy)]
struct Pair {
    key: u64,
    /// The run's index in the edge's list.
    choice: u32,
    passes: u32,
}

const EMPTY: Pair = Pair { key: u64::MAX, choice: 0, passes: 0 };

fn key(edge: Edge, run: RunId) -> u64 {
    u64::from(edge.0) << u32::BITS | u64::from(run.0)
}

/// `slots` is a power of two.
fn home(key: u64, slots: usize) -> usize {
    (key.wrapping_mul(HASH_MULTIPLIER) >> 36) as usize & (slots - 1)
}

/// The slot that has a key, or else the empty one that it belongs in.
#[inline]
fn find(pairs: &[Pair], key: u64) -> usize {
    let mut slot = home(key, pairs.len());
    while pairs[slot].key != key && pairs[slot].key != EMPTY.key {
        slot = (slot + 1) & (pairs.len() - 1);
    }
    slot
}

fn grown(pairs: &[Pair]) -> Vec<Pair> {
    let mut larger = vec![EMPTY; 2 * pairs.len()];
    for pair in pairs.iter().filter(|pair| pair.key != EMPTY.key) {
        let slot = find(&larger, pair.key);
        larger[slot] = *pair;
    }
    larger
}

/// `last_edges` has the last edge of each run.
pub(super) fn encode_passes(passes: &[RunId], last_edges: &[Edge], block_count: usize) -> EncodedPasses {
    // It always has room for one selector for each pass that is left.
    let mut selectors = vec![0; passes.len()];
    let (mut additions, mut successions) = (Vec::new(), Vec::new());
    let mut edge = Edge::before_first(block_count);
    let mut first_unused = 0;
    // The reader has a list of runs for each edge. Here only its length and each run's index in it are needed.
    let mut list_lengths = vec![0u32; edge.index() + 1];
    let expected_pairs = last_edges.len() + last_edges.len() / 2 + 1;
    let slots = (SLOTS_FOR_EACH_PAIR * expected_pairs).max(CHEAP_SLOTS.min(passes.len() / 8));
    let mut pairs = vec![EMPTY; slots.next_power_of_two()];
    let key_bases = Vec::from_iter(last_edges.iter().map(|edge| key(*edge, RunId(0))));
    let (mut done, mut written) = (0, 0);
    while done < passes.len() {
        let rest = &passes[done..];
        let known =
            encode_known(rest, &key_bases, &mut pairs, key(edge, RunId(0)), &mut selectors[written..]);
        (done, written) = (done + known, written + known);
        let Some(&run) = passes.get(done) else { break };
        edge = done.checked_sub(1).map_or(edge, |before| last_edges[passes[before].index()]);
        if SLOTS_FOR_EACH_PAIR * additions.len() > pairs.len() {
            pairs = grown(&pairs);
        }
        let key = key(edge, run);
        let (first, slot) = (home(key, pairs.len()), find(&pairs, key));
        let pair = &mut pairs[slot];
        if pair.key != key {
            additions.push(if run.0 == first_unused { 0 } else { run.0 + 1 });
            successions.push((edge, run));
            first_unused += u32::from(run.0 == first_unused);
            *pair = Pair { key, choice: list_lengths[edge.index()], passes: 0 };
            list_lengths[edge.index()] += 1;
        }
        pair.passes += 1;
        let mut choice = pair.choice;
        while choice >= WIDE_SELECTOR.into() {
            selectors[written] = WIDE_SELECTOR;
            selectors.push(0);
            written += 1;
            choice -= u32::from(WIDE_SELECTOR);
        }
        selectors[written] = choice as u8;
        // The commoner pair gets the first probe. No slot between the two is empty, so the other is still found.
        if pairs[slot].passes > pairs[first].passes {
            pairs.swap(first, slot);
        }
        edge = last_edges[run.index()];
        (done, written) = (done + 1, written + 1);
    }
    // An empty slot has no passes, so it may be added to any run.
    let mut run_counts = vec![0; last_edges.len() + 1];
    for pair in &pairs {
        run_counts[last_edges.len().min(pair.key as u32 as usize)] += u64::from(pair.passes);
    }
    run_counts.pop();
    EncodedPasses { selectors, additions, successions, run_counts }
}

/// Encodes passes while the first probe finds their pair, and that takes one selector. Gives how many that was.
///
/// `key_bases` has the key of each run's last edge without a run, and `base` is that of the edge before these passes.
#[inline(never)]
fn encode_known(
    passes: &[RunId],
    key_bases: &[u64],
    pairs: &mut [Pair],
    mut base: u64,
    selectors: &mut [u8],
) -> usize {
    assert!(!pairs.is_empty());
    for (count, (run, selector)) in passes.iter().zip(&mut selectors[..passes.len()]).enumerate() {
        let key = base | u64::from(run.0);
        let pair = &mut pairs[home(key, pairs.len())];
        if pair.key != key || pair.choice >= WIDE_SELECTOR.into() {
            return count;
        }
        *selector = pair.choice as u8;
        pair.passes += 1;
        base = key_bases[run.index()];
    }
    passes.len()
}
