//! Rewrites the memory operands that would mean something else in translated code: those relative to RIP or GS.
//!
//! The general way is to borrow a spare register, load it with what RIP or GS would have added, and make it the base.

use iced_x86::{Code, Encoder, Instruction, Mnemonic, OpKind, Register};

use crate::engines::software::dbt::runtime::{CacheAddress, Gpr};

/// The registers to borrow, best first. No instruction with a ModRM memory operand uses the first two without naming
/// them.
const SPARE: [Gpr; 6] = [Gpr::Rsi, Gpr::Rdi, Gpr::Rbx, Gpr::Rbp, Gpr::R8, Gpr::R9];

/// Whether the instruction names a general register, in any width.
pub fn names(instruction: &Instruction, register: Gpr) -> bool {
    let operands = (0..instruction.op_count()).map(|operand| instruction.op_register(operand));
    let mut all = operands.chain([instruction.memory_base(), instruction.memory_index()]);
    all.any(|named| named.is_gpr() && named.full_register() == register.to_iced())
}

/// Whether the register is an operand by itself, and so may be written.
pub fn has_as_operand(instruction: &Instruction, register: Gpr) -> bool {
    (0..instruction.op_count())
        .any(|operand| instruction.op_register(operand).full_register() == register.to_iced())
}

/// A register that the instruction does not use.
pub fn spare_register(instruction: &Instruction) -> Gpr {
    SPARE
        .into_iter()
        .find(|&register| !names(instruction, register))
        .expect("no instruction names six registers")
}

pub fn accesses_through_gs(instruction: &Instruction) -> bool {
    instruction.segment_prefix() == Register::GS
        && !matches!(instruction.mnemonic(), Mnemonic::Lea | Mnemonic::Nop)
        && instruction.op_kinds().any(|kind| kind == OpKind::Memory)
}

/// Whether the instruction involves GS in a way that [`through_register`] cannot express. It is then stepped.
pub fn needs_own_gs(instruction: &Instruction) -> bool {
    let names_gs =
        (0..instruction.op_count()).any(|operand| instruction.op_register(operand) == Register::GS);
    if names_gs || matches!(instruction.mnemonic(), Mnemonic::Rdgsbase | Mnemonic::Wrgsbase | Mnemonic::Lgs) {
        return true;
    }
    if instruction.segment_prefix() != Register::GS
        || matches!(instruction.mnemonic(), Mnemonic::Lea | Mnemonic::Nop)
    {
        return false;
    }
    // A 32-bit address wraps before the GS base is added, and `pop` works out its address after it has changed RSP.
    let is_wide = |register: Register| register == Register::None || register.is_gpr64();
    let is_plain = accesses_through_gs(instruction)
        && is_wide(instruction.memory_base())
        && is_wide(instruction.memory_index())
        && instruction.memory_displ_size() != 4
        && instruction.mnemonic() != Mnemonic::Pop;
    !is_plain
        || encode(&through_register(instruction, spare_register(instruction)), CacheAddress(0)).is_none()
}

/// The instruction with its operand based on a register, which holds a RIP-relative operand's whole address or the sum
/// of the GS base and the old base register.
pub fn through_register(instruction: &Instruction, register: Gpr) -> Instruction {
    let mut changed = *instruction;
    changed.set_memory_base(register.to_iced());
    changed.set_memory_displ_size(1);
    if instruction.is_ip_rel_memory_operand() {
        changed.set_memory_displacement64(0);
    } else {
        changed.set_segment_prefix(Register::None);
    }
    changed
}

/// The instruction with its RIP-relative operand as an absolute address, if that fits.
pub fn absolute(instruction: &Instruction) -> Option<Instruction> {
    i32::try_from(instruction.ip_rel_memory_address())
        .ok()
        .filter(|_| instruction.is_ip_rel_memory_operand())?;
    let mut changed = *instruction;
    changed.set_memory_base(Register::None);
    changed.set_memory_displ_size(8);
    Some(changed)
}

/// An instruction that loads an indirect branch's target into R10.
pub fn target_to_r10(branch: &Instruction) -> Instruction {
    let mut load = *branch;
    load.set_code(Code::Mov_r64_rm64);
    load.set_op1_kind(branch.op0_kind());
    load.set_op1_register(branch.op0_register());
    load.set_op0_kind(OpKind::Register);
    load.set_op0_register(Register::R10);
    // On a branch, these prefixes mean `bnd` or nothing.
    load.set_has_repne_prefix(false);
    load.set_has_rep_prefix(false);
    load
}

/// The bytes of an instruction that is to lie at `address`. `None` if its operand is out of reach from there.
pub fn encode(instruction: &Instruction, address: CacheAddress) -> Option<Vec<u8>> {
    let mut encoder = Encoder::new(64);
    encoder.encode(instruction, address.0).ok()?;
    Some(encoder.take_buffer())
}
