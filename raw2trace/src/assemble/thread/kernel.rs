//! A thread's ways into the kernel and back, and the segments that they make.

use ptrec_raw::{Abi, Address, EventKind};
use ptrec_trace::{Flow, MachineId, MarkerKind, Segment, Syscall};

use super::{ThreadState, Tracing};
use crate::memory::Entry;

/// Kernel segments nest a few deep. More means that their ends were missed.
const DEEPEST_NESTING: usize = 64;
const SYSCALL_LENGTH: u64 = 2;

/// A thread's state in one machine.
#[derive(Default)]
pub struct Side {
    /// The open segments, shown or not. One of the recorder's has the address at which it ends.
    pub segments: Vec<(Segment, Option<Address>)>,
    /// The syscall that has not returned yet.
    pub call: Option<Syscall>,
    /// Where user code goes on unless a signal or an exec comes between, and the syscall that it left by.
    pub resumption: Option<(Address, Option<Syscall>)>,
}

impl ThreadState<'_> {
    pub fn is_in_host(&self) -> bool {
        self.context.machine == MachineId(0)
    }

    pub(super) fn entry(&self, address: Address) -> Option<Entry> {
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
        arriving.segments.into_iter().for_each(|(segment, end)| self.open(segment, end));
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
            Some((_, None) | (Abi::X86_64, Some(15)) | (Abi::I386, Some(119 | 173))) => {}
            Some((Abi::X86_64, Some(59 | 322)) | (Abi::I386, Some(11 | 358))) => {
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
                let handler = self
                    .side
                    .segments
                    .iter()
                    .rposition(|(segment, _)| matches!(segment, Segment::Interrupt | Segment::Fault));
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
            Some(event) => self.event(event),
            None => {
                let call = *self.side.call.insert(Syscall { abi, number: infer() });
                self.mark(MarkerKind::Syscall { call, arguments: None, inferred: true });
            }
        }
        if let Some(call) = self.side.call.filter(|_| to.is_some_and(Address::is_kernel)) {
            self.open(Segment::Syscall(call), None);
        }
    }

    pub(super) fn enter_handler(&mut self, address: Address) {
        let is_fault = matches!(self.entry(address), Some(Entry::Fault | Entry::Breakpoint));
        self.open(if is_fault { Segment::Fault } else { Segment::Interrupt }, None);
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

    /// The address at which the innermost segment ends, if that is the recorder's.
    pub fn recorder_end(&self) -> Option<Address> {
        self.side.segments.last()?.1
    }

    pub fn is_in_kernel(&self) -> bool {
        !self.side.segments.is_empty()
    }

    pub fn open(&mut self, segment: Segment, end: Option<Address>) {
        self.close_to(self.side.segments.len().min(DEEPEST_NESTING));
        self.side.segments.push((segment, end));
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
