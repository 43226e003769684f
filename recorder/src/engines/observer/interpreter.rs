//! Turns the records of all CPUs, in order of time, into the recording.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use ptrec_raw::perf::{Body, Framed, Sample, Stamp};
use ptrec_raw::{CodeSource, EventKind, Pid, Record, TaskEvent, TaskEventKind, Ticks, Tid};
use rustc_hash::FxHashSet;

use super::processes::{self, Copier};
use super::rings::{Round, Topic};
use super::tracepoints::{Hits, Live};
use super::{Plan, Scope, Tally};
use crate::linux::{Region, procfs};
use crate::output::Output;
use crate::perf::access::our_tid;
use crate::perf::clock::Nanos;
use crate::perf::code::{KernelCode, KernelNews};
use crate::perf::source::ODD_SAMPLES;
use crate::perf::writer::{Backlog, Slice};
use crate::perf::{SyscallSample, record};

const FLUSH_INTERVAL: Duration = Duration::from_millis(500);

/// A record that waits for earlier ones from other CPUs.
struct Held {
    time: Nanos,
    topic: Topic,
    kind: u32,
    misc: u16,
    content: Vec<u8>,
}

pub struct Interpreter {
    plan: Plan,
    output: Arc<Output>,
    copier: Option<Copier>,
    hits: Hits,
    live: Option<Live>,
    kernel: Option<KernelCode>,
    kernel_news: Vec<(Ticks, KernelNews)>,
    writer: Sender<Slice>,
    backlog: Backlog,
    held: Vec<Held>,
    in_syscall: FxHashSet<Tid>,
    threads: FxHashSet<Tid>,
    losses: u64,
    saw_unknown_code: bool,
    saw_odd_sample: bool,
}

impl Interpreter {
    pub fn new(
        mut plan: Plan,
        output: Arc<Output>,
        kernel: Option<KernelCode>,
        writer: Sender<Slice>,
        backlog: Backlog,
    ) -> std::io::Result<Self> {
        plan.left_out.insert(Pid(our_tid().0));
        for chosen in &plan.tracepoints {
            output.record(Record::Tracepoint {
                name: chosen.tracepoint.name.clone(),
                format: chosen.format.clone(),
            });
        }
        let copier = plan.keeps_user_code.then(|| Copier::new(Arc::clone(&output)));
        let (kernel_news, held, in_syscall, threads, losses, saw_unknown_code) = Default::default();
        Ok(Self {
            hits: Hits::new(&plan.tracepoints, plan.stacks),
            live: plan.is_live.then(Live::new).transpose()?,
            plan,
            output,
            copier,
            kernel,
            kernel_news,
            writer,
            backlog,
            held,
            in_syscall,
            threads,
            losses,
            saw_unknown_code,
            saw_odd_sample: false,
        })
    }

    /// Records what was so before the kernel's reports began.
    pub fn describe_running(&mut self, scope: Scope) {
        let before = |pid, tid| Stamp { pid, tid, ..Stamp::default() };
        for pid in self.plan.left_out.clone() {
            self.task(Ticks(0), before(pid, Tid(pid.0)), TaskEventKind::LeftOut);
        }
        let running = match scope {
            Scope::Machine => procfs::processes(),
            Scope::Running(pid) => vec![pid],
            Scope::Launched(_) => Vec::new(),
        };
        for pid in running {
            let threads = procfs::threads(pid).unwrap_or_default();
            for &tid in &threads {
                self.task(
                    Ticks(0),
                    before(pid, tid),
                    TaskEventKind::Thread(EventKind::Name(procfs::name(tid))),
                );
            }
            // The code of processes that are left out is needed too, to decode past them.
            for region in processes::mapped_code(pid) {
                self.mapped(Ticks(0), before(pid, threads.last().copied().unwrap_or(Tid(pid.0))), &region);
            }
        }
        self.output.flush();
    }

