//! One recorded thread's events and rings, and emptying them.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use perf_event::Counter;
use ptrec_raw::perf::Stamp;
use ptrec_raw::{EventKind, GapCause, Pid, SpaceId, Tid};

use super::budget::RingSizes;
use super::clock::{Clock, Nanos};
use super::events::Subject;
use super::obstacle::Obstacle;
use super::timeline::Timeline;
use super::writer::Slice;
use super::{Body, PacketRing, RecordRing, SyscallTracepoints, Tracing, open_sideband, record};
use crate::linux::Region;
use crate::machine;
use crate::output::StreamOutput;

const NO_THREAD: Tid = Tid(-1);
pub const ODD_SAMPLES: &str = "this kernel's syscall tracepoints differ from their formats, \
    so syscalls lack their arguments and results";
const SLICE_BYTES: usize = 512 << 10;
const SLICE_AGE: Duration = Duration::from_secs(1);

/// A thread's perf events.
pub struct Events {
    pub pt: Counter,
    ring: PacketRing,
    sideband: Vec<Counter>,
    /// How to read the samples in the ring, if it gets any.
    syscalls: Option<SyscallTracepoints>,
    pub sizes: RingSizes,
}

impl Events {
    /// Prepares to trace a thread, with smaller rings if these do not fit. `pt` is left to be enabled.
    pub fn open(
        tid: Tid,
        tracing: &Tracing,
        syscalls: Option<SyscallTracepoints>,
        sizes: RingSizes,
    ) -> Result<Self, Obstacle> {
        let level = if tracing.kernel || syscalls.is_some() { 1 } else { 2 };
        let refused = |error| Obstacle::from_open(&error, level);
        let mut events = Self::open_unit(tid.into(), tracing, sizes, level)?;
        events.sideband.push(open_sideband(tid, Some(&events.pt)).map_err(refused)?);
        if let Some(syscalls) = syscalls {
            events.sideband.extend(syscalls.open(tid, Some(&events.pt)).map_err(refused)?);
        }
        Ok(Self { syscalls, ..events })
    }

    /// The PT event alone. `level` is the highest `perf_event_paranoid` that lets ordinary users have it.
    pub fn open_unit(
        subject: Subject,
        tracing: &Tracing,
        sizes: RingSizes,
        level: i32,
    ) -> Result<Self, Obstacle> {
        let pt = tracing.open(subject, sizes.packets).map_err(|error| Obstacle::from_open(&error, level))?;
        let ring = RecordRing::map(&pt, sizes.records)
            .and_then(|records| PacketRing::map(&pt, records, sizes.packets));
        let ring = match (ring, sizes.halved()) {
            (Ok(ring), _) => ring,
            (Err(error), None) => return Err(Obstacle::from_map(&error)),
            (Err(_), Some(smaller)) => {
                // A thread can have only one PT event.
                drop(pt);
                return Self::open_unit(subject, tracing, smaller, level);
            }
        };
        Ok(Self { pt, ring, sideband: Vec::new(), syscalls: None, sizes })
    }

    /// Runs the unit for a moment, and gives the records that the driver wrote about it.
    pub fn run_briefly(&mut self) -> io::Result<Vec<u8>> {
        self.pt.enable()?;
        self.pt.disable()?;
        Ok(self.ring.records.take().0)
    }
}

/// What threads' records say beyond their own streams.
#[derive(Default)]
pub struct Findings {
    pub mappings: Vec<Mapping>,
    /// Address spaces whose mappings may have been missed.
    pub unsure_spaces: Vec<(SpaceId, Tid, Nanos)>,
    pub children: Vec<Tid>,
    pub renames: Vec<Rename>,
    /// Who had a CPU when tracing began on it.
    pub first_threads: Vec<Stamp>,
    pub kernel_may_have_new_code: bool,
    pub ring_was_full: bool,
    pub lost_records: bool,
    pub vmx_was_on: bool,
    /// Whether a syscall's sample was not as its tracepoint's format says.
    pub saw_odd_sample: bool,
    /// The first error from stopping or restarting a unit. Its stream has a gap there.
    pub unit_failure: Option<io::Error>,
}

impl Findings {
    /// Warnings about what the kernel did not do as it should.
    pub fn failures(&self) -> impl Iterator<Item = String> {
        let unit = self.unit_failure.as_ref().map(|error| {
            format!("tracing could not be stopped or started again, so the trace has gaps: {error}")
        });
        self.saw_odd_sample.then(|| ODD_SAMPLES.to_owned()).into_iter().chain(unit)
    }
}

/// A thread got a new name. The kernel reports that to the thread that set it, which may be another.
pub struct Rename {
    pub stamp: Stamp,
    pub pid: Pid,
    /// The id with which the renamed thread's stream began, if `is_own`, and otherwise its present id.
    pub tid: Tid,
    pub is_own: bool,
    pub name: Vec<u8>,
}

pub struct Mapping {
    pub time: Nanos,
    pub space: SpaceId,
    pub tid: Tid,
    pub region: Region,
}

pub struct Source {
    pub tid: Tid,
    /// The id with which its stream began. A thread that execs takes its leader's.
    pub first_tid: Tid,
    /// `None` during an exec: the new program's mappings are read when it is done.
    pub space: Option<SpaceId>,
    pub events: Events,
    pub timeline: Timeline,
    output: Arc<Mutex<StreamOutput>>,
    packets: Vec<u8>,
    last_slice: Instant,
    last_drain: Nanos,
}

