//! Makes a chunk's summary from its words.
//!
//! Nearly every word is the address of one small access. So each word is marked as if it were, and such accesses are
//! counted by how often their sites ran. Only the other operands are looked at one by one. Their masks and lengths
//! leave marks too, which does no harm: a summary may say too much.

use super::BlockOperands;
use crate::addresses::sites::Sites;
use crate::addresses::{LARGEST_SMALL_ACCESS, SummaryBuilder};
use crate::operand::{Extent, MemoryOperand};
use crate::stored::addresses::Site;
use crate::{AccessKind, AccessSummary};

pub(super) struct Summarizer {
    summary: SummaryBuilder,
    /// Both are by [`Site`]. They are apart so that the first, which every word needs, is small.
    roles: Vec<Role>,
    /// Where an operand begins that is not one small access.
    operands: Vec<Option<MemoryOperand>>,
}

#[derive(Clone, Copy, Default)]
struct Role {
    is_write: bool,
    has_operand: bool,
}

impl Summarizer {
    pub fn new(sites: &Sites, of_blocks: &BlockOperands) -> Self {
        let mut summary = SummaryBuilder::new();
        let mut roles = vec![Role::default(); sites.counts.len()];
        let mut operands = vec![None; sites.counts.len()];
        for (block, first) in &sites.blocks {
            let mut site = first.index();
            for operand in of_blocks.get(block).into_iter().flat_map(|operands| operands.iter()) {
                if operand.extent == Extent::Whole && operand.size <= LARGEST_SMALL_ACCESS {
                    summary.count(operand.kind, sites.counts[site].into());
                    roles[site].is_write = operand.kind == AccessKind::Write;
                } else {
                    roles[site].has_operand = true;
                    operands[site] = Some(*operand);
                }
                site += operand.word_count();
            }
        }
        Self { summary, roles, operands }
    }

    /// The words must be those of whole passes.
    #[inline(never)]
    pub fn add(&mut self, sites: &[Site], words: &[u64]) {
        let roles = self.roles.as_slice();
        for (index, (site, &word)) in sites.iter().zip(words).enumerate() {
            let role = roles[site.index()];
            self.summary.mark(word, role.is_write);
            if role.has_operand {
                add_operand(&mut self.summary, self.operands[site.index()], &words[index..]);
            }
        }
    }

    pub fn finish(self) -> AccessSummary {
        self.summary.finish()
    }
}

#[cold]
fn add_operand(summary: &mut SummaryBuilder, operand: Option<MemoryOperand>, words: &[u64]) {
    for access in operand.into_iter().flat_map(|operand| operand.accesses(words)) {
        summary.add(&access);
    }
}
