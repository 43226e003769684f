//! Encodes the few instructions that translated code adds to the program's own.
//!
//! None of them changes the flags. They are encoded by hand, since a thread waits while its fragment is written.

use iced_x86::{Code, Instruction, MemoryOperand, Register};
use ptrec_raw::Address;
use ptrec_x86::Mask;

use super::common::PaddedBytes;
use super::operand;
use crate::engines::software::dbt::runtime::{CacheAddress, ENTRY_BYTES, ExitId, Gpr, Slot, valued_entry};

const GS: u8 = 0x65;
const REX_W: u8 = 0x48;
/// The low bits of a ModRM byte, and the SIB byte, that mean an absolute address.
const ABSOLUTE: [u8; 2] = [4, 0x25];

/// A position in a fragment, in bytes from its start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FragmentOffset(pub u32);

/// The end of an instruction whose last bytes are a displacement that is not known yet.
#[must_use]
pub struct Unresolved {
    end: FragmentOffset,
    width: usize,
}

#[derive(Default)]
pub struct CodeWriter {
    bytes: Vec<u8>,
    start: CacheAddress,
}

impl CodeWriter {
    /// Forgets what has been written. What comes next is to lie at `start`.
    pub fn restart(&mut self, start: CacheAddress) {
        self.bytes.clear();
        self.start = start;
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn offset(&self) -> FragmentOffset {
        FragmentOffset(self.bytes.len() as u32)
    }

    pub fn address(&self) -> CacheAddress {
        self.start.plus(self.bytes.len() as u64)
    }

    #[inline(always)]
    pub fn put(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Copies an instruction. Copying a constant length and cutting that back needs no call.
    #[inline(always)]
    pub fn put_padded(&mut self, bytes: &PaddedBytes, length: usize) {
        let end = self.bytes.len() + length;
        self.put(bytes);
        self.bytes.truncate(end);
    }

    /// Copies an instruction without REX.X, whose ModRM byte is at `modrm` and stands for a RIP-relative operand at
    /// `data`. Returns false if that is out of reach, both from here and as an absolute address.
    pub fn put_relative(&mut self, instruction: &[u8], modrm: usize, data: Address) -> bool {
        let end = self.address().plus(instruction.len() as u64);
        if let Ok(distance) = i32::try_from(data.0.wrapping_sub(end.0).cast_signed()) {
            self.put_with_displacement(instruction, modrm + 1, distance);
        } else if let Ok(absolute) = i32::try_from(data.0.cast_signed()) {
            let [a, b, c, d] = absolute.to_le_bytes();
            self.put(&instruction[..modrm]);
            self.put(&[instruction[modrm] & 0x38 | ABSOLUTE[0], ABSOLUTE[1], a, b, c, d]);
            self.put(&instruction[modrm + 1 + size_of::<i32>()..]);
        } else {
            return false;
        }
        true
    }

    /// Copies an instruction, with another value in the 32-bit field that begins at its byte `field`.
    pub fn put_with_displacement(&mut self, instruction: &[u8], field: usize, displacement: i32) {
        let field = self.bytes.len() + field;
        self.put(instruction);
        self.bytes[field..field + 4].copy_from_slice(&displacement.to_le_bytes());
    }

    /// `mov gs:[slot], register`
    pub fn store(&mut self, slot: Slot, register: Gpr) {
        self.slot_access(0x89, register, slot);
    }

    /// `mov register, gs:[slot]`
    pub fn load(&mut self, register: Gpr, slot: Slot) {
        self.slot_access(0x8b, register, slot);
    }

    fn slot_access(&mut self, opcode: u8, register: Gpr, slot: Slot) {
        let [a, b, c, d] = slot.0.to_le_bytes();
        self.put(&[
            GS,
            REX_W | register.high_bit() << 2,
            opcode,
            register.low_bits() << 3 | ABSOLUTE[0],
            ABSOLUTE[1],
            a,
            b,
            c,
            d,
        ]);
    }

    /// `mov register, value`
    pub fn constant(&mut self, register: Gpr, value: u64) {
        if let Ok(small) = i32::try_from(value.cast_signed()) {
            self.put(&[REX_W | register.high_bit(), 0xc7, 0xc0 | register.low_bits()]);
            self.put(&small.to_le_bytes());
        } else {
            self.put(&[REX_W | register.high_bit(), 0xb8 | register.low_bits()]);
            self.put(&value.to_le_bytes());
        }
    }

    /// `lea sum, [base + sum]`, for any `sum` but RSP.
    pub fn add(&mut self, sum: Gpr, base: Gpr) {
        let rex = REX_W | sum.high_bit() << 2 | sum.high_bit() << 1 | base.high_bit();
        self.put(&[rex, 0x8d, 0x44 | sum.low_bits() << 3, sum.low_bits() << 3 | base.low_bits(), 0]);
    }

    /// Makes RCX the sum of another register and a value.
    pub fn add_constant_into_rcx(&mut self, register: Gpr, value: u64) {
        let Ok(small) = i32::try_from(value.cast_signed()) else {
            self.constant(Gpr::Rcx, value);
            return self.add(Gpr::Rcx, register);
        };
        // `lea rcx, [register + small]`. The SIB byte has no index, and lets any register be the base.
        let [a, b, c, d] = small.to_le_bytes();
        self.put(&[REX_W | register.high_bit(), 0x8d, 0x8c, 0x20 | register.low_bits(), a, b, c, d]);
    }

    /// `mov dword [r11], id` and `lea r11, [r11 + 4]`. The entry is part of the log only after the second.
    pub fn log_exit(&mut self, id: ExitId) {
        let [a, b, c, d] = id.0.to_le_bytes();
        self.put(&[0x41, 0xc7, 0x03, a, b, c, d, 0x4d, 0x8d, 0x5b, ENTRY_BYTES as u8]);
    }

    /// As [`Self::log_exit`], for an entry whose values have been stored.
    pub fn log_valued_exit(&mut self, id: ExitId, values: usize) {
        let length = valued_entry::bytes(values);
        for (offset, word) in
            [(0, valued_entry::header(id, values)), (length + valued_entry::PREVIOUS_ID, id.0)]
        {
            self.with_log_operand([0x41, 0xc7], 0, offset); // mov dword [r11 + offset], word
            self.put(&word.to_le_bytes());
        }
        self.with_log_operand([0x4d, 0x8d], Gpr::R11.low_bits(), length); // lea r11, [r11 + length]
    }

    /// `mov [r11 + ...], register`, into the place of the value with this index.
    pub fn log_register(&mut self, value: usize, register: Gpr) {
        let rex = REX_W | register.high_bit() << 2 | Gpr::R11.high_bit();
        self.with_log_operand([rex, 0x89], register.low_bits(), valued_entry::bytes(value));
    }

    /// Stores a whole vector, from the value with this index on.
    pub fn log_vector(&mut self, value: usize, vector: Register) {
        let code = match (vector.size(), vector.number()) {
            (16, ..16) => Code::VEX_Vmovdqu_xmmm128_xmm,
            (32, ..16) => Code::VEX_Vmovdqu_ymmm256_ymm,
            (16, _) => Code::EVEX_Vmovdqu64_xmmm128_k1z_xmm,
            (32, _) => Code::EVEX_Vmovdqu64_ymmm256_k1z_ymm,
            _ => Code::EVEX_Vmovdqu64_zmmm512_k1z_zmm,
        };
        let place = MemoryOperand::with_base_displ(Register::R11, valued_entry::bytes(value) as i64);
        self.put_rare(Instruction::with2(code, place, vector).ok());
    }

    /// Loads RCX with a bit for each of a mask's elements. This needs no feature that the mask's own instruction does not.
    pub fn load_mask_into_rcx(&mut self, mask: Mask, elements: u8) {
        let (code, source) = match mask {
            Mask::Bits(register) if elements > 16 => (Code::VEX_Kmovq_r64_kr, register),
            Mask::Bits(register) => (Code::VEX_Kmovw_r32_kr, register),
            Mask::Signs { register, element_bytes } => match (element_bytes, register.size()) {
                (1, 8) => (Code::Pmovmskb_r32_mm, register),
                (1, _) => (Code::Pmovmskb_r32_xmm, register),
                (4, 16) => (Code::VEX_Vmovmskps_r32_xmm, register),
                (4, _) => (Code::VEX_Vmovmskps_r32_ymm, register),
                (_, 16) => (Code::VEX_Vmovmskpd_r32_xmm, register),
                _ => (Code::VEX_Vmovmskpd_r32_ymm, register),
            },
        };
        let rcx = if code == Code::VEX_Kmovq_r64_kr { Register::RCX } else { Register::ECX };
        self.put_rare(Instruction::with2(code, rcx, source).ok());
    }

    /// Leaves an instruction that few fragments need to iced's encoder.
    fn put_rare(&mut self, instruction: Option<Instruction>) {
        let bytes = instruction.and_then(|instruction| operand::encode(&instruction, self.address()));
        self.put(&bytes.expect("the registers are of the kinds that the instruction takes"));
    }

    /// A REX prefix and an opcode, and the ModRM byte and displacement of `[r11 + offset]`.
    fn with_log_operand(&mut self, opcode: [u8; 2], register_bits: u8, offset: usize) {
        let operands = register_bits << 3 | Gpr::R11.low_bits();
        self.put(&opcode);
        match i8::try_from(offset) {
            Ok(0) => self.put(&[operands]),
            Ok(small) => self.put(&[0x40 | operands, small.cast_unsigned()]),
            Err(_) => {
                self.put(&[0x80 | operands]);
                self.put(&(offset as u32).to_le_bytes());
            }
        }
    }

    /// Makes RCX zero if the log has reached its limit.
    ///
    /// `cmp` would change the flags, and the one branch that reads no flag tests only for zero. So the sign of the
    /// difference is turned into zero or not. The position is always within 16 MiB of the limit. The top byte of their
    /// 32-bit difference is therefore 0xff before the limit and 0 from there on, and only that byte is kept.
    pub fn compare_log_with_limit(&mut self) {
        self.load(Gpr::Rcx, Slot::MINUS_LIMIT);
        self.put(&[0x42, 0x8d, 0x0c, 0x19]); // lea ecx, [rcx + r11]
        self.put(&[0x0f, 0xc9]); // bswap ecx
        self.put(&[0x0f, 0xb6, 0xc9]); // movzx ecx, cl
    }

    /// Jumps through the indirect branch table's entry for the low sixteen bits of R10.
    ///
    /// The table is aligned to its size. So an eighth of its address has sixteen low zeros, which the index replaces.
    pub fn jump_through_table(&mut self, table: CacheAddress) {
        self.constant(Gpr::Rcx, table.0 / 8);
        self.put(&[0x66, 0x44, 0x89, 0xd1]); // mov cx, r10w
        self.put(&[0xff, 0x24, 0xcd, 0, 0, 0, 0]); // jmp [8 * rcx]
    }

    /// Loads 1, 2, 4 or 8 bytes of the program's into RAX, the one register that loads from a 64-bit absolute address.
    pub fn load_rax_from(&mut self, address: Address, width: usize) {
        const CLEAR_EAX: [u8; 5] = [0xb8, 0, 0, 0, 0];
        match width {
            1 => self.put(&[&CLEAR_EAX[..], &[0xa0]].concat()),
            2 => self.put(&[&CLEAR_EAX[..], &[0x66, 0xa1]].concat()),
            4 => self.put(&[0xa1]),
            _ => self.put(&[REX_W, 0xa1]),
        }
        self.put(&address.0.to_le_bytes());
    }

    /// Makes RCX zero unless PKRU has one of these bits set. It overwrites RAX and RDX.
    /// Every CPU with protection keys has `pext`, which unlike `and` leaves the flags alone.
    pub fn test_protection_keys(&mut self, bits: u32) {
        self.constant(Gpr::Rcx, 0);
        self.put(&[0x0f, 0x01, 0xee]); // rdpkru
        self.constant(Gpr::Rcx, bits.into());
        self.put(&[0xc4, 0xe2, 0x7a, 0xf5, 0xc9]); // pext ecx, eax, ecx
    }

    /// `mov r10, [rsp]`
    pub fn load_r10_from_stack(&mut self) {
        self.put(&[0x4c, 0x8b, 0x14, 0x24]);
    }

    /// `pop r10`
    pub fn pop_r10(&mut self) {
        self.put(&[0x41, 0x5a]);
    }

    /// `lea rsp, [rsp + bytes]`
    pub fn release_stack(&mut self, bytes: u32) {
        self.put(&[REX_W, 0x8d, 0xa4, 0x24]);
        self.put(&bytes.to_le_bytes());
    }

    /// `push value`
    pub fn push_small(&mut self, value: i32) {
        self.put(&[0x68]);
        self.put(&value.to_le_bytes());
    }

    /// `push qword [rip + ...]`
    pub fn push_from(&mut self) -> Unresolved {
        self.relative(&[0xff, 0x35], 4)
    }

    /// `jmp qword [address]`
    pub fn jump_through(&mut self, address: CacheAddress) {
        let jump = self.relative(&[0xff, 0x25], 4);
        self.bind_to(jump, address);
    }

    /// A jump that reaches any address, through a word that follows it.
    fn far_jump_to(&mut self, address: CacheAddress) {
        let jump = self.relative(&[0xff, 0x25], 4);
        self.bind(jump);
        self.put(&address.0.to_le_bytes());
    }

    /// As [`Self::jump_to`], for any address.
    pub fn jump_anywhere(&mut self, address: CacheAddress) {
        const SAFE_REACH: u64 = 1 << 30;
        if address.0.abs_diff(self.start.0) < SAFE_REACH {
            self.jump_to(address)
        } else {
            self.far_jump_to(address)
        }
    }

    pub fn jump(&mut self) -> Unresolved {
        self.relative(&[0xe9], 4)
    }

    pub fn jump_to(&mut self, address: CacheAddress) {
        let jump = self.jump();
        self.bind_to(jump, address);
    }

    /// A jump whose displacement lies within one aligned word, so that it can be changed while threads run it.
    /// Returns the displacement's position.
    pub fn patchable_jump_to(&mut self, address: CacheAddress) -> FragmentOffset {
        // The displacement follows one byte of opcode. A `nop` of the right length moves it into the next word.
        match (self.address().0 + 1) % 8 {
            5 => self.put(&[0x0f, 0x1f, 0x00]),
            6 => self.put(&[0x66, 0x90]),
            7 => self.put(&[0x90]),
            _ => {}
        }
        self.jump_to(address);
        FragmentOffset(self.offset().0 - 4)
    }

    /// `jcc`, by the low four bits of its opcode.
    pub fn jump_if(&mut self, condition: u8) -> Unresolved {
        self.relative(&[0x0f, 0x80 | condition], 4)
    }

    pub fn short_jump(&mut self) -> Unresolved {
        self.relative(&[0xeb], 1)
    }

    /// `jrcxz`, the one conditional jump that reads no flag. It reaches 127 bytes.
    pub fn jump_if_rcx_zero(&mut self) -> Unresolved {
        self.relative(&[0xe3], 1)
    }

    /// An instruction that ends in a displacement of `width` bytes.
    #[inline(always)]
    pub fn relative(&mut self, opcode: &[u8], width: usize) -> Unresolved {
        self.put(opcode);
        self.put(&[0; 4][..width]);
        Unresolved { end: self.offset(), width }
    }

    /// Makes a displacement lead to what is written next.
    #[inline(always)]
    pub fn bind(&mut self, unresolved: Unresolved) {
        self.bind_to(unresolved, self.address());
    }

    #[inline(always)]
    pub fn bind_to(&mut self, Unresolved { end, width }: Unresolved, target: CacheAddress) {
        let distance = target.0.wrapping_sub(self.start.0 + u64::from(end.0)).cast_signed();
        // No instruction of the program's lies under a short jump, and a long one stays within its cache unit.
        assert!(matches!(distance >> (8 * width - 1), 0 | -1), "our own jumps stay within reach");
        match &mut self.bytes[end.0 as usize - width..end.0 as usize] {
            [short] => *short = distance as u8,
            long => long.copy_from_slice(&(distance as u32).to_le_bytes()),
        }
    }
}
