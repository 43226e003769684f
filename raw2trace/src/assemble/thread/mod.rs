//! What carries over from one piece of a thread to the next, and the markers that follow from it.

mod kernel;
mod recorder;

use ptrec_raw::{Address, Event, EventKind, Ticks};
use ptrec_trace::{
    Abi, Context, Gap, GapCause, MachineId, Marker, MarkerKind, Segment, Syscall, Transaction,
};
use rustc_hash::FxHashMap;

use self::kernel::Side;
use super::syscalls::LooseEvents;
use crate::decode::{NoteKind, Path};
use crate::memory::Entry;
use crate::source::{Source, TaskId};

/// A thread may have any number of events after its last instruction. A chunk takes this many.
const EVENTS_IN_CHUNK: usize = 1 << 15;

/// How tracing last stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Tracing {
    On,
    /// Resuming anywhere but here needs a reason.
    Off {
        expected: Option<Address>,
    },
    /// It goes on in another machine.
    Crossing,
    Lost,
    /// On request. What happened meanwhile is not wanted.
    Skipped,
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
    /// Events that only time places, and that have not been reached.
    timed: &'s [Event],
    side: Side,
    suspended: FxHashMap<MachineId, Side>,
    ticks: Ticks,
    tracing: Tracing,
    pub has_ended: bool,
    /// The position of the latest gap.
    gap_at: Option<u64>,
    /// Whether it exited, once an event has said how it ended.
    exited: Option<bool>,
}

impl<'s> ThreadState<'s> {
    /// Begins a thread, whose first path this is.
    pub fn new(source: &'s Source, task: TaskId, path: &Path) -> Self {
        let task = &source.tasks[task.0];
        let context = Context::new(task.name.clone());
        let (position, markers, side, suspended, ticks, gap_at, exited, has_ended) = Default::default();
        let (loose, timed) = (LooseEvents(task.loose.iter().cloned().collect()), task.timed.as_slice());
        let tracing = if source.is_scheduled { Tracing::Skipped } else { Tracing::Off { expected: None } };
        let mut thread = Self {
            source,
            context,
            position,
            markers,
            loose,
            timed,
            side,
            suspended,
            ticks,
            tracing,
            has_ended,
            gap_at,
            exited,
        };
        let times = path.notes.iter().filter_map(|note| match &note.kind {
            NoteKind::Time(ticks) => Some(*ticks),
            NoteKind::Event(event) => Some(event.time),
            _ => None,
        });
        let firsts =
            times.filter(|time| *time > Ticks(0)).take(1).chain(timed.first().map(|event| event.time));
        thread.context.time = source.clock.time(firsts.min().unwrap_or(source.clock.start()));
        thread.mark(MarkerKind::ThreadStart);
        thread
    }

    /// Whether the instructions that come now belong in the trace.
    pub fn is_kept(&self) -> bool {
        let Some(hardware) = &self.source.hardware else { return true };
        match self.side.segments.first().map(|outermost| outermost.segment) {
            None => hardware.user,
            Some(_) if hardware.only_syscalls.is_empty() => true,
            Some(Segment::Syscall(Syscall { abi: Abi::X86_64, number: Some(number) })) => {
                hardware.only_syscalls.contains(&number)
            }
            Some(_) => false,
        }
    }

    pub fn mark(&mut self, kind: MarkerKind) {
        self.markers.push(Marker { position: self.position, time: self.context.time, kind });
    }

    fn set_time(&mut self, ticks: Ticks) {
        while let Some(event) = self.timed.first().filter(|event| event.time <= ticks) {
            self.timed = &self.timed[1..];
            self.context.time = self.context.time.max(self.source.clock.time(event.time));
            match event.kind {
                EventKind::EventsLost => {
                    self.mark(MarkerKind::Gap(Gap { cause: GapCause::RecordsLost, address: None }))
                }
                _ => self.apply(event.clone()),
            }
        }
        if ticks > Ticks(0) {
            self.context.time = self.context.time.max(self.source.clock.time(ticks));
        }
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
        if matches!(event.kind, EventKind::Generation { .. } | EventKind::Loop { .. } | EventKind::EventsLost)
        {
            return self.pass_time(event.time);
        }
        self.set_time(event.time);
        self.apply(event);
    }

    /// An event of a syscall whose instruction is not in the trace.
    fn stale_event(&mut self, event: Event) {
        let is_syscall = matches!(event.kind, EventKind::Syscall { .. } | EventKind::SyscallResult(_));
        let is_wanted =
            self.tracing == Tracing::Lost || (self.source.has_signal_events() && !self.source.is_filtered);
        if !is_syscall || (is_wanted && self.tracing != Tracing::Skipped) {
            self.event(event);
        }
    }

