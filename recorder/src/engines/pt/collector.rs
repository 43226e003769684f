//! Empties all rings in rounds, and passes what they held to the copier. A round only copies memory.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use perf_event::Counter;
use ptrec_raw::{EventKind, Record, TaskEvent, TaskEventKind, Tid};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::machine;
use crate::output::Output;
use crate::perf::clock::{Clock, Nanos};
use crate::perf::code::{KernelNews, Round, Task};
use crate::perf::source::{Findings, Rename, Source};
use crate::perf::writer::Backlog;
use crate::perf::{RecordRing, Waker, record};

/// How long the kernel's part of an exit is followed.
const LONGEST_EXIT: Duration = Duration::from_secs(5);

pub struct Collector {
    pub clock: Clock,
    pub sources: FxHashMap<Tid, Source>,
    /// Threads that have left user space for good, with the kernel still at work on their exit.
    pub exiting: Vec<(Source, Instant)>,
    /// One for each CPU, when kernel code is traced.
    pub patch_rings: Vec<(Counter, RecordRing)>,
    pub findings: Findings,
    /// Children that the kernel reported and ptrace did not.
    pub escaped: FxHashSet<Tid>,
    kernel_news: Vec<(Nanos, KernelNews)>,
    pub copier: Sender<Task>,
    pub backlog: Backlog,
    output: Arc<Output>,
}

impl Collector {
    pub fn new(
        clock: Clock,
        patch_rings: Vec<(Counter, RecordRing)>,
        copier: Sender<Task>,
        backlog: Backlog,
        output: Arc<Output>,
    ) -> Self {
        Self {
            clock,
            sources: FxHashMap::default(),
            exiting: Vec::new(),
            patch_rings,
            findings: Findings::default(),
            escaped: FxHashSet::default(),
            kernel_news: Vec::new(),
            copier,
            backlog,
            output,
        }
    }

    pub fn send(&self, task: Task) {
        self.copier.send(task).expect("the copier outlives the collector");
    }

    /// The number of threads with rings, and the locked memory that those take.
    pub fn rings_in_use(&self) -> (usize, u64) {
        let all = self.sources.values().chain(self.exiting.iter().map(|(source, _)| source));
        all.fold((0, 0), |(threads, bytes), source| (threads + 1, bytes + source.events.sizes.total()))
    }

    /// Brings one thread's stream up to date.
    pub fn drain(&mut self, tid: Tid) -> Option<&mut Source> {
        let (now, source) = (self.clock.advance(), self.sources.get_mut(&tid)?);
        source.drain(&self.clock, now, &mut self.findings);
        self.escaped.extend(self.findings.children.drain(..));
        self.record_renames();
        self.sources.get_mut(&tid)
    }

    /// New names go into the log, and the converter places them by time. A thread's own stream cannot take one that
    /// another thread set, because it may have moved past that time before the other's ring is read.
    fn record_renames(&mut self) {
        for Rename { stamp, pid, tid, is_own, name } in self.findings.renames.drain(..) {
            let other = self.sources.get(&tid).filter(|_| !is_own);
            self.output.record(Record::Task(TaskEvent {
                time: self.clock.ticks(Nanos(stamp.time)),
                cpu: stamp.cpu,
                pid,
                tid: other.map_or(tid, |source| source.first_tid),
                kind: TaskEventKind::Thread(EventKind::Name(name)),
            }));
        }
    }

    /// Ends a stream with this event.
    pub fn close(&mut self, mut source: Source, last: EventKind) {
        source.stop(&mut self.findings);
        let now = self.clock.advance();
        source.drain(&self.clock, now, &mut self.findings);
        self.record_renames();
        source.timeline.anchored(machine::now(), last);
        let slice = source.take_slice();
        self.backlog.add(&slice);
        self.send(Task::Write(slice));
    }

    pub fn round(&mut self) {
        let is_over = |(source, since): &mut (Source, Instant)| {
            Waker::is_cut_off(&source.events.pt) || since.elapsed() > LONGEST_EXIT
        };
        let exited: Vec<_> = self.exiting.extract_if(.., is_over).collect();
        let (now, mut slices) = (self.clock.advance(), Vec::new());
        for source in self.sources.values_mut().chain(self.exiting.iter_mut().map(|(source, _)| source)) {
            source.drain(&self.clock, now, &mut self.findings);
            slices.extend(source.slice_is_due().then(|| source.take_slice()));
        }
        self.escaped.extend(self.findings.children.drain(..));
        self.record_renames();
        self.read_patch_rings(now);

        // What happened during the round waits for the next, because another ring may yet show something earlier.
        let mut mappings: Vec<_> =
            self.findings.mappings.extract_if(.., |mapping| mapping.time < now).collect();
        let mut kernel_news: Vec<_> = self.kernel_news.extract_if(.., |(time, _)| *time < now).collect();
        mappings.sort_by_key(|mapping| mapping.time);
        kernel_news.sort_by_key(|(time, _)| *time);
        let unsure_spaces = std::mem::take(&mut self.findings.unsure_spaces);
        let ticks = |time| self.clock.ticks(time);
        self.send(Task::Round(Round {
            complete_until: ticks(now),
            mappings: mappings
                .into_iter()
                .map(|made| (ticks(made.time), made.space, made.tid, made.region))
                .collect(),
            unsure_spaces: unsure_spaces
                .into_iter()
                .map(|(id, tid, since)| (id, tid, ticks(since)))
                .collect(),
            kernel_news: kernel_news.into_iter().map(|(time, news)| (ticks(time), news)).collect(),
        }));
        for slice in slices {
            self.backlog.add(&slice);
            self.send(Task::Write(slice));
        }
        for (source, _) in exited {
            self.close(source, EventKind::Exit);
        }
    }

    fn read_patch_rings(&mut self, now: Nanos) {
        if std::mem::take(&mut self.findings.kernel_may_have_new_code) {
            self.kernel_news.push((Nanos(now.0 - 1), KernelNews::MaybeLoaded));
        }
        for (_, ring) in &self.patch_rings {
            let (records, may_have_lost) = ring.take();
            let parsed = record::framed(&records).filter_map(record::parse);
            self.kernel_news
                .extend(parsed.filter_map(|(stamp, body)| Some((Nanos(stamp.time), KernelNews::of(&body)?))));
            self.kernel_news.extend(may_have_lost.then_some((now, KernelNews::Missed)));
        }
    }
}
