//! Ways out of a function other than a plain return: `longjmp`, exceptions, coroutines and retpolines.

use super::{Frame, Kind, Landing, Piece, Stack, StackChange, call_site_bit};

/// How many coroutines' stacks a thread keeps. An older one resumes as if its trace began there.
const MOST_SUSPENDED_STACKS: usize = 4096;

/// The innermost frame that would return to the piece.
fn returning_frame(frames: &[Frame], piece: &Piece) -> Option<usize> {
    frames.iter().rposition(|frame| frame.returns_to == Some(piece.start))
}

impl Stack {
    /// An indirect jump leaves the function.
    pub(super) fn indirect_jump(&mut self, piece: &Piece, changed: &mut impl FnMut(StackChange)) {
        let leads_on = self.frames.last().is_some_and(|top| top.is_trampoline && top.kind == Kind::Call);
        let unwound = !leads_on
            && piece.landing == Landing::Inside
            && (self.resume_waiting(piece, changed)
                || self.unwind_to_function(piece, changed)
                || self.resume_deeper(piece, changed));
        if !unwound {
            self.jump(piece, changed);
        }
    }

    /// A return goes elsewhere than to the caller.
    #[cold]
    pub(super) fn stray_return(&mut self, piece: &Piece, changed: &mut impl FnMut(StackChange)) {
        if self.leave_thunk(piece, changed) {
            return;
        }
        let Some(&top) = self.frames.last() else { return self.start(piece, changed) };
        if top.kind == Kind::Local {
            // An inline retpoline: its own call and return stand for one indirect jump, or for one return.
            self.frames.pop();
            return match self.frames.last() {
                Some(frame) if frame.returns_to == Some(piece.start) => self.finish_call(piece, changed),
                Some(frame) if frame.function == piece.function => {}
                _ => self.indirect_jump(piece, changed),
            };
        }
        if self.resume_waiting(piece, changed)
            || self.unwind_to_return(piece, changed)
            || self.resume_deeper(piece, changed)
        {
            return;
        }
        if top.returns_to.is_none() {
            self.return_to_unseen_caller(piece, changed);
        } else if piece.landing == Landing::Entry && self.kernel_depth == 0 {
            // A new coroutine's stack is prepared so that a return enters its function.
            let current = self.suspend_from(0, changed);
            self.keep(current);
            self.push(piece, Kind::Call, None, true, changed);
        } else if !self.unwind_to_function(piece, changed) {
            self.jump(piece, changed);
        }
    }

    /// A thunk's return stands for an indirect branch, or else for a return of the function that jumped to it.
    /// Returns whether it was a branch, which has then been followed.
    fn leave_thunk(&mut self, piece: &Piece, changed: &mut impl FnMut(StackChange)) -> bool {
        let Some(&thunk) = self.frames.last().filter(|top| top.is_trampoline) else { return false };
        let mut is_branch = piece.landing != Landing::Inside;
        if thunk.kind == Kind::Tail {
            self.pop(changed);
            match self.frames.last() {
                Some(jumper) if jumper.kind == Kind::Local => return false,
                Some(jumper) if jumper.function == piece.function => return true,
                _ => {}
            }
        } else {
            is_branch |= thunk.returns_to.is_some();
        }
        if is_branch {
            self.jump(piece, changed);
        }
        is_branch
    }

    fn return_to_unseen_caller(&mut self, piece: &Piece, changed: &mut impl FnMut(StackChange)) {
        while self.pop(changed) == Some(Kind::Tail) {}
        if self.frames.is_empty() && self.suspended.is_empty() {
            self.discovered.entry(self.start).or_default().push((piece.function, piece.start));
        }
        // After a context switch, the returns lead back to the function that began it.
        if self.kernel_depth == 0 || self.frames.last().is_none_or(|top| top.function != piece.function) {
            self.push(piece, Kind::Call, None, false, changed);
        }
    }

    /// A return that skips frames.
    pub(super) fn unwind_to_return(&mut self, piece: &Piece, changed: &mut impl FnMut(StackChange)) -> bool {
        let floor = self.floor();
        let Some(index) = returning_frame(&self.frames[floor..], piece) else { return false };
        self.unwind_to(floor + index + 1, changed);
        self.finish_call(piece, changed);
        true
    }

    /// `longjmp` lands after a call that the frame once made. An exception lands anywhere in its function.
    fn unwind_to_function(&mut self, piece: &Piece, changed: &mut impl FnMut(StackChange)) -> bool {
        let mut candidates = (self.floor()..self.frames.len())
            .rev()
            .filter(|&index| self.frames[index].function == piece.function);
        let called_there = |&index: &usize| self.frames[index].call_sites & call_site_bit(piece.start) != 0;
        let Some(index) = candidates.clone().find(called_there).or_else(|| candidates.next()) else {
            return false;
        };
        self.unwind_to(index + 1, changed);
        true
    }

    /// Switches to the coroutine that has waited longest to return here.
    fn resume_waiting(&mut self, piece: &Piece, changed: &mut impl FnMut(StackChange)) -> bool {
        let waits_here =
            |stack: &Vec<Frame>| stack.last().is_some_and(|top| top.returns_to == Some(piece.start));
        let found = self.suspended.iter().position(waits_here);
        found.is_some_and(|stack| self.switch_to(stack, piece, changed))
    }

    /// Coroutines that yield through the same function return to the same address, which hides the switch.
    /// It shows only here, at the first return on which their stacks differ.
    fn resume_deeper(&mut self, piece: &Piece, changed: &mut impl FnMut(StackChange)) -> bool {
        let found = self.suspended.iter().position(|stack| returning_frame(stack, piece).is_some());
        found.is_some_and(|stack| self.switch_to(stack, piece, changed))
    }

    fn switch_to(&mut self, stack: usize, piece: &Piece, changed: &mut impl FnMut(StackChange)) -> bool {
        if self.kernel_depth > 0 {
            return false;
        }
        let mut resumed = self.suspended.remove(stack).unwrap_or_default();
        let shared = resumed.split_off(returning_frame(&resumed, piece).map_or(0, |index| index + 1));
        let mut current = self.suspend_from(0, changed);
        current.extend(shared);
        self.keep(current);
        let shown = resumed.iter().filter(|frame| frame.is_shown());
        shown.for_each(|frame| changed(StackChange::Resume(frame.function)));
        self.frames = resumed;
        self.finish_call(piece, changed);
        true
    }

    fn keep(&mut self, stack: Vec<Frame>) {
        if self.suspended.len() == MOST_SUSPENDED_STACKS {
            self.suspended.pop_front();
        }
        self.suspended.push_back(stack);
    }
}