    /// Sets `is_unwanted` when the reader of live events has gone.
    pub fn run(mut self, rounds: Receiver<Round>, is_unwanted: &AtomicBool) -> Tally {
        let mut flushed = Instant::now();
        for round in rounds {
            let is_last = round.is_last;
            self.take(round);
            is_unwanted.store(self.live.as_mut().is_some_and(|live| !live.flush()), Relaxed);
            if is_last {
                break;
            }
            if flushed.elapsed() > FLUSH_INTERVAL {
                self.output.flush();
                flushed = Instant::now();
            }
        }
        let warnings = [
            (
                self.losses > 0,
                "the kernel's records came faster than they could be kept, so the trace has gaps; record fewer events, or raise --buffer-size and `ulimit -l`",
            ),
            (
                self.saw_unknown_code && self.plan.pt.is_some(),
                "some executable memory has no file to copy, so running it is a gap; record that program with --engine soft",
            ),
            (self.saw_odd_sample, ODD_SAMPLES),
        ];
        let warnings = warnings.iter().filter(|(applies, _)| *applies).map(|(_, text)| (*text).to_owned());
        let warnings = warnings.chain(self.kernel.into_iter().flat_map(|kernel| kernel.warnings)).collect();
        Tally { threads: self.threads.len() as u64, losses: self.losses, warnings, ..Tally::default() }
    }

    fn take(&mut self, round: Round) {
        for (topic, bytes) in &round.records {
            for framed @ Framed { kind, misc, content } in record::framed(bytes) {
                let Some((stamp, _)) = self.parse(*topic, framed) else { continue };
                self.held.push(Held {
                    time: Nanos(stamp.time),
                    topic: *topic,
                    kind,
                    misc,
                    content: content.to_vec(),
                });
            }
            self.backlog.remove_bytes(bytes.len());
        }
        self.held.sort_by_key(|held| held.time);
        let due = self.held.partition_point(|held| held.time < round.complete_until || round.is_last);
        for Held { topic, kind, misc, content, .. } in self.held.drain(..due).collect::<Vec<_>>() {
            if let Some((stamp, body)) = self.parse(topic, Framed { kind, misc, content: &content }) {
                self.interpret(&round, topic, stamp, &body);
            }
        }
        for &stamp in &round.first_threads {
            let kind = TaskEventKind::Thread(EventKind::SwitchIn { cpu: stamp.cpu });
            self.task(round.clock.ticks(Nanos(stamp.time)), stamp, kind);
        }
        let now = round.clock.ticks(round.complete_until);
        round.overflowed.iter().for_each(|&topic| self.lost(now, topic));
        self.kernel_news.extend(round.is_last.then_some((now, KernelNews::MaybeLoaded)));
        let news = std::mem::take(&mut self.kernel_news);
        if let Some(kernel) = &mut self.kernel {
            kernel.follow(news, now);
        }
        for slice in round.slices {
            self.writer.send(slice).expect("the writer outlives the interpreter");
        }
    }

