//! Which memory an instruction touches, and how its addresses are made from the registers.
//!
//! This is the one definition of an instruction's memory operands. The recorder writes address words for them, and the
//! converter cuts the words up again by them. So a change to what it gives for an instruction changes the recording's
//! format, and a test pins it.

use iced_x86::{
    CodeSize, Decoder, DecoderOptions, Instruction, InstructionInfoFactory, InstructionInfoOptions,
    MemorySize, Mnemonic, OpAccess, OpKind, Register, UsedMemory,
};
use ptrec_trace::operand::{Extent, MemoryOperand};
use ptrec_trace::{AccessKind, Encoding, Mode};
use smallvec::SmallVec;

use crate::detail::{Detail, SaveFormat};
use crate::masking;

/// The bytes of a cache line, of a tile's longest row and of the unit in which save areas are given.
pub const LINE_BYTES: u32 = 64;
/// The most rows that an AMX tile has.
pub const TILE_ROWS: u32 = 16;

/// A memory operand, and what the recorder needs to work out its address words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MemoryUse {
    /// What a trace keeps of it.
    pub operand: MemoryOperand,
    /// Its address, or that of its first element.
    pub form: AddressForm,
    /// What else decides the bytes that it touches.
    pub detail: Detail,
}

/// `segment + (base + index * scale + displacement)`, from the registers before the instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AddressForm {
    /// FS, GS or none.
    pub segment: Register,
    /// None for an absolute or RIP-relative address.
    pub base: Register,
    /// A vector for a gather or scatter, and AL for `xlat`.
    pub index: Register,
    /// 1, 2, 4 or 8.
    pub scale: u8,
    /// It includes RIP, and what a push or pop does to RSP first.
    pub displacement: u64,
    /// Whether the sum in brackets wraps at 32 bits.
    pub is_32_bit: bool,
}

/// An instruction's memory operands, reads before writes.
pub type MemoryUses = SmallVec<[MemoryUse; 2]>;

/// The operands of a stored instruction. `None` unless it is 64-bit code whose accesses can be described.
pub fn operands_of(encoding: &Encoding) -> Option<SmallVec<[MemoryOperand; 2]>> {
    let instruction = Decoder::new(64, encoding.bytes(), DecoderOptions::NONE).decode();
    if encoding.mode != Mode::Bits64 || instruction.is_invalid() {
        return None;
    }
    Some(memory_uses(&instruction)?.iter().map(|used| used.operand).collect())
}

/// `None` for the few instructions whose accesses have no size that registers show, such as VIA's ciphers.
pub fn memory_uses(instruction: &Instruction) -> Option<MemoryUses> {
    let mut analyzer = InstructionInfoFactory::new();
    let info = analyzer.info_options(instruction, InstructionInfoOptions::NO_REGISTER_USAGE);
    memory_uses_among(instruction, info.used_memory())
}

/// As [`memory_uses`], for a caller that has asked iced already.
pub fn memory_uses_among(instruction: &Instruction, used_memory: &[UsedMemory]) -> Option<MemoryUses> {
    use Mnemonic::*;
    let one = |kind, size, form, detail| {
        let operand = MemoryOperand { kind, size, extent: Extent::Whole };
        Some(MemoryUses::from_iter([MemoryUse { operand, form, detail }]))
    };
    match instruction.mnemonic() {
        Prefetch | Prefetchw | Prefetchwt1 | Prefetchnta | Prefetcht0 | Prefetcht1 | Prefetcht2
        | Prefetchit0 | Prefetchit1 => {
            return one(AccessKind::Prefetch, 1, AddressForm::written_in(instruction), Detail::None);
        }
        Clflush | Clflushopt | Clwb | Cldemote => {
            return one(AccessKind::Flush, 1, AddressForm::written_in(instruction), Detail::None);
        }
        Clzero => {
            let is_32_bit = instruction.code() == iced_x86::Code::Clzerod;
            let segment = based_segment(instruction.segment_prefix());
            let form = AddressForm { segment, base: Register::RAX, is_32_bit, ..AddressForm::ZERO };
            return one(AccessKind::Write, LINE_BYTES, form, Detail::WholeLine);
        }
        _ => {}
    }
    let mut uses = MemoryUses::new();
    for kind in [AccessKind::Read, AccessKind::Write] {
        for used in used_memory.iter().filter(|used| does(used.access(), kind)) {
            let (size, extent, detail) = shape_of(instruction, used)?;
            uses.push(MemoryUse {
                operand: MemoryOperand { kind, size, extent },
                form: AddressForm::of(used),
                detail,
            });
        }
    }
    Some(uses)
}

