//! Empties all threads' rings in rounds, and passes what they held to the copier.
//!
//! A round reads the clock, and then visits every ring. Each ring is in order, but the threads of a process change one
//! address space from different rings, so their records must be merged by time. Only what happened before the round
//! began is sure to have been seen in all rings. That much is sorted and passed on, and the rest waits for the next
//! round. perf's `PERF_RECORD_FINISHED_ROUND` serves the same purpose.
//!
//! The [`Drainer`] is behind a lock. Its own thread runs most rounds, and the supervisor runs one, or drains one thread,
//! wherever an event must follow all that the thread has done so far.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use ptrec_raw::{EventKind, Record, TaskEvent, TaskEventKind, Tid};
use rustc_hash::{FxHashMap, FxHashSet};

use super::copier::{CodeChanges, CopierRequest};
use crate::linux::tsc;
use crate::output::Output;
use crate::perf::access::TextPokeRing;
use crate::perf::code::KernelCodeEvent;
use crate::perf::events::records;
use crate::perf::{
    Backlog, Nanos, PerfClock, PtStream, Rename, RingSizes, Sideband, StreamBatch, is_hung_up,
};

/// How long the kernel's part of an exit is followed. It can block, and ptrec cannot end before it has let go.
const LONGEST_EXIT: Duration = Duration::from_secs(5);

/// A thread that has left user space for good, with the kernel still at work on its exit.
struct ExitingThread {
    stream: PtStream,
    since: Instant,
}

impl ExitingThread {
    fn is_over(&self) -> bool {
        is_hung_up(&self.stream.event.counter) || self.since.elapsed() > LONGEST_EXIT
    }
}

pub struct Drainer {
    pub clock: PerfClock,
    pub streams: FxHashMap<Tid, PtStream>,
    exiting: Vec<ExitingThread>,
    /// One for each CPU, when kernel code is traced.
    text_poke_rings: Vec<TextPokeRing>,
    pub sideband: Sideband,
    /// Children that the kernel has reported and ptrace has not.
    pub unfollowed_children: FxHashSet<Tid>,
    kernel_events: Vec<(Nanos, KernelCodeEvent)>,
    copier: Sender<CopierRequest>,
    pub backlog: Backlog,
    output: Arc<Output>,
}

impl Drainer {
    pub fn new(
        clock: PerfClock,
        text_poke_rings: Vec<TextPokeRing>,
        copier: Sender<CopierRequest>,
        backlog: Backlog,
        output: Arc<Output>,
    ) -> Self {
        Self {
            clock,
            streams: FxHashMap::default(),
            exiting: Vec::new(),
            text_poke_rings,
            sideband: Sideband::default(),
            unfollowed_children: FxHashSet::default(),
            kernel_events: Vec::new(),
            copier,
            backlog,
            output,
        }
    }

    pub fn send(&self, request: CopierRequest) {
        self.copier.send(request).expect("the copier outlives the drainer");
    }

    /// The sizes of all threads' rings.
    pub fn live_rings(&self) -> Vec<RingSizes> {
        let all = self.streams.values().chain(self.exiting.iter().map(|thread| &thread.stream));
        all.map(|stream| stream.event.sizes).collect()
    }

    /// Brings one thread's stream up to date, and gives it.
    pub fn drain(&mut self, tid: Tid) -> Option<&mut PtStream> {
        let now = self.clock.advance();
        self.streams.get_mut(&tid)?.drain(&self.clock, now, &mut self.sideband);
        self.unfollowed_children.extend(self.sideband.children.drain(..));
        self.record_renames();
        self.streams.get_mut(&tid)
    }

    /// Keeps a stream open until the kernel has finished its thread's exit.
    pub fn follow_exit(&mut self, stream: PtStream) {
        self.exiting.push(ExitingThread { stream, since: Instant::now() });
    }

    pub fn follows_an_exit(&self) -> bool {
        !self.exiting.is_empty()
    }

    /// Ends a stream with this event.
    pub fn close(&mut self, mut stream: PtStream, last: EventKind) {
        stream.stop(&mut self.sideband);
        let now = self.clock.advance();
        stream.drain(&self.clock, now, &mut self.sideband);
        self.record_renames();
        stream.timeline.anchored(tsc::now(), last);
        self.write(stream.take_batch());
    }

