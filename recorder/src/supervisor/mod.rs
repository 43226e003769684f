//! Follows threads, forks, execs and signals with ptrace, and hands each thread to the engine while the window is open.

mod breakpoints;
mod failure;
mod family;
mod landmarks;
mod root;
mod signals;
mod target;
mod trigger;
mod window;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ptrec_raw::{GapCause, Pid, Tid};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::engines::{Ending, Engine, Origin, Thread, Verdict};
use crate::linux::limits::CpuBudget;
use crate::linux::{self, Bell, Patience, SpaceFiles, Status, Stop, Tracee};
use crate::options::Options;
use crate::output::Output;
use crate::say;
use breakpoints::Breakpoints;
pub use root::Root;
use signals::Delivery;
pub use target::Target;
use window::{Phase, Window};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long something may linger before we act on it.
const GRACE: Duration = Duration::from_secs(1);

pub struct Supervisor<'a> {
    engine: &'a mut dyn Engine,
    output: &'a Arc<Output>,
    bell: &'a Bell,
    options: &'a Options,
    window: Window,
    ptrace_options: i32,
    threads: FxHashMap<Tid, Followed>,
    /// New threads that stopped before their parents reported them.
    unclaimed: FxHashMap<Tid, (Stop, Instant)>,
    /// Threads that wait to be let go until the thread that they want to trace has been.
    waiting_to_trace: Vec<(Tid, Tid)>,
    /// Dying processes that have their fatal-signal marker.
    marked_fatal: FxHashSet<Pid>,
    root: &'a mut Root,
    cpu_budget: Option<CpuBudget>,
    /// Whether something that the user asked for could not be recorded.
    failed: bool,
}

struct Followed {
    thread: Thread,
    space: Rc<RefCell<AddressSpace>>,
    recorded: bool,
    /// Whether its parent's stream shows its start, and it has no stream of its own yet.
    is_owed_a_stream: bool,
    has_options: bool,
    /// Why the engine has given up on this thread's process.
    abandoned: Option<GapCause>,
    /// The signal that it has stopped for, until that has been passed on or found to be ours.
    undelivered_signal: Option<i32>,
    delivery: Option<Delivery>,
    stopped_by_job_control: bool,
    /// The snapshots that lack this thread's part.
    owed_snapshots: Vec<u32>,
    calls: Vec<trigger::Call>,
}

#[derive(Default)]
struct AddressSpace {
    recorded: BTreeSet<Tid>,
    breakpoints: Breakpoints,
    /// Its open files under `/proc`, and the thread that they were opened through.
    files: Option<(SpaceFiles, Tid)>,
}

impl AddressSpace {
    fn files(&mut self, thread: Thread) -> Result<SpaceFiles> {
        if let Some((files, _)) = &self.files {
            return Ok(files.clone());
        }
        let files = SpaceFiles::open(thread.tracee).map_err(target::unreadable_memory)?;
        self.files = Some((files.clone(), thread.tid()));
        Ok(files)
    }
}

impl<'a> Supervisor<'a> {
    pub fn new(
        options: &'a Options,
        engine: &'a mut dyn Engine,
        output: &'a Arc<Output>,
        bell: &'a Bell,
        root: &'a mut Root,
    ) -> Self {
        root.takes_snapshots = options.snapshot.is_some();
        Self {
            engine,
            output,
            bell,
            options,
            window: Window::new(options),
            ptrace_options: Tracee::FOLLOW,
            threads: FxHashMap::default(),
            unclaimed: FxHashMap::default(),
            waiting_to_trace: Vec::new(),
            marked_fatal: FxHashSet::default(),
            root,
            cpu_budget: CpuBudget::new(),
            failed: false,
        }
    }

    /// Follows the target until every thread has ended or been let go. Returns whether all went as asked.
    pub fn run(mut self) -> Result<bool> {
        let patience = Patience::default();
        let (mut root_ended, mut said_waiting, mut was_rung) = (None, false, true);
        loop {
            self.poll_engine();
            if self.bell.take_child_report() {
                while let Some((tid, status)) = linux::next_status()? {
                    self.on_status(tid, status);
                    self.poll_engine();
                    self.check_for_end();
                }
            }
            self.check_for_end();
            self.adopt_orphans();
            if self.threads.is_empty() && self.unclaimed.is_empty() {
                break;
            }
            root_ended = root_ended.or(self.root.status.map(|_| Instant::now()));
            if !said_waiting && root_ended.is_some_and(|ended| ended.elapsed() > GRACE) {
                say(
                    "the command has ended, and processes that it started are still being recorded; Ctrl-C lets them go",
                );
                said_waiting = true;
            }
            let next_work = self.catching_panics(|this| Ok(this.engine.work())).unwrap_or(POLL_INTERVAL);
            let limit = next_work.min(POLL_INTERVAL).min(self.window.time_left().unwrap_or(Duration::MAX));
            // More requests usually follow one.
            if was_rung && !limit.is_zero() {
                patience.note(patience.should_spin() && self.bell.spin());
            }
            was_rung = self.bell.wait(limit);
        }
        Ok(!(self.window.report_misses() || self.failed))
    }

