//! The operands of a trace's instructions.

use std::ops::Range;

use super::{Extent, MOST_ELEMENTS, MemoryOperand, OperandAccesses};
use crate::error::{Parsed, require};
use crate::{Access, Instruction, InstructionId};

const BAD_OPERANDS: &str = "its memory operands contradict its tables of code";

/// Real code has fewer operands than instructions. These bound what a hostile table can make us allocate.
const MOST_OPERANDS_ON_AVERAGE: usize = 4;
const FREE_OPERANDS: usize = 1 << 20;

/// The operands of each instruction, in one list, so that a block's are a slice of it.
pub struct OperandTable {
    operands: Vec<MemoryOperand>,
    /// For each instruction and one more, how many operands and words those before it have.
    starts: Vec<Start>,
}

#[derive(Clone, Copy, Default)]
struct Start {
    operand: u32,
    word: u32,
}

impl OperandTable {
    pub(crate) fn new(of_encodings: &[Vec<MemoryOperand>], instructions: &[Instruction]) -> Parsed<Self> {
        require(of_encodings.iter().flatten().all(is_sound), BAD_OPERANDS)?;
        let most = FREE_OPERANDS + MOST_OPERANDS_ON_AVERAGE * instructions.len();
        let mut operands = Vec::new();
        let mut starts = Vec::with_capacity(instructions.len() + 1);
        let mut start = Start::default();
        starts.push(start);
        for instruction in instructions {
            let own = of_encodings.get(instruction.encoding.index()).ok_or(BAD_OPERANDS)?;
            require(operands.len() + own.len() <= most, BAD_OPERANDS)?;
            operands.extend_from_slice(own);
            // An operand has a word at least, so if the words can be counted, the operands can.
            let word = u32::try_from(start.word as usize + word_count(own)).or(Err(BAD_OPERANDS))?;
            start = Start { operand: operands.len() as u32, word };
            starts.push(start);
        }
        Ok(Self { operands, starts })
    }

    /// One instruction's operands, reads before writes.
    #[inline]
    pub fn of(&self, id: InstructionId) -> &[MemoryOperand] {
        self.of_range(id.0..id.0 + 1)
    }

    /// The operands of the instructions with these ids.
    #[inline]
    pub fn of_range(&self, ids: Range<u32>) -> &[MemoryOperand] {
        let [start, end] = [ids.start, ids.end].map(|id| self.starts[id as usize].operand as usize);
        &self.operands[start..end]
    }

    /// How many words the instructions with these ids have, if each runs once.
    #[inline]
    pub fn word_count(&self, ids: Range<u32>) -> usize {
        (self.starts[ids.end as usize].word - self.starts[ids.start as usize].word) as usize
    }

    /// Takes one instruction's words off the front of `words`, and gives its accesses.
    #[inline]
    pub fn accesses<'a>(&'a self, id: InstructionId, words: &mut &'a [u64]) -> InstructionAccesses<'a> {
        let own;
        (own, *words) = words.split_at(self.word_count(id.0..id.0 + 1));
        InstructionAccesses { operands: self.of(id), words: own, current: None }
    }

    /// As [`Self::accesses`], for all the instructions with these ids.
    #[inline]
    pub fn for_each_access(&self, ids: Range<u32>, words: &mut &[u64], mut visit: impl FnMut(Access)) {
        for operand in self.of_range(ids) {
            operand.accesses(words).for_each(&mut visit);
            *words = &words[operand.word_count()..];
        }
    }
}

/// How many words these operands have together.
pub fn word_count(operands: &[MemoryOperand]) -> usize {
    operands.iter().map(|operand| operand.word_count()).sum()
}

fn is_sound(operand: &MemoryOperand) -> bool {
    let elements = match operand.extent {
        Extent::Whole | Extent::Bounded | Extent::Repeated => 1,
        Extent::Masked { elements } | Extent::Packed { elements } | Extent::Gathered { elements } => elements,
    };
    operand.size > 0 && elements <= MOST_ELEMENTS
}

/// The accesses of one execution of an instruction. The default has none.
#[derive(Clone, Default)]
pub struct InstructionAccesses<'a> {
    /// The operands after the current one, and their words.
    operands: &'a [MemoryOperand],
    words: &'a [u64],
    current: Option<OperandAccesses<'a>>,
}

impl Iterator for InstructionAccesses<'_> {
    type Item = Access;

    #[inline]
    fn next(&mut self) -> Option<Access> {
        loop {
            if let Some(access) = self.current.as_mut().and_then(Iterator::next) {
                return Some(access);
            }
            let operand = self.operands.split_off_first()?;
            self.current = Some(operand.accesses(self.words.split_off(..operand.word_count())?));
        }
    }
}
