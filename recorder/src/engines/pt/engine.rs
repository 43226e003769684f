//! The supervisor's side of the `pt` engine. Its threads run natively, so there is little to do at a stop.
//!
//! A thread gets its PT event while ptrace holds it before its first instruction, so nothing of it is missed. At any
//! later stop the thread is off its CPU and its unit stands still, which lets signals and execs be anchored to an exact
//! offset in the packets. The work in between is left to the drainer, the copier and the writer.

use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use perf_event::Counter;
use ptrec_cli::file_size;
use ptrec_raw::{Address, EventKind, GapCause, Generation, SpaceId, Tid};
use rustc_hash::FxHashMap;

use super::address_filter::OnlyFilter;
use super::copier::{self, CopierRequest};
use super::drainer::Drainer;
use super::settings::PtSettings;
use crate::engines::interface::{Ending, Engine, EngineReport, Origin, StopOutcome};
use crate::linux::{Maps, SpaceFiles, Stop, Thread, start_worker, tsc};
use crate::output::{Output, jit_files};
use crate::perf::access::KernelAccess;
use crate::perf::code::{AddressSpaceReader, KernelCode};
use crate::perf::events::open_sideband;
use crate::perf::{
    Backlog, DrainStatus, EventTarget, PerfClock, Poller, PtConfig, PtEvent, PtStream, RingBudget,
    Unavailable, is_hung_up, our_tid, start_writer,
};

pub struct Pt {
    config: PtConfig,
    budget: RingBudget,
    filter: Option<OnlyFilter>,
    output: Arc<Output>,
    shared: Arc<DrainerHandle>,
    spaces: FxHashMap<Tid, SpaceId>,
    /// How many recorded threads each address space has.
    threads_in: FxHashMap<SpaceId, usize>,
    setup: SetupOutcome,
    /// Closing the last event of a kind would patch the kernel, and opening the next would patch it again.
    _kept_open: Vec<Counter>,
    drainer: JoinHandle<()>,
    copier: JoinHandle<EngineReport>,
    writer: JoinHandle<()>,
}

/// What the supervisor shares with the drainer's thread.
struct DrainerHandle {
    drainer: Mutex<Drainer>,
    poller: Poller,
    ended: AtomicBool,
}

/// How opening threads' events has gone.
struct SetupOutcome {
    /// For each thread that has no event, why not.
    untraced: Vec<Unavailable>,
    smallest_aux_area: u64,
}

impl Pt {
    pub fn start(settings: PtSettings, output: Arc<Output>) -> Result<Self> {
        let PtSettings { config, ring_bytes, filter } = settings;
        let clock = PerfClock::new();
        let poller = Poller::new()?;
        let backlog = Backlog::default();

        // The first event of a kind patches the kernel, so these are opened before its code is copied.
        let mut kept_open = vec![open_sideband(our_tid())?];
        if let Some(syscalls) = config.syscalls {
            kept_open.extend(syscalls.open(EventTarget::Thread(our_tid()), None)?);
        }
        let (kernel, text_poke_rings) = if config.kernel {
            let KernelAccess { kcore, text_poke_rings } = KernelAccess::open()?;
            for ring in &text_poke_rings {
                poller.watch(&ring.event)?;
            }
            let kernel =
                KernelCode::copy(kcore, Arc::clone(&output)).context("cannot copy the kernel's code")?;
            (Some(kernel), text_poke_rings)
        } else {
            (None, Vec::new())
        };

        let (to_writer, writer) = start_writer(backlog.clone())?;
        let (to_copier, copier) = copier::start(Arc::clone(&output), kernel, to_writer)?;
        let drainer =
            Mutex::new(Drainer::new(clock, text_poke_rings, to_copier, backlog, Arc::clone(&output)));
        let shared = Arc::new(DrainerHandle { drainer, poller, ended: AtomicBool::new(false) });
        let for_drainer = Arc::clone(&shared);
        Ok(Self {
            config,
            budget: RingBudget::new(ring_bytes),
            filter,
            output,
            shared,
            spaces: FxHashMap::default(),
            threads_in: FxHashMap::default(),
            setup: SetupOutcome { untraced: Vec::new(), smallest_aux_area: u64::MAX },
            _kept_open: kept_open,
            drainer: start_worker("pt-drainer", move || for_drainer.keep_draining())?,
            copier,
            writer,
        })
    }

