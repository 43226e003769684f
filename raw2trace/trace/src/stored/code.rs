//! The code section: the tables of encodings, instructions and blocks.

use ptrec_raw::stored::Stored;
use serde::{Deserialize, Serialize};

use super::v1;
use crate::error::{Parsed, require};
use crate::{Address, Encoding, EncodingId, Instruction, ModuleId};

/// The tables of code, with like values together so that they compress.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Code {
    /// One for each encoding.
    pub shapes: Vec<Shape>,
    /// The bytes of all encodings, one after another.
    pub bytes: Vec<u8>,
    /// One for each direct branch among the shapes.
    pub displacements: Vec<i32>,
    pub strands: Vec<Strand>,
    /// For each instruction, 0 for the first encoding that none before it has, or else 1 + its encoding.
    pub encodings: Vec<u32>,
    /// Each block's first instruction, relative to the end of the block before.
    pub block_starts: Vec<i64>,
    pub block_lengths: Vec<u32>,
}

/// An encoding without its bytes and displacement.
#[derive(Serialize, Deserialize)]
pub(crate) struct Shape {
    pub length: u8,
    pub mode: v1::Mode,
    pub flow: v1::Flow,
    pub unknown: bool,
}

/// Instructions at consecutive addresses, so that only the first address needs storing.
#[derive(Serialize, Deserialize)]
pub(crate) struct Strand {
    pub module: ModuleId,
    /// Its first address, relative to the end of the strand before.
    pub distance: i64,
    pub instructions: u32,
}

/// A block's indexes in the table of instructions. `end` is excluded.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockSpan {
    pub start: u32,
    pub end: u32,
}

const BAD_CODE: &str = "its tables of code contradict each other";

impl Code {
    pub fn encodings(&self) -> Parsed<Vec<Encoding>> {
        let mut bytes = self.bytes.as_slice();
        let mut displacements = self.displacements.iter();
        let mut next = |shape: &Shape| {
            let code = bytes.split_off(..shape.length.into())?;
            let (mode, flow) = (shape.mode.load(), shape.flow.load());
            let displacement = if flow.is_direct() { *displacements.next()? } else { 0 };
            Encoding::new(code, mode, flow, displacement, shape.unknown)
        };
        self.shapes.iter().map(|shape| next(shape).ok_or(BAD_CODE.into())).collect()
    }

    pub fn instructions(&self, encodings: &[Encoding], module_count: usize) -> Parsed<Vec<Instruction>> {
        let mut instructions = Vec::with_capacity(self.encodings.len());
        let mut codes = self.encodings.as_slice();
        let mut address = Address(0);
        let mut first_unused = 0;
        for strand in &self.strands {
            require(strand.module.index() < module_count, BAD_CODE)?;
            address = address.plus(strand.distance as u64);
            for code in codes.split_off(..strand.instructions as usize).ok_or(BAD_CODE)? {
                let id = EncodingId(code.checked_sub(1).unwrap_or(first_unused));
                first_unused += u32::from(*code == 0);
                let instruction = encodings.get(id.index()).ok_or(BAD_CODE)?.at(address, id, strand.module);
                address = instruction.end();
                instructions.push(instruction);
            }
        }
        Ok(instructions)
    }

    pub fn blocks(&self, instruction_count: usize) -> Parsed<Vec<BlockSpan>> {
        let mut end = 0u32;
        let mut next = |distance: i64, length: u32| {
            let start = u32::try_from(i64::from(end).checked_add(distance)?).ok()?;
            end = start.checked_add(length)?;
            (length > 0 && end as usize <= instruction_count).then_some(BlockSpan { start, end })
        };
        let blocks = self.block_starts.iter().zip(&self.block_lengths);
        blocks.map(|(&distance, &length)| next(distance, length).ok_or(BAD_CODE.into())).collect()
    }
}
