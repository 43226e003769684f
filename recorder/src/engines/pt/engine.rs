//! The supervisor's side of the `pt` engine. Its threads run natively, so there is little to do at a stop.

use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use perf_event::Counter;
use ptrec_cli::file_size;
use ptrec_raw::{Address, Event, EventKind, GapCause, Generation, SpaceId, StreamOffset, Tid};
use rustc_hash::FxHashMap;

use super::Plan;
use super::address_filter::AddressFilter;
use super::collector::Collector;
use crate::engines::{Ending, Engine, Origin, Thread, Verdict};
use crate::linux::{Maps, SpaceFiles, Stop, start_worker};
use crate::output::{Output, lock};
use crate::perf::access::{KernelAccess, our_tid};
use crate::perf::budget::Budget;
use crate::perf::clock::Clock;
use crate::perf::code::{self, Inspector, KernelCode, Task};
use crate::perf::obstacle::Obstacle;
use crate::perf::source::{Events, Source};
use crate::perf::writer::{self, Backlog};
use crate::perf::{SyscallTracepoints, Tracing, Waker, open_sideband};
use crate::{jit_files, machine};

/// Rings wake the drainer when they fill. This bounds how long new code waits to be copied.
const ROUND_INTERVAL: Duration = Duration::from_millis(10);

pub struct Pt {
    tracing: Tracing,
    syscalls: Option<SyscallTracepoints>,
    budget: Budget,
    filter: Option<AddressFilter>,
    output: Arc<Output>,
    shared: Arc<Shared>,
    spaces: FxHashMap<Tid, SpaceId>,
    threads_in: FxHashMap<SpaceId, usize>,
    untraced: Vec<Obstacle>,
    smallest_ring: u64,
    requested_ring: Option<u64>,
    /// Closing the last event of a kind would patch the kernel, and opening the next would patch it again.
    _kept_open: Vec<Counter>,
    drainer: JoinHandle<()>,
    copier: JoinHandle<Vec<String>>,
    writer: JoinHandle<()>,
}

struct Shared {
    collector: Mutex<Collector>,
    waker: Waker,
    ended: AtomicBool,
}

impl Pt {
    pub fn start(Plan { tracing, syscalls, ring_bytes, filter }: Plan, output: Arc<Output>) -> Result<Self> {
        let (clock, waker, backlog) = (Clock::new(), Waker::new()?, Backlog::default());
        let mut kept_open = vec![open_sideband(our_tid(), None)?];
        kept_open.extend(
            syscalls.map(|syscalls| syscalls.open(our_tid(), None)).transpose()?.into_iter().flatten(),
        );
        let (mut kernel, mut patch_rings) = (None, Vec::new());
        if tracing.kernel {
            let access = KernelAccess::open()?;
            patch_rings = access.patch_rings;
            patch_rings.iter().try_for_each(|(event, _)| waker.watch(event))?;
            kernel = Some(
                KernelCode::copy(access.memory, Arc::clone(&output))
                    .context("cannot copy the kernel's code")?,
            );
        }
        let (slices, writer) = writer::start(backlog.clone())?;
        let (tasks, copier) = code::start(Arc::clone(&output), kernel, slices)?;
        let collector = Mutex::new(Collector::new(clock, patch_rings, tasks, backlog, Arc::clone(&output)));
        let shared = Arc::new(Shared { collector, waker, ended: AtomicBool::new(false) });
        let for_drainer = Arc::clone(&shared);
        Ok(Self {
            tracing,
            syscalls,
            budget: Budget::new(ring_bytes),
            filter,
            output,
            shared,
            spaces: FxHashMap::default(),
            threads_in: FxHashMap::default(),
            untraced: Vec::new(),
            smallest_ring: u64::MAX,
            requested_ring: ring_bytes,
            _kept_open: kept_open,
            drainer: start_worker("pt-drainer", move || for_drainer.keep_draining())?,
            copier,
            writer,
        })
    }

    /// Copies the code of a stopped thread's address space. It waits, because the thread could soon change it.
    fn new_space(&mut self, tid: Tid) -> Result<SpaceId> {
        let (id, inspector, regions) =
            (self.output.new_space(), Inspector::open(tid)?, Maps::open(tid)?.read()?);
        lock(&self.shared.collector).send(Task::NewSpace(id, tid, inspector, regions));
        self.shared.wait_for_copier();
        Ok(id)
    }