/// A conditional access counts as one: `cmpxchg` always writes, and masks and counts are part of the extent.
fn does(access: OpAccess, kind: AccessKind) -> bool {
    match access {
        OpAccess::Read | OpAccess::CondRead => kind == AccessKind::Read,
        OpAccess::Write | OpAccess::CondWrite => kind == AccessKind::Write,
        OpAccess::ReadWrite | OpAccess::ReadCondWrite => true,
        _ => false,
    }
}

/// The size of an operand's elements, and which of them it touches.
fn shape_of(instruction: &Instruction, used: &UsedMemory) -> Option<(u32, Extent, Detail)> {
    use Mnemonic::*;
    let size = used.memory_size().size() as u32;
    let save_area = |format| (LINE_BYTES, Extent::Bounded, Detail::SaveArea(format));
    Some(match instruction.mnemonic() {
        Fxsave | Fxsave64 | Fxrstor | Fxrstor64 => save_area(SaveFormat::Legacy),
        Xsave | Xsave64 | Xsaveopt | Xsaveopt64 => save_area(SaveFormat::Standard),
        Xsavec | Xsavec64 => save_area(SaveFormat::Compacted),
        Xrstor | Xrstor64 => save_area(SaveFormat::Either),
        Tileloadd | Tileloaddt1 | Tilestored => (LINE_BYTES, Extent::Bounded, Detail::TileRows),
        // They fault as a load of one byte does.
        Monitor | Monitorx => (1, Extent::Whole, Detail::None),
        Bt | Bts | Btr | Btc if instruction.op1_kind() == OpKind::Register => {
            (size, Extent::Whole, Detail::BitNumber(instruction.op1_register()))
        }
        _ if instruction.is_string_instruction()
            && (instruction.has_rep_prefix() || instruction.has_repne_prefix()) =>
        {
            (instruction.memory_size().size() as u32, Extent::Repeated, Detail::Repeated)
        }
        _ if used.memory_size() == MemorySize::Unknown || size == 0 => return None,
        _ => masking::masked_shape(instruction, used).unwrap_or((size, Extent::Whole, Detail::None)),
    })
}

/// Only FS and GS have a base in 64-bit code.
fn based_segment(segment: Register) -> Register {
    if matches!(segment, Register::FS | Register::GS) { segment } else { Register::None }
}

impl AddressForm {
    const ZERO: Self = Self {
        segment: Register::None,
        base: Register::None,
        index: Register::None,
        scale: 1,
        displacement: 0,
        is_32_bit: false,
    };

    /// The operand that an instruction names, whether or not it touches memory there.
    pub fn written_in(instruction: &Instruction) -> Self {
        let (base, index) = (instruction.memory_base(), instruction.memory_index());
        Self {
            segment: based_segment(instruction.memory_segment()),
            base: if base.is_ip() { Register::None } else { base },
            index,
            scale: instruction.memory_index_scale() as u8,
            displacement: instruction.memory_displacement64(),
            is_32_bit: base.size() == 4 || index.is_gpr32() || instruction.memory_displ_size() == 4,
        }
    }

    fn of(used: &UsedMemory) -> Self {
        Self {
            segment: based_segment(used.segment()),
            base: used.base(),
            index: used.index(),
            scale: used.scale() as u8,
            displacement: used.displacement(),
            is_32_bit: used.address_size() == CodeSize::Code32 || used.base().is_gpr32(),
        }
    }
}
