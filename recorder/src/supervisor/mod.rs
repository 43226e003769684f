//! Follows threads, forks, execs and signals with ptrace, and hands each thread to the engine while the window is open.
//!
//! # Policy
//!
//! The program matters more than the recording: it must behave as it does natively, and run on whatever becomes of us.
//!
//! A thread can be changed only while it is stopped, and stopping all threads at once would hold the program up for as
//! long as its slowest thread takes. So the supervisor never does. A decision, such as opening the window, taking a
//! snapshot or giving up on a process, is only noted, and the threads that it concerns are interrupted. Each thread then
//! catches up with all decisions at its next stop, in [`Supervisor::proceed`]. That compares the thread with the
//! present state, and not with each change, so it does not matter how many decisions a thread has slept through.
//!
//! Threads are followed outside the window too, but run natively there. Once the window has closed for good they are
//! detached, and the session ends when none is left.
//!
//! # Parts
//!
//! This file handles ordinary stops, `lifecycle` the stops at which threads come and go, and `failure` what goes wrong
//! in either. The rest are parts with their own state, which know nothing of [`Supervisor`]:
//!
//! | Part | Job |
//! |---|---|
//! | `seize` | takes hold of the command or a running process |
//! | `threads` | the table of traced threads and their address spaces |
//! | `signals` | passes signals on, and finds handlers and fatal signals |
//! | `window`, `phase` | decide which part of the run is recorded |
//! | `sites`, `breakpoints` | find the addresses that the window waits for, and catch threads there |
//! | `trigger` | times calls for `--trigger` |
//! | `clone_call` | reads how a child was made |

mod breakpoints;
mod clone_call;
mod failure;
mod lifecycle;
mod phase;
mod seize;
mod signals;
mod sites;
mod threads;
mod trigger;
mod window;

use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ptrec_raw::{EventKind, GapCause, Tid};

use crate::engines::interface::{Ending, Engine, Origin, StopOutcome};
use crate::linux::limits::CpuBudget;
use crate::linux::{SpaceFiles, Stop, Thread, WaitStatus};
use crate::messages::say;
use crate::output::Output;
use crate::statistics::Statistics;
use breakpoints::Breakpoints;
use phase::Phase;
pub use seize::{IfSupervisorDies, Seized};
use signals::FatalSignals;
pub use sites::LocationSpec;
use threads::Threads;
pub use trigger::TriggerSettings;
use window::Window;
pub use window::WindowSettings;

/// The longest that the supervisor sleeps, and so how late it may notice a limit or a failure of the output.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// How long a state that normally passes at once may last before we act on it.
pub const LINGERING_TIME: Duration = Duration::from_secs(1);

pub struct Supervisor {
    engine: Box<dyn Engine>,
    output: Arc<Output>,
    window: Window,
    threads: Threads,
    fatal_signals: FatalSignals,
    /// What each thread gets at its first stop.
    ptrace_options: i32,
    cpu_budget: Option<CpuBudget>,
    /// Whether something that the user asked for could not be recorded.
    has_failed: bool,
}

/// What the supervisor and its engine have to say at the end.
pub struct SupervisorReport {
    /// Whether something that the user asked for was not recorded. The user has been told why.
    pub has_failed: bool,
    pub warnings: Vec<String>,
    pub statistics: Statistics,
}

/// Why a thread is let go for good.
struct Departure {
    /// The gap that this leaves, unless the user wanted the recording to end here.
    gap: Option<GapCause>,
}

impl Supervisor {
    /// Begins to follow the seized threads. After an error nothing has been done to them.
    pub fn start(
        seized: &Seized,
        window: WindowSettings,
        trigger: Option<TriggerSettings>,
        engine: Box<dyn Engine>,
        output: Arc<Output>,
    ) -> Result<Self> {
        let mut supervisor = Self {
            engine,
            output,
            window: Window::new(window, trigger),
            threads: Threads::default(),
            fatal_signals: FatalSignals::default(),
            ptrace_options: seized.ptrace_options(),
            cpu_budget: CpuBudget::new(),
            has_failed: false,
        };
        supervisor.adopt(seized)?;
        Ok(supervisor)
    }

    /// Takes in what `waitpid` has reported about a thread, and lets the thread run on.
    pub fn on_status(&mut self, tid: Tid, status: WaitStatus) {
        match status {
            WaitStatus::Ended(termination) => self.on_death(tid, termination),
            WaitStatus::Stopped(stop) => self.contain(tid, |this| this.on_stop(tid, stop)),
        }
    }

    /// Has the engine answer the threads that wait for it.
    pub fn serve_requests(&mut self) {
        // A thread whose request a panic has left unanswered is interrupted when the window closes.
        self.catching_panics(|this| this.engine.poll());
    }

    /// Has the engine do a little of what can wait. Returns how long the supervisor may then sleep.
    pub fn let_engine_work(&mut self) -> Duration {
        self.catching_panics(|this| this.engine.work()).unwrap_or(POLL_INTERVAL).min(POLL_INTERVAL)
    }