    fn poll_engine(&mut self) {
        // A thread whose request a panic has left unanswered is interrupted when the window closes.
        let poll = |this: &mut Self| {
            this.engine.poll();
            Ok(())
        };
        self.catching_panics(poll).ok();
    }

    fn check_for_end(&mut self) {
        let asked_to = self.root.take_notices();
        if matches!(self.window.phase(), Phase::Closed(_)) {
            return;
        }
        if std::mem::take(&mut self.root.wants_snapshot) {
            self.take_snapshot("SIGUSR2");
        }
        if self.options.max_size.is_some_and(|limit| self.output.bytes() >= limit) {
            say("the recording has reached --max-size, and the program runs on unrecorded");
            self.enter(Phase::Closed(Some(GapCause::SizeLimit)));
        } else if asked_to
            || self.output.failure().is_some()
            || self.window.time_left() == Some(Duration::ZERO)
        {
            self.enter(Phase::Closed(self.root.closing_gap()));
        } else {
            self.stay_within_limits();
        }
    }

    /// Changes the phase. Each thread follows at its next stop.
    fn enter(&mut self, phase: Phase) {
        self.window.enter(phase);
        for followed in self.threads.values() {
            followed.thread.tracee.interrupt().ok();
        }
    }

    fn on_status(&mut self, tid: Tid, status: Status) {
        match status {
            Status::Ended(end) => self.on_death(tid, end),
            Status::Stopped(stop) => self.contain(tid, |this| this.on_stop(tid, stop)),
        }
    }

    fn on_stop(&mut self, tid: Tid, stop: Stop) -> Result<()> {
        match stop {
            Stop::Exec { former } => return self.on_exec(tid, former),
            Stop::Exiting(end) => return self.on_exit(tid, end),
            _ => {}
        }
        let Some(followed) = self.threads.get_mut(&tid) else {
            self.unclaimed.insert(tid, (stop, Instant::now()));
            return Ok(());
        };
        let thread = followed.thread;
        // If handling this stop fails, a fault comes again by itself and a trap is probably ours.
        followed.undelivered_signal = match stop {
            Stop::Signal(info) if !info.is_synchronous() || info.number() == libc::SIGSYS => {
                Some(info.number())
            }
            _ => None,
        };
        let verdict =
            if followed.recorded { self.engine.stopped(thread, &stop)? } else { Verdict::default() };
        if verdict.own_trap {
            self.followed(tid).undelivered_signal = None;
        }
        let awaits_trap = self.followed(tid).space.borrow().breakpoints.awaits_trap(thread, &stop)?;
        match stop {
            Stop::Spawned(child) => self.on_spawn(thread, child)?,
            Stop::Signal(info)
                if !verdict.own_trap
                    && !self.followed(tid).space.borrow().breakpoints.undo_trap(thread, &info)? =>
            {
                return self.deliver(thread, info);
            }
            Stop::Interrupted | Stop::JobControl if !verdict.unfinished => {
                self.after_interruption(thread, &stop)?
            }
            _ => {}
        }
        let (leaving, in_syscall) =
            (self.reason_to_leave(tid).is_some(), matches!(stop, Stop::Syscall | Stop::Spawned(_)));
        if matches!(stop, Stop::JobControl) && !leaving {
            Ok(thread.tracee.listen()?)
        } else if verdict.unfinished || awaits_trap || matches!(stop, Stop::Spawned(_)) {
            // This stop has used up any interruption that we asked for, and the syscall may block.
            if in_syscall && (leaving || self.followed(tid).recorded != self.window.is_open()) {
                thread.tracee.interrupt()?;
            }
            self.resume(thread)
        } else {
            self.proceed(thread, None)
        }
    }

