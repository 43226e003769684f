//! Short cuts for the three cases that make up nearly all changes of a stack. They do just what [`Stack::follow`] does.

use super::{Began, CodeSpan, DEEPEST_STACK, Frame, FrameKind, Stack, Transfer, call_site_bit};
use crate::code::FunctionPosition;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum UsualChange {
    /// The span's function is called.
    Call,
    /// The function that ran returns.
    Return,
    /// Both: a trampoline is replaced by its target.
    Replace,
}

impl Stack {
    /// Follows control to the next span if that is a usual case, and else changes nothing.
    #[inline(always)]
    pub fn follow_usual(&mut self, transfer: &Transfer, span: &CodeSpan) -> Option<UsualChange> {
        let depth = self.frames.len();
        let [.., caller, top] = &mut self.frames[..] else { return None };
        let is_plain = matches!(top.kind, FrameKind::Call) && !top.is_hidden;
        let is_entry = span.position == FunctionPosition::Entry;
        match *transfer {
            Transfer::Call { returns_to } if is_entry && !top.is_trampoline && depth < DEEPEST_STACK => {
                top.call_sites |= call_site_bit(returns_to);
                let frame = Frame::new(span.function, FrameKind::Call, Some(returns_to));
                self.frames.push(Frame {
                    began: Began::Now,
                    is_trampoline: span.acts_as_trampoline(),
                    ..frame
                });
                Some(UsualChange::Call)
            }
            Transfer::Return
                if is_plain && top.returns_to == Some(span.start) && caller.function == span.function =>
            {
                self.frames.truncate(depth - 1);
                Some(UsualChange::Return)
            }
            Transfer::Direct | Transfer::IndirectJump
                if is_plain
                    && is_entry
                    && top.is_trampoline
                    && top.function != span.function
                    && top.returns_to != Some(span.start) =>
            {
                (top.function, top.began) = (span.function, Began::Now);
                (top.is_trampoline, top.calls_recorder) = (span.acts_as_trampoline(), false);
                (top.call_sites, top.knows_call_sites) = (0, true);
                Some(UsualChange::Replace)
            }
            _ => None,
        }
    }
}