    /// Begins a snapshot. Each recorded thread adds its part at its next stop.
    pub fn take_snapshot(&mut self, reason: impl Display) {
        let number = self.output.begin_snapshot();
        say(format_args!("snapshot {number}: {reason}"));
        for traced in self.threads.iter_mut().filter(|traced| traced.is_recorded) {
            traced.owed_snapshots.push(number);
            traced.interrupt();
        }
    }

    /// Lets every thread go at its next stop: on purpose, or else leaving gaps with this cause.
    pub fn close_window(&mut self, gap: Option<GapCause>) {
        self.enter(Phase::Closed(gap));
    }

    pub fn is_window_closed(&self) -> bool {
        matches!(self.window.phase(), Phase::Closed(_))
    }

    pub fn window_first_opened(&self) -> Option<Instant> {
        self.window.first_opened()
    }

    /// Whether every thread has ended or been let go.
    pub fn has_no_threads(&self) -> bool {
        self.threads.is_empty()
    }

    /// Shuts the engine down, and tells the user of code that was asked for and never found.
    pub fn finish(self) -> SupervisorReport {
        let has_missed_location = self.window.report_misses();
        let report = self.engine.shut_down();
        for error in &report.errors {
            say(format_args!("error: {error}"));
        }
        SupervisorReport {
            has_failed: self.has_failed || has_missed_location || !report.errors.is_empty(),
            warnings: report.warnings,
            statistics: report.statistics,
        }
    }

    /// Changes the window's phase. Each thread follows at its next stop.
    fn enter(&mut self, phase: Phase) {
        self.window.enter(phase);
        for traced in self.threads.iter() {
            traced.interrupt();
        }
    }

    fn on_stop(&mut self, tid: Tid, stop: Stop) -> Result<()> {
        match stop {
            Stop::Exec { former } => return self.on_exec(tid, former),
            Stop::Exiting(termination) => return self.on_exit(tid, termination),
            _ => {}
        }
        let Some(traced) = self.threads.get_mut(tid) else {
            self.threads.hold_unclaimed(tid, stop);
            return Ok(());
        };
        let thread = traced.thread;
        traced.signals.on_stop(&stop);

        // The engine comes first, since only it can give the thread its own registers, which all the rest reads.
        let outcome =
            if traced.is_recorded { self.engine.stopped(thread, &stop)? } else { StopOutcome::default() };
        if outcome.own_trap {
            traced.signals.discard_undelivered();
        }
        let awaits_trap = traced.space.borrow().breakpoints.awaits_trap(thread, &stop)?;
        match stop {
            Stop::Spawned(child) => self.on_spawn(thread, child),
            Stop::Signal(info) if !outcome.own_trap => {
                let is_breakpoint = traced.space.borrow().breakpoints.undo_trap(thread, &info)?;
                if !is_breakpoint {
                    return Ok(traced.signals.deliver(thread, info)?);
                }
            }
            Stop::Interrupted | Stop::JobControl if !outcome.unfinished => {
                let handler_entry = traced.signals.after_interruption(thread, &stop)?;
                if let Some(event) = handler_entry.filter(|_| traced.is_recorded) {
                    self.engine.note(thread, event);
                }
            }
            _ => {}
        }

        if matches!(stop, Stop::JobControl) && self.departure(tid).is_none() {
            return Ok(thread.tracee.listen()?);
        }
        let is_between_instructions =
            !(outcome.unfinished || awaits_trap || matches!(stop, Stop::Spawned(_)));
        if is_between_instructions {
            return self.proceed(thread, None);
        }
        // The thread cannot catch up here. But this stop has used up any interruption that we asked for, and the
        // syscall that it is in may block for long. So ask again.
        let is_in_syscall = matches!(stop, Stop::Syscall | Stop::Spawned(_));
        if is_in_syscall && (self.departure(tid).is_some() || self.is_on_wrong_side_of_window(tid)) {
            thread.tracee.interrupt()?;
        }
        self.resume(thread)
    }

    /// Brings a thread that is stopped between instructions in line with all decisions so far, and lets it run.
    ///
    /// `origin` is where the thread comes from, if it is new.
    fn proceed(&mut self, thread: Thread, origin: Option<Origin>) -> Result<()> {
        let tid = thread.tid();
        let space = Rc::clone(&self.threads[tid].space);
        if self.departure(tid).is_none() {
            let files = space.borrow_mut().files(thread)?;
            self.on_arrival(thread, &files, &mut space.borrow_mut().breakpoints)?;
        }
        for number in std::mem::take(&mut self.threads[tid].owed_snapshots) {
            self.engine.note(thread, EventKind::Snapshot(number));
        }
        // Its arrival may just have closed the window.
        if let Some(Departure { gap }) = self.departure(tid) {
            self.release(thread, gap, None);
            return Ok(());
        }

        let files = space.borrow_mut().files(thread)?;
        if !std::mem::replace(&mut self.threads[tid].has_ptrace_options, true) {
            thread.tracee.set_options(self.ptrace_options)?;
        }
        let crosses_window = self.is_on_wrong_side_of_window(tid);
        if crosses_window {
            signals::undo_spurious_failure(thread)?;
        }
        // The engine copies code when it begins, and must not find an `int3` that it has not been told of.
        space.borrow_mut().breakpoints.lift_if_outdated(thread, self.window.phase())?;
        if crosses_window && self.window.is_open() {
            self.begin_stream(thread, origin, &files)?;
        } else if crosses_window {
            self.end_stream(tid, Ending::Detach(None));
        }
        if std::mem::take(&mut self.threads[tid].is_owed_a_stream) && !self.window.is_open() {
            self.output.add_unrecorded_thread(thread, None);
        }

        let breakpoints = &mut space.borrow_mut().breakpoints;
        self.update_breakpoints(thread, &files, breakpoints)?;
        breakpoints.step_over(thread)?;
        self.resume(thread)
    }