    fn enter_space(&mut self, tid: Tid, space: SpaceId) {
        self.spaces.insert(tid, space);
        *self.threads_in.entry(space).or_default() += 1;
    }

    /// Has the copier catch up while the thread, and with it its files and memory, still exists.
    fn leave_space(&mut self, tid: Tid) {
        let Some(space) = self.spaces.remove(&tid) else { return };
        let Entry::Occupied(mut threads) = self.threads_in.entry(space) else { return };
        *threads.get_mut() -= 1;
        let mut collector = lock(&self.shared.collector);
        let was_last = *threads.get() == 0;
        collector.findings.kernel_may_have_new_code |= was_last && self.syscalls.is_none();
        collector.round();
        if was_last {
            threads.remove();
            collector.send(Task::SpaceEnded(space, collector.clock.clone()));
        }
        drop(collector);
        self.shared.wait_for_copier();
    }

    fn leave_untraced(&mut self, thread: Thread, obstacle: Obstacle) {
        let gap = EventKind::Gap { cause: GapCause::Unsupported(obstacle.cause.clone()), address: None };
        let events = [gap, EventKind::Detach].map(|kind| Event {
            anchor: Some(StreamOffset(0)),
            time: machine::now(),
            kind,
        });
        self.output.new_stream(thread).append(&[], &events);
        self.untraced.push(obstacle);
    }
}

impl Shared {
    fn keep_draining(&self) {
        loop {
            self.waker.wait(ROUND_INTERVAL);
            let mut collector = lock(&self.collector);
            if self.ended.load(Relaxed) && collector.exiting.is_empty() {
                collector.findings.kernel_may_have_new_code = true;
                return collector.round();
            }
            if !collector.backlog.is_too_large() {
                collector.round();
            }
        }
    }

    fn wait_for_copier(&self) {
        let (confirmation, done) = mpsc::channel();
        lock(&self.collector).send(Task::Confirm(confirmation));
        done.recv().ok();
    }
}

/// A stop is reported while the thread may still be on its CPU. Any ptrace request waits until it has left.
fn wait_until_switched_out(thread: Thread) {
    thread.tracee.registers().ok();
}

impl Engine for Pt {
    fn begin(&mut self, thread: Thread, origin: Origin, _files: &SpaceFiles) -> Result<()> {
        let tid = thread.tid();
        wait_until_switched_out(thread);
        let space = match origin {
            Origin::Sharing(sibling) if self.spaces.contains_key(&sibling) => self.spaces[&sibling],
            _ => self.new_space(tid)?,
        };
        self.enter_space(tid, space);
        let (threads, in_use) = lock(&self.shared.collector).rings_in_use();
        let mut events =
            match Events::open(tid, &self.tracing, self.syscalls, self.budget.sizes(threads, in_use)) {
                Ok(events) => events,
                Err(obstacle) => {
                    self.leave_untraced(thread, obstacle);
                    return Ok(());
                }
            };
        self.smallest_ring = self.smallest_ring.min(events.sizes.packets);
        self.shared.waker.watch(&events.pt)?;
        self.filter.iter().try_for_each(|filter| filter.apply(space, &events.pt))?;
        events.pt.enable()?;
        let (stream, mut collector) = (self.output.new_stream(thread), lock(&self.shared.collector));
        let mut source = Source::new(tid, space, events, stream, collector.clock.advance());
        source.timeline.anchored(machine::now(), EventKind::Generation { space, generation: Generation(0) });
        collector.sources.insert(tid, source);
        Ok(())
    }

    fn exec(&mut self, thread: Thread, former: Tid, path: &[u8], _files: Option<&SpaceFiles>) -> Result<()> {
        let tid = thread.tid();
        wait_until_switched_out(thread);
        self.leave_space(former);
        let mut collector = lock(&self.shared.collector);
        let Some(mut source) = collector.sources.remove(&former) else { return Ok(()) };
        source.tid = tid;
        let is_cut_off = Waker::is_cut_off(&source.events.pt);
        collector.sources.insert(tid, source);
        drop(collector);
        if is_cut_off {
            bail!("Linux ends PT when a program becomes setuid or unreadable");
        }
        let space = self.new_space(tid)?;
        self.enter_space(tid, space);
        if let Some(source) = lock(&self.shared.collector).sources.get_mut(&tid) {
            source.space = Some(space);
            source.timeline.exec_ended(machine::now(), path, space);
            self.filter.iter().try_for_each(|filter| filter.apply(space, &source.events.pt))?;
        }
        Ok(())
    }

