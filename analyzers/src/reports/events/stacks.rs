//! The call stack of each event, at a cost that does not grow with its depth.
//!
//! Whether an event is listed may depend on its result, and by then the stack has moved on. A copy for each event
//! would cost the depth each time. So an event keeps only how its stack differs from that of the event before.

use crate::stack::ActiveCall;
use crate::{FunctionId, StackChange, ThreadContext};

/// The way from one event's stack to the next one's.
pub struct StackStep {
    /// How many calls stay, from the outermost.
    kept: usize,
    /// Innermost first.
    added: Vec<ActiveCall>,
}

#[derive(Default)]
pub struct StackTrail {
    /// The walk's depth, and the least that it has been since the latest step was made.
    depth: usize,
    least_depth: usize,
    /// The stack after the steps that have been taken, outermost first.
    calls: Vec<ActiveCall>,
}

impl StackTrail {
    #[inline]
    pub fn change(&mut self, change: StackChange) {
        match change {
            StackChange::Call(_) | StackChange::Resume(_) => self.depth += 1,
            StackChange::Return(_) | StackChange::Suspend(_) => {
                self.depth -= 1;
                self.least_depth = self.least_depth.min(self.depth);
            }
        }
    }

    /// The step to the walk's stack. Each must be taken, in order.
    pub fn step_to(&mut self, context: &ThreadContext) -> StackStep {
        // The innermost call that stayed may have made a tail call since. While a machine runs that is not selected,
        // the context has no stack at all.
        let has_stack = context.stack.is_some();
        let kept = if has_stack { self.least_depth.saturating_sub(1) } else { 0 };
        self.least_depth = if has_stack { self.depth } else { 0 };
        StackStep { kept, added: context.active_calls().take(self.depth - kept).collect() }
    }

    pub fn take_step(&mut self, step: &StackStep) {
        self.calls.truncate(step.kept);
        self.calls.extend(step.added.iter().rev());
    }

    /// As [`ThreadContext::stack`], after the steps that have been taken.
    pub fn callers(&self) -> impl Iterator<Item = FunctionId> {
        self.calls.iter().rev().filter(|call| !call.left_by_tail_call).map(|call| call.function)
    }
}