    /// Acts on the address at which a thread stands: it may open or close the window, or belong to the trigger.
    fn on_arrival(
        &mut self,
        thread: Thread,
        files: &SpaceFiles,
        breakpoints: &mut Breakpoints,
    ) -> Result<()> {
        if let Some(phase) = self.window.on_arrival(thread, files, breakpoints)? {
            self.enter(phase);
        }
        let calls = &mut self.threads[thread.tid()].trigger_calls;
        if let Some(trigger) = self.window.armed_trigger()
            && let Some(took) = trigger.on_arrival(thread, files, breakpoints, calls)?
        {
            self.take_snapshot(format_args!("a call in thread {} took {took:.1?}", thread.tid()));
        }
        Ok(())
    }

    fn update_breakpoints(
        &mut self,
        thread: Thread,
        files: &SpaceFiles,
        breakpoints: &mut Breakpoints,
    ) -> Result<()> {
        let Some(addresses) = self.window.addresses_if_changed(thread, files, breakpoints)? else {
            return Ok(());
        };
        if self.window.is_open() {
            self.engine.set_breakpoints(thread, &addresses);
            if self.engine.stops_at_breakpoints() {
                return Ok(());
            }
        }
        breakpoints.plant(thread, &files.memory, &addresses).context("cannot set a breakpoint")
    }

    fn resume(&mut self, thread: Thread) -> Result<()> {
        if self.threads[thread.tid()].is_recorded {
            self.engine.resume(thread)
        } else {
            Ok(thread.tracee.resume()?)
        }
    }

    /// Whether a thread is recorded although the window is not open, or the other way round.
    fn is_on_wrong_side_of_window(&self, tid: Tid) -> bool {
        self.threads[tid].is_recorded != self.window.is_open()
    }

    /// `None` unless the thread is to be let go.
    fn departure(&self, tid: Tid) -> Option<Departure> {
        match (&self.threads[tid].abandoned, self.window.phase()) {
            (Some(cause), _) => Some(Departure { gap: Some(cause.clone()) }),
            (None, Phase::Closed(gap)) => Some(Departure { gap: gap.clone() }),
            (None, Phase::Waiting | Phase::Open) => None,
        }
    }

    /// Lets a stopped thread go for good, with the signal that it has stopped for.
    ///
    /// Each step is taken whether or not the one before it worked, since a thread that stays stopped is the worst end.
    fn release(&mut self, thread: Thread, gap: Option<GapCause>, signal: Option<i32>) {
        let tid = thread.tid();
        let lifted = self.threads[tid].space.borrow_mut().breakpoints.lift(thread);
        if let Err(error) = lifted.and_then(|()| signals::undo_spurious_failure(thread))
            && !thread.tracee.is_dying()
        {
            say(format_args!("error: cannot undo all that was done to thread {tid}: {error}"));
            self.has_failed = true;
        }
        let traced = &self.threads[tid];
        if traced.is_recorded {
            self.end_stream(tid, Ending::Detach(gap));
        } else if traced.is_owed_a_stream || traced.abandoned.is_some() {
            self.output.add_unrecorded_thread(thread, gap);
        }
        // Detaching fails only for a thread that has been killed, and its last stop is yet to come.
        if self.threads.is_waiting_to_trace(tid) || thread.tracee.detach(signal.unwrap_or(0)).is_ok() {
            self.threads.forget(tid);
        }
    }

    fn begin_stream(&mut self, thread: Thread, origin: Option<Origin>, files: &SpaceFiles) -> Result<()> {
        let traced = &mut self.threads[thread.tid()];
        let origin = traced.recorded_sibling().map(Origin::Sharing).or(origin).unwrap_or(Origin::Running);
        self.engine.begin(thread, origin, files)?;
        traced.mark_recorded();
        Ok(())
    }

    /// Does nothing for a thread that is not being recorded.
    fn end_stream(&mut self, tid: Tid, ending: Ending) {
        let Some(traced) = self.threads.get_mut(tid).filter(|traced| traced.is_recorded) else { return };
        traced.mark_unrecorded();
        let thread = traced.thread;
        // After a panic the stream has no end, which the converter marks as a gap.
        self.catching_panics(|this| this.engine.end(thread, ending));
    }
}
