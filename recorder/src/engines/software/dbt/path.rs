//! Chooses the instructions that make up one fragment.

use iced_x86::{Code, InstructionInfoFactory, OpAccess, Register};
use ptrec_raw::{Address, Generation, Tid};
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::operand;
use crate::engines::software::code::{Code as ProgramCode, Stability};
use crate::engines::software::instruction::{Decoded, Effect, Flow, Retired};

const MOST_INSTRUCTIONS: usize = 64;
const MOST_CONDITIONALS: usize = 6;

/// A run of instructions with one way in, and a way out at each branch.
pub struct Path {
    pub start: Address,
    pub steps: Vec<PathStep>,
    pub end: End,
    /// The first generation that shows all its bytes.
    pub generation: Generation,
}

impl Path {
    /// Where the path goes after a step that is not the branch that ends it.
    pub fn address_after(&self, index: usize) -> Address {
        match (self.steps.get(index + 1), &self.end) {
            (Some(next), _) => next.decoded.address(),
            (None, End::At(next)) => *next,
            (None, _) => self.steps[index].decoded.end(),
        }
    }
}

pub struct PathStep {
    pub decoded: Decoded,
    pub stability: Stability,
    /// The bits of PKRU that would forbid reading the instruction.
    pub forbidding_keys: u32,
    /// Whether the path goes on at a conditional branch's target.
    pub taken: bool,
}

impl PathStep {
    /// This step on a path where it acts as `seen` and goes to `next`, if it can.
    pub fn following(self, seen: Retired, next: Option<Address>) -> Option<Self> {
        let taken = seen.effect == Effect::Outcome(true);
        let leads_there = match self.decoded.flow {
            Flow::Conditional(target) if taken => next == Some(target),
            Flow::Jump(target) | Flow::Call(target) => next == Some(target),
            Flow::Next | Flow::Conditional(_) => next == Some(self.decoded.end()),
            Flow::IndirectJump | Flow::IndirectCall | Flow::Return => true,
            Flow::Far | Flow::Syscall | Flow::Trap => false,
        };
        (leads_there && self.decoded.retired(taken) == seen).then_some(Self { taken, ..self })
    }
}

pub enum End {
    /// The last step is a jump, call or return.
    Branch,
    /// The program goes on at this address.
    At(Address),
    /// The last step is a syscall instruction, which the shared routine runs.
    Syscall,
}

/// Reads the program's code for the translator.
pub struct Reader<'a> {
    pub tid: Tid,
    pub code: &'a mut ProgramCode,
    pub watched: &'a FxHashSet<Address>,
    pub emulates_cpuid: bool,
}

impl Reader<'_> {
    /// The instructions from `start` to the first unconditional branch or translated address.
    /// `None` if the first one must be stepped.
    pub fn straight_path(&mut self, start: Address, is_translated: impl Fn(Address) -> bool) -> Option<Path> {
        let (mut steps, mut address, mut conditionals) = (Vec::with_capacity(12), start, 0);
        let end = loop {
            let has_room = steps.len() < MOST_INSTRUCTIONS
                && conditionals < MOST_CONDITIONALS
                && !is_translated(address);
            let Some(step) = has_room.then(|| self.step(address)).flatten() else { break End::At(address) };
            let flow = step.decoded.flow;
            address = step.decoded.end();
            steps.push(step);
            match flow {
                Flow::Next => {}
                Flow::Conditional(_) => conditionals += 1,
                Flow::Syscall => break End::Syscall,
                _ => break End::Branch,
            }
        };
        self.finish(steps, end)
    }

    /// The instruction at `address`, if it can be translated.
    pub fn step(&mut self, address: Address) -> Option<PathStep> {
        let (decoded, stability) =
            self.code.fetch(self.tid, address).filter(|_| !self.watched.contains(&address))?;
        let instruction = &decoded.instruction;
        let must_step = match decoded.flow {
            _ if decoded.probe.is_some() => true,
            Flow::Far | Flow::Trap => true,
            Flow::Syscall => decoded.bytes() != [0x0f, 0x05],
            // Our log would be part of the transaction.
            _ if matches!(instruction.code(), Code::Xbegin_rel16 | Code::Xbegin_rel32) => true,
            _ => {
                (self.emulates_cpuid && instruction.code() == Code::Cpuid)
                    || operand::needs_own_gs(instruction)
            }
        };
        let keys_at = |address| self.code.keys.bits_that_forbid_reading(address);
        let is_read = stability != Stability::Fixed;
        (!must_step && stability != Stability::Unreadable).then(|| PathStep {
            decoded,
            stability,
            forbidding_keys: if is_read {
                keys_at(address) | keys_at(Address(decoded.end().0 - 1))
            } else {
                0
            },
            taken: false,
        })
    }

    /// Puts the steps' bytes in the recording.
    pub fn finish(&mut self, steps: Vec<PathStep>, end: End) -> Option<Path> {
        let (start, mut generation) = (steps.first()?.decoded.address(), Generation(0));
        for run in steps.chunk_by(|a, b| a.decoded.end() == b.decoded.address()) {
            generation = generation.max(self.code.publish(run[0].decoded.address(), &bytes_of(run)));
        }
        Some(Path { start, steps, end, generation })
    }
}

pub fn bytes_of(steps: &[PathStep]) -> SmallVec<[u8; 256]> {
    let mut bytes = SmallVec::new();
    steps.iter().for_each(|step| bytes.extend_from_slice(step.decoded.bytes()));
    bytes
}

/// How many of these steps can be checked against memory at once, just before the first runs.
///
/// A store may change the next instruction, and a serializing one makes other threads' changes take effect.
pub fn checked_together(steps: &[PathStep]) -> usize {
    let mut analyzer = InstructionInfoFactory::new();
    let is_last = |step: &PathStep| {
        let instruction = &step.decoded.instruction;
        let writes = |access| !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess);
        let may_reach_code = |base| base != Register::RSP || step.stability == Stability::OnStack;
        let memory = analyzer.info(instruction).used_memory();
        step.taken
            || !matches!(step.decoded.flow, Flow::Next | Flow::Conditional(_))
            || matches!(instruction.code(), Code::Cpuid | Code::Serialize)
            || memory.iter().any(|used| writes(used.access()) && may_reach_code(used.base()))
    };
    steps.iter().position(is_last).map_or(steps.len(), |last| last + 1)
}
