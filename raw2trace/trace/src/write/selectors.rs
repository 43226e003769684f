//! Turns a chunk's passes into selectors. [`stored::runs`](crate::stored::runs) says what those are.

use super::id_table::HASH_MULTIPLIER;
use crate::RunId;
use crate::stored::runs::{Edge, WIDE_SELECTOR};

/// The table is this many times as large as its content, at least, so that nearly every first probe succeeds.
const SLOTS_FOR_EACH_PAIR: usize = 3;
/// A table of this many slots is quick to set up, so a chunk with enough passes gets one even for few pairs.
const CHEAP_SLOTS: usize = 1 << 15;
/// Selectors are gathered in a buffer of this length, which always has room for a pass with so many wide ones.
const BUFFER_LENGTH: usize = 2048;
const MOST_WIDE: usize = 16;

/// What [`encode_passes`] gives.
pub(super) struct EncodedPasses {
    pub selectors: Vec<u8>,
    pub additions: Vec<u32>,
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
    let mut selectors = Vec::with_capacity(passes.len());
    let mut additions = Vec::new();
    let mut edge = Edge::before_first(block_count);
    let mut first_unused = 0;
    // The reader has a list of runs for each edge. Here only its length and each run's index in it are needed.
    let mut list_lengths = vec![0u32; edge.index() + 1];
    let expected_pairs = last_edges.len() + last_edges.len() / 2 + 1;
    let slots = (SLOTS_FOR_EACH_PAIR * expected_pairs).max(CHEAP_SLOTS.min(passes.len() / 8));
    let mut pairs = vec![EMPTY; slots.next_power_of_two()];
    let mut rest = passes;
    let mut buffer = [0; BUFFER_LENGTH];
    loop {
        let (known, written) = encode_known(rest, last_edges, &mut pairs, &mut edge, &mut buffer);
        selectors.extend_from_slice(&buffer[..written]);
        let Some((&run, later)) = rest[known..].split_first() else { break };
        rest = later;
        if SLOTS_FOR_EACH_PAIR * additions.len() > pairs.len() {
            pairs = grown(&pairs);
        }
        let key = key(edge, run);
        let slot = find(&pairs, key);
        let pair = &mut pairs[slot];
        if pair.key != key {
            additions.push(if run.0 == first_unused { 0 } else { run.0 + 1 });
            first_unused += u32::from(run.0 == first_unused);
            *pair = Pair { key, choice: list_lengths[edge.index()], passes: 0 };
            list_lengths[edge.index()] += 1;
        }
        pair.passes += 1;
        let wide = u32::from(WIDE_SELECTOR);
        selectors.extend(std::iter::repeat_n(WIDE_SELECTOR, (pair.choice / wide) as usize));
        selectors.push((pair.choice % wide) as u8);
        edge = last_edges[run.index()];
    }
    // An empty slot has no passes, so it may be added to any run.
    let mut run_counts = vec![0; last_edges.len() + 1];
    for pair in &pairs {
        run_counts[last_edges.len().min(pair.key as u32 as usize)] += u64::from(pair.passes);
    }
    run_counts.pop();
    EncodedPasses { selectors, additions, run_counts }
}

/// Encodes passes while their pairs are known and there is room. Gives how many passes and selectors that was.
#[inline(never)]
fn encode_known(
    passes: &[RunId],
    last_edges: &[Edge],
    pairs: &mut [Pair],
    latest: &mut Edge,
    selectors: &mut [u8; BUFFER_LENGTH],
) -> (usize, usize) {
    assert!(!pairs.is_empty());
    let mut edge = *latest;
    let (mut count, mut written) = (0, 0);
    'passes: while count < passes.len() && written < BUFFER_LENGTH - MOST_WIDE {
        let run = passes[count];
        let key = key(edge, run);
        let mut slot = home(key, pairs.len());
        while pairs[slot].key != key {
            if pairs[slot].key == EMPTY.key {
                break 'passes;
            }
            slot = (slot + 1) & (pairs.len() - 1);
        }
        let pair = &mut pairs[slot];
        selectors[written] = pair.choice as u8;
        if pair.choice >= WIDE_SELECTOR.into() {
            let wide = (pair.choice / u32::from(WIDE_SELECTOR)) as usize;
            if wide > MOST_WIDE {
                break;
            }
            selectors[written..][..MOST_WIDE].fill(WIDE_SELECTOR);
            written += wide;
            selectors[written] = (pair.choice % u32::from(WIDE_SELECTOR)) as u8;
        }
        pair.passes += 1;
        edge = last_edges[run.index()];
        count += 1;
        written += 1;
    }
    *latest = edge;
    (count, written)
}
