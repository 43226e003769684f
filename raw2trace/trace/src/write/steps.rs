//! The steps of a chunk's runs.

use rustc_hash::FxHashMap;

use crate::stored::runs::Edge;
use crate::{BlockId, Step};

/// A list of steps, in the form that a chunk stores: each block once, and for each step an index among those.
#[derive(Clone, Debug, Default)]
pub struct Steps {
    /// In order of first use.
    pub(super) blocks: Vec<BlockId>,
    pub(super) edges: Vec<Edge>,
    /// The index of each block, as far as [`Self::push`] has needed it.
    indexes: FxHashMap<BlockId, u32>,
}

impl Steps {
    /// Takes distinct blocks in order of first use, and for each step its block's index and whether it was taken.
    pub fn numbered(blocks: Vec<BlockId>, steps: impl Iterator<Item = (u32, bool)>) -> Self {
        let edges = steps.map(|(index, taken)| Edge::new(index, taken)).collect();
        Self { blocks, edges, indexes: FxHashMap::default() }
    }

    /// Adds a step at the end.
    pub fn push(&mut self, Step { block, taken }: Step) {
        self.indexes.extend(self.blocks.iter().copied().zip(0..).skip(self.indexes.len()));
        let index = *self.indexes.entry(block).or_insert_with(|| {
            self.blocks.push(block);
            self.blocks.len() as u32 - 1
        });
        self.edges.push(Edge::new(index, taken));
    }

    /// The steps in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Step> {
        self.edges.iter().map(|edge| Step { block: self.blocks[edge.block_index()], taken: edge.is_taken() })
    }

    /// How many there are.
    #[expect(clippy::len_without_is_empty, reason = "it only gives the ends of runs")]
    pub fn len(&self) -> usize {
        self.edges.len()
    }
}

impl Extend<Step> for Steps {
    fn extend<I: IntoIterator<Item = Step>>(&mut self, steps: I) {
        steps.into_iter().for_each(|step| self.push(step));
    }
}

impl From<Vec<Step>> for Steps {
    fn from(list: Vec<Step>) -> Self {
        let mut steps = Self::default();
        steps.extend(list);
        steps
    }
}
