//! Chooses the instructions that make up one fragment.
//!
//! A fragment has one way in, and a way out at each branch. A first translation is *straight*: it falls through
//! conditional branches, and ends at the first other branch. A hot path follows the branches as a profile says.
//!
//! Either kind ends before an instruction that must be stepped, and where its recipe for addresses is full.

use iced_x86::Code;
use ptrec_raw::{Address, Generation};
use ptrec_x86::PAGE_SIZE;
use rustc_hash::FxHashSet;

use super::common::{self, PaddedBytes};
use super::list::{self, InstructionList, ListEnd, ListedInstruction};
use super::operand;
use crate::engines::software::shared::code::{Stability, UnpatchedPage, page_of};
use crate::engines::software::shared::instruction::{
    ControlTransfer, Decoded, RetiredInstruction, SYSCALL_BYTES,
};

// The limits of a straight fragment. Larger ones mean fewer misses and log entries, and more translating of code after
// a branch that never runs.
const MAX_INSTRUCTIONS: usize = 64;
const MAX_CONDITIONALS: usize = 6;

/// Where the builder gets the program's code from.
pub trait FetchCode {
    /// The page with `address`, if it is fixed and the recording has all of it. That is so for nearly all code.
    fn unpatched_page(&mut self, address: Address) -> Option<UnpatchedPage>;

    /// The instruction at `address`, if there is a valid one in executable memory.
    fn fetch(&mut self, address: Address) -> Option<(Decoded, Stability)>;

    /// The bits of PKRU that would forbid reading at `address`.
    fn forbidding_keys(&self, address: Address) -> u32;

    /// Puts fetched bytes into the recording, and returns the first generation that is sure to show them.
    fn publish(&mut self, address: Address, bytes: &[u8]) -> Generation;
}

pub struct FragmentBuilder<'a, R> {
    pub code: R,
    pub breakpoints: &'a FxHashSet<Address>,
    pub emulates_cpuid: bool,
    pub logs_addresses: bool,
}

/// What has been read for one list.
struct Reading {
    instructions: Vec<ListedInstruction>,
    /// The start of the latest instruction's page, and that page if it is a module's own.
    page_start: Option<Address>,
    page: Option<UnpatchedPage>,
    /// The first generation that shows all those pages.
    generation: Generation,
    /// Whether any instruction has been read in another way, so that the recording may still lack it.
    needs_publishing: bool,
}

impl Reading {
    fn with_capacity(instructions: usize) -> Self {
        let instructions = Vec::with_capacity(instructions);
        Self {
            instructions,
            page_start: None,
            page: None,
            generation: Generation(0),
            needs_publishing: false,
        }
    }
}

