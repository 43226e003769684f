//! The records of an instruction's accesses, in the shape that DynamoRIO's own traces have.
//!
//! Its tools decode each instruction, and expect one record for each memory operand. So a masked vector has exactly
//! one, however many of its elements were active. Only a `rep` and a gather or scatter have one for each element.

use anyhow::Result;
use iced_x86::{InstructionInfoFactory, Mnemonic, OpAccess};
use ptrec_trace::operand::{Extent, MemoryOperand};
use ptrec_trace::{Access, AccessKind, Address, Encoding, Instruction};

use super::file::ThreadFile;
use super::types::TraceType;
use crate::code::decode;
use crate::export::turns::{is_rep, turns};

/// Stands where a record needs an address and there is none. It begins a line and a page, so a record of no bytes
/// there touches neither.
pub const PLACEHOLDER_ADDRESS: Address = Address(0x1000);

/// What is the same in each execution of an encoding.
#[derive(Default)]
pub struct DataShape {
    /// With `--placeholder-data`, the records that follow it, with their sizes.
    pub placeholders: Vec<(TraceType, u16)>,
    mnemonic: Mnemonic,
}

impl DataShape {
    pub fn of(encoding: &Encoding, has_placeholders: bool) -> Self {
        let Some(instruction) = decode(encoding) else { return Self::default() };
        let placeholders = if has_placeholders { placeholders(&instruction) } else { Vec::new() };
        Self { placeholders, mnemonic: instruction.mnemonic() }
    }

    fn record(&self, kind: AccessKind) -> TraceType {
        match (kind, self.mnemonic) {
            (AccessKind::Write, _) => TraceType::Write,
            (AccessKind::Flush, _) => TraceType::DataFlush,
            (AccessKind::Prefetch, Mnemonic::Prefetcht0) => TraceType::PrefetchT0,
            (AccessKind::Prefetch, Mnemonic::Prefetcht1) => TraceType::PrefetchT1,
            (AccessKind::Prefetch, Mnemonic::Prefetcht2) => TraceType::PrefetchT2,
            (AccessKind::Prefetch, Mnemonic::Prefetchnta) => TraceType::PrefetchNta,
            (AccessKind::Prefetch, _) => TraceType::Prefetch,
            _ => TraceType::Read,
        }
    }

    /// Writes what follows the instruction's own record. Returns whether one record had to stand for no access, or
    /// for several.
    #[inline]
    pub fn write(
        &self,
        file: &mut ThreadFile,
        instruction: &Instruction,
        operands: &[MemoryOperand],
        accesses: &[Access],
    ) -> Result<bool> {
        if let [MemoryOperand { kind, extent: Extent::Masked { .. } | Extent::Packed { .. }, .. }] = operands
        {
            // A vector spans two lines at most, so from its first active byte to its last it touches no other line.
            let bytes =
                accesses.first().zip(accesses.last()).map(|(first, last)| first.address..last.range().end);
            let bytes = bytes.unwrap_or(PLACEHOLDER_ADDRESS..PLACEHOLDER_ADDRESS);
            file.write_reference(
                self.record(*kind),
                bytes.end.0.wrapping_sub(bytes.start.0) as u16,
                bytes.start,
            )?;
            return Ok(accesses.len() != 1);
        }
        if is_rep(operands) {
            for (index, turn) in turns(accesses).enumerate() {
                if index > 0 {
                    file.write_reference(
                        TraceType::InstrNoFetch,
                        instruction.length.into(),
                        instruction.address,
                    )?;
                }
                for (access, address) in turn {
                    file.write_reference(self.record(access.kind), access.element_size as u16, address)?;
                }
            }
            return Ok(false);
        }
        // These read the area that they write, and DynamoRIO knows only of the write.
        let is_save = matches!(
            self.mnemonic,
            Mnemonic::Xsave | Mnemonic::Xsave64 | Mnemonic::Xsaveopt | Mnemonic::Xsaveopt64
        );
        for access in accesses.iter().filter(|access| !is_save || access.kind == AccessKind::Write) {
            // Only the range of an AMX tile can be too long for one record.
            let (mut address, mut left) = (access.address, access.size);
            while left > 0 {
                let size = u16::try_from(left).unwrap_or(u16::MAX);
                file.write_reference(self.record(access.kind), size, address)?;
                address = Address(address.0.wrapping_add(size.into()));
                left -= u64::from(size);
            }
        }
        Ok(is_save)
    }
}

/// An instruction's reads and then its writes, with their sizes. An operand that it modifies is both.
fn placeholders(instruction: &iced_x86::Instruction) -> Vec<(TraceType, u16)> {
    let mut factory = InstructionInfoFactory::new();
    let used = factory.info(instruction).used_memory();
    let of_kind = |record, others: [OpAccess; 2]| {
        let own = used
            .iter()
            .filter(move |it| it.access() != OpAccess::NoMemAccess && !others.contains(&it.access()));
        own.map(move |it| (record, it.memory_size().size().max(1) as u16))
    };
    let loads = of_kind(TraceType::Read, [OpAccess::Write, OpAccess::CondWrite]);
    loads.chain(of_kind(TraceType::Write, [OpAccess::Read, OpAccess::CondRead])).collect()
}
