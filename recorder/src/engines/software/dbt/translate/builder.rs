//! Chooses the instructions that make up one fragment.
//!
//! A fragment has one way in, and a way out at each branch. A first translation is *straight*: it falls through
//! conditional branches, and ends at the first other branch. A hot path follows the branches as a profile says.
//!
//! Either kind ends before an instruction that must be stepped, and where its recipe for addresses is full.

use iced_x86::{Code, InstructionInfoFactory, OpAccess, Register};
use ptrec_raw::{Address, Generation};
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::addresses::AddressPlan;
use super::operand;
use crate::engines::software::shared::code::Stability;
use crate::engines::software::shared::instruction::{
    ControlTransfer, Decoded, PacketEffect, RetiredInstruction, SYSCALL_BYTES,
};

// The limits of a straight fragment. Larger ones mean fewer misses and log entries, and more translating of code after
// a branch that never runs.
const MAX_INSTRUCTIONS: usize = 64;
const MAX_CONDITIONALS: usize = 6;

/// Where the builder gets the program's code from.
pub trait FetchCode {
    /// The instruction at `address`, if there is a valid one in executable memory.
    fn fetch(&mut self, address: Address) -> Option<(Decoded, Stability)>;

    /// The bits of PKRU that would forbid reading at `address`.
    fn forbidding_keys(&self, address: Address) -> u32;

    /// Puts fetched bytes into the recording, and returns the first generation that is sure to show them.
    fn publish(&mut self, address: Address, bytes: &[u8]) -> Generation;
}

/// The program's instructions for one fragment.
pub struct InstructionList {
    /// There is at least one.
    pub instructions: Vec<ListedInstruction>,
    pub end: ListEnd,
    /// The first generation that shows all their bytes.
    pub generation: Generation,
    /// Present under `--memory`.
    pub plan: Option<AddressPlan>,
}

pub struct ListedInstruction {
    pub decoded: Decoded,
    pub stability: Stability,
    /// The bits of PKRU that would forbid reading the instruction, if it is one that must be checked.
    pub forbidding_keys: u32,
    /// Whether the fragment goes on at a conditional branch's target.
    pub taken: bool,
}

pub enum ListEnd {
    /// The last instruction is a jump, call or return that leaves the fragment.
    Branch,
    /// The program goes on at this address.
    At(Address),
    /// The last instruction is a `syscall`, which the shared routine runs.
    Syscall,
}

impl InstructionList {
    pub fn start(&self) -> Address {
        self.instructions[0].decoded.address()
    }

    /// Where the program goes after an instruction, if that is not a branch that ends the list.
    pub fn address_after(&self, index: usize) -> Address {
        match (self.instructions.get(index + 1), &self.end) {
            (Some(next), _) => next.decoded.address(),
            (None, ListEnd::At(next)) => *next,
            (None, _) => self.instructions[index].decoded.end(),
        }
    }

    /// Where the program will come back to, if the list ends in a call or a syscall.
    pub fn return_address(&self) -> Option<Address> {
        let last = &self.instructions.last()?.decoded;
        matches!(
            last.transfer,
            ControlTransfer::Call(_) | ControlTransfer::IndirectCall | ControlTransfer::Syscall
        )
        .then(|| last.end())
    }
}

pub struct FragmentBuilder<'a, R> {
    pub code: R,
    pub breakpoints: &'a FxHashSet<Address>,
    pub emulates_cpuid: bool,
    pub logs_addresses: bool,
}