impl<R: FetchCode> FragmentBuilder<'_, R> {
    /// The instructions from `start` to the first unconditional branch or translated address.
    /// `None` if the first one must be stepped.
    pub fn straight(
        &mut self,
        start: Address,
        is_translated: impl Fn(Address) -> bool,
    ) -> Option<InstructionList> {
        let mut reading = Reading::with_capacity(MAX_INSTRUCTIONS / 4);
        let mut address = start;
        let mut conditionals = 0;
        let end = loop {
            let Some(instruction) = self.read(address, &mut reading) else { break ListEnd::At(address) };
            address = instruction.end();
            match instruction.transfer {
                ControlTransfer::Next => {}
                ControlTransfer::Conditional(_) => conditionals += 1,
                ControlTransfer::Syscall => break ListEnd::Syscall,
                _ => break ListEnd::Branch,
            }
            let is_full = reading.instructions.len() == MAX_INSTRUCTIONS || conditionals == MAX_CONDITIONALS;
            if is_full || is_translated(address) {
                break ListEnd::At(address);
            }
        };
        self.finish(reading, end)
    }

    /// The instructions of a path that has run, as far as they are still the program's code.
    ///
    /// The path goes on at `next`, or else ends in an indirect branch.
    pub fn along(&mut self, path: &[RetiredInstruction], next: Option<Address>) -> Option<InstructionList> {
        let mut reading = Reading::with_capacity(path.len());
        for (index, &seen) in path.iter().enumerate() {
            let went_to = path.get(index + 1).map(|following| following.address()).or(next);
            match self.read(seen.address(), &mut reading) {
                Some(now) if can_repeat(now, seen, went_to) => now.retired = seen,
                _ => {
                    reading.instructions.truncate(index);
                    return self.finish(reading, ListEnd::At(seen.address()));
                }
            }
        }
        self.finish(reading, next.map_or(ListEnd::Branch, ListEnd::At))
    }

    /// Adds the instruction at `address`, if it can be translated.
    #[inline(always)]
    fn read<'r>(&mut self, address: Address, reading: &'r mut Reading) -> Option<&'r mut ListedInstruction> {
        if self.breakpoints.contains(&address) {
            return None;
        }
        if reading.page_start != Some(page_of(address)) {
            reading.page_start = Some(page_of(address));
            reading.page = self.code.unpatched_page(address);
            reading.generation =
                reading.page.iter().fold(reading.generation, |newest, it| newest.max(it.generation));
        }
        let bytes =
            reading.page.as_ref().and_then(|it| it.bytes[(address.0 % PAGE_SIZE) as usize..].first_chunk());
        match bytes.and_then(|bytes| Some((bytes, common::recognise(address, bytes)?))) {
            // It is made in its place. Copying what has just been written in small parts would stall the CPU.
            Some((bytes, common)) => {
                reading
                    .instructions
                    .extend(std::iter::once_with(|| ListedInstruction::common(address, bytes, common)));
            }
            None => {
                reading.needs_publishing |= bytes.is_none();
                reading.instructions.push(self.read_uncommon(address, bytes)?);
            }
        }
        reading.instructions.last_mut()
    }

    /// `bytes` are those at `address`, if that is well within a module's own page.
    #[inline(never)]
    fn read_uncommon(&mut self, address: Address, bytes: Option<&PaddedBytes>) -> Option<ListedInstruction> {
        match bytes {
            Some(bytes) => self.list(&Decoded::new(address, bytes)?),
            None => self.fetch(address),
        }
    }

    /// The way for any kind of memory.
    fn fetch(&mut self, address: Address) -> Option<ListedInstruction> {
        let (decoded, stability) = self.code.fetch(address)?;
        let forbidding_keys = match stability {
            Stability::Fixed => 0,
            Stability::Unreadable => return None,
            _ => self.code.forbidding_keys(address) | self.code.forbidding_keys(decoded.last_byte()),
        };
        Some(ListedInstruction { stability, forbidding_keys, ..self.list(&decoded)? })
    }

    fn list(&self, decoded: &Decoded) -> Option<ListedInstruction> {
        (!self.must_step(decoded)).then(|| ListedInstruction::new(decoded))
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
    fn finish(&mut self, reading: Reading, mut end: ListEnd) -> Option<InstructionList> {
        let Reading { mut instructions, mut generation, needs_publishing, .. } = reading;
        let plan = self.logs_addresses.then(|| list::plan_addresses(&instructions));
        let planned = plan.as_ref().map_or(instructions.len(), |plan| plan.addresses.instruction_count());
        if let Some(left_out) = instructions.get(planned) {
            end = ListEnd::At(left_out.address());
            instructions.truncate(planned);
        }
        if needs_publishing {
            for run in instructions.chunk_by(|a, b| a.end() == b.address()) {
                generation = generation.max(self.code.publish(run[0].address(), &list::bytes_of(run)));
            }
        }
        (!instructions.is_empty()).then_some(InstructionList { instructions, end, generation, plan })
    }
}

/// Whether the instruction that is in memory `now` can do as was `seen`, and go to `next`.
fn can_repeat(now: &ListedInstruction, seen: RetiredInstruction, next: Option<Address>) -> bool {
    let leads_there = match now.transfer {
        ControlTransfer::Conditional(target) if seen.is_taken() => next == Some(target),
        ControlTransfer::Jump(target) | ControlTransfer::Call(target) => next == Some(target),
        ControlTransfer::Next | ControlTransfer::Conditional(_) => next == Some(now.end()),
        ControlTransfer::IndirectJump | ControlTransfer::IndirectCall | ControlTransfer::Return => true,
        ControlTransfer::Far | ControlTransfer::Syscall | ControlTransfer::Trap => false,
    };
    leads_there && (now.retired == seen || now.retired.other_way() == seen)
}