    /// Copies the code of a stopped thread's address space. It waits, because the thread could soon change it.
    fn new_space(&mut self, tid: Tid) -> Result<SpaceId> {
        let space = self.output.new_space();
        let reader = AddressSpaceReader::open(tid)?;
        let regions = Maps::open(tid)?.read()?;
        self.shared.drainer.lock().send(CopierRequest::NewSpace { space, tid, reader, regions });
        self.shared.wait_for_copier();
        Ok(space)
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
        let was_last = *threads.get() == 0;
        let mut drainer = self.shared.drainer.lock();
        // Without syscall events nothing tells of a seccomp or socket filter, which may be freed with its process.
        drainer.sideband.kernel_may_have_new_code |= was_last && self.config.syscalls.is_none();
        drainer.round();
        if was_last {
            threads.remove();
            drainer.send(CopierRequest::SpaceEnded { space, clock: drainer.clock.clone() });
        }
        drop(drainer);
        self.shared.wait_for_copier();
    }

    /// Gives a thread a stream that is one gap. The rest of its process is still recorded.
    fn leave_untraced(&mut self, thread: Thread, why: Unavailable) {
        self.output.add_unrecorded_thread(thread, Some(GapCause::Unsupported(why.cause.clone())));
        self.setup.untraced.push(why);
    }
}

impl DrainerHandle {
    fn keep_draining(&self) {
        loop {
            self.poller.wait_for_round();
            let mut drainer = self.drainer.lock();
            if self.ended.load(Relaxed) && !drainer.follows_an_exit() {
                return drainer.last_rounds();
            }
            if !drainer.backlog.is_too_large() {
                drainer.round();
            }
        }
    }

    fn wait_for_copier(&self) {
        let (confirmation, done) = mpsc::channel();
        self.drainer.lock().send(CopierRequest::Confirm(confirmation));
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

        let sizes = self.budget.for_new_thread(&self.shared.drainer.lock().live_rings());
        let mut event = match PtEvent::for_thread(tid, &self.config, sizes) {
            Ok(event) => event,
            Err(why) => {
                self.leave_untraced(thread, why);
                return Ok(());
            }
        };
        self.setup.smallest_aux_area = self.setup.smallest_aux_area.min(event.sizes.aux);
        self.shared.poller.watch(&event.counter)?;
        if let Some(filter) = &self.filter {
            filter.apply(space, &event.counter)?;
        }
        event.counter.enable()?;

        let output = self.output.new_stream(thread);
        let mut drainer = self.shared.drainer.lock();
        let mut stream = PtStream::of_thread(tid, space, event, output, drainer.clock.advance());
        stream.timeline.anchored(tsc::now(), EventKind::Generation { space, generation: Generation(0) });
        drainer.streams.insert(tid, stream);
        Ok(())
    }

    fn exec(&mut self, thread: Thread, former: Tid, path: &[u8], _files: Option<&SpaceFiles>) -> Result<()> {
        let tid = thread.tid();
        wait_until_switched_out(thread);
        self.leave_space(former);

        // The stream is filed under the new id before anything can fail, so that `end` finds it.
        let mut drainer = self.shared.drainer.lock();
        let Some(mut stream) = drainer.streams.remove(&former) else { return Ok(()) };
        stream.tid = tid;
        let is_hung_up = is_hung_up(&stream.event.counter);
        drainer.streams.insert(tid, stream);
        drop(drainer);
        if is_hung_up {
            bail!("Linux ends PT when a program becomes setuid or unreadable");
        }

        let space = self.new_space(tid)?;
        self.enter_space(tid, space);
        if let Some(stream) = self.shared.drainer.lock().streams.get_mut(&tid) {
            stream.space = Some(space);
            stream.timeline.exec_ended(tsc::now(), path, space);
            if let Some(filter) = &self.filter {
                filter.apply(space, &stream.event.counter)?;
            }
        }
        Ok(())
    }

    fn stopped(&mut self, thread: Thread, stop: &Stop) -> Result<StopOutcome> {
        if let Stop::Spawned(child) = stop {
            // The drain takes in the kernel's record of the child, so that it cannot come after the removal.
            let mut drainer = self.shared.drainer.lock();
            drainer.drain(thread.tid());
            drainer.unfollowed_children.remove(child);
        }
        Ok(StopOutcome::default())
    }

