//! What carries over from one piece of a thread to the next, and the markers that follow from it.

use ptrec_raw::{Abi, Address, Event, EventKind, Ticks};
use ptrec_trace::{Context, Flow, Gap, GapCause, Marker, MarkerKind, Segment, Syscall, Transaction};

use super::syscalls::LooseEvents;
use crate::memory::Entry;
use crate::source::{Source, Stream};

/// Kernel segments nest a few deep. More means that their ends were missed.
const DEEPEST_NESTING: usize = 64;

/// How tracing last stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Tracing {
    On,
    /// Resuming anywhere but here needs a reason.
    Off {
        expected: Option<Address>,
    },
    Lost,
}

/// One thread, as far as it has been assembled.
pub struct ThreadState<'s> {
    source: &'s Source,
    /// Its time, name and CPU. The segments are those that the trace shows.
    pub context: Context,
    /// How many instructions the trace has of it.
    pub position: u64,
    pub markers: Vec<Marker>,
    pub loose: LooseEvents,
    /// The open segments, shown or not. One of the recorder's has the address at which it ends.
    segments: Vec<(Segment, Option<Address>)>,
    ticks: Ticks,
    tracing: Tracing,
    /// The syscall that has not returned yet.
    call: Option<Syscall>,
    /// The position of the latest gap.
    gap_at: Option<u64>,
    /// Whether it exited, once an event has said how it ended.
    exited: Option<bool>,
}

impl<'s> ThreadState<'s> {
    pub fn new(source: &'s Source, stream: &Stream) -> Self {
        let context = Context { name: stream.name.clone(), ..Context::default() };
        let (position, markers, loose, segments, ticks, call, gap_at, exited) = Default::default();
        let tracing = Tracing::Off { expected: None };
        Self { source, context, position, markers, loose, segments, ticks, tracing, call, gap_at, exited }
    }

    /// Whether the instructions that come now belong in the trace.
    pub fn is_kept(&self) -> bool {
        let Some(hardware) = &self.source.hardware else { return true };
        match self.segments.first() {
            None => hardware.user,
            Some(_) if hardware.only_syscalls.is_empty() => true,
            Some((Segment::Syscall(Syscall { abi: Abi::X86_64, number: Some(number) }), _)) => {
                hardware.only_syscalls.contains(number)
            }
            Some(_) => false,
        }
    }

    pub fn mark(&mut self, kind: MarkerKind) {
        self.markers.push(Marker { position: self.position, time: self.context.time, kind });
    }

    pub fn set_time(&mut self, ticks: Ticks) {
        self.context.time = self.context.time.max(self.source.clock.time(ticks));
    }

    /// A time from the packets. Of several with no instruction between, the first and last are kept.
    pub fn tick(&mut self, ticks: Ticks) {
        self.ticks = ticks;
        self.pass_time(ticks);
    }

    fn pass_time(&mut self, ticks: Ticks) {
        let before = self.context.time;
        self.set_time(ticks);
        match self.markers.as_mut_slice() {
            _ if self.context.time == before => {}
            [.., first, last] if last.kind == MarkerKind::Time && first.position == self.position => {
                last.time = self.context.time
            }
            _ => self.mark(MarkerKind::Time),
        }
    }

