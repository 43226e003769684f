//! The lengths of instructions that are newer than iced.
//!
//! An x86 instruction is its prefixes, an opcode in some map, perhaps a ModRM byte with its address, and perhaps an
//! immediate. In some maps all opcodes have the same form, so even future instructions there have a known length. In
//! the others the form depends on the opcode, and only the opcodes that Intel has published are listed here. All else
//! has no length and becomes a gap: a wrong length would put instructions into the trace that never ran.

use iced_x86::{Decoder, DecoderOptions};
use ptrec_trace::{Encoding, Flow, Mode};

use super::encoding::decode;

const OPERAND_SIZE: u8 = 0x66;
const ADDRESS_SIZE: u8 = 0x67;
/// The prefixes that may stand before VEX and EVEX.
const SEGMENT_AND_ADDRESS_PREFIXES: [u8; 7] = [0x26, 0x2e, 0x36, 0x3e, 0x64, 0x65, ADDRESS_SIZE];
/// The operand size, `lock`, `repne` and `rep`.
const OTHER_PREFIXES: [u8; 4] = [OPERAND_SIZE, 0xf0, 0xf2, 0xf3];
/// It leads to the legacy map 1, and with one of the next two bytes after it to maps 2 and 3.
const ESCAPE: u8 = 0x0f;
const ESCAPE_TO_MAP_2: u8 = 0x38;
const ESCAPE_TO_MAP_3: u8 = 0x3a;
const SHORT_VEX: u8 = 0xc5;
const LONG_VEX: u8 = 0xc4;
const EVEX: u8 = 0x62;
const REX2: u8 = 0xd5;
/// The opcode, after REX2, of APX's jump to a 64-bit address.
const JMPABS: u8 = 0xa1;
/// A REX prefix has these high four bits, and W, R, X and B below them.
const REX: u8 = 0x40;
/// The bits of the first byte of a prefix's payload that give the map.
const VEX_MAP_MASK: u8 = 0x1f;
const EVEX_MAP_MASK: u8 = 0x07;

/// The instruction at the start of `bytes`, if its length is certain.
pub fn measure(bytes: &[u8], mode: Mode) -> Option<Encoding> {
    let bytes = &bytes[..bytes.len().min(Encoding::MAX_LENGTH)];
    let is_64_bit = mode == Mode::Bits64;
    let is_prefix = |byte: &&u8| {
        SEGMENT_AND_ADDRESS_PREFIXES.contains(byte)
            || OTHER_PREFIXES.contains(byte)
            || (is_64_bit && is_rex(**byte))
    };
    let (prefixes, rest) = bytes.split_at(bytes.iter().take_while(is_prefix).count());
    // Outside 64-bit mode, the first bytes of VEX and EVEX are older instructions unless two set bits follow.
    let may_be_vector = prefixes.iter().all(|prefix| SEGMENT_AND_ADDRESS_PREFIXES.contains(prefix))
        && (is_64_bit || rest.get(1).is_some_and(|second| *second >= 0xc0));
    // `operands` begins at the ModRM byte, and `immediate` is the length of the immediate.
    let (operands, immediate) = match *rest {
        [REX2, payload, ref rest @ ..] if is_64_bit => return with_rex2(bytes, prefixes, payload, rest),
        [ESCAPE, ESCAPE_TO_MAP_2, _, ref operands @ ..] => (operands, 0),
        [ESCAPE, ESCAPE_TO_MAP_3, _, ref operands @ ..] => (operands, 1),
        [ESCAPE, opcode, ref operands @ ..] => (operands, legacy_map_1_immediate(opcode)?),
        _ if !may_be_vector => return None,
        [SHORT_VEX, _, opcode, ref operands @ ..] => (operands, vex_immediate(1, opcode)?),
        [LONG_VEX, first, _, opcode, ref operands @ ..] => {
            (operands, vex_immediate(first & VEX_MAP_MASK, opcode)?)
        }
        [EVEX, first, second, _, opcode, ref operands @ ..] => {
            (operands, evex_immediate(first & EVEX_MAP_MASK, second, opcode, *operands.first()?)?)
        }
        _ => return None,
    };
    let length = bytes.len() - operands.len() + modrm_length(prefixes, operands, mode)? + immediate;
    Encoding::new(bytes.get(..length)?, mode, Flow::Next, 0, true)
}

fn is_rex(byte: u8) -> bool {
    byte & 0xf0 == REX
}

/// The length of a ModRM byte with its SIB byte and displacement, which are the same in every instruction.
fn modrm_length(prefixes: &[u8], operands: &[u8], mode: Mode) -> Option<usize> {
    // So iced measures a `mov` with the same bytes after its opcode.
    const MOV: u8 = 0x8b;
    let start: &[u8] = if prefixes.contains(&ADDRESS_SIZE) { &[ADDRESS_SIZE, MOV] } else { &[MOV] };
    Some(known(&[start, operands].concat(), mode)?.bytes().len() - start.len())
}

/// The instruction at the start of `bytes`, if iced knows it.
fn known(bytes: &[u8], mode: Mode) -> Option<Encoding> {
    decode(&mut Decoder::new(mode.bits(), bytes, DecoderOptions::NONE), bytes, mode)
}

// Each of the next functions gives the length of the immediate, for an opcode that is known to have a ModRM byte.

