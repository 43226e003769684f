//! The processor: the thread that turns the records of all CPUs, in order of time, into the recording.
//!
//! No supervisor follows these threads, so all that is known of them goes into the recording's log as [`TaskEvent`]s,
//! each with its thread and time. The converter later cuts each CPU's packets into threads by them. The processor also
//! copies the code that the records mention, and only then passes a round's packets on to the writer.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use ptrec_raw::perf::{PerfRecord, RawRecord, Sample, SampleId};
use ptrec_raw::{CodeSource, EventKind, Pid, Record, TaskEvent, TaskEventKind, Ticks, Tid};
use rustc_hash::FxHashSet;

use super::processes::{self, FileCopier};
use super::report::ObserverReport;
use super::round::{RecordQueue, RingKind, Round};
use super::scope::Scope;
use super::settings::ObserverSettings;
use super::tracepoints::{LivePrinter, SampleReader};
use crate::linux::{Region, procfs};
use crate::output::Output;
use crate::perf::code::{KernelCode, KernelCodeEvent};
use crate::perf::events::records;
use crate::perf::{Backlog, Nanos, StreamBatch, UNEXPECTED_SAMPLE_WARNING, our_tid};

/// How often the log is written out, which bounds what is lost if ptrec is killed.
const FLUSH_INTERVAL: Duration = Duration::from_millis(500);

pub struct RecordProcessor {
    settings: ObserverSettings,
    output: Arc<Output>,
    queue: RecordQueue,
    files: Option<FileCopier>,
    samples: SampleReader,
    live: Option<LivePrinter>,
    kernel: Option<KernelCode>,
    /// Those of the round in hand.
    kernel_events: Vec<(Ticks, KernelCodeEvent)>,
    writer: Sender<StreamBatch>,
    backlog: Backlog,
    /// The threads whose latest syscall has a recorded entry, and no result yet.
    in_syscall: FxHashSet<Tid>,
    recorded_threads: FxHashSet<Tid>,
    counts: RecordCounts,
    saw_unknown_code: bool,
    saw_unexpected_sample: bool,
}

#[derive(Default)]
struct RecordCounts {
    records: u64,
    losses: u64,
    tracepoint_hits: u64,
    executable_mappings: u64,
}

impl RecordProcessor {
    pub fn new(
        mut settings: ObserverSettings,
        output: Arc<Output>,
        kernel: Option<KernelCode>,
        writer: Sender<StreamBatch>,
        backlog: Backlog,
    ) -> io::Result<Self> {
        // The settings were made before the fork that gave this process.
        settings.left_out.insert(Pid(our_tid().0));
        for selected in &settings.tracepoints {
            output.record(Record::Tracepoint {
                name: selected.tracepoint.name.clone(),
                format: selected.format.clone(),
            });
        }
        Ok(Self {
            queue: RecordQueue::default(),
            files: settings.keeps_user_code.then(|| FileCopier::new(Arc::clone(&output))),
            samples: SampleReader::new(&settings.tracepoints, settings.stacks),
            live: settings.is_live.then(LivePrinter::new).transpose()?,
            settings,
            output,
            kernel,
            kernel_events: Vec::new(),
            writer,
            backlog,
            in_syscall: FxHashSet::default(),
            recorded_threads: FxHashSet::default(),
            counts: RecordCounts::default(),
            saw_unknown_code: false,
            saw_unexpected_sample: false,
        })
    }

    /// Records from `/proc` what was so before the kernel's reports began, as perf does with its synthesized records.
    pub fn describe_running(&mut self, scope: Scope) {
        const BEFORE_ALL: Ticks = Ticks(0);
        let id = |pid, tid| SampleId { pid, tid, ..SampleId::default() };
        for pid in self.settings.left_out.clone() {
            self.record_task(BEFORE_ALL, id(pid, Tid(pid.0)), TaskEventKind::LeftOut);
        }
        let running = match scope {
            Scope::Machine => procfs::processes(),
            Scope::Running(pid) => vec![pid],
            Scope::Launched(_) => Vec::new(),
        };
        for pid in running {
            let threads = procfs::threads(pid).unwrap_or_default();
            for &tid in &threads {
                let name = TaskEventKind::Thread(EventKind::Name(procfs::name(tid)));
                self.record_task(BEFORE_ALL, id(pid, tid), name);
            }
            // Files are opened through a thread, and the first one may have ended.
            let live_thread = threads.last().copied().unwrap_or(Tid(pid.0));
            // The code of processes that are left out is needed too, to decode past them.
            for region in processes::mapped_code(pid) {
                self.mapped(BEFORE_ALL, id(pid, live_thread), &region);
            }
        }
        self.output.flush();
    }

