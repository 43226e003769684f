//! A decoded instruction, and what it means for the packets.

use iced_x86::{Code, ConditionCode, Decoder, DecoderOptions, FlowControl, Instruction};
use ptrec_raw::Address;

use super::uprobes::Probe;
use crate::linux::Registers;

pub const LONGEST: usize = 15;

/// How an instruction passes control on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Next,
    Conditional(Address),
    Jump(Address),
    Call(Address),
    IndirectJump,
    IndirectCall,
    Return,
    /// A far jump, call or return, which stays in user space.
    Far,
    Syscall,
    /// `int3` and the like.
    Trap,
}

/// What a retired instruction does to the packet stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    None,
    Call,
    Outcome(bool),
    Indirect,
    IndirectCall,
    Return,
    LeaveUserSpace,
}

/// An instruction that has run, or will have when a path reaches its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retired {
    pub address: Address,
    pub length: u8,
    pub effect: Effect,
}

impl Retired {
    pub fn end(self) -> Address {
        self.address.plus(self.length.into())
    }

    /// The same instruction, with the opposite outcome if it has one.
    pub fn other_way(self) -> Self {
        match self.effect {
            Effect::Outcome(taken) => Self { effect: Effect::Outcome(!taken), ..self },
            _ => self,
        }
    }

    /// Whether no packet shows that it ran.
    pub fn is_silent(self) -> bool {
        matches!(self.effect, Effect::None | Effect::Call)
    }
}

#[derive(Clone, Copy)]
pub struct Decoded {
    pub instruction: Instruction,
    pub flow: Flow,
    bytes: [u8; LONGEST],
    /// Where the displacement of a RIP-relative operand is.
    pub displacement_offset: u8,
    /// The uprobe that memory shows in its place.
    pub probe: Option<Probe>,
}

impl Decoded {
    pub fn new(address: Address, code: &[u8]) -> Option<Self> {
        let mut decoder = Decoder::with_ip(64, code, address.0, DecoderOptions::NONE);
        let instruction = Some(decoder.decode()).filter(|instruction| !instruction.is_invalid())?;
        let mut bytes = [0; LONGEST];
        bytes[..instruction.len()].copy_from_slice(&code[..instruction.len()]);
        let is_relative = instruction.is_ip_rel_memory_operand();
        let displacement_offset =
            if is_relative { decoder.get_constant_offsets(&instruction).displacement_offset() } else { 0 };
        Some(Self {
            instruction,
            flow: flow(&instruction),
            bytes,
            displacement_offset: displacement_offset as u8,
            probe: None,
        })
    }

    pub fn address(&self) -> Address {
        Address(self.instruction.ip())
    }

    pub fn end(&self) -> Address {
        Address(self.instruction.next_ip())
    }

    /// Whether one step over it can end at `next`.
    pub fn may_lead_to(&self, next: Address) -> bool {
        match self.flow {
            Flow::Next => next == self.end() || (next == self.address() && self.is_repeated_string()),
            Flow::Conditional(target) => next == self.end() || next == target,
            Flow::Jump(target) | Flow::Call(target) => next == target,
            Flow::Trap => next == self.end(),
            _ => true,
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.instruction.len()]
    }

    /// `taken` matters only for a conditional branch.
    pub fn retired(&self, taken: bool) -> Retired {
        let effect = match self.flow {
            Flow::Next | Flow::Jump(_) => Effect::None,
            // Hardware leaves this way of reading RIP off its stack of returns.
            Flow::Call(target) if target == self.end() => Effect::None,
            Flow::Call(_) => Effect::Call,
            Flow::Conditional(_) => Effect::Outcome(taken),
            Flow::IndirectJump | Flow::Far => Effect::Indirect,
            Flow::IndirectCall => Effect::IndirectCall,
            Flow::Return => Effect::Return,
            Flow::Syscall | Flow::Trap => Effect::LeaveUserSpace,
        };
        Retired { address: self.address(), length: self.instruction.len() as u8, effect }
    }

    /// Whether a conditional branch was taken, from the registers after it. Both ways may lead to one address.
    pub fn was_taken(&self, registers: &Registers) -> bool {
        let flag = |bit: u32| registers.eflags >> bit & 1 == 1;
        let (carry, parity, zero, sign, overflow) = (flag(0), flag(2), flag(6), flag(7), flag(11));
        let holds = match self.instruction.condition_code() {
            ConditionCode::None => true,
            ConditionCode::o => overflow,
            ConditionCode::no => !overflow,
            ConditionCode::b => carry,
            ConditionCode::ae => !carry,
            ConditionCode::e => zero,
            ConditionCode::ne => !zero,
            ConditionCode::be => carry || zero,
            ConditionCode::a => !(carry || zero),
            ConditionCode::s => sign,
            ConditionCode::ns => !sign,
            ConditionCode::p => parity,
            ConditionCode::np => !parity,
            ConditionCode::l => sign != overflow,
            ConditionCode::ge => sign == overflow,
            ConditionCode::le => zero || sign != overflow,
            ConditionCode::g => !zero && sign == overflow,
        };
        const ADDRESS_SIZE_PREFIX: u8 = 0x67;
        let prefixes = &self.bytes()[..self.instruction.len().saturating_sub(2)];
        let counter =
            if prefixes.contains(&ADDRESS_SIZE_PREFIX) { registers.rcx & 0xffff_ffff } else { registers.rcx };
        match self.instruction {
            branch if branch.is_jcx_short() => counter == 0,
            branch if branch.is_loop() || branch.is_loopcc() => counter != 0 && holds,
            _ => holds,
        }
    }

    pub fn is_repeated_string(&self) -> bool {
        let instruction = &self.instruction;
        instruction.is_string_instruction()
            && (instruction.has_rep_prefix() || instruction.has_repne_prefix())
    }
}

fn flow(instruction: &Instruction) -> Flow {
    let target = || Address(instruction.near_branch_target());
    match instruction.flow_control() {
        FlowControl::Next | FlowControl::Exception | FlowControl::XbeginXabortXend => Flow::Next,
        FlowControl::ConditionalBranch => Flow::Conditional(target()),
        FlowControl::UnconditionalBranch => Flow::Jump(target()),
        FlowControl::Call if instruction.is_call_near() => Flow::Call(target()),
        FlowControl::Call if instruction.code() == Code::Syscall => Flow::Syscall,
        FlowControl::Interrupt
            if instruction.code() == Code::Int_imm8 && instruction.immediate8() == 0x80 =>
        {
            Flow::Syscall
        }
        FlowControl::Call | FlowControl::Interrupt => Flow::Trap,
        FlowControl::IndirectBranch if instruction.is_jmp_near_indirect() => Flow::IndirectJump,
        FlowControl::IndirectCall if instruction.is_call_near_indirect() => Flow::IndirectCall,
        FlowControl::Return if matches!(instruction.code(), Code::Retnq | Code::Retnq_imm16) => Flow::Return,
        FlowControl::IndirectBranch | FlowControl::IndirectCall | FlowControl::Return => Flow::Far,
    }
}