    pub fn round(&mut self) {
        let exited: Vec<_> = self.exiting.extract_if(.., |thread| thread.is_over()).collect();
        let began = self.clock.advance();
        let mut batches = Vec::new();
        for stream in
            self.streams.values_mut().chain(self.exiting.iter_mut().map(|thread| &mut thread.stream))
        {
            stream.drain(&self.clock, began, &mut self.sideband);
            if stream.batch_is_due() {
                batches.push(stream.take_batch());
            }
        }
        self.unfollowed_children.extend(self.sideband.children.drain(..));
        self.record_renames();
        self.collect_kernel_events(began);

        let changes = self.take_changes_before(began);
        self.send(CopierRequest::Round(changes));
        for batch in batches {
            self.write(batch);
        }
        for thread in exited {
            self.close(thread.stream, EventKind::Exit);
        }
    }

    /// Has the module area searched once more, and passes on all that is left.
    pub fn last_rounds(&mut self) {
        self.sideband.kernel_may_have_new_code = true;
        self.round();
        // A round holds back a loss of patches that it finds, so it takes another to pass that on.
        self.round();
    }

    fn write(&self, batch: StreamBatch) {
        self.backlog.add(batch.bytes());
        self.send(CopierRequest::Write(batch));
    }

    /// New names go into the log, and the converter places them by time. A thread's own stream cannot take one that
    /// another thread set, because it may have moved past that time before the other's ring is read.
    fn record_renames(&mut self) {
        for Rename { id, pid, tid, is_own, name } in self.sideband.renames.drain(..) {
            let other = self.streams.get(&tid).filter(|_| !is_own);
            self.output.record(Record::Task(TaskEvent {
                time: self.clock.ticks(Nanos(id.time)),
                cpu: id.cpu,
                pid,
                tid: other.map_or(tid, |stream| stream.first_tid),
                kind: TaskEventKind::Thread(EventKind::Name(name)),
            }));
        }
    }

    fn collect_kernel_events(&mut self, round_began: Nanos) {
        if std::mem::take(&mut self.sideband.kernel_may_have_new_code) {
            // Dated just before the round, it is passed on with this round.
            self.kernel_events.push((Nanos(round_began.0 - 1), KernelCodeEvent::MaybeLoaded));
        }
        for TextPokeRing { ring, .. } in &self.text_poke_rings {
            let taken = ring.take();
            for (id, record) in records::split(&taken.bytes).filter_map(records::parse) {
                if let Some(event) = KernelCodeEvent::of_record(&record) {
                    self.kernel_events.push((Nanos(id.time), event));
                }
            }
            if taken.was_full {
                self.kernel_events.push((round_began, KernelCodeEvent::RecordsLost));
            }
        }
    }

    /// What happened since `limit` stays behind, because another ring may yet show something earlier.
    fn take_changes_before(&mut self, limit: Nanos) -> CodeChanges {
        let mut mappings: Vec<_> =
            self.sideband.mappings.extract_if(.., |change| change.time < limit).collect();
        mappings.sort_by_key(|change| change.time);
        let mut kernel_events: Vec<_> =
            self.kernel_events.extract_if(.., |(time, _)| *time < limit).collect();
        kernel_events.sort_by_key(|(time, _)| *time);
        let missed_mappings = self.sideband.missed_mappings.drain(..);
        let ticks = |time| self.clock.ticks(time);
        CodeChanges {
            complete_until: ticks(limit),
            mappings: mappings.into_iter().map(|change| (ticks(change.time), change)).collect(),
            missed_mappings: missed_mappings.map(|missed| (ticks(missed.since), missed)).collect(),
            kernel_events: kernel_events.into_iter().map(|(time, event)| (ticks(time), event)).collect(),
        }
    }

    /// Lets the copier end, and gives what is needed for the report.
    pub fn finish(self) -> (Sideband, FxHashSet<Tid>) {
        (self.sideband, self.unfollowed_children)
    }
}
