//! How kernel code is cut into segments.
//!
//! A kernel segment is the kernel code that ran for one reason: a syscall, an interrupt or a fault. The packets have no
//! such notion. They show far branches and asynchronous events, and the kernel's symbols say what each entry point is
//! for. Segments nest, as when an interrupt comes during a syscall, so a thread has a stack of open ones.
//!
//! **A segment begins:**
//!
//! - at a syscall instruction that leads to traced kernel code: [`ThreadState::syscall_instruction`];
//! - at an asynchronous event, or a far call such as `int3`, that leads there. The entry point tells a fault from an
//!   interrupt: [`ThreadState::enter_handler`];
//! - where the path resumes in kernel code while none is open. At an entry point it is of that point's kind, and
//!   anywhere else `Unknown`: [`ThreadState::resume_in_kernel`];
//! - at the first instruction of a function that runs only for the recorder's sake: see [`recorder`](super::recorder).
//!
//! **A segment ends:**
//!
//! - at an `iret` to kernel code. That ends the innermost handler, with any `recorder` segment inside it. It never ends
//!   the outermost segment, so that no kernel instruction is left outside all segments: [`ThreadState::far_branch`];
//! - at a return to user code, which ends them all: [`ThreadState::return_to_user`];
//! - at a gap, at a `Filtered` event and at the thread's end. These end them all too, since their true ends may never
//!   be seen, and every segment in a trace must end. Two kinds of gap leave them open, because the path is still
//!   known: an uncounted loop, and lost events.
//!
//! **A segment pauses** when the thread enters or leaves a guest: [`ThreadState::enter_machine`].
//!
//! A context switch neither ends nor pauses a segment. The stack belongs to the thread and not to the CPU, so a thread
//! that sleeps in a syscall is still in that segment when it runs again.
//!
//! Segments are followed even where the user has asked for their code to be left out. They just get no markers then.

use ptrec_events::linux::{is_exec, is_sigreturn};
use ptrec_raw::{Abi, Address};
use ptrec_trace::{Flow, Gap, GapCause, KernelSegment, MachineId, MarkerKind, Syscall};
use ptrec_x86::SYSCALL_LENGTH;

use super::machine::{KernelCalls, OpenSegment, UserExit};
use super::state::ThreadState;
use super::tracing::Tracing;
use crate::memory::KernelEntry;
use crate::source::Filtering;

/// Kernel segments nest a few deep. More means that their ends were missed, and then the innermost is ended.
const DEEPEST_NESTING: usize = 64;

/// Into the kernel.
impl ThreadState<'_> {
    /// Whether syscalls and signals must be found in the path. If not, their anchored events say all, and such a source
    /// has no kernel code.
    fn derives_events_from_path(&self) -> bool {
        !self.environment.capabilities.anchors_all_events
    }

    /// A syscall instruction that ends at `after`.
    pub(super) fn syscall_instruction(
        &mut self,
        abi: Abi,
        after: Address,
        to: Option<Address>,
        infer_number: &dyn Fn() -> Option<u32>,
    ) {
        if !self.derives_events_from_path() {
            return;
        }
        self.mark_syscall(abi, Some(after), infer_number);
        if to.is_some_and(Address::is_kernel) {
            self.open_syscall();
        }
        self.machine.user_exit = Some(UserExit { resumes_at: after, syscall: self.machine.syscall });
    }

    /// The kernel is entered for a syscall whose instruction is not in the path.
    fn enter_unseen_syscall(&mut self, abi: Abi) {
        self.mark_syscall(abi, None, &|| None);
        self.open_syscall();
    }

    fn open_syscall(&mut self) {
        if let Some(call) = self.machine.syscall {
            self.open(KernelSegment::Syscall(call));
        }
    }

    /// An interrupt or an exception came before the instruction at `from`.
    pub(super) fn async_event(&mut self, from: Address, to: Option<Address>) {
        if !from.is_kernel() && self.derives_events_from_path() {
            self.machine.user_exit = Some(UserExit { resumes_at: from, syscall: None });
        }
        match to {
            None => {}
            Some(to) if to.is_kernel() => self.enter_handler(to),
            // No handler is user code, so whatever ran between is not in the packets.
            Some(_) => {
                self.leave_kernel();
                self.mark_filtered();
            }
        }
    }

    /// An asynchronous event through FRED's shared entry point, which then calls `handler`.
    ///
    /// Packets show an `int` instruction just as they show an interrupt before it. The decoder tells the two apart by
    /// the entry point, so under FRED it cannot, and leaves the instruction out. That one instruction becomes a gap.
    pub(super) fn fred_event(&mut self, from: Address, handler: Address) {
        let entry = self.kernel_entry(handler);
        if from.is_kernel() || !matches!(entry, Some(KernelEntry::Breakpoint | KernelEntry::CompatSyscall)) {
            return self.async_event(from, Some(handler));
        }
        let cause = GapCause::Unsupported("under FRED, an `int` instruction is not decoded".to_owned());
        self.gap(Gap { cause, address: Some(from) });
        self.tracing = Tracing::On;
        if entry == Some(KernelEntry::CompatSyscall) {
            self.enter_unseen_syscall(Abi::I386);
        } else {
            self.enter_handler(handler);
        }
    }

    /// Begins the segment of the handler at this entry point. Without symbols, every handler counts as an interrupt's.
    fn enter_handler(&mut self, address: Address) {
        self.open(match self.kernel_entry(address) {
            Some(KernelEntry::Fault | KernelEntry::Breakpoint) => KernelSegment::Fault,
            Some(KernelEntry::Shared) => KernelSegment::Unknown,
            _ => KernelSegment::Interrupt,
        });
    }

    /// The path resumes at this kernel address, and no branch led there.
    pub(super) fn resume_in_kernel(&mut self, address: Address, before: Tracing) {
        match self.kernel_entry(address) {
            // A VM entry may deliver an interrupt, on top of whatever the guest was doing.
            Some(KernelEntry::Interrupt | KernelEntry::Fault) if before == Tracing::Crossing => {
                self.enter_handler(address)
            }
            // The open segment goes on, as it does after a context switch.
            _ if !self.machine.segments.is_empty() => {}
            // If user code is not traced, this is how every segment begins.
            Some(KernelEntry::Syscall) => self.enter_unseen_syscall(Abi::X86_64),
            Some(KernelEntry::CompatSyscall) => self.enter_unseen_syscall(Abi::I386),
            Some(_) => self.enter_handler(address),
            None => self.open(KernelSegment::Unknown),
        }
    }
}

