//! A group's counts section, from which a profile can be made without walking a chunk.

use serde::{Deserialize, Serialize};

use crate::error::Parsed;
use crate::{BlockCount, BlockId};

/// A group's counts, in order of block.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Counts {
    /// The ids of the blocks, each relative to the one before.
    pub blocks: Vec<u32>,
    pub taken: Vec<u64>,
    pub not_taken: Vec<u64>,
}

impl Counts {
    pub fn resolve(self, block_count: usize) -> Parsed<Vec<BlockCount>> {
        let mut block = 0u32;
        let mut next = |distance: u32, taken: u64, not_taken: u64| {
            block = block.checked_add(distance).filter(|block| (*block as usize) < block_count)?;
            Some(BlockCount { block: BlockId(block), executed: taken.checked_add(not_taken)?, taken })
        };
        let rows = self.blocks.into_iter().zip(self.taken).zip(self.not_taken);
        rows.map(|((distance, taken), not)| {
            next(distance, taken, not).ok_or("a count is out of range".into())
        })
        .collect()
    }
}
