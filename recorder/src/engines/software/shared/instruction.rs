//! A decoded instruction, and what it means for the packets.

use iced_x86::{Code, ConditionCode, Decoder, DecoderOptions, FlowControl, Instruction};
use ptrec_raw::Address;
use ptrec_x86::MAX_INSTRUCTION_LENGTH;

use crate::linux::Registers;

/// The `syscall` instruction, without prefixes.
pub const SYSCALL_BYTES: [u8; 2] = [0x0f, 0x05];

/// How an instruction passes control on.
///
/// This is [`ptrec_x86::flow_of`] with what an engine needs besides: the targets, and whether a far transfer stays in
/// user space. A test holds the two together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ControlTransfer {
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

impl ControlTransfer {
    /// An instruction with this transfer. `taken` matters only for a conditional branch.
    #[inline]
    pub fn retired(self, address: Address, length: u8, taken: bool) -> RetiredInstruction {
        let effect = match self {
            Self::Next | Self::Jump(_) => PacketEffect::None,
            // A call to the next instruction only reads RIP, and PT hardware leaves it out of return compression.
            Self::Call(target) if target == address.plus(length.into()) => PacketEffect::None,
            Self::Call(_) => PacketEffect::Call,
            Self::Conditional(_) => PacketEffect::Tnt(taken),
            Self::IndirectJump | Self::Far => PacketEffect::Indirect,
            Self::IndirectCall => PacketEffect::IndirectCall,
            Self::Return => PacketEffect::Return,
            Self::Syscall | Self::Trap => PacketEffect::LeaveUserSpace,
        };
        RetiredInstruction::new(address, length, effect)
    }
}

/// What a retired instruction does to the packet stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacketEffect {
    None,
    /// No packet, but a later return may be compressed against it.
    Call,
    /// A TNT bit, which says whether the branch was taken.
    Tnt(bool),
    /// A TIP with the next instruction's address.
    Indirect,
    /// Both [`Self::Indirect`] and [`Self::Call`].
    IndirectCall,
    /// A TNT bit if the return can be compressed, and otherwise a TIP.
    Return,
    /// A TIP.PGD.
    LeaveUserSpace,
}

impl PacketEffect {
    /// All of them, in the order of their numbers.
    const ALL: [Self; 8] = {
        use PacketEffect::*;
        [None, Call, Tnt(false), Tnt(true), Indirect, IndirectCall, Return, LeaveUserSpace]
    };

    #[inline]
    fn number(self) -> u64 {
        match self {
            Self::None => 0,
            Self::Call => 1,
            Self::Tnt(taken) => 2 + u64::from(taken),
            Self::Indirect => 4,
            Self::IndirectCall => 5,
            Self::Return => 6,
            Self::LeaveUserSpace => 7,
        }
    }
}

/// An instruction that has run, or will have when a thread gets past it in a fragment.
///
/// The translator keeps millions of these, so each is one word. From the top it holds the address, of which a CPU uses
/// at most 57 bits, then the length and the effect's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetiredInstruction(u64);

impl RetiredInstruction {
    const LENGTH_SHIFT: u32 = 3;
    const ADDRESS_SHIFT: u32 = 7;

    #[inline]
    pub fn new(address: Address, length: u8, effect: PacketEffect) -> Self {
        Self(address.0 << Self::ADDRESS_SHIFT | u64::from(length) << Self::LENGTH_SHIFT | effect.number())
    }

    #[inline]
    pub fn address(self) -> Address {
        Address((self.0.cast_signed() >> Self::ADDRESS_SHIFT).cast_unsigned())
    }

    #[inline]
    pub fn length(self) -> usize {
        (self.0 >> Self::LENGTH_SHIFT) as usize % (MAX_INSTRUCTION_LENGTH + 1)
    }

    #[inline]
    pub fn effect(self) -> PacketEffect {
        PacketEffect::ALL[self.0 as usize % PacketEffect::ALL.len()]
    }

    #[inline]
    pub fn end(self) -> Address {
        self.address().plus(self.length() as u64)
    }

