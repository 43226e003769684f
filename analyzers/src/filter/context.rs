//! The selectors whose answer changes only at markers.

use ptrec_trace::{KernelSegment, MachineId, Syscall, ThreadId};

use super::identity::{IdentityFilter, Match};
use crate::context::ThreadContext;
use crate::selectors::SegmentKind;

/// The default accepts everything.
#[derive(Clone, Default)]
pub(crate) struct ContextFilter {
    pub identity: IdentityFilter,
    /// For each thread, how much of it `identity` accepts. It may be empty if that is all of every thread.
    pub matches: Vec<Match>,
    pub syscalls: Vec<Syscall>,
    pub segments: Vec<SegmentKind>,
    /// Whether `--no-recorder` was given, and the trace has kernel code for it to act on.
    pub omits_recorder: bool,
}

impl ContextFilter {
    /// Whether it accepts a thread at every point, so that the thread's stored counts can stand for a walk.
    pub fn accepts_all_of(&self, thread: ThreadId) -> bool {
        self.matches.get(thread.index()).is_none_or(|matched| *matched == Match::Always)
            && !self.wants_segments()
            && !self.omits_recorder
    }

    /// Whether it accepts only kernel code.
    pub fn wants_segments(&self) -> bool {
        !self.syscalls.is_empty() || !self.segments.is_empty()
    }

    pub fn accepts_instructions(&self, context: &ThreadContext) -> bool {
        self.accepts_marker(context) && !(self.omits_recorder && context.is_in_recorder())
    }

    /// What happens while the recorder's code runs, such as a tracepoint's hit, is the program's and stays selected.
    pub fn accepts_marker(&self, context: &ThreadContext) -> bool {
        self.accepts_thread(context) && (!self.wants_segments() || self.accepts_segments(context))
    }

    /// A syscall's markers lie outside its segment, and are selected with it.
    pub fn accepts_syscall(&self, context: &ThreadContext, call: Syscall) -> bool {
        self.accepts_thread(context)
            && (self.syscalls.is_empty() || self.syscalls.contains(&call))
            && (self.segments.is_empty() || self.segments.contains(&SegmentKind::Syscall))
    }

    /// By its name, CPU and machine alone.
    pub fn accepts_thread(&self, context: &ThreadContext) -> bool {
        self.identity.accepts(&context.name, context.cpu, context.machine)
    }

    pub fn accepts_machine(&self, machine: MachineId) -> bool {
        self.identity.accepts_machine(machine)
    }

    /// `--syscall` looks at all open segments, and `--segment` at the innermost. So together they can choose the
    /// faults inside `read`. `--syscall` alone means the syscall's own code.
    fn accepts_segments(&self, context: &ThreadContext) -> bool {
        let Some(innermost) = context.segments().next_back().and_then(SegmentKind::of) else { return false };
        let is_wanted =
            |segment| matches!(segment, KernelSegment::Syscall(call) if self.syscalls.contains(&call));
        let kinds = if self.segments.is_empty() { &[SegmentKind::Syscall][..] } else { &self.segments };
        kinds.contains(&innermost) && (self.syscalls.is_empty() || context.segments().any(is_wanted))
    }
}