    /// Brings a thread that is stopped between instructions in line with the window, and lets it run.
    fn proceed(&mut self, thread: Thread, origin: Option<Origin>) -> Result<()> {
        let tid = thread.tid();
        let space = Rc::clone(&self.followed(tid).space);
        if self.reason_to_leave(tid).is_none() {
            let files = space.borrow_mut().files(thread)?;
            let breakpoints = &mut space.borrow_mut().breakpoints;
            if let Some(phase) = self.window.on_arrival(thread, &files, breakpoints)? {
                self.enter(phase);
            }
            self.time_calls(thread, &files, breakpoints)?;
        }
        self.add_to_snapshots(thread);
        if let Some(cause) = self.reason_to_leave(tid) {
            self.release(thread, cause, None);
            return Ok(());
        }
        let files = space.borrow_mut().files(thread)?;
        if !std::mem::replace(&mut self.followed(tid).has_options, true) {
            thread.tracee.set_options(self.ptrace_options)?;
        }
        let changes = self.followed(tid).recorded != self.window.is_open();
        if changes {
            signals::undo_spurious_failure(thread)?;
        }
        space.borrow_mut().breakpoints.lift_if_outdated(thread, self.window.phase())?;
        if changes && self.window.is_open() {
            let sibling = space.borrow().recorded.first().copied();
            let origin = sibling.map(Origin::Sharing).or(origin).unwrap_or(Origin::Running);
            self.engine.begin(thread, origin, &files)?;
            self.followed(tid).recorded = true;
            space.borrow_mut().recorded.insert(tid);
        } else if changes {
            self.end_stream(tid, Ending::Detach(None));
        }
        if std::mem::take(&mut self.followed(tid).is_owed_a_stream) && !self.window.is_open() {
            self.note_unrecorded(thread, None);
        }
        let (recorded, breakpoints) = (self.window.is_open(), &mut space.borrow_mut().breakpoints);
        if let Some(addresses) = self.window.renew(thread, &files, breakpoints)? {
            if recorded {
                self.engine.set_breakpoints(thread, &addresses);
            }
            if !(recorded && self.engine.stops_at_breakpoints()) {
                breakpoints.plant(thread, &files.memory, &addresses).context("cannot set a breakpoint")?;
            }
        }
        breakpoints.step_over(thread)?;
        if recorded { self.engine.resume(thread) } else { Ok(thread.tracee.resume()?) }
    }

    fn resume(&mut self, thread: Thread) -> Result<()> {
        if self.followed(thread.tid()).recorded {
            self.engine.resume(thread)
        } else {
            Ok(thread.tracee.resume()?)
        }
    }

    /// Whether a thread is to be let go, and if so the cause of the gap that this leaves.
    fn reason_to_leave(&mut self, tid: Tid) -> Option<Option<GapCause>> {
        match (self.followed(tid).abandoned.clone(), self.window.phase()) {
            (Some(cause), _) => Some(Some(cause)),
            (None, Phase::Closed(cause)) => Some(cause.clone()),
            _ => None,
        }
    }

    /// Lets a stopped thread go for good, with this signal.
    ///
    /// Each step is taken whether or not the one before it worked, since a thread that stays stopped is the worst end.
    fn release(&mut self, thread: Thread, cause: Option<GapCause>, signal: Option<i32>) {
        let tid = thread.tid();
        let followed = self.followed(tid);
        let lifted = followed.space.borrow_mut().breakpoints.lift(thread);
        if let Err(error) = lifted.and_then(|()| signals::undo_spurious_failure(thread))
            && !thread.tracee.is_dying()
        {
            say(format_args!("error: cannot undo all that was done to thread {tid}: {error}"));
            self.failed = true;
        }
        let followed = self.followed(tid);
        let is_missed = followed.is_owed_a_stream || followed.abandoned.is_some();
        if followed.recorded {
            self.end_stream(tid, Ending::Detach(cause));
        } else if is_missed {
            self.note_unrecorded(thread, cause);
        }
        let is_waiting = self.waiting_to_trace.iter().any(|&(waiter, _)| waiter == tid);
        // Detaching fails only for a thread that has been killed, and its last stop is yet to come.
        if is_waiting || thread.tracee.detach(signal.unwrap_or(0)).is_ok() {
            self.forget(tid);
        }
    }

    fn end_stream(&mut self, tid: Tid, ending: Ending) {
        if let Some(followed) = self.threads.get_mut(&tid)
            && std::mem::take(&mut followed.recorded)
        {
            followed.space.borrow_mut().recorded.remove(&tid);
            let thread = followed.thread;
            let end = |this: &mut Self| {
                this.engine.end(thread, ending);
                Ok(())
            };
            // After a panic the stream has no end, which the converter marks as a gap.
            self.catching_panics(end).ok();
        }
    }

    fn forget(&mut self, tid: Tid) {
        if let Some(followed) = self.threads.remove(&tid) {
            self.hand_over_files(&followed.space, tid);
        }
        for (waiter, _) in self.waiting_to_trace.extract_if(.., |(_, wanted)| *wanted == tid) {
            Tracee(waiter).detach(0).ok();
        }
    }

    /// Opens an address space's memory anew if it was opened through a thread that is leaving it.
    fn hand_over_files(&self, space: &Rc<RefCell<AddressSpace>>, leaving: Tid) {
        let mut contents = space.borrow_mut();
        let Some((files, opener)) = contents.files.as_mut().filter(|(_, opener)| *opener == leaving) else {
            return;
        };
        let heir = self.threads.values().find(|followed| Rc::ptr_eq(&followed.space, space));
        if let Some(heir) = heir {
            // The old file serves most purposes still. A use that it does not serve fails with an error of its own.
            files.reopen_through(heir.thread.tracee).ok();
            *opener = heir.thread.tid();
        }
    }

    fn followed(&mut self, tid: Tid) -> &mut Followed {
        self.threads.get_mut(&tid).expect("only followed threads are handled")
    }
}
