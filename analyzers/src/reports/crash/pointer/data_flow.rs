//! What one instruction makes a value from. Only the general registers are followed.

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

/// What a value is to the address that it went into. This only orders and words the answer: every value is followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Pointer,
    /// It was scaled, shifted, subtracted, or narrower than a pointer.
    Offset,
}

/// What a value is made from. With neither registers nor memory, it is a constant or comes from the CPU.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inputs {
    /// In their full width.
    pub registers: Vec<(Register, Role)>,
    /// Present if what the instruction read is one.
    pub memory: Option<Role>,
}

impl Inputs {
    fn add(&mut self, register: Register, role: Role) {
        let full = register.full_register();
        let holds_data = !matches!(register, Register::None | Register::RIP | Register::EIP);
        if holds_data && !register.is_segment_register() && self.registers.iter().all(|it| it.0 != full) {
            self.registers.push((full, role.max(role_of_size(register.size()))));
        }
    }

    pub fn add_address(&mut self, base: Register, index: Register, scale: u32) {
        self.add(base, Role::Pointer);
        self.add(index, if scale > 1 { Role::Offset } else { Role::Pointer });
    }
}

fn role_of_size(bytes: usize) -> Role {
    if bytes < 8 { Role::Offset } else { Role::Pointer }
}

/// A bit for each general register.
pub fn bit_of(register: Register) -> u16 {
    if register.is_gpr() { 1 << register.full_register().number() } else { 0 }
}

fn reads(access: OpAccess) -> bool {
    matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}

fn writes(access: OpAccess) -> bool {
    matches!(access, OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}

fn register_at(instruction: &Instruction, index: u32) -> Option<Register> {
    let is_register = index < instruction.op_count() && instruction.op_kind(index) == OpKind::Register;
    is_register.then(|| instruction.op_register(index))
}

pub fn enters_kernel(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Syscall | Mnemonic::Sysenter | Mnemonic::Int)
}

/// The general registers that an instruction may change.
pub fn changed_registers(instruction: &Instruction) -> u16 {
    let mut factory = InstructionInfoFactory::new();
    let written = factory.info(instruction).used_registers().iter().filter(|used| writes(used.access()));
    let result = if enters_kernel(instruction) { bit_of(Register::RAX) } else { 0 };
    written.fold(result, |bits, used| bits | bit_of(used.register()))
}

/// What the instruction makes a register from, which must be one that it changes.
pub fn inputs_of(instruction: &Instruction, changed: Register) -> Inputs {
    let mut inputs = Inputs::default();
    let mut factory = InstructionInfoFactory::new();
    let info = factory.info(instruction);
    let operands = || (0..instruction.op_count()).filter_map(|at| Some((at, register_at(instruction, at)?)));
    let is_changed = |register: Register| register.full_register() == changed;
    let is_address = |register: Register| {
        info.used_memory().iter().any(|memory| [memory.base(), memory.index()].contains(&register))
    };
    match instruction.mnemonic() {
        Mnemonic::Lea => {
            let scale = instruction.memory_index_scale();
            inputs.add_address(instruction.memory_base(), instruction.memory_index(), scale);
        }
        Mnemonic::Pop | Mnemonic::Leave => inputs.memory = Some(Role::Pointer),
        Mnemonic::Enter => inputs.add(Register::RSP, Role::Pointer),
        // A string instruction moves its pointers and its count, and only `lods` loads a register.
        _ if instruction.is_string_instruction() && changed != Register::RAX => {
            inputs.add(changed, Role::Pointer);
        }
        Mnemonic::Xchg | Mnemonic::Xadd
            if instruction.mnemonic() == Mnemonic::Xchg || is_changed(instruction.op1_register()) =>
        {
            let other = u32::from(register_at(instruction, 0).is_some_and(is_changed));
            match register_at(instruction, other) {
                Some(register) => inputs.add(register, Role::Pointer),
                None => inputs.memory = Some(role_of_size(instruction.memory_size().size())),
            }
        }
        mnemonic => {
            let used = || info.used_registers().iter();
            // The old value stays where a write is conditional, or to only a byte or two.
            let keeps = |access, size| access == OpAccess::CondWrite || (writes(access) && size < 4);
            if used().any(|it| is_changed(it.register()) && keeps(it.access(), it.register().size())) {
                inputs.add(changed, Role::Pointer);
            }
            let role_at = |at: u32| match mnemonic {
                Mnemonic::Sub | Mnemonic::Sbb if at == 1 => Role::Offset,
                _ if scales(mnemonic) => Role::Offset,
                _ => Role::Pointer,
            };
            // iced knows that `xor eax, eax` reads nothing.
            for (at, register) in operands().filter(|(at, _)| reads(info.op_access(*at))) {
                inputs.add(register, role_at(at));
            }
            let implicit = used().filter(|it| reads(it.access()) && !is_address(it.register()));
            implicit
                .filter(|_| !instruction.is_string_instruction())
                .for_each(|it| inputs.add(it.register(), role_at(0)));
            let read = info.used_memory().iter().find(|memory| reads(memory.access()));
            inputs.memory = read.map(|memory| role_at(1).max(role_of_size(memory.memory_size().size())));
        }
    }
    inputs
}