    fn parse<'a>(&self, topic: Topic, framed: Framed<'a>) -> Option<(Stamp, Body<'a>)> {
        match topic {
            Topic::Tracepoints { .. } => self.plan.stacks.layout().parse(framed),
            Topic::Tasks { .. } | Topic::KernelCode => record::parse(framed),
        }
    }

    fn interpret(&mut self, round: &Round, topic: Topic, stamp: Stamp, body: &Body) {
        let time = round.clock.ticks(Nanos(stamp.time));
        let is_traced = round.traced.contains(&Nanos(stamp.time));
        match body {
            Body::Lost => self.lost(time, topic),
            Body::Mmap(mapping) if mapping.is_user => self.mapped(
                time,
                Stamp { pid: mapping.pid, tid: mapping.tid, ..stamp },
                &record::region(mapping),
            ),
            Body::Sample(sample) if matches!(topic, Topic::Tracepoints { .. }) => {
                self.tracepoint(round, stamp, sample)
            }
            Body::Sample(sample) => self.syscall(time, stamp, sample, is_traced),
            _ => {
                self.hits.follow(body);
                self.kernel_news.extend(KernelNews::of(body).map(|news| (time, news)));
                if let Some(TaskEvent { pid, tid, kind, .. }) = TaskEvent::of_record(time, stamp, body) {
                    if is_traced && self.plan.cpus.contains(&stamp.cpu) && !self.plan.left_out.contains(&pid)
                    {
                        self.threads.insert(tid);
                    }
                    self.task(time, Stamp { pid, tid, ..stamp }, kind);
                }
            }
        }
    }

    fn task(&mut self, time: Ticks, Stamp { pid, tid, cpu, .. }: Stamp, kind: TaskEventKind) {
        self.live.iter_mut().for_each(|live| live.follow(tid, &kind));
        let is_about_tracepoints =
            matches!(kind, TaskEventKind::Thread(EventKind::Tracepoint(_) | EventKind::EventsLost));
        if self.plan.records_tasks || is_about_tracepoints {
            self.output.record(Record::Task(TaskEvent { time, cpu, pid, tid, kind }));
        }
    }

    fn mapped(&mut self, time: Ticks, stamp: Stamp, region: &Region) {
        self.hits.mapped(stamp.pid, region);
        if let Some(code) = self.copier.as_ref().map(|copier| copier.code(stamp.tid, region)) {
            self.saw_unknown_code |= matches!(code, CodeSource::Unknown { .. });
            self.task(time, stamp, TaskEventKind::Map(region.range.start, code));
        }
    }

    fn tracepoint(&mut self, round: &Round, stamp: Stamp, sample: &Sample) {
        if self.plan.left_out.contains(&stamp.pid) {
            return;
        }
        let Some((tracepoint, hit)) = self.hits.read(stamp, sample) else {
            // The record has the id of no tracepoint that was opened, so it is as good as lost.
            return self.lost(round.clock.ticks(Nanos(stamp.time)), Topic::Tracepoints { cpu: stamp.cpu });
        };
        self.live.iter_mut().for_each(|live| live.print(round.traced.start, stamp, tracepoint, &hit));
        self.threads.insert(stamp.tid);
        let kind = TaskEventKind::Thread(EventKind::Tracepoint(Box::new(hit)));
        self.task(round.clock.ticks(Nanos(stamp.time)), stamp, kind);
    }

    fn syscall(&mut self, time: Ticks, stamp: Stamp, sample: &Sample, is_traced: bool) {
        let tracepoints = self.plan.pt.as_ref().and_then(|pt| pt.syscalls);
        let Some((call, result)) = tracepoints.and_then(|tracepoints| tracepoints.read(sample)) else {
            self.saw_odd_sample = true;
            self.in_syscall.remove(&stamp.tid);
            return;
        };
        if result.is_some_and(|result| call.may_have_changed_kernel_code(result)) {
            self.kernel_news.push((time, KernelNews::MaybeLoaded));
        }
        if !is_traced || self.plan.left_out.contains(&stamp.pid) {
            return;
        }
        let SyscallSample { abi, number, arguments, next } = call;
        let kind = match result {
            None => {
                self.in_syscall.insert(stamp.tid);
                EventKind::Syscall { abi, number: number as u32, arguments, next }
            }
            Some(result) if self.in_syscall.remove(&stamp.tid) => EventKind::SyscallResult(result),
            // The call began before the recording, on another CPU, or in the thread's parent.
            Some(_) => return,
        };
        self.task(time, stamp, TaskEventKind::Thread(kind));
    }

    fn lost(&mut self, time: Ticks, topic: Topic) {
        match topic {
            Topic::KernelCode => self.kernel_news.push((time, KernelNews::Missed)),
            Topic::Tracepoints { cpu } => {
                self.losses += 1;
                self.live.iter_mut().for_each(Live::print_loss);
                // Nothing says whose they were.
                let nobody = Stamp { pid: Pid(-1), tid: Tid(-1), cpu, ..Stamp::default() };
                self.task(time, nobody, TaskEventKind::Thread(EventKind::EventsLost));
            }
            Topic::Tasks { cpu } => {
                self.losses += 1;
                self.in_syscall.clear();
                self.task(time, Stamp { cpu, ..Stamp::default() }, TaskEventKind::Lost);
            }
        }
    }
}
