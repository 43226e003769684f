//! The memory operands of instructions: some by the manual, and all by a digest.

use std::collections::BTreeSet;

use iced_x86::{Decoder, DecoderOptions, Instruction};
use ptrec_trace::operand::Extent;
use ptrec_x86::memory_uses;

fn decode(bytes: &[u8]) -> Instruction {
    Decoder::new(64, bytes, DecoderOptions::NONE).decode()
}

/// Each operand's kind, size and extent.
fn describe(instruction: &Instruction) -> String {
    let Some(uses) = memory_uses(instruction) else { return "unknown".to_owned() };
    let parts = uses.iter().map(|used| match used.operand.extent {
        Extent::Whole => format!("{} {}", used.operand.kind, used.operand.size),
        Extent::Bounded => format!("{} within bounds", used.operand.kind),
        Extent::Repeated => format!("{} rep {}", used.operand.kind, used.operand.size),
        Extent::Masked { elements } => {
            format!("{} masked {elements}x{}", used.operand.kind, used.operand.size)
        }
        Extent::Packed { elements } => {
            format!("{} packed {elements}x{}", used.operand.kind, used.operand.size)
        }
        Extent::Gathered { elements } => {
            format!("{} gathered {elements}x{}", used.operand.kind, used.operand.size)
        }
    });
    parts.collect::<Vec<_>>().join(", ")
}

#[test]
fn operands_are_as_the_manual_has_them() {
    let cases: [(&[u8], &str, &str); 24] = [
        (&[0x48, 0x8d, 0x03], "lea rax,[rbx]", ""),
        (&[0x0f, 0x1f, 0x00], "nop dword ptr [rax]", ""),
        (&[0x01, 0x03], "add [rbx],eax", "read 4, write 4"),
        (&[0x0f, 0xb1, 0x0b], "cmpxchg [rbx],ecx", "read 4, write 4"),
        (&[0x0f, 0x44, 0x03], "cmove eax,[rbx]", "read 4"),
        (&[0xff, 0x13], "call qword ptr [rbx]", "read 8, write 8"),
        (&[0x8f, 0x03], "pop qword ptr [rbx]", "read 8, write 8"),
        (&[0xc9], "leave", "read 8"),
        (&[0xd7], "xlat byte ptr [rbx]", "read 1"),
        (&[0xa5], "movsd", "read 4, write 4"),
        (&[0xf3, 0x48, 0xa5], "rep movsq", "read rep 8, write rep 8"),
        (&[0xf3, 0xa6], "repe cmpsb", "read rep 1, read rep 1"),
        (&[0x0f, 0x18, 0x0b], "prefetcht0 [rbx]", "prefetch 1"),
        (&[0x0f, 0xae, 0x3b], "clflush [rbx]", "flush 1"),
        (&[0x0f, 0xc7, 0x23], "xsavec [rbx]", "write within bounds"),
        (&[0x66, 0x0f, 0xf7, 0xc1], "maskmovdqu xmm0,xmm1", "write masked 16x1"),
        (&[0xc4, 0xe2, 0x75, 0x2d, 0x03], "vmaskmovpd ymm0,ymm1,[rbx]", "read masked 4x8"),
        (&[0xc4, 0xe2, 0x6d, 0x91, 0x04, 0x0b], "vpgatherqd xmm0,[rbx+ymm1],xmm2", "read gathered 4x4"),
        (&[0x62, 0xf1, 0x7f, 0x48, 0x6f, 0x03], "vmovdqu8 zmm0,[rbx]", "read 64"),
        (&[0x62, 0xf1, 0x7f, 0x49, 0x7f, 0x03], "vmovdqu8 [rbx]{k1},zmm0", "write masked 64x1"),
        (&[0x62, 0xf2, 0x75, 0x49, 0x50, 0x03], "vpdpbusd zmm0{k1},zmm1,[rbx]", "read masked 16x4"),
        (&[0x62, 0xf2, 0x75, 0x49, 0x36, 0x03], "vpermd zmm0{k1},zmm1,[rbx]", "read 64"),
        (&[0x62, 0xf2, 0x7d, 0x49, 0x8b, 0x03], "vpcompressd [rbx]{k1},zmm0", "write packed 16x4"),
        (
            &[0x62, 0xf2, 0xfd, 0x49, 0xa0, 0x04, 0x0b],
            "vpscatterdq [rbx+ymm1]{k1},zmm0",
            "write gathered 8x8",
        ),
    ];
    for (bytes, text, expected) in cases {
        let instruction = decode(bytes);
        let mnemonic = format!("{:?}", instruction.mnemonic()).to_lowercase();
        assert!(instruction.len() == bytes.len() && text.contains(mnemonic.trim_end_matches('b')), "{text}");
        assert_eq!(describe(&instruction), expected, "{text}");
    }
}

/// The bytes before the opcode, for each opcode map, mandatory prefix, width and vector length. EVEX has a mask.
fn opcode_prefixes() -> Vec<Vec<u8>> {
    let mut all = Vec::new();
    for (kind, prefix) in (0..).zip([&[][..], &[0x66], &[0xf3], &[0xf2]]) {
        for wide in [0, 1] {
            for map in [&[][..], &[0x0f], &[0x0f, 0x38], &[0x0f, 0x3a]] {
                all.push([prefix, &[0x40 | wide << 3], map].concat());
            }
            for (map, length) in (1..=6).flat_map(|map| (0..3).map(move |length| (map, length))) {
                all.push(vec![0xc4, 0xe0 | map, wide << 7 | 0x78 | (length & 1) << 2 | kind]);
                all.push(vec![0x62, 0xf0 | map, wide << 7 | 0x7c | kind, length << 5 | 0x09]);
            }
        }
    }
    all
}

/// A recording holds only address words, so a converter must find the operands that the recorder found.
///
/// If this fails after an update of iced, compare the lines that it prints with those from before. New instructions
/// only need a new digest. One whose operands have changed must keep its old ones.
#[test]
fn no_instruction_has_changed_its_operands() {
    let mut lines = BTreeSet::new();
    for mut bytes in opcode_prefixes() {
        let at = bytes.len();
        bytes.extend([0, 0, 0x0b, 0, 0, 0, 0, 0, 0, 0, 0]);
        for (opcode, register) in (0..=255).flat_map(|opcode| (0..8).map(move |register| (opcode, register)))
        {
            // `[rbx + rcx]`, or a vector as the index; and then registers alone, for operands that are implied.
            for mode in [0x04, 0xc0, 0xc4] {
                bytes[at..at + 2].copy_from_slice(&[opcode, mode | register << 3]);
                let instruction = decode(&bytes);
                if !instruction.is_invalid() && memory_uses(&instruction).is_none_or(|uses| !uses.is_empty())
                {
                    lines.insert(format!("{:?}: {}\n", instruction.code(), describe(&instruction)));
                }
            }
        }
    }
    let text: String = lines.into_iter().collect();
    print!("{text}");
    let digest =
        text.bytes().fold(0u64, |digest, byte| digest.wrapping_mul(1_000_003).wrapping_add(byte.into()));
    assert_eq!((text.lines().count(), digest), (3498, 325_859_004_252_665_565));
}