    /// Handles rounds up to the last. Sets `is_unwanted` when the reader of live events has gone.
    pub fn run(mut self, rounds: Receiver<Round>, is_unwanted: &AtomicBool) -> ObserverReport {
        let mut flushed = Instant::now();
        for round in rounds {
            let is_last = round.is_last;
            self.handle_round(round);
            if let Some(live) = &mut self.live {
                live.flush();
                is_unwanted.store(live.reader_has_gone(), Relaxed);
            }
            if is_last {
                break;
            }
            if flushed.elapsed() > FLUSH_INTERVAL {
                self.output.flush();
                flushed = Instant::now();
            }
        }
        self.into_report()
    }

    fn into_report(self) -> ObserverReport {
        let mut report = ObserverReport {
            threads: self.recorded_threads.len() as u64,
            losses: self.counts.losses,
            ..ObserverReport::default()
        };
        if self.counts.losses > 0 {
            let warning = "the kernel's records came faster than they could be kept, so the trace has gaps; \
                record fewer events, or raise --buffer-size and `ulimit -l`";
            report.warnings.push(warning.to_owned());
        }
        if self.saw_unknown_code && self.settings.pt.is_some() {
            let warning = "some executable memory has no file to copy, so running it is a gap; \
                record that program with --engine soft";
            report.warnings.push(warning.to_owned());
        }
        if self.saw_unexpected_sample {
            report.warnings.push(UNEXPECTED_SAMPLE_WARNING.to_owned());
        }
        report.statistics.add_count("perf-records", self.counts.records);
        report.statistics.add_count("perf-record-losses", self.counts.losses);
        report.statistics.add_count("tracepoint-hits", self.counts.tracepoint_hits);
        if self.files.is_some() {
            report.statistics.add_count("executable-mappings", self.counts.executable_mappings);
        }
        if let Some(kernel) = self.kernel {
            let kernel = kernel.finish();
            for (name, count) in kernel.counts() {
                report.statistics.add_count(name, count);
            }
            report.warnings.extend(kernel.warnings);
        }
        report
    }

    fn handle_round(&mut self, round: Round) {
        for (ring, bytes) in &round.records {
            for raw in records::split(bytes) {
                if let Some((id, _)) = self.parse(*ring, raw) {
                    self.queue.push(Nanos(id.time), *ring, raw);
                }
            }
            self.backlog.remove(bytes.len());
        }
        let limit = if round.is_last { Nanos(u64::MAX) } else { round.complete_until };
        for queued in self.queue.take_before(limit) {
            if let Some((id, record)) = self.parse(queued.ring, queued.raw()) {
                self.handle_record(&round, queued.ring, id, &record);
            }
        }
        // A thread that already had its CPU when PT began has no record of a switch.
        for &id in &round.itrace_starts {
            let switch_in = TaskEventKind::Thread(EventKind::SwitchIn { cpu: id.cpu });
            self.record_task(round.clock.ticks(Nanos(id.time)), id, switch_in);
        }

        let now = round.clock.ticks(round.complete_until);
        for &ring in &round.overflowed {
            self.records_lost(now, ring);
        }
        if round.is_last {
            self.kernel_events.push((now, KernelCodeEvent::MaybeLoaded));
        }
        let kernel_events = std::mem::take(&mut self.kernel_events);
        if let Some(kernel) = &mut self.kernel {
            kernel.follow(kernel_events, now);
        }
        for batch in round.batches {
            self.writer.send(batch).expect("the writer outlives the processor");
        }
    }