    #[inline]
    pub fn is_conditional(self) -> bool {
        self.0 & 0b110 == PacketEffect::Tnt(false).number()
    }

    #[inline]
    pub fn is_taken(self) -> bool {
        self.0 & 0b111 == PacketEffect::Tnt(true).number()
    }

    /// The same instruction, going the other way if it is a conditional branch.
    #[inline]
    pub fn other_way(self) -> Self {
        Self(self.0 ^ u64::from(self.is_conditional()))
    }

    /// Whether no packet shows that it ran.
    #[inline]
    pub fn is_packetless(self) -> bool {
        self.0 & 0b111 <= PacketEffect::Call.number()
    }
}

/// How memory differs from the module's file at an instruction that has a uprobe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    /// An `int3`. It may also be the program's own doing, which only running it shows.
    Breakpoint,
    /// A call to the kernel's trampoline.
    Call,
}

/// One of the program's instructions.
#[derive(Clone, Copy)]
pub struct Decoded {
    pub instruction: Instruction,
    pub transfer: ControlTransfer,
    bytes: [u8; MAX_INSTRUCTION_LENGTH],
    /// Where in its bytes the displacement of a RIP-relative operand is.
    pub displacement_offset: u8,
    /// The uprobe that memory shows in its place.
    pub probe: Option<Probe>,
}

