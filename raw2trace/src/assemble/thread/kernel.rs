//! A thread's ways into the kernel and back, and the segments that they make.

use ptrec_events::linux::{is_exec, is_sigreturn};
use ptrec_raw::{Abi, Address, EventKind};
use ptrec_trace::{Flow, Gap, GapCause, MachineId, MarkerKind, Segment, Syscall};

use super::recorder::Calls;
use super::{ThreadState, Tracing};
use crate::memory::Entry;

/// Kernel segments nest a few deep. More means that their ends were missed.
const DEEPEST_NESTING: usize = 64;
const SYSCALL_LENGTH: u64 = 2;

/// A kernel segment that has begun and not ended.
#[derive(Clone)]
pub struct OpenSegment {
    pub segment: Segment,
    pub calls: Calls,
}

/// A thread's state in one machine.
#[derive(Default)]
pub struct Side {
    /// The open segments, shown or not.
    pub segments: Vec<OpenSegment>,
    /// The syscall that has not returned yet.
    pub call: Option<Syscall>,
    /// Where user code goes on unless a signal or an exec comes between, and the syscall that it left by.
    pub resumption: Option<(Address, Option<Syscall>)>,
}

impl ThreadState<'_> {
    pub fn is_in_host(&self) -> bool {
        self.context.machine == MachineId(0)
    }

    pub fn entry(&self, address: Address) -> Option<Entry> {
        self.source.symbols(self.context.machine).entry(address)
    }

    /// A VM entry or exit.
    pub fn enter_machine(&mut self, machine: MachineId) {
        if machine == self.context.machine {
            return;
        }
        // Readers take the ends just before the machine's marker for pauses, so a true end must stand apart.
        if self.markers.last().is_some_and(|last| matches!(last.kind, MarkerKind::SegmentEnd(_))) {
            self.mark(MarkerKind::Time);
        }
        let segments = self.side.segments.clone();
        self.close_to(0);
        let arriving = self.suspended.remove(&machine).unwrap_or_default();
        let leaving = std::mem::replace(&mut self.side, Side { segments: Vec::new(), ..arriving });
        self.suspended.insert(self.context.machine, Side { segments, ..leaving });
        (self.context.machine, self.tracing) = (machine, Tracing::Crossing);
        self.mark(MarkerKind::Machine(machine));
        arriving.segments.into_iter().for_each(|open| self.push_segment(open));
    }

    /// Where no signals were recorded, user code that resumes elsewhere than it left shows one.
    pub(super) fn resume_user_code(&mut self, address: Address) {
        self.leave_kernel();
        let Some((expected, call)) = self.side.resumption.take() else { return };
        let is_restart = call.is_some() && address.plus(SYSCALL_LENGTH) == expected;
        if address == expected || is_restart || (self.source.has_signal_events() && self.is_in_host()) {
            return;
        }
        match call.map(|call| (call.abi, call.number)) {
            _ if !self.is_in_host() => self.mark(MarkerKind::GuestSwitch),
            // `sigreturn` may lead anywhere, and so may a syscall that could be one.
            Some((_, None)) => {}
            Some((abi, Some(number))) if is_sigreturn(abi, number) => {}
            Some((abi, Some(number))) if is_exec(abi, number) => {
                self.mark(MarkerKind::Exec { path: Vec::new() })
            }
            _ if self.source.is_filtered || !self.source.has_end_events => self.mark(MarkerKind::Filtered),
            _ => self.mark(MarkerKind::Signal { number: 0, interrupted: expected }),
        }
    }

    pub fn interrupt(&mut self, from: Address, to: Option<Address>) {
        if !from.is_kernel() && self.source.hardware.is_some() {
            self.side.resumption = Some((from, None));
        }
        match to {
            None => self.tracing = Tracing::Off { expected: Some(from) },
            Some(to) if to.is_kernel() => self.enter_handler(to),
            Some(_) => {
                self.leave_kernel();
                self.skip();
            }
        }
    }

    /// User code at `from` was interrupted through FRED's shared entry point, which then calls `handler`.
    ///
    /// Packets show an `int` instruction just as they show an interrupt before it. The decoder tells the two apart
    /// by the entry point, and so under FRED it leaves the instruction out.
    pub fn interrupt_by_fred(&mut self, from: Address, handler: Address) {
        let entry = self.entry(handler);
        if from.is_kernel() || !matches!(entry, Some(Entry::Breakpoint | Entry::CompatSyscall)) {
            return self.interrupt(from, Some(handler));
        }
        let cause = GapCause::Unsupported("under FRED, an `int` instruction is not decoded".to_owned());
        self.gap(Gap { cause, address: Some(from) });
        self.tracing = Tracing::On;
        if entry == Some(Entry::CompatSyscall) {
            self.enter_syscall(Abi::I386, None, Some(handler), || None);
        } else {
            self.enter_handler(handler);
        }
    }

    /// A far branch that ends at `after`. For a syscall, `infer` gives its number from the code.
    pub fn far_branch(
        &mut self,
        flow: Flow,
        abi: Abi,
        after: Address,
        to: Option<Address>,
        infer: impl FnOnce() -> Option<u32>,
    ) {
        if to.is_none() {
            self.tracing = Tracing::Off { expected: None };
        }
        if flow == Flow::FarCall && !after.is_kernel() && self.source.hardware.is_some() {
            self.side.resumption = Some((after, None));
        }
        match to {
            _ if self.source.hardware.is_none() => {}
            _ if flow == Flow::Syscall => {
                self.enter_syscall(abi, Some(after), to, infer);
                self.side.resumption = Some((after, self.side.call));
            }
            None if flow == Flow::FarReturn => self.leave_kernel(),
            None => {}
            Some(to) if !to.is_kernel() => self.resume_user_code(to),
            Some(to) if flow == Flow::FarCall || !after.is_kernel() => self.enter_handler(to),
            // The kernel also uses `iret` to the next instruction, merely to serialise.
            Some(to) if flow == Flow::FarReturn && to != after => {
                let handler = self.side.segments.iter().rposition(|open| {
                    matches!(open.segment, Segment::Interrupt | Segment::Fault | Segment::Unknown)
                });
                // Only a return to user space ends the outermost segment.
                self.close_to(handler.filter(|depth| *depth > 0).unwrap_or(self.side.segments.len()));
            }
            Some(_) => {}
        }
    }

    pub(super) fn enter_syscall(
        &mut self,
        abi: Abi,
        next: Option<Address>,
        to: Option<Address>,
        infer: impl FnOnce() -> Option<u32>,
    ) {
        while self.is_in_host()
            && let Some(event) = self.loose.pop_stale(self.ticks, next)
        {
            self.stale_event(event);
        }
        match self.is_in_host().then(|| self.loose.pop_entry(next)).flatten() {
            Some(mut event) => {
                // The recorder infers the ABI from registers. The instruction or the entry point is sure.
                if let EventKind::Syscall { abi: recorded, .. } = &mut event.kind {
                    *recorded = abi;
                }
                self.event(event);
            }
            None => {
                let call = *self.side.call.insert(Syscall { abi, number: infer() });
                self.mark(MarkerKind::Syscall { call, arguments: None, inferred: true });
            }
        }
        if let Some(call) = self.side.call.filter(|_| to.is_some_and(Address::is_kernel)) {
            self.open(Segment::Syscall(call));
        }
    }

    pub(super) fn enter_handler(&mut self, address: Address) {
        self.open(match self.entry(address) {
            Some(Entry::Fault | Entry::Breakpoint) => Segment::Fault,
            Some(Entry::Shared) => Segment::Unknown,
            _ => Segment::Interrupt,
        });
    }

    pub(super) fn leave_kernel(&mut self) {
        self.close_to(0);
        self.return_from_syscall();
    }

    pub(super) fn return_from_syscall(&mut self) {
        while self.side.call.is_some()
            && self.is_in_host()
            && let Some(event) = self
                .loose
                .pop_if(|event| matches!(event.kind, EventKind::SyscallResult(_) | EventKind::Name(_)))
        {
            self.event(event);
        }
    }

    pub fn is_in_kernel(&self) -> bool {
        !self.side.segments.is_empty()
    }

    pub(super) fn open(&mut self, segment: Segment) {
        self.push_segment(OpenSegment { segment, calls: Calls::default() });
    }

    fn push_segment(&mut self, open: OpenSegment) {
        let segment = open.segment;
        self.close_to(self.side.segments.len().min(DEEPEST_NESTING));
        self.side.segments.push(open);
        if self.is_kept() {
            self.context.segments.push(segment);
            self.mark(MarkerKind::SegmentStart(segment));
        }
    }

    pub fn close_innermost(&mut self) {
        self.side.segments.pop();
        self.context
            .segments
            .pop()
            .into_iter()
            .for_each(|segment| self.mark(MarkerKind::SegmentEnd(segment)));
    }

    pub(super) fn close_to(&mut self, depth: usize) {
        while self.side.segments.len() > depth {
            self.close_innermost();
        }
    }
}
