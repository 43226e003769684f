//! Recognises the commonest instructions without decoding their operands.
//!
//! Most instructions are copied as they are, so all that the translator needs of them is their length, and to be sure
//! that they name none of its registers. A table of opcodes gives that several times as fast as iced does. Whatever is
//! not in the table is left to iced, and a test compares the two on all that is.

use std::hint::select_unpredictable;

use ptrec_raw::Address;

use crate::engines::software::shared::instruction::ControlTransfer;

/// An instruction's bytes, and whatever follows them.
pub type PaddedBytes = [u8; 16];

/// A valid instruction that names none of R10, R11 and GS. A branch has no prefix, but for the REX of an indirect one.
#[derive(Debug, PartialEq, Eq)]
pub struct Common {
    pub length: u8,
    pub transfer: ControlTransfer,
    /// If it has a RIP-relative operand, where its ModRM byte is.
    pub relative_modrm: Option<u8>,
}

// The prefixes, as bits of a set. An instruction may have one of them, and then a REX.
const NO_PREFIX: u8 = 1;
const P66: u8 = 2;
const PF2: u8 = 4;
const PF3: u8 = 8;
const FS: u8 = 16;
const INTEGER: u8 = NO_PREFIX | P66 | FS;

const REX_W: u8 = 8;
const REX_R: u8 = 4;
const REX_X: u8 = 2;
const REX_B: u8 = 1;
const ESCAPE: u8 = 0x0f;

#[derive(Clone, Copy)]
struct Opcode {
    /// The prefixes with which it is known. There are none for an opcode that is left to iced.
    prefixes: u8,
    has_modrm: bool,
    /// The bytes of its immediate: by default, with the prefix 66, and with REX.W.
    immediate: [u8; 3],
    // These two sets have a bit for each value of the middle field of the ModRM byte.
    ordinary: u8,
    with_immediate: u8,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Ordinary,
    /// Its ModRM byte must name memory.
    Lea,
    /// The middle field of its ModRM byte must be 0.
    FirstOfGroup,
    /// That field must be 4 or more.
    UpperHalfOfGroup,
    /// Of this group only `test` has the immediate.
    UnaryGroup,
    /// `inc`, `dec`, `push` and the indirect branches.
    BranchGroup,
    Conditional,
    Jump,
    Call,
    Return,
}

const NONE: [u8; 3] = [0; 3];
const BYTE: [u8; 3] = [1; 3];
const UP_TO_32_BITS: [u8; 3] = [4, 2, 4];
const UP_TO_64_BITS: [u8; 3] = [4, 2, 8];

/// The one-byte opcodes, and then those that follow [`ESCAPE`].
static OPCODES: [Opcode; 512] = {
    let mut all = [opcode(0); 512];
    let mut index = 0;
    while index < all.len() {
        all[index] = opcode(index);
        index += 1;
    }
    all
};

static PREFIXES: [u8; 256] = {
    let mut all = [NO_PREFIX; 256];
    (all[0x64], all[0x66], all[0xf2], all[0xf3]) = (FS, P66, PF2, PF3);
    all
};

const fn opcode(index: usize) -> Opcode {
    let (prefixes, has_modrm, immediate, kind) =
        if index < 256 { one_byte_opcode(index as u8) } else { escaped_opcode(index as u8) };
    let (ordinary, with_immediate) = match kind {
        Kind::Ordinary | Kind::Lea => (u8::MAX, u8::MAX),
        Kind::FirstOfGroup => (0b1, u8::MAX),
        Kind::UpperHalfOfGroup => (0b1111_0000, u8::MAX),
        Kind::UnaryGroup => (0b1111_1101, 0b1),
        Kind::BranchGroup => (0b0100_0011, 0),
        Kind::Conditional | Kind::Jump | Kind::Call | Kind::Return => (0, u8::MAX),
    };
    Opcode { prefixes, has_modrm, immediate, ordinary, with_immediate, kind }
}