impl Source {
    pub fn new(tid: Tid, space: SpaceId, events: Events, output: StreamOutput, now: Nanos) -> Self {
        let (timeline, output) = (Timeline::default(), Arc::new(Mutex::new(output)));
        let (packets, last_slice) = (Vec::new(), Instant::now());
        Self {
            tid,
            first_tid: tid,
            space: Some(space),
            events,
            timeline,
            output,
            packets,
            last_slice,
            last_drain: now,
        }
    }

    /// The source of a whole CPU's packets, which belong to no one thread.
    pub fn of_cpu(events: Events, output: StreamOutput, now: Nanos) -> Self {
        Self { space: None, ..Self::new(NO_THREAD, SpaceId::KERNEL, events, output, now) }
    }

    /// Empties the rings, and gets tracing going again if it had stopped for want of room.
    pub fn drain(&mut self, clock: &Clock, now: Nanos, findings: &mut Findings) {
        if self.take(clock, findings) {
            // The kernel disables the event late or never, and until then ignores a request to enable it.
            let disabled = self.events.pt.disable();
            self.take(clock, findings);
            self.timeline.gap(machine::now(), GapCause::BufferFull);
            if let Err(error) = disabled.and(self.events.pt.enable()) {
                findings.unit_failure.get_or_insert(error);
            }
            findings.ring_was_full = true;
        }
        self.last_drain = now;
    }

    /// Stops the unit. Only that makes the driver give up the latest packets, so a failure is a gap.
    pub fn stop(&mut self, findings: &mut Findings) {
        if let Err(error) = self.events.pt.disable() {
            let cause = GapCause::Unsupported(format!("tracing could not be stopped: {error}"));
            self.timeline.gap(machine::now(), cause);
            findings.unit_failure.get_or_insert(error);
        }
    }

    /// Returns whether the packet ring may have filled up.
    fn take(&mut self, clock: &Clock, findings: &mut Findings) -> bool {
        // The head comes first: the records that describe it are then in their ring.
        let head = self.events.ring.head();
        let (records, may_have_lost) = self.events.ring.records.take();
        let mut truncated = false;
        for (stamp, body) in record::framed(&records).filter_map(record::parse) {
            truncated |= matches!(body, Body::Aux { flags, .. } if flags.truncated);
            self.interpret(stamp, body, clock, findings);
        }
        let ring = &self.events.ring;
        let head = if may_have_lost { ring.head() } else { head };
        self.timeline.reach(head);
        let taken = self.timeline.position() - ring.tail();
        ring.take_until(self.timeline.position(), &mut self.packets);
        if may_have_lost {
            findings.unsure_spaces.extend(self.space.map(|space| (space, self.tid, self.last_drain)));
        }
        // No record says so if it was lost, or if the ring had no room at all when the thread got a CPU.
        truncated || taken >= if may_have_lost { ring.size() / 2 } else { ring.size() - 1 }
    }

    fn interpret(&mut self, stamp: Stamp, body: Body, clock: &Clock, findings: &mut Findings) {
        let (timeline, time) = (&mut self.timeline, clock.ticks(Nanos(stamp.time)));
        match body {
            Body::Lost => {
                findings.lost_records = true;
                timeline.events_lost(time);
            }
            Body::Comm { pid, tid, name, is_exec } => {
                if is_exec {
                    (self.space, timeline.in_exec) = (None, true);
                }
                let is_own = is_exec || tid == self.tid;
                let tid = if is_own { self.first_tid } else { tid };
                findings.renames.push(Rename { stamp, pid, tid, is_own, name: name.to_vec() });
            }
            Body::Fork { tid, .. } => findings.children.push(tid),
            Body::ItraceStart { pid, tid } if self.tid == NO_THREAD => {
                findings.first_threads.push(Stamp { pid, tid, ..stamp })
            }
            Body::Mmap(mapping) => {
                findings.mappings.extend(self.space.map(|space| Mapping {
                    time: Nanos(stamp.time),
                    space,
                    tid: self.tid,
                    region: record::region(&mapping),
                }));
            }
            Body::Aux { end, flags } => {
                findings.vmx_was_on |= flags.partial;
                timeline.unit_stopped(time, end, flags);
            }
            Body::SwitchIn => timeline.anchored(time, EventKind::SwitchIn { cpu: stamp.cpu }),
            Body::SwitchOut { preempted } => timeline.switch_out(time, preempted),
            Body::Sample(sample) => match self.events.syscalls.and_then(|syscalls| syscalls.read(&sample)) {
                Some((call, None)) => timeline.syscall_entry(time, call),
                Some((call, Some(result))) => {
                    findings.kernel_may_have_new_code |= call.may_have_changed_kernel_code(result);
                    timeline.syscall_exit(time, call, result);
                }
                None => {
                    findings.saw_odd_sample = true;
                    timeline.events_lost(time);
                }
            },
            _ => {}
        }
    }

    pub fn slice_is_due(&self) -> bool {
        let bytes = self.packets.len() + std::mem::size_of_val(self.timeline.events.as_slice());
        bytes >= SLICE_BYTES || bytes > 0 && self.last_slice.elapsed() >= SLICE_AGE
    }

    pub fn take_slice(&mut self) -> Slice {
        self.last_slice = Instant::now();
        let (packets, events) =
            (std::mem::take(&mut self.packets), std::mem::take(&mut self.timeline.events));
        Slice { stream: Arc::clone(&self.output), packets, events }
    }
}