    fn resume(&mut self, thread: Thread) -> Result<()> {
        if let Some(filter) = &mut self.filter
            && let Some(&space) = self.spaces.get(&thread.tid())
            && filter.is_searching(space)
        {
            if !filter.search(thread.tid(), space, &self.output)? {
                return Ok(thread.tracee.resume_to_syscall(0)?);
            }
            let drainer = self.shared.drainer.lock();
            for stream in drainer.streams.values().filter(|stream| stream.space == Some(space)) {
                filter.apply(space, &stream.event.counter)?;
            }
        }
        Ok(thread.tracee.resume()?)
    }

    fn note(&mut self, thread: Thread, event: EventKind) {
        wait_until_switched_out(thread);
        if let Some(stream) = self.shared.drainer.lock().drain(thread.tid()) {
            stream.timeline.anchored(tsc::now(), event);
        }
    }

    fn end(&mut self, thread: Thread, ending: Ending) {
        wait_until_switched_out(thread);
        if let Some(&space) = self.spaces.get(&thread.tid())
            && self.threads_in[&space] == 1
        {
            jit_files::record_names(thread, space, &[], &self.output);
        }
        self.leave_space(thread.tid());
        let mut drainer = self.shared.drainer.lock();
        let Some(mut stream) = drainer.streams.remove(&thread.tid()) else { return };
        // All its mappings have been read.
        stream.space = None;
        match ending {
            Ending::Exit if self.config.kernel => drainer.follow_exit(stream),
            Ending::Exit => drainer.close(stream, EventKind::Exit),
            Ending::Vanished(signal) => {
                if let Some(signal) = signal {
                    stream.timeline.anchored(tsc::now(), EventKind::FatalSignal(signal));
                }
                drainer.close(stream, EventKind::Exit);
            }
            Ending::Detach(cause) => {
                if let Some(cause) = cause {
                    stream.timeline.anchored(tsc::now(), EventKind::Gap { cause, address: None });
                }
                drainer.close(stream, EventKind::Detach);
            }
        }
    }

    fn set_breakpoints(&mut self, _thread: Thread, addresses: &[Address]) {
        self.shared.drainer.lock().send(CopierRequest::Breakpoints(addresses.to_vec()));
    }

    fn shut_down(self: Box<Self>) -> EngineReport {
        // Each thread ends when the one before it has dropped its sender.
        self.shared.ended.store(true, Relaxed);
        self.drainer.join().expect("the drainer does not panic");
        let shared = Arc::into_inner(self.shared).expect("the drainer has ended");
        let (sideband, unfollowed_children) = shared.drainer.into_inner().finish();
        let mut report = self.copier.join().expect("the copier does not panic");
        self.writer.join().expect("the writer does not panic");

        if let Some(filter) = &self.filter {
            report.errors.extend(filter.only.miss());
        }
        report.warnings.extend(sideband.status.kernel_warnings());
        report.warnings.extend(loss_warnings(&self.setup, self.budget.requested_aux(), &sideband.status));
        if !unfollowed_children.is_empty() {
            let count = unfollowed_children.len();
            report.warnings.push(format!("{count} threads began in a way that ptrace cannot follow"));
        }
        for (name, count) in sideband.status.counts() {
            report.statistics.add_count(name, count);
        }
        report
    }
}

/// Says what was lost, and how to lose less.
fn loss_warnings(setup: &SetupOutcome, requested_aux: Option<u64>, status: &DrainStatus) -> Vec<String> {
    const LIMITS: &str = "`ulimit -l` or kernel.perf_event_mlock_kb";
    let smallest = file_size(setup.smallest_aux_area);
    let mut warnings = Vec::new();
    if let Some(why) = setup.untraced.first() {
        warnings.push(format!("{} of the threads could not be traced: {why}", setup.untraced.len()));
    }
    if requested_aux.is_some_and(|requested| setup.smallest_aux_area < requested) {
        warnings
            .push(format!("locked memory allowed some threads a ring of only {smallest}; raise {LIMITS}"));
    }
    if status.truncations > 0 {
        warnings.push(format!(
            "trace was lost when a ring was full; raise --buffer-size above {smallest}, and if need be {LIMITS}"
        ));
    }
    if status.record_losses > 0 {
        warnings.push(format!("some events were lost; use --no-syscall-events, or raise {LIMITS}"));
    }
    if status.vmx_was_on {
        let warning = "this CPU cannot trace while VMX is on, so streams are empty or have gaps; \
            stop all virtual machines and unload kvm_intel";
        warnings.push(warning.to_owned());
    }
    warnings
}
