//! Which of many overlapping layers of code is on top at an address, in any generation.

use std::ops::Range;

use ptrec_raw::{Address, Generation};

/// The generations from `first` to `last`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generations {
    pub first: Generation,
    pub last: Generation,
}

impl Generations {
    pub const ALL: Self = Self { first: Generation(0), last: Generation(u32::MAX) };

    pub fn only(generation: Generation) -> Self {
        Self { first: generation, last: generation }
    }

    pub fn covers(self, other: Self) -> bool {
        self.first <= other.first && other.last <= self.last
    }

    /// The generations in both.
    pub fn and(self, other: Self) -> Self {
        Self { first: self.first.max(other.first), last: self.last.min(other.last) }
    }
}

/// What [`Layers::top`] finds.
pub struct Top {
    /// The index of the layer on top, in the list given to [`Layers::new`].
    pub layer: Option<usize>,
    /// The answer is the same up to this address.
    pub until: Address,
    /// The answer is the same in these generations.
    pub generations: Generations,
}

/// A segment tree over the layers' edges, so that a page rewritten thousands of times is as quick as any other.
#[derive(Default)]
pub struct Layers {
    /// Every address at which a layer begins or ends, in order. The interval from edge `n` is leaf `edges.len() + n`.
    edges: Vec<Address>,
    /// For each node, the generations and indices of the layers that span it, lowest first. Node `n` is the parent of
    /// `2n` and `2n + 1`, so all layers at an address are found on the way from its leaf to the root.
    nodes: Vec<Vec<(Generation, u32)>>,
}

impl Layers {
    /// Takes each layer's addresses and first generation, lowest layer first. Generations must not fall.
    pub fn new(layers: impl Iterator<Item = (Range<Address>, Generation)> + Clone) -> Self {
        let mut edges: Vec<Address> =
            layers.clone().flat_map(|(range, _)| [range.start, range.end]).collect();
        edges.sort_unstable();
        edges.dedup();
        let mut nodes = vec![Vec::new(); 2 * edges.len()];
        for ((range, generation), layer) in layers.zip(0..) {
            let leaf = |address| edges.len() + edges.partition_point(|edge| *edge < address);
            let (mut left, mut right) = (leaf(range.start), leaf(range.end));
            while left < right {
                if left % 2 == 1 {
                    nodes[left].push((generation, layer));
                }
                if right % 2 == 1 {
                    nodes[right - 1].push((generation, layer));
                }
                (left, right) = (left.div_ceil(2), right / 2);
            }
        }
        Self { edges, nodes }
    }

    pub fn top(&self, address: Address, generation: Generation) -> Top {
        let after = self.edges.partition_point(|edge| *edge <= address);
        let until = self.edges.get(after).copied().unwrap_or(Address(u64::MAX));
        let mut top = Top { layer: None, until, generations: Generations::ALL };
        let mut node = after.checked_sub(1).map_or(0, |leaf| self.edges.len() + leaf);
        while node > 0 {
            let (past, future) =
                self.nodes[node].split_at(self.nodes[node].partition_point(|it| it.0 <= generation));
            if let Some(&(first, layer)) = past.last() {
                top.layer = top.layer.max(Some(layer as usize));
                top.generations.first = top.generations.first.max(first);
            }
            if let Some((next, _)) = future.first() {
                top.generations.last = top.generations.last.min(Generation(next.0 - 1));
            }
            node /= 2;
        }
        top
    }

    /// Each edge, with what is on top from there on in `generation`.
    pub fn visible(&self, generation: Generation) -> impl Iterator<Item = (Address, Top)> {
        self.edges.iter().map(move |&start| (start, self.top(start, generation)))
    }
}