/// Only the groups, whose ModRM byte extends the opcode, have room left in this map.
fn legacy_map_1_immediate(opcode: u8) -> Option<usize> {
    matches!(opcode, 0x00 | 0x01 | 0x0d | 0x18..=0x1f | 0xa6 | 0xa7 | 0xae | 0xc7).then_some(0)
}

/// The maps that VEX and EVEX share with SSE.
fn vector_immediate(map: u8, opcode: u8) -> Option<usize> {
    match (map, opcode) {
        (1, 0x70..=0x73 | 0xc2 | 0xc4..=0xc6) => Some(1),
        (
            1,
            0x10..=0x17
            | 0x28..=0x2f
            | 0x40..=0x6f
            | 0x74..=0x76
            | 0x78..=0x7f
            | 0x90..=0x9f
            | 0xae
            | 0xd0..=0xfe,
        ) => Some(0),
        (2, _) => Some(0),
        (3, _) => Some(1),
        // `rdmsr`, `wrmsrns`, `urdmsr` and `uwrmsr`, with the register's number as an immediate.
        (7, 0xf6 | 0xf8) => Some(4),
        _ => None,
    }
}

fn vex_immediate(map: u8, opcode: u8) -> Option<usize> {
    match (map, opcode) {
        // AMX: loads that transpose, and products of 8-bit floats.
        (5, 0xf8 | 0xf9 | 0xfd) => Some(0),
        _ => vector_immediate(map, opcode),
    }
}

/// `second` is the second byte of the prefix's payload.
fn evex_immediate(map: u8, second: u8, opcode: u8, modrm: u8) -> Option<usize> {
    match map {
        4 => {
            // The top bit is W. The low two are pp, in which 1 stands for the operand-size prefix.
            let is_wide = second >> 7 == 1;
            let implies_operand_size = second & 3 == 1;
            let extension = modrm >> 3 & 7;
            promoted_immediate(opcode, extension, if implies_operand_size && !is_wide { 2 } else { 4 })
        }
        5 | 6 => Some(0),
        _ => vector_immediate(map, opcode),
    }
}

/// EVEX map 4 has APX's forms of the integer instructions. `full` is the length of an immediate of the operand's size.
fn promoted_immediate(opcode: u8, extension: u8, full: usize) -> Option<usize> {
    match (opcode, extension) {
        // Arithmetic on two operands, from `add` to `ccmp`.
        (0x00..=0x3b, _) if opcode & 4 == 0 => Some(0),
        // Double shifts, `imul`, arithmetic, shifts and `ctest`, with a constant.
        (0x24 | 0x2c | 0x6b | 0x80 | 0x83 | 0xc0 | 0xc1, _) | (0xf6, 0 | 1) => Some(1),
        (0x69 | 0x81, _) | (0xf7, 0 | 1) => Some(full),
        // `pop2`, `inc`, `dec` and `push2`. Without EVEX, other members of these groups are branches.
        (0x8f, 0) | (0xfe | 0xff, 0 | 1) | (0xff, 6) => Some(0),
        (0x40..=0x4f | 0x60 | 0x61 | 0x65 | 0x66 | 0x84 | 0x85 | 0x88 | 0x8a | 0x8b, _) => Some(0),
        (0xa5 | 0xad | 0xaf | 0xd0..=0xd3 | 0xf0..=0xf2 | 0xf4..=0xf9 | 0xfc, _) => Some(0),
        _ => None,
    }
}

/// APX's prefix stands for REX and, with its top bit, for the escape to map 1. `rest` begins at the opcode.
fn with_rex2(bytes: &[u8], prefixes: &[u8], payload: u8, rest: &[u8]) -> Option<Encoding> {
    // The payload's top bit is M0, and its low four bits are those of REX.
    let is_map_1 = payload >> 7 == 1;
    let is_wide = payload & 8 != 0;
    let opcode = *rest.first()?;
    let is_jmpabs = !is_map_1 && !is_wide && opcode == JMPABS;
    // APX reserves whole rows of the opcode maps after REX2.
    let is_reserved = match opcode >> 4 {
        _ if is_jmpabs => {
            prefixes.iter().any(|prefix| OTHER_PREFIXES.contains(prefix) || *prefix == ADDRESS_SIZE)
        }
        0x3 | 0x8 if is_map_1 => true,
        _ if is_map_1 => false,
        0x4 | 0x7 | 0xa | 0xe => true,
        _ => {
            opcode == ESCAPE
                || SEGMENT_AND_ADDRESS_PREFIXES.contains(&opcode)
                || OTHER_PREFIXES.contains(&opcode)
        }
    };
    if is_reserved || prefixes.last().copied().is_some_and(is_rex) {
        return None;
    }
    // Any other instruction has the form that it would have after REX. Only its prefix and escape differ in length.
    let escape: &[u8] = if is_map_1 { &[ESCAPE] } else { &[] };
    let with_rex = [prefixes, &[REX | payload & 0xf], escape, rest].concat();
    let like = known(&with_rex, Mode::Bits64).or_else(|| measure(&with_rex, Mode::Bits64))?;
    // Its target does not fit a displacement, so it is treated as an indirect jump.
    let flow = if is_jmpabs { Flow::IndirectJump } else { like.flow };
    let length = like.bytes().len() + 1 - escape.len();
    Encoding::new(bytes.get(..length)?, Mode::Bits64, flow, like.displacement, true)
}
