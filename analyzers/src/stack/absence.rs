//! Control that goes away and comes back: to code that was left out on request, or to another machine.

use std::mem::swap;

use ptrec_trace::MachineId;

use super::{DEEPEST_STACK, Frame, Kind, Landing, Piece, Stack, StackChange, Transfer};
use crate::FunctionId;

impl Stack {
    /// Control goes on in code that was left out. It may return, or call what is recorded.
    pub fn skip(&mut self, changed: &mut impl FnMut(StackChange)) {
        // A thread's stream stops and resumes inside the recorder's kernel code at every context switch. The calls
        // that led there go on afterwards.
        if let Some(caller) = self.recorder_caller().filter(|_| self.kernel_depth > 0) {
            self.suspend_from(caller + 1, changed);
            self.transfer = Transfer::Start;
            return;
        }
        let (transfer, top) = (std::mem::replace(&mut self.transfer, Transfer::Skipped), self.frames.last());
        let returns_to = match (transfer, top.copied()) {
            (Transfer::Start | Transfer::Skipped, _) | (_, None) => None,
            (Transfer::Call { returns_to }, _) => Some(returns_to),
            (Transfer::Return, _) => {
                while self.pop(changed) == Some(Kind::Tail) {}
                None
            }
            // A tail call, or the end of a window. Either way the trace lacks the end of the call.
            (Transfer::Onward | Transfer::IndirectJump, Some(top)) => {
                let first = self.frames.iter().rposition(|frame| frame.kind != Kind::Tail).unwrap_or(0);
                match top.is_trampoline {
                    true => self.unwind_to(first, changed),
                    false => drop(self.suspend_from(first, changed)),
                }
                top.returns_to
            }
        };
        if returns_to.is_some() && self.frames.len() < DEEPEST_STACK {
            self.frames.push(Frame::new(FunctionId::NONE, Kind::Unrecorded, returns_to));
        }
    }

    #[cold]
    pub(super) fn reappear(&mut self, piece: &Piece, changed: &mut impl FnMut(StackChange)) {
        if self.unwind_to_return(piece, changed) {
            return;
        }
        if piece.landing != Landing::Entry {
            self.suspend_from(self.floor(), changed);
        }
        self.start(piece, changed);
    }

    /// A VM entry or exit. Each machine has a stack of its own, as each coroutine has.
    pub fn enter_machine(&mut self, machine: MachineId, changed: &mut impl FnMut(StackChange)) {
        if machine == self.machine {
            return;
        }
        self.frames = self.suspend_from(0, changed);
        let mut other = self.parked.remove(&machine).unwrap_or_default();
        swap(&mut self.frames, &mut other.frames);
        swap(&mut self.transfer, &mut other.transfer);
        swap(&mut self.suspended, &mut other.suspended);
        swap(&mut self.kernel_depth, &mut other.kernel_depth);
        swap(&mut self.deferred, &mut other.deferred);
        swap(&mut self.start, &mut other.start);
        self.parked.insert(std::mem::replace(&mut self.machine, machine), other);
        let shown = self.frames.iter().filter(|frame| frame.is_shown());
        shown.for_each(|frame| changed(StackChange::Resume(frame.function)));
    }
}
