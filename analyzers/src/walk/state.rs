//! What a walk carries from one chunk to the next.

use ptrec_trace::{MachineId, Thread};
use rustc_hash::FxHashMap;

use crate::context::ThreadContext;
use crate::filter::TraceFilter;
use crate::stack::Stack;

#[derive(Clone)]
pub(super) struct WalkState<'t> {
    pub context: ThreadContext<'t>,
    /// If not, the context must be taken from the index before the next chunk.
    pub has_context: bool,
    /// Whether `--module` and `--function` chose the latest instruction.
    pub code_is_named: bool,
    /// Whether each machine's latest syscall was chosen. Its end goes with it, on whichever CPU that comes.
    pub chosen_syscalls: FxHashMap<MachineId, bool>,
    /// The stack, while a machine runs that `--machine` leaves out.
    pub idle_stack: Option<Stack>,
    /// The position of the latest `Snapshot` marker.
    pub snapshot_end: Option<u64>,
}

impl<'t> WalkState<'t> {
    pub fn new(filter: &TraceFilter, thread: &'t Thread, stack: Option<Stack>) -> Self {
        Self {
            context: ThreadContext::new(thread, stack),
            has_context: false,
            code_is_named: filter.code.named.is_none(),
            chosen_syscalls: FxHashMap::default(),
            idle_stack: None,
            snapshot_end: None,
        }
    }

    pub fn stack(&self) -> Option<&Stack> {
        self.context.stack.as_ref().or(self.idle_stack.as_ref())
    }

    /// Brings the rest up to date, after the stack has been moved past chunks that were not read.
    pub fn pass_over(&mut self, filter: &TraceFilter) {
        let Some(stack) = &self.context.stack else { return };
        self.code_is_named = if filter.code.callees {
            stack.active_calls().any(|call| filter.code.has_function(call.function))
        } else {
            stack.running_function().is_some_and(|function| filter.code.has_function(function))
        };
        self.has_context = false;
    }
}