    fn apply(&mut self, event: Event) {
        if matches!(event.kind, EventKind::Signal { .. } | EventKind::Exec { .. } | EventKind::Syscall { .. })
            && let Tracing::Off { expected } = &mut self.tracing
        {
            *expected = None;
        }
        match event.kind {
            EventKind::Syscall { abi, number, arguments, .. } => {
                let call = *self.side.call.insert(Syscall { abi, number: Some(number) });
                self.mark(MarkerKind::Syscall { call, arguments: Some(arguments), inferred: false });
            }
            EventKind::SyscallResult(value) => {
                self.side
                    .call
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
            EventKind::Exec { path } => {
                self.side.resumption = None;
                self.mark(MarkerKind::Exec { path });
            }
            EventKind::Filtered => {
                self.close_to(0);
                (self.side.call, self.tracing) = (None, Tracing::Skipped);
                self.skip();
            }
            EventKind::Snapshot(number) => self.mark(MarkerKind::Snapshot(number)),
            EventKind::Tracepoint(hit) => {
                // Without packets, nothing else says where the thread is.
                if self.source.streams.is_empty() && self.context.cpu.replace(hit.cpu) != Some(hit.cpu) {
                    self.mark(MarkerKind::Cpu(hit.cpu));
                }
                self.mark(MarkerKind::Tracepoint(hit));
            }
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
            EventKind::Generation { .. } | EventKind::Loop { .. } | EventKind::EventsLost => {}
        }
    }

    /// Where no segment shows a syscall's end, its result comes before the signal that follows it.
    fn return_without_kernel(&mut self, now: Ticks) {
        if self.side.segments.is_empty() && self.loose.0.front().is_some_and(|event| event.time <= now) {
            self.return_from_syscall();
        }
    }

    fn recorded_gap(&mut self, cause: ptrec_raw::GapCause, address: Option<Address>) {
        use ptrec_raw::GapCause as Recorded;
        let cause = match cause {
            Recorded::Unsupported(reason) => GapCause::Unsupported(reason),
            Recorded::Killed => GapCause::Killed,
            Recorded::SizeLimit => GapCause::SizeLimit,
            Recorded::CutShort => GapCause::CutShort,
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
            (self.side.resumption, self.tracing) = (None, Tracing::Lost);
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
        if matches!(self.tracing, Tracing::Lost | Tracing::Skipped) && self.is_in_host() {
            let now = self.ticks;
            while let Some(event) = self.loose.pop_if(|event| event.time < now) {
                self.stale_event(event);
            }
        }
        let before = std::mem::replace(&mut self.tracing, Tracing::On);
        match before {
            Tracing::On => return,
            Tracing::Lost | Tracing::Skipped | Tracing::Crossing => {}
            Tracing::Off { expected } if expected.is_none_or(|expected| expected == address) => {}
            Tracing::Off { .. } if self.source.hardware.is_none() && after_xbegin => {
                self.mark(MarkerKind::Transaction(Transaction::Abort))
            }
            Tracing::Off { .. }
                if !address.is_kernel()
                    && !self.source.has_signal_events()
                    && self.side.resumption.is_some() => {}
            Tracing::Off { .. } if self.source.hardware.is_some() && self.is_kept() => self.skip(),
            Tracing::Off { .. } => {}
        }
        match self.entry(address) {
            _ if !address.is_kernel() => self.resume_user_code(address),
            // A VM entry may deliver an interrupt.
            Some(Entry::Interrupt | Entry::Fault) if before == Tracing::Crossing => {
                self.enter_handler(address)
            }
            _ if !self.side.segments.is_empty() => {}
            Some(Entry::Syscall) => self.enter_syscall(Abi::X86_64, None, Some(address), || None),
            Some(Entry::CompatSyscall) => self.enter_syscall(Abi::I386, None, Some(address), || None),
            Some(_) => self.enter_handler(address),
            None => self.open(Segment::Unknown),
        }
    }

    /// Tracing ended at a near branch, as it does at the edge of an address filter.
    pub fn disable(&mut self) {
        self.tracing = Tracing::Off { expected: None };
        self.skip();
    }

    fn skip(&mut self) {
        self.side.resumption = None;
        self.mark(MarkerKind::Filtered);
    }

    /// Adds some of what follows the last instruction, and the thread's end once nothing is left.
    pub fn end_some(&mut self) {
        self.close_to(0);
        let is_end = |event: &Event| matches!(event.kind, EventKind::Exit | EventKind::Detach);
        if !self.loose.0.back().is_some_and(is_end) && self.exited.is_none() && self.source.has_end_events {
            self.gap(Gap { cause: GapCause::CutShort, address: None });
        }
        if self.exited == Some(false) {
            self.timed = &[];
        }
        if let Some(last) = self.timed.get(EVENTS_IN_CHUNK) {
            return self.set_time(last.time);
        }
        while let Some(event) = self.loose.0.pop_front() {
            match event.kind {
                // Where no supervisor saw the end, its time is unknown.
                EventKind::Exit | EventKind::Detach => self.exited = Some(event.kind == EventKind::Exit),
                _ => self.stale_event(event),
            }
        }
        self.set_time(self.timed.last().map_or(Ticks(0), |event| event.time));
        self.mark(MarkerKind::ThreadEnd { exited: self.exited == Some(true) });
        self.has_ended = true;
    }
}
