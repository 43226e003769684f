//! The vector instructions that touch only some elements of their memory operand.

use iced_x86::{Instruction, MemorySize, Mnemonic, OpKind, UsedMemory};
use ptrec_trace::operand::Extent;

use crate::detail::{Detail, Mask};

/// The size of the operand's elements, and how a mask picks them. `None` if all its bytes are touched.
pub fn masked_shape(instruction: &Instruction, used: &UsedMemory) -> Option<(u32, Extent, Detail)> {
    use Mnemonic::*;
    let size = used.memory_size().size();
    let signs = |operand, element_bytes: usize| Mask::Signs {
        register: instruction.op_register(operand),
        element_bytes: element_bytes as u8,
    };
    let bits = instruction.has_op_mask().then(|| Mask::Bits(instruction.op_mask()));
    if used.vsib_size() != 0 {
        let data = instruction.op_register(u32::from(instruction.op0_kind() == OpKind::Memory));
        let elements = (used.index().size() / used.vsib_size() as usize).min(data.size() / size) as u8;
        let detail =
            Detail::Gather { mask: bits.unwrap_or(signs(2, size)), index_bytes: used.vsib_size() as u8 };
        return Some((size as u32, Extent::Gathered { elements }, detail));
    }
    let (element, mask) = match instruction.mnemonic() {
        Maskmovq | Maskmovdqu | Vmaskmovdqu => (1, signs(2, 1)),
        Vmaskmovps | Vpmaskmovd => (4, signs(1, 4)),
        Vmaskmovpd | Vpmaskmovq => (8, signs(1, 8)),
        _ if bits.is_none() || reads_all_in_spite_of_mask(instruction) => return None,
        _ => (bytes_for_each_mask_bit(instruction), bits?),
    };
    let elements = (size / element) as u8;
    let extent = match instruction.mnemonic() {
        Vcompressps | Vcompresspd | Vpcompressb | Vpcompressw | Vpcompressd | Vpcompressq | Vexpandps
        | Vexpandpd | Vpexpandb | Vpexpandw | Vpexpandd | Vpexpandq => Extent::Packed { elements },
        _ => Extent::Masked { elements },
    };
    Some((element as u32, extent, Detail::Mask(mask)))
}

/// An instruction that can broadcast does so with what one bit of the mask stands for, which may be several numbers.
fn bytes_for_each_mask_bit(instruction: &Instruction) -> usize {
    use Mnemonic::*;
    let memory = instruction.memory_size();
    match (instruction.mnemonic(), instruction.op_code().broadcast_memory_size()) {
        // A complex number is two halves.
        (Vfmaddcsh | Vfcmaddcsh | Vfmulcsh | Vfcmulcsh, _) => memory.size(),
        (_, MemorySize::Unknown) => memory.element_size(),
        (_, broadcast) => broadcast.size(),
    }
}

/// Whether an AVX-512 instruction's elements in memory are not those of its mask, one for one.
///
/// These are the instructions that the manual lists as not suppressing faults, and broadcasts.
fn reads_all_in_spite_of_mask(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    match instruction.mnemonic() {
        // Memory has the count, unless that is an immediate.
        Vpsllw | Vpslld | Vpsllq | Vpsrlw | Vpsrld | Vpsrlq | Vpsraw | Vpsrad | Vpsraq
            if instruction.op2_kind() == OpKind::Memory =>
        {
            true
        }
        Valignd | Valignq | Vpalignr | Vdbpsadbw | Vpmaddwd | Vpmaddubsw | Vpmultishiftqb | Vpconflictd
        | Vpconflictq | Vgf2p8affineqb | Vgf2p8affineinvqb | Vcvtne2ps2bf16 | Vmovddup | Vmovshdup
        | Vmovsldup | Vpackssdw | Vpacksswb | Vpackusdw | Vpackuswb | Vpermb | Vpermw | Vpermd | Vpermq
        | Vpermps | Vpermpd | Vpermilps | Vpermilpd | Vpermi2b | Vpermi2w | Vpermi2d | Vpermi2q
        | Vpermi2ps | Vpermi2pd | Vpermt2b | Vpermt2w | Vpermt2d | Vpermt2q | Vpermt2ps | Vpermt2pd
        | Vpshufb | Vpshufd | Vpshufhw | Vpshuflw | Vshufps | Vshufpd | Vshuff32x4 | Vshuff64x2
        | Vshufi32x4 | Vshufi64x2 | Vpunpcklbw | Vpunpcklwd | Vpunpckldq | Vpunpcklqdq | Vpunpckhbw
        | Vpunpckhwd | Vpunpckhdq | Vpunpckhqdq | Vunpcklps | Vunpcklpd | Vunpckhps | Vunpckhpd
        | Vinsertf32x4 | Vinsertf32x8 | Vinsertf64x2 | Vinsertf64x4 | Vinserti32x4 | Vinserti32x8
        | Vinserti64x2 | Vinserti64x4 | Vbroadcastss | Vbroadcastsd | Vpbroadcastb | Vpbroadcastw
        | Vpbroadcastd | Vpbroadcastq | Vbroadcastf32x2 | Vbroadcastf32x4 | Vbroadcastf32x8
        | Vbroadcastf64x2 | Vbroadcastf64x4 | Vbroadcasti32x2 | Vbroadcasti32x4 | Vbroadcasti32x8
        | Vbroadcasti64x2 | Vbroadcasti64x4 | V4fmaddps | V4fmaddss | V4fnmaddps | V4fnmaddss | Vp4dpwssd
        | Vp4dpwssds => true,
        _ => instruction.is_broadcast(),
    }
}