impl Decoded {
    /// `None` unless `code` begins with a whole and valid instruction.
    pub fn new(address: Address, code: &[u8]) -> Option<Self> {
        let mut decoder = Decoder::with_ip(64, code, address.0, DecoderOptions::NONE);
        let instruction = Some(decoder.decode()).filter(|instruction| !instruction.is_invalid())?;
        let mut bytes = [0; MAX_INSTRUCTION_LENGTH];
        bytes[..instruction.len()].copy_from_slice(&code[..instruction.len()]);
        let is_relative = instruction.is_ip_rel_memory_operand();
        let displacement_offset =
            if is_relative { decoder.get_constant_offsets(&instruction).displacement_offset() } else { 0 };
        Some(Self {
            instruction,
            transfer: transfer_of(&instruction),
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

    pub fn last_byte(&self) -> Address {
        Address(self.instruction.next_ip().wrapping_sub(1))
    }

    /// Whether one single step over it can end at `next`.
    pub fn may_lead_to(&self, next: Address) -> bool {
        match self.transfer {
            ControlTransfer::Next => {
                next == self.end() || (next == self.address() && self.is_repeated_string())
            }
            ControlTransfer::Conditional(target) => next == self.end() || next == target,
            ControlTransfer::Jump(target) | ControlTransfer::Call(target) => next == target,
            ControlTransfer::Trap => next == self.end(),
            _ => true,
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.instruction.len()]
    }

    /// `taken` matters only for a conditional branch.
    pub fn retired(&self, taken: bool) -> RetiredInstruction {
        self.transfer.retired(self.address(), self.instruction.len() as u8, taken)
    }

    /// Whether a conditional branch was taken, from the registers after it.
    ///
    /// RIP does not tell, since a branch's target may be the next instruction.
    pub fn was_taken(&self, registers: &Registers) -> bool {
        let flag = |bit: u32| registers.eflags >> bit & 1 == 1;
        let [carry, parity, zero, sign, overflow] = [0, 2, 6, 7, 11].map(flag);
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
        // `loop` and `jrcxz` are two bytes after their prefixes, and count in ECX if they have this one.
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

fn transfer_of(instruction: &Instruction) -> ControlTransfer {
    let target = || Address(instruction.near_branch_target());
    match instruction.flow_control() {
        FlowControl::Next | FlowControl::Exception | FlowControl::XbeginXabortXend => ControlTransfer::Next,
        FlowControl::ConditionalBranch => ControlTransfer::Conditional(target()),
        FlowControl::UnconditionalBranch => ControlTransfer::Jump(target()),
        FlowControl::Call if instruction.is_call_near() => ControlTransfer::Call(target()),
        FlowControl::Call if instruction.code() == Code::Syscall => ControlTransfer::Syscall,
        FlowControl::Interrupt
            if instruction.code() == Code::Int_imm8 && instruction.immediate8() == 0x80 =>
        {
            ControlTransfer::Syscall
        }
        FlowControl::Call | FlowControl::Interrupt => ControlTransfer::Trap,
        FlowControl::IndirectBranch if instruction.is_jmp_near_indirect() => ControlTransfer::IndirectJump,
        FlowControl::IndirectCall if instruction.is_call_near_indirect() => ControlTransfer::IndirectCall,
        FlowControl::Return if matches!(instruction.code(), Code::Retnq | Code::Retnq_imm16) => {
            ControlTransfer::Return
        }
        FlowControl::IndirectBranch | FlowControl::IndirectCall | FlowControl::Return => ControlTransfer::Far,
    }
}

#[cfg(test)]
mod tests {
    use iced_x86::Mnemonic;
    use ptrec_trace::Flow;

    use super::*;

    #[test]
    fn a_retired_instruction_keeps_all_its_parts() {
        for address in [0, 0x7fff_ffff_fff0, 0xff_ffff_ffff_f000, 0xffff_ffff_ff60_0000].map(Address) {
            for (effect, length) in PacketEffect::ALL.into_iter().zip([1, 15].into_iter().cycle()) {
                let it = RetiredInstruction::new(address, length, effect);
                assert_eq!((it.address(), it.length(), it.effect()), (address, length.into(), effect));
                assert_eq!(it.is_packetless(), matches!(effect, PacketEffect::None | PacketEffect::Call));
                assert_eq!(it.is_taken(), effect == PacketEffect::Tnt(true));
                let other =
                    if let PacketEffect::Tnt(taken) = effect { PacketEffect::Tnt(!taken) } else { effect };
                assert_eq!(it.other_way(), RetiredInstruction::new(address, length, other));
            }
        }
    }

    /// If the two disagreed, the converter would give an instruction's packets to another.
    #[test]
    fn the_converter_expects_the_packets_that_the_engines_write() {
        // The converter takes these for ordinary instructions. They are for hypervisors, their guests' kernels and
        // firmware, and fault in an ordinary program.
        use Mnemonic::*;
        let system = [Rsm, Seamcall, Seamret, Skinit, Tdcall, Vmgexit, Vmmcall, Vmrun];

        let is_decoded = |code: &Code| {
            let about = code.op_code();
            about.is_instruction() && about.mode64() && about.decoder_option() == DecoderOptions::NONE
        };
        let mut disagreements = Vec::new();
        for code in Code::values().filter(is_decoded).filter(|code| code.op_code().intel_decoder64()) {
            for immediate in [0x03, 0x80] {
                let mut instruction = Instruction::default();
                instruction.set_code(code);
                instruction.set_immediate8(immediate);
                let agrees = match (transfer_of(&instruction), ptrec_x86::flow_of(&instruction)) {
                    (ControlTransfer::Next, Flow::Next)
                    | (ControlTransfer::Conditional(_), Flow::Conditional)
                    | (ControlTransfer::Jump(_), Flow::Jump)
                    | (ControlTransfer::Call(_), Flow::Call)
                    | (ControlTransfer::IndirectJump, Flow::IndirectJump)
                    | (ControlTransfer::IndirectCall, Flow::IndirectCall)
                    | (ControlTransfer::Return, Flow::Return)
                    | (ControlTransfer::Syscall, Flow::Syscall)
                    | (
                        ControlTransfer::Far | ControlTransfer::Trap,
                        Flow::FarJump | Flow::FarCall | Flow::FarReturn,
                    ) => true,
                    // `sysenter` leaves user space, and does not come back to the next instruction.
                    (ControlTransfer::Trap, Flow::Syscall) => code == Code::Sysenter,
                    (ControlTransfer::Far | ControlTransfer::Trap, Flow::Next) => {
                        system.contains(&code.mnemonic())
                    }
                    _ => false,
                };
                if !agrees {
                    disagreements.push(code);
                }
            }
        }
        assert_eq!(disagreements, []);
    }
}