    pub fn event(&mut self, event: Event) {
        if matches!(event.kind, EventKind::View { .. } | EventKind::Loop { .. } | EventKind::EventsLost) {
            return self.pass_time(event.time);
        }
        self.set_time(event.time);
        if matches!(event.kind, EventKind::Signal { .. } | EventKind::Exec { .. } | EventKind::Syscall { .. })
            && let Tracing::Off { expected } = &mut self.tracing
        {
            *expected = None;
        }
        match event.kind {
            EventKind::Syscall { abi, number, arguments, .. } => {
                let call = *self.call.insert(Syscall { abi, number: Some(number) });
                self.mark(MarkerKind::Syscall { call, arguments: Some(arguments), inferred: false });
            }
            EventKind::SyscallResult(value) => {
                self.call
                    .take()
                    .into_iter()
                    .for_each(|call| self.mark(MarkerKind::SyscallResult { call, value }));
            }
            EventKind::Signal { number, interrupted } => {
                self.return_without_kernel(event.time);
                self.mark(MarkerKind::Signal { number, interrupted });
            }
            EventKind::FatalSignal(signal) => {
                self.return_without_kernel(event.time);
                self.mark(MarkerKind::FatalSignal(signal));
            }
            EventKind::Exec { path } => self.mark(MarkerKind::Exec { path }),
            EventKind::Name(name) => {
                self.context.name.clone_from(&name);
                self.mark(MarkerKind::Name(name));
            }
            EventKind::Gap { cause, address } => self.recorded_gap(cause, address),
            EventKind::Exit | EventKind::Detach => self.exited = Some(event.kind == EventKind::Exit),
            EventKind::SwitchOut { preempted } => self.mark(MarkerKind::SwitchOut { preempted }),
            EventKind::SwitchIn { cpu } => {
                self.mark(MarkerKind::SwitchIn);
                if self.context.cpu.replace(cpu) != Some(cpu) {
                    self.mark(MarkerKind::Cpu(cpu));
                }
            }
            EventKind::View { .. } | EventKind::Loop { .. } | EventKind::EventsLost => {}
        }
    }

    /// Where no segment shows a syscall's end, its result comes before the signal that follows it.
    fn return_without_kernel(&mut self, now: Ticks) {
        if self.segments.is_empty() && self.loose.0.front().is_some_and(|event| event.time <= now) {
            self.return_from_syscall();
        }
    }

    fn recorded_gap(&mut self, cause: ptrec_raw::GapCause, address: Option<Address>) {
        use ptrec_raw::GapCause as Recorded;
        let cause = match cause {
            Recorded::Unsupported(reason) => GapCause::Unsupported(reason),
            Recorded::Killed => GapCause::Killed,
            Recorded::SizeLimit => GapCause::SizeLimit,
            Recorded::BufferFull => GapCause::BufferFull,
            Recorded::Virtualization => {
                GapCause::Unsupported("this CPU cannot trace while it runs virtual machines".to_owned())
            }
        };
        self.gap(Gap { cause, address });
    }

    /// Gaps with no instruction between them are one, with the most telling cause.
    pub fn gap(&mut self, gap: Gap) {
        if gap.cause != GapCause::UncountedLoop {
            self.close_to(0);
            self.tracing = Tracing::Lost;
        }
        if self.gap_at.replace(self.position) != Some(self.position) {
            return self.mark(MarkerKind::Gap(gap));
        }
        for marker in
            self.markers.iter_mut().rev().take_while(|marker| marker.position == self.position).take(8)
        {
            if let MarkerKind::Gap(Gap { cause: cause @ (GapCause::CutShort | GapCause::Overflow), .. }) =
                &mut marker.kind
                && gap.cause != GapCause::CutShort
            {
                *cause = gap.cause.clone();
            }
        }
    }

    /// The path begins or resumes. `after_xbegin` says that the latest instruction began a transaction.
    pub fn enable(&mut self, address: Address, after_xbegin: bool) {
        match std::mem::replace(&mut self.tracing, Tracing::On) {
            Tracing::On => return,
            Tracing::Lost => {
                let now = self.ticks;
                while let Some(event) = self.loose.pop_if(|event| event.time < now) {
                    self.event(event);
                }
            }
            Tracing::Off { expected } if expected.is_none_or(|expected| expected == address) => {}
            Tracing::Off { .. } if self.source.hardware.is_none() && after_xbegin => {
                self.mark(MarkerKind::Transaction(Transaction::Abort))
            }
            Tracing::Off { .. } if self.source.hardware.is_some() && self.is_kept() => {
                self.mark(MarkerKind::Filtered)
            }
            Tracing::Off { .. } => {}
        }
        match self.source.kernel.entry(address) {
            _ if !address.is_kernel() => self.leave_kernel(),
            _ if !self.segments.is_empty() => {}
            Some(Entry::Syscall) => self.enter_syscall(Abi::X86_64, None, Some(address), || None),
            Some(Entry::CompatSyscall) => self.enter_syscall(Abi::I386, None, Some(address), || None),
            Some(_) => self.enter_handler(address),
            None => self.open(Segment::Unknown, None),
        }
    }

