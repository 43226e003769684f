//! Emptying the rings of one PT event.
//!
//! The AUX area's head moves only when the driver stops the unit: at a context switch, at the watermark, when the
//! area is full, and when we disable the event. Each stop also writes a `PERF_RECORD_AUX` into the data ring, in order
//! with the sideband. A drain reads those records into the [`StreamTimeline`], and then takes the packets up
//! to the last stop.
//!
//! When the area is full, the driver stops tracing and does not start again by itself. A drain that finds this marks a
//! gap, and disables and enables the event. Since the record that says so can itself be lost, a drain also judges by
//! the amount that it took. It errs toward a needless gap, never toward an unmarked loss.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ptrec_raw::perf::{PerfRecord, Sample, SampleId};
use ptrec_raw::{EventKind, GapCause, SpaceId, StreamOffset, Ticks, Tid};

use super::event::PtEvent;
use super::sideband::{MappingChange, MissedMappings, Rename, Sideband};
use super::timeline::StreamTimeline;
use super::writer::StreamBatch;
use crate::linux::tsc;
use crate::output::StreamOutput;
use crate::perf::clock::{Nanos, PerfClock};
use crate::perf::events::records;

/// The thread id of a whole CPU's stream.
const NO_THREAD: Tid = Tid(-1);

/// A batch goes to the writer once it has this many bytes. Larger ones compress better, and hold more memory.
const BATCH_BYTES: usize = 512 << 10;
/// It also goes after this long, which bounds what a quiet thread loses if ptrec is killed.
const BATCH_AGE: Duration = Duration::from_secs(1);

/// The stream of one thread or CPU, with the event that feeds it.
pub struct PtStream {
    /// The thread's id now. A thread that execs takes its leader's.
    pub tid: Tid,
    /// The id with which the stream began, by which the recording knows the thread.
    pub first_tid: Tid,
    /// The address space that the thread's mappings belong to. While it is `None` they are ignored, as during an exec,
    /// after which all the new program's mappings are read at once.
    pub space: Option<SpaceId>,
    pub event: PtEvent,
    pub timeline: StreamTimeline,
    output: Arc<Mutex<StreamOutput>>,
    /// The packets of the next batch.
    packets: Vec<u8>,
    last_batch: Instant,
    last_drain: Nanos,
}

impl PtStream {
    pub fn of_thread(tid: Tid, space: SpaceId, event: PtEvent, output: StreamOutput, now: Nanos) -> Self {
        Self { tid, first_tid: tid, space: Some(space), ..Self::of_cpu(event, output, now) }
    }

    pub fn of_cpu(event: PtEvent, output: StreamOutput, now: Nanos) -> Self {
        Self {
            tid: NO_THREAD,
            first_tid: NO_THREAD,
            space: None,
            event,
            timeline: StreamTimeline::default(),
            output: Arc::new(Mutex::new(output)),
            packets: Vec::new(),
            last_batch: Instant::now(),
            last_drain: now,
        }
    }

    /// Empties the rings, and gets tracing going again if it had stopped for want of room.
    pub fn drain(&mut self, clock: &PerfClock, now: Nanos, sideband: &mut Sideband) {
        sideband.status.drains += 1;
        let aux_may_be_full = self.empty_rings(clock, sideband);
        if aux_may_be_full {
            // The kernel disables the event late or never, and until then ignores a request to enable it.
            let disabled = self.event.counter.disable();
            self.empty_rings(clock, sideband);
            self.timeline.gap(tsc::now(), GapCause::BufferFull);
            let enabled = self.event.counter.enable();
            if let Err(error) = disabled.and(enabled) {
                sideband.status.ioctl_failure.get_or_insert(error);
            }
            sideband.status.truncations += 1;
        }
        self.last_drain = now;
    }

    /// Stops the unit. Only that makes the driver give up the latest packets, so a failure is a gap.
    pub fn stop(&mut self, sideband: &mut Sideband) {
        if let Err(error) = self.event.counter.disable() {
            let cause = GapCause::Unsupported(format!("tracing could not be stopped: {error}"));
            self.timeline.gap(tsc::now(), cause);
            sideband.status.ioctl_failure.get_or_insert(error);
        }
    }

