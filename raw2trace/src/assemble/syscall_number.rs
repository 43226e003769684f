//! Infers a syscall's number from the code that ran before it, where the kernel's events do not give it.
//!
//! The path is read backwards to the last instruction that wrote RAX, and through moves between registers. The number
//! is known if that leads to a constant. Anything else, such as a load from memory, leaves it unknown.

use iced_x86::{Decoder, DecoderOptions, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};
use ptrec_trace::{Flow, RunId};

use crate::decode::{Block, Bodies, DecodedPath};

/// How far back a syscall's number is looked for.
const SEARCHED_INSTRUCTIONS: usize = 200;

/// The constant in RAX at the syscall instruction with which `passes` end.
pub fn infer_number(path: &DecodedPath, bodies: &Bodies, passes: &[RunId]) -> Option<u32> {
    let blocks = passes.iter().rev().flat_map(|run| path.blocks_of(*run).rev());
    let mut wanted = Register::RAX;
    let mut factory = InstructionInfoFactory::new();
    let backwards = |block: &Block| Vec::from_iter(bodies.get(block.body).encodings()).into_iter().rev();
    for encoding in blocks.flat_map(backwards).skip(1).take(SEARCHED_INSTRUCTIONS) {
        let instruction = Decoder::new(encoding.mode.bits(), encoding.bytes(), DecoderOptions::NONE).decode();
        let is_kernel_boundary = matches!(encoding.flow, Flow::FarReturn | Flow::FarCall);
        // An unknown instruction may write any register, and an earlier syscall leaves its result in RAX.
        if encoding.unknown
            || is_kernel_boundary
            || (encoding.flow == Flow::Syscall && wanted == Register::RAX)
        {
            return None;
        }
        let mut used = factory.info(&instruction).used_registers().iter();
        if !used.any(|it| {
            it.register().full_register() == wanted
                && !matches!(it.access(), OpAccess::Read | OpAccess::CondRead)
        }) {
            continue;
        }
        let (to, from) = (instruction.op0_register(), instruction.op1_register());
        match (instruction.mnemonic(), instruction.op1_kind()) {
            // A write of 8 or 16 bits leaves the rest of the register as it was.
            _ if to.size() < 4 => return None,
            (Mnemonic::Xor | Mnemonic::Sub, OpKind::Register) if to == from => return Some(0),
            (Mnemonic::Mov, OpKind::Register) if from.is_gpr() => wanted = from.full_register(),
            (Mnemonic::Mov, _) => return instruction.try_immediate(1).ok().map(|number| number as u32),
            _ => return None,
        }
    }
    None
}