    fn parse<'a>(&self, ring: RingKind, raw: RawRecord<'a>) -> Option<(SampleId, PerfRecord<'a>)> {
        match ring {
            RingKind::Tracepoints { .. } => self.settings.stacks.format().parse(raw),
            RingKind::Sideband { .. } | RingKind::TextPokes => records::parse(raw),
        }
    }

    fn handle_record(&mut self, round: &Round, ring: RingKind, id: SampleId, record: &PerfRecord) {
        self.counts.records += 1;
        let time = round.clock.ticks(Nanos(id.time));
        match record {
            PerfRecord::Lost => self.records_lost(time, ring),
            PerfRecord::Mmap(mmap) if mmap.is_user => {
                self.mapped(time, SampleId { pid: mmap.pid, tid: mmap.tid, ..id }, &records::region(mmap));
            }
            PerfRecord::Sample(sample) if matches!(ring, RingKind::Tracepoints { .. }) => {
                self.tracepoint(round, time, id, sample);
            }
            PerfRecord::Sample(sample) => self.syscall(round, time, id, sample),
            _ => {
                self.samples.follow_processes(record);
                if let Some(event) = KernelCodeEvent::of_record(record) {
                    self.kernel_events.push((time, event));
                }
                if let Some(TaskEvent { pid, tid, kind, .. }) = TaskEvent::of_record(time, id, record) {
                    let id = SampleId { pid, tid, ..id };
                    if self.is_recorded(round, id) && self.settings.cpus.contains(&id.cpu) {
                        self.recorded_threads.insert(tid);
                    }
                    self.record_task(time, id, kind);
                }
            }
        }
    }

    /// Whether a record is from while tracing was on, and from a process that is wanted.
    fn is_recorded(&self, round: &Round, id: SampleId) -> bool {
        round.traced.contains(&Nanos(id.time)) && !self.settings.left_out.contains(&id.pid)
    }

    fn record_task(&mut self, time: Ticks, SampleId { pid, tid, cpu, .. }: SampleId, kind: TaskEventKind) {
        if let Some(live) = &mut self.live {
            live.follow_names(tid, &kind);
        }
        // Beside an engine, the supervisor records threads' lives itself.
        let is_about_tracepoints =
            matches!(kind, TaskEventKind::Thread(EventKind::Tracepoint(_) | EventKind::EventsLost));
        if self.settings.records_tasks || is_about_tracepoints {
            self.output.record(Record::Task(TaskEvent { time, cpu, pid, tid, kind }));
        }
    }

    fn mapped(&mut self, time: Ticks, id: SampleId, region: &Region) {
        self.samples.mapped(id.pid, region);
        if let Some(files) = &self.files {
            let code = files.code(id.tid, region);
            self.counts.executable_mappings += 1;
            self.saw_unknown_code |= matches!(code, CodeSource::Unknown { .. });
            self.record_task(time, id, TaskEventKind::Map(region.range.start, code));
        }
    }

    fn tracepoint(&mut self, round: &Round, time: Ticks, id: SampleId, sample: &Sample) {
        if self.settings.left_out.contains(&id.pid) {
            return;
        }
        let Some((tracepoint, hit)) = self.samples.read(id, sample) else {
            // The record has the id of no tracepoint that was opened, so it is as good as lost.
            return self.records_lost(time, RingKind::Tracepoints { cpu: id.cpu });
        };
        if let Some(live) = &mut self.live {
            live.print(round.traced.start, id, tracepoint, &hit);
        }
        self.counts.tracepoint_hits += 1;
        self.recorded_threads.insert(id.tid);
        self.record_task(time, id, TaskEventKind::Thread(EventKind::Tracepoint(Box::new(hit))));
    }

    fn syscall(&mut self, round: &Round, time: Ticks, id: SampleId, sample: &Sample) {
        let tracepoints = self.settings.pt.as_ref().and_then(|pt| pt.syscalls);
        let Some(call) = tracepoints.and_then(|tracepoints| tracepoints.read(sample)) else {
            self.saw_unexpected_sample = true;
            self.in_syscall.remove(&id.tid);
            return;
        };
        if call.may_have_changed_kernel_code() {
            self.kernel_events.push((time, KernelCodeEvent::MaybeLoaded));
        }
        if !self.is_recorded(round, id) {
            return;
        }
        let kind = match call.result {
            None => {
                self.in_syscall.insert(id.tid);
                call.entry_event()
            }
            Some(result) if self.in_syscall.remove(&id.tid) => EventKind::SyscallResult(result),
            // The call began before the recording, on a CPU that is left out, or in the thread's parent.
            Some(_) => return,
        };
        self.record_task(time, id, TaskEventKind::Thread(kind));
    }

    fn records_lost(&mut self, time: Ticks, ring: RingKind) {
        match ring {
            RingKind::TextPokes => self.kernel_events.push((time, KernelCodeEvent::RecordsLost)),
            RingKind::Tracepoints { cpu } => {
                self.counts.losses += 1;
                if let Some(live) = &mut self.live {
                    live.print_loss();
                }
                // Nothing says whose they were.
                let nobody = SampleId { pid: Pid(-1), tid: Tid(-1), cpu, ..SampleId::default() };
                self.record_task(time, nobody, TaskEventKind::Thread(EventKind::EventsLost));
            }
            RingKind::Sideband { cpu } => {
                self.counts.losses += 1;
                // Any thread's exit and next entry may have been among them.
                self.in_syscall.clear();
                self.record_task(time, SampleId { cpu, ..SampleId::default() }, TaskEventKind::Lost);
            }
        }
    }
}