/// Within the kernel, and out of it.
impl ThreadState<'_> {
    /// A far branch other than a syscall, which ends at `after`.
    pub(super) fn far_branch(&mut self, flow: Flow, after: Address, to: Option<Address>) {
        if !self.derives_events_from_path() {
            return;
        }
        if flow == Flow::FarCall && !after.is_kernel() {
            self.machine.user_exit = Some(UserExit { resumes_at: after, syscall: None });
        }
        match to {
            // A return that ends tracing goes to user code that is not traced.
            None if flow == Flow::FarReturn => self.leave_kernel(),
            None => {}
            Some(to) if !to.is_kernel() => self.return_to_user(to),
            Some(to) if flow == Flow::FarCall || !after.is_kernel() => self.enter_handler(to),
            // The kernel also uses `iret` to the next instruction, merely to serialise. That ends nothing.
            Some(to) if flow == Flow::FarReturn && to != after => self.return_from_nested_handler(),
            Some(_) => {}
        }
    }

    fn return_from_nested_handler(&mut self) {
        let is_handler = |open: &OpenSegment| {
            matches!(open.segment, KernelSegment::Interrupt | KernelSegment::Fault | KernelSegment::Unknown)
        };
        if let Some(depth @ 1..) = self.machine.segments.iter().rposition(is_handler) {
            self.close_to(depth);
        }
    }

    /// User code goes on at this address. If that is not where it left off, and no event says why, a marker must.
    pub(super) fn return_to_user(&mut self, address: Address) {
        self.leave_kernel();
        let Some(UserExit { resumes_at, syscall }) = self.machine.user_exit.take() else { return };
        let is_restart = syscall.is_some() && address.plus(SYSCALL_LENGTH) == resumes_at;
        if address == resumes_at || is_restart {
            return;
        }
        if !self.is_in_host() {
            return self.mark(MarkerKind::GuestSwitch);
        }
        let capabilities = self.environment.capabilities;
        if capabilities.records_signals {
            return;
        }
        match syscall {
            // `sigreturn` may lead anywhere, and so may a syscall that could be one.
            Some(Syscall { number: None, .. }) => {}
            Some(Syscall { abi, number: Some(number) }) if is_sigreturn(abi, number) => {}
            Some(Syscall { abi, number: Some(number) }) if is_exec(abi, number) => {
                self.mark(MarkerKind::Exec { path: Vec::new() })
            }
            // A signal can be inferred only if no code can have run unseen.
            _ if capabilities.filtering != Filtering::Off => self.mark(MarkerKind::Filtered),
            _ => self.mark(MarkerKind::Signal { number: 0, interrupted: resumes_at }),
        }
    }

    fn leave_kernel(&mut self) {
        self.close_to(0);
        self.mark_syscall_result();
    }

    /// A VM entry or exit. The segments of the machine that is left pause, and those of the other go on.
    ///
    /// The trace's format has no marker for a pause. It is written as the segments' ends directly before the machine's
    /// marker, and their starts directly after the marker with which that machine returns.
    pub(super) fn enter_machine(&mut self, machine: MachineId) {
        if machine == self.context.machine {
            return;
        }
        // A segment that has truly just ended would be read as paused, so another marker is put between.
        if self.markers.last().is_some_and(|last| matches!(last.kind, MarkerKind::SegmentEnd(_))) {
            self.mark(MarkerKind::Time);
        }
        let paused = self.machine.segments.clone();
        self.close_to(0);
        let arriving = self.suspended.remove(&machine).unwrap_or_default();
        let mut leaving = std::mem::replace(&mut self.machine, arriving);
        leaving.segments = paused;
        self.suspended.insert(self.context.machine, leaving);

        self.context.machine = machine;
        self.tracing = Tracing::Crossing;
        self.mark(MarkerKind::Machine(machine));
        for open in std::mem::take(&mut self.machine.segments) {
            self.push_segment(open);
        }
    }
}

/// The stack of segments, and their markers.
impl ThreadState<'_> {
    pub(super) fn open(&mut self, segment: KernelSegment) {
        self.push_segment(OpenSegment { segment, calls: KernelCalls::default() });
    }

    fn push_segment(&mut self, open: OpenSegment) {
        let segment = open.segment;
        self.close_to(DEEPEST_NESTING);
        self.machine.segments.push(open);
        if self.is_kept() {
            self.context.segments.push(segment);
            self.mark(MarkerKind::SegmentStart(segment));
        }
    }

    pub fn close_innermost(&mut self) {
        self.machine.segments.pop();
        // The trace shows either all of the open segments or none.
        if let Some(segment) = self.context.segments.pop() {
            self.mark(MarkerKind::SegmentEnd(segment));
        }
    }

    /// Ends segments until no more than this many are open.
    pub(super) fn close_to(&mut self, depth: usize) {
        while self.machine.segments.len() > depth {
            self.close_innermost();
        }
    }
}