    fn stopped(&mut self, thread: Thread, stop: &Stop) -> Result<Verdict> {
        if let Stop::Spawned(child) = stop {
            let mut collector = lock(&self.shared.collector);
            collector.drain(thread.tid());
            collector.escaped.remove(child);
        }
        Ok(Verdict::default())
    }

    fn resume(&mut self, thread: Thread) -> Result<()> {
        let space = self.spaces.get(&thread.tid()).copied();
        if let Some((filter, space)) =
            self.filter.as_mut().zip(space).filter(|(filter, space)| filter.is_searching(*space))
        {
            if !filter.search(thread.tid(), space, &self.output)? {
                return Ok(thread.tracee.resume_to_syscall(0)?);
            }
            let collector = lock(&self.shared.collector);
            let mut sources = collector.sources.values().filter(|source| source.space == Some(space));
            sources.try_for_each(|source| filter.apply(space, &source.events.pt))?;
        }
        Ok(thread.tracee.resume()?)
    }

    fn missed_code(&self) -> Option<String> {
        self.filter.as_ref()?.only.miss()
    }

    fn note(&mut self, thread: Thread, event: EventKind) {
        wait_until_switched_out(thread);
        if let Some(source) = lock(&self.shared.collector).drain(thread.tid()) {
            source.timeline.anchored(machine::now(), event);
        }
    }

    fn end(&mut self, thread: Thread, ending: Ending) {
        wait_until_switched_out(thread);
        if let Some(&space) = self.spaces.get(&thread.tid()).filter(|space| self.threads_in[space] == 1) {
            jit_files::record_names(thread, space, &[], &self.output);
        }
        self.leave_space(thread.tid());
        let mut collector = lock(&self.shared.collector);
        let Some(mut source) = collector.sources.remove(&thread.tid()) else { return };
        // All its mappings have been read.
        source.space = None;
        match ending {
            Ending::Exit if self.tracing.kernel => collector.exiting.push((source, Instant::now())),
            Ending::Exit | Ending::Vanished(None) => collector.close(source, EventKind::Exit),
            Ending::Vanished(Some(signal)) => {
                source.timeline.anchored(machine::now(), EventKind::FatalSignal(signal));
                collector.close(source, EventKind::Exit);
            }
            Ending::Detach(cause) => {
                cause.into_iter().for_each(|cause| {
                    source.timeline.anchored(machine::now(), EventKind::Gap { cause, address: None })
                });
                collector.close(source, EventKind::Detach);
            }
        }
    }

    fn watch(&mut self, _thread: Thread, addresses: &[Address]) -> bool {
        lock(&self.shared.collector).send(Task::Breakpoints(addresses.to_vec()));
        false
    }

    fn finish(self: Box<Self>) -> Vec<String> {
        self.shared.ended.store(true, Relaxed);
        self.drainer.join().expect("the drainer does not panic");
        let shared = Arc::into_inner(self.shared).expect("the drainer has ended");
        let Collector { findings, escaped, copier, .. } =
            shared.collector.into_inner().expect("no thread has panicked");
        drop(copier);
        let mut warnings = self.copier.join().expect("the copier does not panic");
        self.writer.join().expect("the writer does not panic");

        warnings.extend(findings.failures());
        let mut warn = |condition: bool, text: &str| warnings.extend(condition.then(|| text.to_owned()));
        if let Some(obstacle) = self.untraced.first() {
            warn(true, &format!("{} of the threads could not be traced: {obstacle}", self.untraced.len()));
        }
        let (smallest, limits) = (file_size(self.smallest_ring), "`ulimit -l` or kernel.perf_event_mlock_kb");
        warn(
            self.requested_ring.is_some_and(|requested| self.smallest_ring < requested),
            &format!("locked memory allowed some threads a ring of only {smallest}; raise {limits}"),
        );
        warn(
            findings.ring_was_full,
            &format!(
                "trace was lost when a ring was full; raise --buffer-size above {smallest}, and if need be {limits}"
            ),
        );
        warn(
            findings.lost_records,
            &format!("some events were lost; use --no-syscall-events, or raise {limits}"),
        );
        warn(
            findings.vmx_was_on,
            "this CPU cannot trace while VMX is on, so streams are empty or have gaps; \
             stop all virtual machines and unload kvm_intel",
        );
        warn(
            !escaped.is_empty(),
            &format!("{} threads began in a way that ptrace cannot follow", escaped.len()),
        );
        warnings
    }
}
