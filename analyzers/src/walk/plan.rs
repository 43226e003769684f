//! Works out, once for each run of a chunk, what every pass through it means for a walk.

use anyhow::Result;
use ptrec_trace::{Chunk, ChunkInfo, Flow, Instruction, InstructionId, Run};

use crate::stack::{Landing, Piece, Transfer};
use crate::{FunctionId, Functions, Selection};

/// A part of a run that is selected or not as a whole.
pub(super) struct Part {
    pub piece: Piece,
    pub first_step: u32,
    /// How many instructions of that step come before it.
    pub skip: u32,
    pub is_in_space: bool,
    /// Whether `--module` and `--function` choose it.
    pub is_named: bool,
}

/// A decompressed chunk, with each of its runs cut into parts.
pub(super) struct Plan<'t> {
    pub chunk: Chunk<'t>,
    parts: Vec<Part>,
    /// Where each run's parts begin, and where the last one's end.
    bounds: Vec<usize>,
}

impl<'t> Plan<'t> {
    /// With `functions`, runs are cut wherever the function or the stack may change.
    pub fn new(
        selection: &Selection<'t>,
        info: &'t ChunkInfo,
        functions: Option<&Functions>,
    ) -> Result<Self> {
        let chunk = selection.trace().read(info)?;
        let (mut parts, mut bounds) = (Vec::with_capacity(chunk.runs().len()), vec![0]);
        for run in chunk.runs() {
            match functions {
                Some(functions) => cut(selection, functions, &chunk, run, &mut parts),
                None => parts.push(whole(selection, run)),
            }
            bounds.push(parts.len());
        }
        Ok(Self { chunk, parts, bounds })
    }

    #[inline]
    pub fn parts(&self, run: &Run) -> &[Part] {
        &self.parts[self.bounds[run.id.index()]..self.bounds[run.id.index() + 1]]
    }
}

fn whole(selection: &Selection, run: &Run) -> Part {
    let piece = Piece {
        function: FunctionId::NONE,
        start: run.address,
        landing: Landing::Unknown,
        is_trampoline: false,
        length: run.instructions,
        exit: Transfer::Onward,
    };
    Part { piece, first_step: 0, skip: 0, is_in_space: selection.has_address(run.address), is_named: true }
}

fn cut(selection: &Selection, functions: &Functions, chunk: &Chunk, run: &Run, parts: &mut Vec<Part>) {
    let (trace, first_part) = (selection.trace(), parts.len());
    for (step, first_step) in chunk.steps(run).iter().zip(0..) {
        let (block, start) = (trace.block(step.block), trace.block_start(step.block));
        let mut done = 0;
        while done < block.len() {
            let id = InstructionId(start.0 + done as u32);
            let (function, length) = (functions.of(id), functions.extent(id).min(block.len() - done));
            let exit = transfer(&block[done + length - 1]);
            match parts[first_part..].last_mut().map(|part| &mut part.piece) {
                Some(open) if open.function == function && !changes_stack(open.exit) => {
                    (open.length, open.exit) = (open.length + length as u64, exit);
                }
                _ => parts.push(Part {
                    piece: Piece {
                        function,
                        start: block[done].address,
                        landing: functions.landing(id),
                        is_trampoline: functions.get(function).is_trampoline,
                        length: length as u64,
                        exit,
                    },
                    first_step,
                    skip: done as u32,
                    is_in_space: selection.has_address(run.address),
                    is_named: selection.has_function(function),
                }),
            }
            done += length;
        }
    }
}

/// Whether a transfer changes the stack even if it stays in the function.
pub(super) fn changes_stack(transfer: Transfer) -> bool {
    matches!(transfer, Transfer::Call { .. } | Transfer::Return)
}

fn transfer(last: &Instruction) -> Transfer {
    match last.flow {
        Flow::Call | Flow::IndirectCall => Transfer::Call { returns_to: last.end() },
        Flow::Return => Transfer::Return,
        Flow::IndirectJump | Flow::FarJump => Transfer::IndirectJump,
        _ => Transfer::Onward,
    }
}