impl<R: FetchCode> FragmentBuilder<'_, R> {
    /// The instructions from `start` to the first unconditional branch or translated address.
    /// `None` if the first one must be stepped.
    pub fn straight(
        &mut self,
        start: Address,
        is_translated: impl Fn(Address) -> bool,
    ) -> Option<InstructionList> {
        let mut instructions = Vec::with_capacity(12);
        let mut address = start;
        let mut conditionals = 0;
        let end = loop {
            if instructions.len() == MAX_INSTRUCTIONS
                || conditionals == MAX_CONDITIONALS
                || is_translated(address)
            {
                break ListEnd::At(address);
            }
            let Some(instruction) = self.read(address) else { break ListEnd::At(address) };
            let transfer = instruction.decoded.transfer;
            address = instruction.decoded.end();
            instructions.push(instruction);
            match transfer {
                ControlTransfer::Next => {}
                ControlTransfer::Conditional(_) => conditionals += 1,
                ControlTransfer::Syscall => break ListEnd::Syscall,
                _ => break ListEnd::Branch,
            }
        };
        self.finish(instructions, end)
    }

    /// The instructions of a path that has run, as far as they are still the program's code.
    ///
    /// The path goes on at `next`, or else ends in an indirect branch.
    pub fn along(&mut self, path: &[RetiredInstruction], next: Option<Address>) -> Option<InstructionList> {
        let mut instructions = Vec::with_capacity(path.len());
        for (index, &seen) in path.iter().enumerate() {
            let went_to = path.get(index + 1).map(|following| following.address).or(next);
            let taken = seen.effect == PacketEffect::Tnt(true);
            match self.read(seen.address).filter(|now| can_repeat(&now.decoded, seen, went_to)) {
                Some(instruction) => instructions.push(ListedInstruction { taken, ..instruction }),
                None => return self.finish(instructions, ListEnd::At(seen.address)),
            }
        }
        self.finish(instructions, next.map_or(ListEnd::Branch, ListEnd::At))
    }

    /// The instruction at `address`, if it can be translated.
    fn read(&mut self, address: Address) -> Option<ListedInstruction> {
        let (decoded, stability) = self.code.fetch(address)?;
        if self.breakpoints.contains(&address)
            || self.must_step(&decoded)
            || stability == Stability::Unreadable
        {
            return None;
        }
        let forbidding_keys = if stability == Stability::Fixed {
            0
        } else {
            self.code.forbidding_keys(address) | self.code.forbidding_keys(decoded.last_byte())
        };
        Some(ListedInstruction { decoded, stability, forbidding_keys, taken: false })
    }

    fn must_step(&self, decoded: &Decoded) -> bool {
        let instruction = &decoded.instruction;
        match decoded.transfer {
            // A probe fires only at its own address.
            _ if decoded.probe.is_some() => true,
            ControlTransfer::Far | ControlTransfer::Trap => true,
            // The shared routine stands for a plain `syscall`, and not for `int 0x80` or one with a prefix.
            ControlTransfer::Syscall => decoded.bytes() != SYSCALL_BYTES,
            // Our log would be part of the transaction.
            _ if matches!(instruction.code(), Code::Xbegin_rel16 | Code::Xbegin_rel32) => true,
            _ => {
                (self.emulates_cpuid && instruction.code() == Code::Cpuid)
                    || operand::needs_own_gs(instruction)
            }
        }
    }

    /// Puts the instructions' bytes into the recording. `None` if there are none.
    fn finish(
        &mut self,
        mut instructions: Vec<ListedInstruction>,
        mut end: ListEnd,
    ) -> Option<InstructionList> {
        let plan = self
            .logs_addresses
            .then(|| AddressPlan::new(instructions.iter().map(|it| &it.decoded.instruction)));
        let planned = plan.as_ref().map_or(instructions.len(), |plan| plan.addresses.instruction_count());
        if let Some(left_out) = instructions.get(planned) {
            end = ListEnd::At(left_out.decoded.address());
            instructions.truncate(planned);
        }
        let generation = instructions
            .chunk_by(|a, b| a.decoded.end() == b.decoded.address())
            .map(|run| self.code.publish(run[0].decoded.address(), &bytes_of(run)))
            .max()?;
        Some(InstructionList { instructions, end, generation, plan })
    }
}

/// Whether the instruction that is in memory now can do as was `seen`, and go to `next`.
fn can_repeat(decoded: &Decoded, seen: RetiredInstruction, next: Option<Address>) -> bool {
    let taken = seen.effect == PacketEffect::Tnt(true);
    let leads_there = match decoded.transfer {
        ControlTransfer::Conditional(target) if taken => next == Some(target),
        ControlTransfer::Jump(target) | ControlTransfer::Call(target) => next == Some(target),
        ControlTransfer::Next | ControlTransfer::Conditional(_) => next == Some(decoded.end()),
        ControlTransfer::IndirectJump | ControlTransfer::IndirectCall | ControlTransfer::Return => true,
        ControlTransfer::Far | ControlTransfer::Syscall | ControlTransfer::Trap => false,
    };
    leads_there && decoded.retired(taken) == seen
}

pub fn bytes_of(instructions: &[ListedInstruction]) -> SmallVec<[u8; 256]> {
    let mut bytes = SmallVec::new();
    for instruction in instructions {
        bytes.extend_from_slice(instruction.decoded.bytes());
    }
    bytes
}

/// How many of these instructions can be compared with memory at once, just before the first runs.
///
/// They must be adjacent. A store may change the next instruction, and a serializing instruction makes other threads'
/// changes take effect, so either is the last.
pub fn checked_together(instructions: &[ListedInstruction]) -> usize {
    let mut analyzer = InstructionInfoFactory::new();
    let is_last = |listed: &ListedInstruction| {
        let instruction = &listed.decoded.instruction;
        let writes = |access| !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess);
        let may_reach_code = |base| base != Register::RSP || listed.stability == Stability::OnStack;
        let memory = analyzer.info(instruction).used_memory();
        listed.taken
            || !matches!(listed.decoded.transfer, ControlTransfer::Next | ControlTransfer::Conditional(_))
            || matches!(instruction.code(), Code::Cpuid | Code::Serialize)
            || memory.iter().any(|used| writes(used.access()) && may_reach_code(used.base()))
    };
    instructions.iter().position(is_last).map_or(instructions.len(), |last| last + 1)
}
