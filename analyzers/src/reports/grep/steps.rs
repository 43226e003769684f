//! Which steps of a pattern each instruction can stand for.

use std::ops::Range;

use ptrec_trace::{BlockId, Trace};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::pattern::{Sequence, StepSet};
use crate::code::decode;
use crate::{Counts, opcode};

/// An instruction that did not run in the selection stands for no step. Nor does one for a step that its neighbours in
/// its block rule out: the `mov` in `mov; syscall` must lie before a `syscall`, or at the end of a block.
pub(super) struct StepTables {
    pub sequence: Sequence,
    pub of_instruction: Vec<StepSet>,
    /// Those of any of a block's instructions.
    pub of_block: Vec<StepSet>,
}

impl StepTables {
    pub fn new(trace: &Trace, counts: &Counts, sequence: Sequence) -> Self {
        let of_encoding = steps_of_encodings(trace, &sequence);
        let mut by_opcode = vec![0; trace.instructions().len()];
        for (id, _) in counts.executed() {
            by_opcode[id.index()] = of_encoding[trace.instruction(id).encoding.index()];
        }
        let mut of_instruction = vec![0; by_opcode.len()];
        let adjacent = sequence.adjacent_steps();
        let mut own = Vec::new();
        let of_block = (0..trace.block_count() as u32).map(|block| {
            let ids = ids_of(trace, BlockId(block));
            own.clear();
            own.extend_from_slice(&by_opcode[ids.clone()]);
            rule_out(&mut own, adjacent);
            // A block that an interrupt cut short shares its instructions with the whole one.
            for (shared, steps) in of_instruction[ids].iter_mut().zip(&own) {
                *shared |= steps;
            }
            own.iter().fold(0, |all, steps| all | steps)
        });
        let of_block = of_block.collect();
        Self { sequence, of_instruction, of_block }
    }
}

/// The indexes of a block's instructions.
pub(super) fn ids_of(trace: &Trace, block: BlockId) -> Range<usize> {
    let start = trace.block_start(block).index();
    start..start + trace.block(block).len()
}

fn steps_of_encodings(trace: &Trace, sequence: &Sequence) -> Vec<StepSet> {
    let steps_of = |known: &mut FxHashMap<_, _>, encoding| {
        let mnemonic = decode(encoding).map(|instruction| instruction.mnemonic());
        *known.entry(mnemonic).or_insert_with(|| sequence.steps_of(&opcode(encoding)))
    };
    trace.encodings().par_iter().with_min_len(1 << 13).map_init(FxHashMap::default, steps_of).collect()
}

/// Takes from a block's instructions the steps that their neighbours contradict. The `adjacent` steps must directly
/// follow the one before.
fn rule_out(block: &mut [StepSet], adjacent: StepSet) {
    for index in 1..block.len() {
        block[index] &= !adjacent | block[index - 1] << 1;
    }
    for index in (1..block.len()).rev() {
        block[index - 1] &= (!adjacent | block[index]) >> 1 | 1 << (StepSet::BITS - 1);
    }
}
