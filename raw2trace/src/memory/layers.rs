//! Which of many overlapping pieces of code is on top at an address, in any view.

use std::ops::Range;

use ptrec_raw::{Address, View};

/// The views from `first` to `last`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Views {
    pub first: View,
    pub last: View,
}

impl Views {
    pub const ALL: Self = Self { first: View(0), last: View(u32::MAX) };

    pub fn only(view: View) -> Self {
        Self { first: view, last: view }
    }

    pub fn covers(self, other: Self) -> bool {
        self.first <= other.first && other.last <= self.last
    }

    /// The views in both.
    pub fn and(self, other: Self) -> Self {
        Self { first: self.first.max(other.first), last: self.last.min(other.last) }
    }
}

/// What [`Layers::top`] finds.
pub struct Top {
    /// The place, in the list given to [`Layers::new`], of the layer on top.
    pub layer: Option<usize>,
    /// The answer is the same up to this address,
    pub until: Address,
    /// and in these views.
    pub views: Views,
}

/// A segment tree over the layers' edges, so that a page rewritten thousands of times is as quick as any other.
#[derive(Default)]
pub struct Layers {
    edges: Vec<Address>,
    /// For each node, the layers that span it, lowest first.
    nodes: Vec<Vec<(View, u32)>>,
}

impl Layers {
    /// Takes each layer's addresses and first view, lowest layer first. Views must not fall.
    pub fn new(layers: impl Iterator<Item = (Range<Address>, View)> + Clone) -> Self {
        let mut edges: Vec<Address> =
            layers.clone().flat_map(|(range, _)| [range.start, range.end]).collect();
        edges.sort_unstable();
        edges.dedup();
        let mut nodes = vec![Vec::new(); 2 * edges.len()];
        for ((range, view), layer) in layers.zip(0..) {
            let leaf = |address| edges.len() + edges.partition_point(|edge| *edge < address);
            let (mut left, mut right) = (leaf(range.start), leaf(range.end));
            while left < right {
                if left % 2 == 1 {
                    nodes[left].push((view, layer));
                }
                if right % 2 == 1 {
                    nodes[right - 1].push((view, layer));
                }
                (left, right) = (left.div_ceil(2), right / 2);
            }
        }
        Self { edges, nodes }
    }

    pub fn top(&self, address: Address, view: View) -> Top {
        let after = self.edges.partition_point(|edge| *edge <= address);
        let until = self.edges.get(after).copied().unwrap_or(Address(u64::MAX));
        let mut top = Top { layer: None, until, views: Views::ALL };
        let mut node = after.checked_sub(1).map_or(0, |leaf| self.edges.len() + leaf);
        while node > 0 {
            let (past, future) =
                self.nodes[node].split_at(self.nodes[node].partition_point(|it| it.0 <= view));
            if let Some(&(first, layer)) = past.last() {
                top.layer = top.layer.max(Some(layer as usize));
                top.views.first = top.views.first.max(first);
            }
            if let Some((next, _)) = future.first() {
                top.views.last = top.views.last.min(View(next.0 - 1));
            }
            node /= 2;
        }
        top
    }

    /// The start of each stretch of addresses, with what is on top of it in `view`.
    pub fn visible(&self, view: View) -> impl Iterator<Item = (Address, Top)> {
        self.edges.iter().map(move |&start| (start, self.top(start, view)))
    }
}
