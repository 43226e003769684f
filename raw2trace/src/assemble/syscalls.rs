//! Finds out which syscall a hardware stream made: from the kernel's events, or else from the code that ran.

use std::collections::VecDeque;

use iced_x86::{Decoder, DecoderOptions, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};
use ptrec_raw::{Address, Event, EventKind, Ticks};
use ptrec_trace::{Flow, RunId};

use crate::decode::Path;

/// How far back a syscall's number is looked for.
const SEARCHED_INSTRUCTIONS: usize = 200;

/// Events that only order, address and time can place.
#[derive(Default)]
pub struct LooseEvents(pub VecDeque<Event>);

impl LooseEvents {
    /// The next event, if it is from before `now` and so belongs to no syscall that begins now and returns to `next`.
    pub fn pop_stale(&mut self, now: Ticks, next: Option<Address>) -> Option<Event> {
        let first = self.0.front()?;
        // Cycle counts are estimates, so a syscall's own event may seem a little early. Its result would not.
        let is_stale = match first.kind {
            EventKind::Syscall { next: its, .. } if next.is_none_or(|next| next == its) => {
                self.0.get(1).is_some_and(|second| second.time < now)
            }
            EventKind::Syscall { .. } | EventKind::EventsLost => first.time < now,
            EventKind::Exit | EventKind::Detach => false,
            _ => true,
        };
        is_stale.then(|| self.0.pop_front())?
    }

    /// The event of the syscall that returns to `next`, if it comes next.
    pub fn pop_entry(&mut self, next: Option<Address>) -> Option<Event> {
        self.pop_if(|event| matches!(event.kind, EventKind::Syscall { next: its, .. } if next.is_none_or(|next| next == its)))
    }

    pub fn pop_if(&mut self, wanted: impl Fn(&Event) -> bool) -> Option<Event> {
        self.0.front().is_some_and(wanted).then(|| self.0.pop_front())?
    }
}

/// The constant in RAX at the syscall instruction with which `passes` end.
pub fn infer_number(path: &Path, passes: &[RunId]) -> Option<u32> {
    let blocks = passes.iter().rev().flat_map(|run| path.blocks_of(*run).rev());
    let (mut wanted, mut factory) = (Register::RAX, InstructionInfoFactory::new());
    for encoding in blocks.flat_map(|block| block.encodings.iter().rev()).skip(1).take(SEARCHED_INSTRUCTIONS)
    {
        let instruction = Decoder::new(encoding.mode.bits(), encoding.bytes(), DecoderOptions::NONE).decode();
        let is_kernel_boundary = matches!(encoding.flow, Flow::FarReturn | Flow::FarCall);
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
            _ if to.size() < 4 => return None,
            (Mnemonic::Xor | Mnemonic::Sub, OpKind::Register) if to == from => return Some(0),
            (Mnemonic::Mov, OpKind::Register) if from.is_gpr() => wanted = from.full_register(),
            (Mnemonic::Mov, _) => return instruction.try_immediate(1).ok().map(|number| number as u32),
            _ => return None,
        }
    }
    None
}