const fn one_byte_opcode(opcode: u8) -> (u8, bool, [u8; 3], Kind) {
    use Kind::*;
    match opcode {
        // Eight kinds of arithmetic, with six forms each.
        0x00..=0x3f if opcode % 8 < 4 => (INTEGER, true, NONE, Ordinary),
        0x00..=0x3f if opcode % 8 == 4 => (INTEGER, false, BYTE, Ordinary),
        0x00..=0x3f if opcode % 8 == 5 => (INTEGER, false, UP_TO_32_BITS, Ordinary),
        // push, pop, nop, xchg, cdqe, cqo, leave
        0x50..=0x5f | 0x90..=0x99 | 0xc9 => (INTEGER, false, NONE, Ordinary),
        // movsxd, test, xchg, mov, shifts
        0x63 | 0x84..=0x8b | 0xd0..=0xd3 => (INTEGER, true, NONE, Ordinary),
        // push, test and mov with immediates
        0x6a | 0xa8 | 0xb0..=0xb7 => (INTEGER, false, BYTE, Ordinary),
        0x68 | 0xa9 => (INTEGER, false, UP_TO_32_BITS, Ordinary),
        0xb8..=0xbf => (INTEGER, false, UP_TO_64_BITS, Ordinary),
        0xc6 => (INTEGER, true, BYTE, FirstOfGroup),
        0xc7 => (INTEGER, true, UP_TO_32_BITS, FirstOfGroup),
        // imul, arithmetic and shifts with immediates
        0x6b | 0x80 | 0x83 | 0xc0 | 0xc1 => (INTEGER, true, BYTE, Ordinary),
        0x69 | 0x81 => (INTEGER, true, UP_TO_32_BITS, Ordinary),
        0x8d => (INTEGER, true, NONE, Lea),
        0xf6 => (INTEGER, true, BYTE, UnaryGroup),
        0xf7 => (INTEGER, true, UP_TO_32_BITS, UnaryGroup),
        0xff => (NO_PREFIX, true, NONE, BranchGroup),
        0x70..=0x7f => (NO_PREFIX, false, BYTE, Conditional),
        0xc3 => (NO_PREFIX, false, NONE, Return),
        0xe8 => (NO_PREFIX, false, UP_TO_32_BITS, Call),
        0xe9 => (NO_PREFIX, false, UP_TO_32_BITS, Jump),
        0xeb => (NO_PREFIX, false, BYTE, Jump),
        _ => (0, false, NONE, Ordinary),
    }
}

const fn escaped_opcode(opcode: u8) -> (u8, bool, [u8; 3], Kind) {
    use Kind::*;
    match opcode {
        // nop, cmovcc, setcc, bt, imul, movzx, bsf, bsr, movsx
        0x1f | 0x40..=0x4f | 0x90..=0x9f | 0xa3 | 0xaf | 0xb6 | 0xb7 | 0xbc..=0xbf => {
            (INTEGER, true, NONE, Ordinary)
        }
        // bt and its kin with immediates
        0xba => (INTEGER, true, BYTE, UpperHalfOfGroup),
        // endbr64, among others
        0x1e => (PF3, true, NONE, Ordinary),
        // SSE's moves and simplest arithmetic
        0x10 | 0x11 | 0x58 | 0x59 | 0x5c | 0x5e => (NO_PREFIX | P66 | PF2 | PF3, true, NONE, Ordinary),
        0x6f | 0x7e | 0x7f => (P66 | PF3, true, NONE, Ordinary),
        0x14 | 0x28 | 0x29 | 0x2e | 0x2f | 0x54 | 0x57 => (NO_PREFIX | P66, true, NONE, Ordinary),
        0x62 | 0x6c | 0x6e | 0x74 | 0x76 | 0xd4 | 0xd6 | 0xdb | 0xeb | 0xef => (P66, true, NONE, Ordinary),
        0x80..=0x8f => (NO_PREFIX, false, UP_TO_32_BITS, Conditional),
        _ => (0, false, NONE, Ordinary),
    }
}