fn scales(mnemonic: Mnemonic) -> bool {
    use Mnemonic::{Div, Idiv, Imul, Mul, Sal, Shl, Shlx};
    matches!(mnemonic, Imul | Mul | Div | Idiv | Shl | Sal | Shlx)
}

/// Where an indirect branch or a return has its target from.
pub fn branch_target(instruction: &Instruction) -> Option<Inputs> {
    use FlowControl::{IndirectBranch, IndirectCall, Return};
    let mut inputs = Inputs::default();
    match register_at(instruction, 0) {
        _ if !matches!(instruction.flow_control(), IndirectBranch | IndirectCall | Return) => return None,
        Some(register) => inputs.add(register, Role::Pointer),
        None => inputs.memory = Some(Role::Pointer),
    }
    Some(inputs)
}

/// What a spill stores, or what arithmetic on a stack slot works with. `None` for any other store.
pub fn spilled(instruction: &Instruction) -> Option<Inputs> {
    use Mnemonic::{Add, Dec, Inc, Mov, Push, Sub};
    let mut inputs = Inputs::default();
    let is_own_slot = matches!(instruction.memory_base(), Register::RSP | Register::RBP)
        && instruction.memory_index() == Register::None;
    let general = |at| register_at(instruction, at).filter(|register| register.is_gpr());
    match instruction.mnemonic() {
        Push => inputs.add(general(0)?, Role::Pointer),
        _ if !is_own_slot => return None,
        Mov => inputs.add(general(1)?, Role::Pointer),
        Add | Sub | Inc | Dec => {
            inputs.memory = Some(Role::Pointer);
            let role = if instruction.mnemonic() == Sub { Role::Offset } else { Role::Pointer };
            inputs.add(general(1).unwrap_or_default(), role);
        }
        _ => return None,
    }
    Some(inputs)
}

/// Whether these two only keep a register for the caller.
pub fn saves_and_restores(store: &Instruction, load: &Instruction) -> bool {
    let restored = match load.mnemonic() {
        Mnemonic::Pop => register_at(load, 0),
        Mnemonic::Leave => Some(Register::RBP),
        _ => return false,
    };
    store.mnemonic() == Mnemonic::Push && register_at(store, 0) == restored
}

#[cfg(test)]
mod tests {
    use iced_x86::{Decoder, DecoderOptions};

    use super::*;

    #[test]
    fn a_value_comes_from_data_and_not_from_the_address_of_a_load() {
        for (bytes, text, changed, expected) in [
            ("488b04cb", "mov rax, [rbx+rcx*8]", Register::RAX, "memory"),
            ("488b00", "mov rax, [rax]", Register::RAX, "memory"),
            ("480300", "add rax, [rax]", Register::RAX, "RAX memory"),
            ("488d04cb", "lea rax, [rbx+rcx*8]", Register::RAX, "RBX +RCX"),
            ("488d0500000000", "lea rax, [rip]", Register::RAX, ""),
            ("31c0", "xor eax, eax", Register::RAX, ""),
            ("4829d0", "sub rax, rdx", Register::RAX, "RAX +RDX"),
            ("480f44c2", "cmove rax, rdx", Register::RAX, "RAX RDX"),
            ("8a03", "mov al, [rbx]", Register::RAX, "RAX +memory"),
            ("4898", "cdqe", Register::RAX, "+RAX"),
            ("4893", "xchg rbx, rax", Register::RAX, "RBX"),
            ("4893", "xchg rbx, rax", Register::RBX, "RAX"),
            ("488703", "xchg [rbx], rax", Register::RAX, "memory"),
            ("f0480fc103", "lock xadd [rbx], rax", Register::RAX, "memory"),
            ("f3a4", "rep movsb", Register::RDI, "RDI"),
            ("48ad", "lodsq", Register::RAX, "memory"),
            ("c9", "leave", Register::RBP, "memory"),
            ("66480f7ec0", "movq rax, xmm0", Register::RAX, "ZMM0"),
        ] {
            let bytes = hex::decode(bytes).unwrap();
            let instruction = Decoder::new(64, &bytes, DecoderOptions::NONE).decode();
            assert_ne!(changed_registers(&instruction) & bit_of(changed), 0, "{text}");
            let Inputs { registers, memory } = inputs_of(&instruction, changed);
            let registers = registers.into_iter().map(|(register, role)| (format!("{register:?}"), role));
            let all = registers.chain(memory.map(|role| ("memory".to_owned(), role)));
            let words: Vec<String> = all
                .map(|(name, role)| if role == Role::Offset { format!("+{name}") } else { name })
                .collect();
            assert_eq!(words.join(" "), expected, "{text}");
        }
    }
}