    /// Returns whether the AUX area may have filled up.
    fn empty_rings(&mut self, clock: &PerfClock, sideband: &mut Sideband) -> bool {
        // The head is read first, so that the records up to it are sure to be among those that we take next.
        let mut head = self.event.aux.head();
        let taken = self.event.aux.data.take();
        let mut is_truncated = false;
        for (id, record) in records::split(&taken.bytes).filter_map(records::parse) {
            is_truncated |= matches!(record, PerfRecord::Aux { flags, .. } if flags.truncated);
            sideband.status.records += 1;
            self.handle(id, record, clock.ticks(Nanos(id.time)), sideband);
        }
        if taken.was_full {
            // The unit may have stopped again while there was no room for the record of it.
            head = self.event.aux.head();
            if let Some(space) = self.space {
                sideband.missed_mappings.push(MissedMappings {
                    since: self.last_drain,
                    space,
                    tid: self.tid,
                });
            }
        }
        self.timeline.advance_to(head);
        let aux_bytes = self.event.aux.take_until(self.timeline.offset(), &mut self.packets);
        sideband.status.aux_bytes += aux_bytes;

        // No record tells of a truncation if that record was lost, or if the area had no room at all when the thread
        // got a CPU. The kernel always leaves one byte of it free.
        let size = self.event.aux.size();
        let suspect_from = if taken.was_full { size / 2 } else { size - 1 };
        is_truncated || aux_bytes >= suspect_from
    }

    fn handle(&mut self, id: SampleId, record: PerfRecord, time: Ticks, sideband: &mut Sideband) {
        match record {
            PerfRecord::Lost => {
                sideband.status.record_losses += 1;
                self.timeline.events_lost(time);
            }
            PerfRecord::Comm { pid, tid, name, is_exec } => {
                if is_exec {
                    self.space = None;
                    self.timeline.exec_began();
                }
                // In an exec the record already has the leader's id, which `self.tid` gets only later.
                let is_own = is_exec || tid == self.tid;
                let tid = if is_own { self.first_tid } else { tid };
                sideband.renames.push(Rename { id, pid, tid, is_own, name: name.to_vec() });
            }
            PerfRecord::Fork { tid, .. } => sideband.children.push(tid),
            PerfRecord::ItraceStart { pid, tid } if self.tid == NO_THREAD => {
                sideband.itrace_starts.push(SampleId { pid, tid, ..id });
            }
            PerfRecord::Mmap(mmap) => {
                if let Some(space) = self.space {
                    let region = records::region(&mmap);
                    sideband.mappings.push(MappingChange {
                        time: Nanos(id.time),
                        space,
                        tid: self.tid,
                        region,
                    });
                }
            }
            PerfRecord::Aux { end, flags } => {
                sideband.status.vmx_was_on |= flags.partial;
                self.timeline.unit_stopped(time, StreamOffset(end), flags);
            }
            PerfRecord::SwitchIn => self.timeline.anchored(time, EventKind::SwitchIn { cpu: id.cpu }),
            PerfRecord::SwitchOut { preempted } => self.timeline.switch_out(time, preempted),
            PerfRecord::Sample(sample) => self.handle_syscall(&sample, time, sideband),
            _ => {}
        }
    }

    fn handle_syscall(&mut self, sample: &Sample, time: Ticks, sideband: &mut Sideband) {
        match self.event.syscalls.and_then(|syscalls| syscalls.read(sample)) {
            Some(call) => {
                sideband.kernel_may_have_new_code |= call.may_have_changed_kernel_code();
                self.timeline.syscall(time, &call);
            }
            None => {
                sideband.status.saw_unexpected_sample = true;
                self.timeline.events_lost(time);
            }
        }
    }

    /// Whether enough has been drained, or long enough ago, to hand it to the writer.
    pub fn batch_is_due(&self) -> bool {
        let bytes = self.packets.len() + size_of_val(self.timeline.events());
        bytes >= BATCH_BYTES || bytes > 0 && self.last_batch.elapsed() >= BATCH_AGE
    }

    pub fn take_batch(&mut self) -> StreamBatch {
        self.last_batch = Instant::now();
        StreamBatch {
            stream: Arc::clone(&self.output),
            packets: std::mem::take(&mut self.packets),
            events: self.timeline.take_events(),
        }
    }
}
