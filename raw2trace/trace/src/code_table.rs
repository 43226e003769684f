//! The code that ran, as a reader holds it in memory.

use std::ops::Range;

use crate::error::Parsed;
use crate::stored::{self, BlockSpan};
use crate::{BlockId, Encoding, Instruction, InstructionId};

/// A trace's encodings, instructions and blocks. Every id in them has been checked, and no block is empty.
pub(crate) struct CodeTable {
    pub encodings: Vec<Encoding>,
    pub instructions: Vec<Instruction>,
    blocks: Vec<BlockSpan>,
}

impl CodeTable {
    pub fn load(stored: &stored::Code, module_count: usize) -> Parsed<Self> {
        let encodings = stored.encodings()?;
        let instructions = stored.instructions(&encodings, module_count)?;
        let blocks = stored.blocks(instructions.len())?;
        Ok(Self { encodings, instructions, blocks })
    }

    pub fn block_count(&self) -> usize {
        self.blocks.len()
    }

    #[inline]
    pub fn block(&self, id: BlockId) -> &[Instruction] {
        let BlockSpan { start, end } = self.blocks[id.index()];
        &self.instructions[start as usize..end as usize]
    }

    /// The ids of a block's instructions.
    pub fn block_ids(&self, id: BlockId) -> Range<u32> {
        let BlockSpan { start, end } = self.blocks[id.index()];
        start..end
    }

    #[inline]
    pub fn block_start(&self, id: BlockId) -> InstructionId {
        InstructionId(self.blocks[id.index()].start)
    }
}
