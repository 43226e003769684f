//! Reads one instruction that iced knows.

use iced_x86::{Decoder, FlowControl, Instruction, Mnemonic, OpKind};
use ptrec_trace::{Encoding, Flow, Mode};

/// The decoder's next instruction. `bytes` are those that the decoder was made with.
pub fn decode(decoder: &mut Decoder, bytes: &[u8], mode: Mode) -> Option<Encoding> {
    let start = decoder.position();
    let instruction = decoder.decode();
    let code = bytes.get(start..start + instruction.len()).filter(|_| !instruction.is_invalid())?;
    let flow = flow_of(&instruction);
    let distance = instruction.near_branch_target().wrapping_sub(instruction.next_ip());
    let displacement = if !flow.is_direct() {
        0
    } else if instruction.op0_kind() == OpKind::NearBranch16 {
        // Such a branch wraps at 16 bits.
        (distance as i16).into()
    } else {
        distance as i32
    };
    Encoding::new(code, mode, flow, displacement, false)
}

/// Where control goes after an instruction. The recorder and the converter must agree, or packets would be misread.
pub fn flow_of(instruction: &Instruction) -> Flow {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Syscall | Sysenter => Flow::Syscall,
        Int if instruction.immediate8() == 0x80 => Flow::Syscall,
        Int | Int1 | Int3 | Vmcall => Flow::FarCall,
        Iret | Iretd | Iretq | Sysret | Sysretq | Sysexit | Sysexitq | Retf | Erets | Eretu | Uiret => {
            Flow::FarReturn
        }
        Vmlaunch | Vmresume => Flow::FarJump,
        Ret => Flow::Return,
        Call if instruction.is_call_near() => Flow::Call,
        Call if instruction.is_call_near_indirect() => Flow::IndirectCall,
        Call => Flow::FarCall,
        Jmp if instruction.is_jmp_short_or_near() => Flow::Jump,
        Jmp if instruction.is_jmp_near_indirect() => Flow::IndirectJump,
        Jmp => Flow::FarJump,
        _ if instruction.flow_control() == FlowControl::ConditionalBranch => Flow::Conditional,
        _ => Flow::Next,
    }
}
