//! The program's instructions for one fragment, with what the emitter needs to know of each.

use iced_x86::{Code, Instruction};
use ptrec_raw::{Address, Generation};
use smallvec::SmallVec;

use super::addresses::AddressPlan;
use super::common::{self, Common, PaddedBytes};
use super::operand;
use crate::engines::software::dbt::runtime::Gpr::{R10, R11};
use crate::engines::software::shared::code::Stability;
use crate::engines::software::shared::instruction::{ControlTransfer, Decoded, RetiredInstruction};

pub struct InstructionList {
    /// There is at least one.
    pub instructions: Vec<ListedInstruction>,
    pub end: ListEnd,
    /// The first generation that shows all their bytes.
    pub generation: Generation,
    /// Present under `--memory`.
    pub plan: Option<AddressPlan>,
}

#[derive(Clone, Copy)]
pub enum ListEnd {
    /// The last instruction is a jump, call or return that leaves the fragment.
    Branch,
    /// The program goes on at this address.
    At(Address),
    /// The last instruction is a `syscall`, which the shared routine runs.
    Syscall,
}

#[derive(Clone, Copy)]
pub struct ListedInstruction {
    pub padded_bytes: PaddedBytes,
    /// A conditional branch is noted as going the way that stays in the fragment.
    pub retired: RetiredInstruction,
    pub transfer: ControlTransfer,
    pub form: Form,
    pub stability: Stability,
    /// The bits of PKRU that would forbid reading the instruction, if it is one that must be checked.
    pub forbidding_keys: u32,
}

/// How much it takes to move an instruction. That follows from its bytes alone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// It names nothing of the translator's, and no operand but a branch's target depends on its address. A conditional
    /// branch is a `jcc`, a return has no immediate, and an indirect branch is a [`Common`] one.
    Plain,
    /// It would be plain, but for a RIP-relative operand. It is a [`Common`] instruction, whose ModRM byte is here.
    Relative { modrm: u8 },
    /// The emitter has to decode it.
    Other,
}

impl InstructionList {
    pub fn start(&self) -> Address {
        self.instructions[0].address()
    }

    /// The address after the last instruction, or where the program goes on from there if that is known.
    pub fn end_address(&self) -> Address {
        match self.end {
            ListEnd::At(next) => next,
            ListEnd::Branch | ListEnd::Syscall => self.instructions[self.instructions.len() - 1].end(),
        }
    }

    /// Where the program will come back to, if the list ends in a call or a syscall.
    pub fn return_address(&self) -> Option<Address> {
        let last = self.instructions.last()?;
        matches!(
            last.transfer,
            ControlTransfer::Call(_) | ControlTransfer::IndirectCall | ControlTransfer::Syscall
        )
        .then(|| last.end())
    }
}

impl ListedInstruction {
    /// The instruction at the start of `bytes`. It counts as fixed, and as not taken.
    #[inline(always)]
    pub fn common(address: Address, bytes: &PaddedBytes, common: Common) -> Self {
        let Common { length, transfer, relative_modrm } = common;
        Self {
            padded_bytes: *bytes,
            retired: transfer.retired(address, length, false),
            transfer,
            form: relative_modrm.map_or(Form::Plain, |modrm| Form::Relative { modrm }),
            stability: Stability::Fixed,
            forbidding_keys: 0,
        }
    }

    pub fn if_common(address: Address, bytes: &PaddedBytes) -> Option<Self> {
        Some(Self::common(address, bytes, common::recognise(address, bytes)?))
    }

    /// As [`Self::common`], for any instruction.
    pub fn new(decoded: &Decoded) -> Self {
        let mut padded_bytes = PaddedBytes::default();
        padded_bytes[..decoded.bytes().len()].copy_from_slice(decoded.bytes());
        Self::if_common(decoded.address(), &padded_bytes).unwrap_or_else(|| Self {
            padded_bytes,
            retired: decoded.retired(false),
            transfer: decoded.transfer,
            form: if is_plain(&decoded.instruction, decoded.transfer) { Form::Plain } else { Form::Other },
            stability: Stability::Fixed,
            forbidding_keys: 0,
        })
    }

    pub fn address(&self) -> Address {
        self.retired.address()
    }

    pub fn end(&self) -> Address {
        self.retired.end()
    }

    pub fn bytes(&self) -> &[u8] {
        &self.padded_bytes[..self.retired.length()]
    }

    pub fn decode(&self) -> Decoded {
        Decoded::new(self.address(), &self.padded_bytes).expect("only valid instructions are listed")
    }
}

fn is_plain(instruction: &Instruction, transfer: ControlTransfer) -> bool {
    match transfer {
        ControlTransfer::Next => {
            !(instruction.is_ip_rel_memory_operand()
                || operand::names(instruction, R10)
                || operand::names(instruction, R11)
                || operand::accesses_through_gs(instruction))
        }
        ControlTransfer::Conditional(_) => instruction.is_jcc_short_or_near(),
        _ => instruction.code() == Code::Retnq,
    }
}

pub fn bytes_of(instructions: &[ListedInstruction]) -> SmallVec<[u8; 256]> {
    let mut bytes = SmallVec::new();
    for instruction in instructions {
        bytes.extend_from_slice(instruction.bytes());
    }
    bytes
}

/// Plans the addresses of as many of these instructions as one fragment can hold.
pub fn plan_addresses(instructions: &[ListedInstruction]) -> AddressPlan {
    AddressPlan::new(instructions.iter().map(|listed| listed.decode().instruction))
}
