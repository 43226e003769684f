//! One recorded thread's events and rings, and emptying them.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use perf_event::Counter;
use ptrec_raw::perf::Stamp;
use ptrec_raw::{EventKind, GapCause, SpaceId, Tid};

use super::budget::RingSizes;
use super::clock::{Clock, Nanos};
use super::obstacle::Obstacle;
use super::perf::events::Subject;
use super::perf::{
    Body, PacketRing, RecordRing, SyscallSample, SyscallTracepoints, Tracing, open_sideband, record,
};
use super::timeline::Timeline;
use super::writer::Slice;
use crate::linux::Region;
use crate::machine;
use crate::output::StreamOutput;

const NO_THREAD: Tid = Tid(-1);
const SLICE_BYTES: usize = 512 << 10;
const SLICE_AGE: Duration = Duration::from_secs(1);

/// A thread's perf events.
pub struct Events {
    pub pt: Counter,
    ring: PacketRing,
    sideband: Vec<Counter>,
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
        Ok(events)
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
        Ok(Self { pt, ring, sideband: Vec::new(), sizes })
    }
}

/// What threads' records say beyond their own streams.
#[derive(Default)]
pub struct Findings {
    pub mappings: Vec<Mapping>,
    /// Address spaces whose mappings may have been missed.
    pub unsure_spaces: Vec<(SpaceId, Tid, Nanos)>,
    pub children: Vec<Tid>,
    /// Who had a CPU when tracing began on it.
    pub first_threads: Vec<Stamp>,
    pub kernel_may_have_new_code: bool,
    pub ring_was_full: bool,
    pub lost_records: bool,
    pub vmx_was_on: bool,
}

pub struct Mapping {
    pub time: Nanos,
    pub space: SpaceId,
    pub tid: Tid,
    pub region: Region,
}

pub struct Source {
    pub tid: Tid,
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
        Self { tid, space: Some(space), events, timeline, output, packets, last_slice, last_drain: now }
    }

    /// The source of a whole CPU's packets, which belong to no one thread.
    pub fn of_cpu(events: Events, output: StreamOutput, now: Nanos) -> Self {
        Self { space: None, ..Self::new(NO_THREAD, SpaceId::KERNEL, events, output, now) }
    }

    /// Empties the rings, and gets tracing going again if it had stopped for want of room.
    pub fn drain(&mut self, clock: &Clock, now: Nanos, findings: &mut Findings) {
        if self.take(clock, findings) {
            // The kernel disables the event late or never, and until then ignores a request to enable it.
            self.events.pt.disable().ok();
            self.take(clock, findings);
            self.timeline.gap(machine::now(), GapCause::BufferFull);
            self.events.pt.enable().ok();
            findings.ring_was_full = true;
        }
        self.last_drain = now;
    }

    /// Returns whether the packet ring may have filled up.
    fn take(&mut self, clock: &Clock, findings: &mut Findings) -> bool {
        // The head comes first: the records that describe it are then in their ring.
        let head = self.events.ring.head();
        let (records, may_have_lost) = self.events.ring.records.take();
        let mut truncated = false;
        for (stamp, body) in record::framed(&records).filter_map(record::parse) {
            truncated |= matches!(body, Body::Packets { flags, .. } if flags.truncated);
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
            Body::Name { is_exec: true, .. } => (self.space, timeline.in_exec) = (None, true),
            Body::Name { tid, name, .. } if tid == self.tid => {
                timeline.floating(time, EventKind::Name(name.to_vec()))
            }
            Body::Fork { tid, .. } => findings.children.push(tid),
            Body::TraceStart { pid, tid } if self.tid == NO_THREAD => {
                findings.first_threads.push(Stamp { pid, tid, ..stamp })
            }
            Body::Mapping(mapping) => {
                findings.mappings.extend(self.space.map(|space| Mapping {
                    time: Nanos(stamp.time),
                    space,
                    tid: self.tid,
                    region: record::region(&mapping),
                }));
            }
            Body::Packets { end, flags } => {
                findings.vmx_was_on |= flags.partial;
                timeline.unit_stopped(time, end, flags);
            }
            Body::SwitchIn => timeline.anchored(time, EventKind::SwitchIn { cpu: stamp.cpu }),
            Body::SwitchOut { preempted } => timeline.switch_out(time, preempted),
            Body::Sample(sample) => match SyscallSample::of(&sample) {
                Some((call, None)) => timeline.syscall_entry(time, call),
                Some((call, Some(result))) => {
                    findings.kernel_may_have_new_code |= result >= 0 && call.may_load_kernel_code();
                    timeline.syscall_exit(time, call, result);
                }
                None => {}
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