    /// Tracing ended at a near branch, as it does at the edge of an address filter.
    pub fn disable(&mut self) {
        self.tracing = Tracing::Off { expected: None };
        self.mark(MarkerKind::Filtered);
    }

    pub fn interrupt(&mut self, from: Address, to: Option<Address>) {
        match to {
            None => self.tracing = Tracing::Off { expected: Some(from) },
            Some(to) if to.is_kernel() => self.enter_handler(to),
            Some(_) => {
                self.leave_kernel();
                self.mark(MarkerKind::Filtered);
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
        match to {
            _ if self.source.hardware.is_none() => {}
            _ if flow == Flow::Syscall => self.enter_syscall(abi, Some(after), to, infer),
            None if flow == Flow::FarReturn => self.leave_kernel(),
            None => {}
            Some(to) if !to.is_kernel() => self.leave_kernel(),
            Some(to) if flow == Flow::FarCall || !after.is_kernel() => self.enter_handler(to),
            // The kernel also uses `iret` to the next instruction, merely to serialise.
            Some(to) if flow == Flow::FarReturn && to != after => {
                let handler = self
                    .segments
                    .iter()
                    .rposition(|(segment, _)| matches!(segment, Segment::Interrupt | Segment::Fault));
                // Only a return to user space ends the outermost segment.
                self.close_to(handler.filter(|depth| *depth > 0).unwrap_or(self.segments.len()));
            }
            Some(_) => {}
        }
    }

    fn enter_syscall(
        &mut self,
        abi: Abi,
        next: Option<Address>,
        to: Option<Address>,
        infer: impl FnOnce() -> Option<u32>,
    ) {
        while let Some(event) = self.loose.pop_stale(self.ticks, next) {
            self.event(event);
        }
        match self.loose.pop_entry(next) {
            Some(event) => self.event(event),
            None => {
                let call = *self.call.insert(Syscall { abi, number: infer() });
                self.mark(MarkerKind::Syscall { call, arguments: None, inferred: true });
            }
        }
        if let Some(call) = self.call.filter(|_| to.is_some_and(Address::is_kernel)) {
            self.open(Segment::Syscall(call), None);
        }
    }

    fn enter_handler(&mut self, address: Address) {
        let is_fault = matches!(self.source.kernel.entry(address), Some(Entry::Fault | Entry::Breakpoint));
        self.open(if is_fault { Segment::Fault } else { Segment::Interrupt }, None);
    }

    fn leave_kernel(&mut self) {
        self.close_to(0);
        self.return_from_syscall();
    }

    fn return_from_syscall(&mut self) {
        while self.call.is_some()
            && let Some(event) = self
                .loose
                .pop_if(|event| matches!(event.kind, EventKind::SyscallResult(_) | EventKind::Name(_)))
        {
            self.event(event);
        }
    }

    /// The address at which the innermost segment ends, if that is the recorder's.
    pub fn recorder_end(&self) -> Option<Address> {
        self.segments.last()?.1
    }

    pub fn is_in_kernel(&self) -> bool {
        !self.segments.is_empty()
    }

    pub fn open(&mut self, segment: Segment, end: Option<Address>) {
        self.close_to(self.segments.len().min(DEEPEST_NESTING));
        self.segments.push((segment, end));
        if self.is_kept() {
            self.context.segments.push(segment);
            self.mark(MarkerKind::SegmentStart(segment));
        }
    }

    pub fn close_innermost(&mut self) {
        self.segments.pop();
        self.context
            .segments
            .pop()
            .into_iter()
            .for_each(|segment| self.mark(MarkerKind::SegmentEnd(segment)));
    }

    fn close_to(&mut self, depth: usize) {
        while self.segments.len() > depth {
            self.close_innermost();
        }
    }

    pub fn end(&mut self) {
        self.close_to(0);
        if self.exited.is_none() && self.source.has_end_events {
            self.gap(Gap { cause: GapCause::CutShort, address: None });
        }
        while let Some(event) = self.loose.0.pop_front() {
            self.event(event);
        }
        self.mark(MarkerKind::ThreadEnd { exited: self.exited == Some(true) });
    }
}