/// `None` if the instruction at the start of `bytes` is not a common one.
///
/// Which parts an instruction has is hard to predict, so this mostly computes where it could branch.
#[inline(always)]
pub fn recognise(address: Address, bytes: &PaddedBytes) -> Option<Common> {
    // The prefix, REX, the escape, the opcode, ModRM and SIB all lie in the first word.
    let mut word = u64::from_le_bytes(*bytes.first_chunk()?);
    let mut length = 0;
    let mut take_if = |is_wanted: fn(u8) -> bool| {
        let (byte, is_taken) = (word as u8, is_wanted(word as u8));
        word = select_unpredictable(is_taken, word >> 8, word);
        length += usize::from(is_taken);
        select_unpredictable(is_taken, byte, 0)
    };
    let prefix = PREFIXES[usize::from(take_if(|byte| PREFIXES[usize::from(byte)] != NO_PREFIX))];
    let rex = take_if(|byte| byte & 0xf0 == 0x40);
    let is_escaped = take_if(|byte| byte == ESCAPE) != 0;
    let [opcode_byte, modrm, sib, ..] = word.to_le_bytes();
    let opcode = &OPCODES[256 * usize::from(is_escaped) + usize::from(opcode_byte)];
    let modrm_offset = length as u8 + 1;

    // Without a ModRM byte, the opcode's low bits may name a register, as if it were one for two registers.
    let modrm = select_unpredictable(opcode.has_modrm, modrm, 0xc0 | opcode_byte & 7);
    let (mode, middle) = (modrm >> 6, modrm >> 3 & 7);
    let has_sib = (mode != 3) & (modrm & 7 == 4);
    let base = select_unpredictable(has_sib, sib, modrm) & 7;
    let has_no_base = (mode == 0) & (base == 5);
    let is_relative = has_no_base & !has_sib;
    let displacement = [0, 1, 4, 0][usize::from(mode)] + 4 * usize::from(has_no_base);
    length += 1 + usize::from(opcode.has_modrm) + usize::from(has_sib) + displacement;

    // R10 and R11 are the numbers 2 and 3 with a bit of REX. This also leaves XMM10 and XMM11 to iced.
    let is_ours = |rex_bit: u8, number: u8| (rex & rex_bit != 0) & (number & 6 == 2);
    let is_left_out = is_ours(REX_R, middle) | is_ours(REX_B, base) | is_ours(REX_X, sib >> 3) & has_sib;
    // An idle REX.X would come to mean an index when the operand is made absolute.
    let has_idle_index = is_relative & (rex & REX_X != 0);
    let is_unknown = (opcode.prefixes & prefix == 0) | (opcode.kind == Kind::Lea) & (mode == 3);
    if is_left_out | has_idle_index | is_unknown {
        return None;
    }

    let size = select_unpredictable(rex & REX_W != 0, 2, usize::from(prefix == P66));
    let immediate = usize::from(opcode.immediate[size] * (opcode.with_immediate >> middle & 1));
    let target = || {
        let distance = match bytes[length..][..immediate] {
            [a, b, c, d] => i64::from(i32::from_le_bytes([a, b, c, d])),
            _ => i64::from(bytes[length].cast_signed()),
        };
        address.plus((length + immediate) as u64).plus(distance.cast_unsigned())
    };
    let transfer = match (opcode.kind, middle) {
        _ if opcode.ordinary >> middle & 1 == 1 => ControlTransfer::Next,
        (Kind::BranchGroup, 2) => ControlTransfer::IndirectCall,
        (Kind::BranchGroup, 4) => ControlTransfer::IndirectJump,
        _ if rex != 0 => return None,
        (Kind::Conditional, _) => ControlTransfer::Conditional(target()),
        (Kind::Jump, _) => ControlTransfer::Jump(target()),
        (Kind::Call, _) => ControlTransfer::Call(target()),
        (Kind::Return, _) => ControlTransfer::Return,
        _ => return None,
    };
    let relative_modrm = is_relative.then_some(modrm_offset);
    Some(Common { length: (length + immediate) as u8, transfer, relative_modrm })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engines::software::dbt::runtime::Gpr::{R10, R11};
    use crate::engines::software::dbt::translate::operand;
    use crate::engines::software::shared::instruction::Decoded;

    const ADDRESS: Address = Address(0x7f00_0000_1000);

    fn assert_iced_agrees(bytes: &PaddedBytes, common: Common) {
        let decoded = Decoded::new(ADDRESS, bytes).unwrap_or_else(|| panic!("{bytes:02x?} is not valid"));
        let instruction = &decoded.instruction;
        let relative_modrm = instruction.is_ip_rel_memory_operand().then(|| decoded.displacement_offset - 1);
        let expected = Common { length: instruction.len() as u8, transfer: decoded.transfer, relative_modrm };
        assert_eq!(common, expected, "{bytes:02x?}");
        let names_ours = operand::names(instruction, R10) || operand::names(instruction, R11);
        let involves_gs = operand::needs_own_gs(instruction) || operand::accesses_through_gs(instruction);
        assert!(!names_ours && !involves_gs, "{bytes:02x?}");
    }

    /// Of a SIB byte, only some bases and indexes make a difference.
    #[test]
    fn iced_agrees_on_every_prefix_opcode_and_modrm_byte() {
        let mut recognised = 0;
        for prefix in [&[][..], &[0x64], &[0x65], &[0x66], &[0xf2], &[0xf3]] {
            for rex in (0x40..0x50).map(Some).chain([None]) {
                for [escaped, opcode] in (0..512_u16).map(u16::to_be_bytes) {
                    let head = [prefix, rex.as_slice(), &[ESCAPE][..escaped.into()], &[opcode]].concat();
                    let mut bytes = *b"\x91\x82\xf3\x04\x15\xa6\x37\xc8\x59\xea\x7b\x8c\x1d\xae\x3f\xd0";
                    bytes[..head.len()].copy_from_slice(&head);
                    for modrm in 0..=255 {
                        let sibs: &[u8] =
                            if modrm & 7 == 4 { &[0x24, 0x25, 0x02, 0x58, 0xd3] } else { &[0x9a] };
                        for &sib in sibs {
                            bytes[head.len()..][..2].copy_from_slice(&[modrm, sib]);
                            if let Some(common) = recognise(ADDRESS, &bytes) {
                                assert_iced_agrees(&bytes, common);
                                recognised += 1;
                            }
                        }
                    }
                }
            }
        }
        assert!(recognised > 2_000_000, "{recognised}");
    }
}
