//! Goes through a thread backward, from its fatal signal.

use std::ops::{ControlFlow, Range};

use anyhow::Result;
use ptrec_trace::operand::OperandTable;
use ptrec_trace::{
    Access, AccessKind, Address, Chunk, Instruction, InstructionId, Item, Marker, MarkerKind, Pass, Trace,
};

use crate::analysis::memory::{ThreadPoint, overlaps};
use crate::code::decode;

/// One execution of an instruction.
#[derive(Clone, Copy)]
pub struct Earlier<'a> {
    trace: &'a Trace,
    operands: &'a OperandTable,
    pub number: u64,
    pub id: InstructionId,
    /// Its address words, unless they were lost.
    pub words: Option<&'a [u64]>,
}

impl Earlier<'_> {
    pub fn instruction(&self) -> &Instruction {
        self.trace.instruction(self.id)
    }

    pub fn accesses(&self, kind: AccessKind) -> Vec<Access> {
        let Some(mut words) = self.words else { return Vec::new() };
        self.operands.accesses(self.id, &mut words).filter(|access| access.kind == kind).collect()
    }

    #[inline]
    pub fn writes_to(&self, bytes: &Range<Address>) -> bool {
        let Some(mut words) = self.words.filter(|words| !words.is_empty()) else { return false };
        let mut accesses = self.operands.accesses(self.id, &mut words);
        accesses.any(|access| access.kind == AccessKind::Write && overlaps(&access.range(), bytes))
    }

    /// `None` if the decoder does not know the instruction.
    pub fn decode(&self) -> Option<Execution> {
        let instruction = decode(self.trace.encoding(self.instruction().encoding))?;
        let read = match self.accesses(AccessKind::Read)[..] {
            [only] if !only.inexact => Some(only.range()),
            _ => None,
        };
        Some(Execution { instruction, id: Some(self.id), number: self.number, read })
    }
}

/// A decoded instruction, which may be the faulting one.
pub struct Execution {
    pub instruction: iced_x86::Instruction,
    pub id: Option<InstructionId>,
    pub number: u64,
    /// What it read, if that is known.
    pub read: Option<Range<Address>>,
}

pub trait Rewinder {
    fn instruction(&mut self, earlier: Earlier) -> Result<ControlFlow<()>>;

    fn marker(&mut self, marker: &Marker) -> ControlFlow<()>;
}

pub fn rewind(
    trace: &Trace,
    operands: &OperandTable,
    death: ThreadPoint,
    to: &mut impl Rewinder,
) -> Result<()> {
    let mut words = Vec::new();
    let mut is_alive = false;
    let chunks = trace.chunks_of(death.thread).iter().rev();
    for info in chunks.skip_while(|chunk| chunk.first_instruction > death.number) {
        let chunk = trace.read(info)?;
        let mut left = trace.read_words(&chunk, &mut words)?.then_some(&words[..]);
        for item in Vec::from_iter(chunk.items()).into_iter().rev() {
            let flow = match item {
                Item::Marker(marker) if !is_alive => {
                    is_alive =
                        marker.position == death.number && matches!(marker.kind, MarkerKind::FatalSignal(_));
                    continue;
                }
                // Only a damaged trace goes on after the thread's death, and its words are then not to be trusted.
                Item::Pass(_) if !is_alive => {
                    left = None;
                    continue;
                }
                Item::Marker(marker) => to.marker(marker),
                Item::Pass(pass) => rewind_pass(trace, operands, &chunk, pass, &mut left, to)?,
            };
            if flow.is_break() {
                return Ok(());
            }
        }
    }
    Ok(())
}

/// Takes the pass's words off the end of `words`.
fn rewind_pass(
    trace: &Trace,
    operands: &OperandTable,
    chunk: &Chunk,
    pass: Pass,
    words: &mut Option<&[u64]>,
    to: &mut impl Rewinder,
) -> Result<ControlFlow<()>> {
    let mut number = pass.number + pass.times * pass.run.instructions;
    for step in (0..pass.times).flat_map(|_| chunk.steps(pass.run).iter().rev()) {
        let first = trace.block_start(step.block).0;
        for id in (first..first + trace.block(step.block).len() as u32).rev() {
            number -= 1;
            let count = operands.word_count(id..id + 1);
            let words = words.as_mut().and_then(|words| words.split_off(words.len().checked_sub(count)?..));
            if to.instruction(Earlier { trace, operands, number, id: InstructionId(id), words })?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
    }
    Ok(ControlFlow::Continue(()))
}
