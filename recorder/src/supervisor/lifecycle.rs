//! The stops at which threads come, change programs and go.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use anyhow::Result;
use ptrec_raw::{EventKind, Pid, Tid};

use super::clone_call::CloneCall;
use super::seize::{self, Seized};
use super::threads::AddressSpace;
use super::{LINGERING_TIME, Supervisor, signals};
use crate::engines::interface::{Ending, Origin};
use crate::linux::{SpaceFiles, Stop, Termination, Thread, Tracee, WaitStatus, procfs};
use crate::panic_point::panic_point;

impl Supervisor {
    pub(super) fn adopt(&mut self, seized: &Seized) -> Result<()> {
        let first = seized.first_thread();
        let mut space = AddressSpace::default();
        self.window.prepare(first, &space.files(first)?)?;
        if self.window.obeys_marks() {
            self.output.note_marks();
        }
        let space = Rc::new(RefCell::new(space));
        for thread in seized.threads() {
            self.threads.follow(thread, Rc::clone(&space));
        }
        if seized.is_launched() {
            self.contain(first.tid(), |this| this.proceed(first, Some(Origin::Launched)));
            return Ok(());
        }
        for thread in seized.threads() {
            self.threads[thread.tid()].interrupt();
        }
        // Once one thread has stopped, the window's breakpoints are in place. A handshake promises that.
        if let Ok(stop) = first.tracee.wait_for_stop() {
            self.on_status(first.tid(), WaitStatus::Stopped(stop));
        }
        Ok(())
    }

    /// Starts a new thread or process. Its parent stays stopped meanwhile, so the engine sees both as they were at the
    /// moment of the fork.
    pub(super) fn on_spawn(&mut self, parent: Thread, tid: Tid) {
        let tracee = Tracee(tid);
        // A child that has no first stop was killed before it ran.
        let Some(stop) = self.threads.claim(tid).or_else(|| tracee.wait_for_stop().ok()) else { return };
        let traced_parent = &self.threads[parent.tid()];
        let parents_space = Rc::clone(&traced_parent.space);
        let is_parent_recorded = traced_parent.is_recorded;
        let abandoned = traced_parent.abandoned.clone();

        let call = CloneCall::read(parent.tracee, parents_space.borrow().memory_if_open().as_deref());
        // The child must be followed even if the call is unknown, if only to be let go. `/proc` allows a good guess.
        let is_thread = match &call {
            Ok(call) => call.makes_thread,
            Err(_) => procfs::process_of(tid).is_ok_and(|pid| pid == parent.pid),
        };
        let shares_memory = call.as_ref().map_or(is_thread, |call| call.shares_memory);

        let child = Thread { pid: if is_thread { parent.pid } else { Pid(tid.0) }, tracee };
        let space = if shares_memory { Rc::clone(&parents_space) } else { Rc::default() };
        let traced = self.threads.follow(child, Rc::clone(&space));
        traced.abandoned = abandoned;
        traced.is_owed_a_stream = is_parent_recorded;
        self.contain(tid, |this| {
            panic_point("spawn");
            if !shares_memory {
                set_up_copy(&mut space.borrow_mut(), &parents_space.borrow(), tracee, &call)?;
            }
            // A parent that was killed just now has no more use for the memory that it might have shared.
            if let Err(error) = call
                && !parent.tracee.is_dying()
            {
                return Err(anyhow::Error::new(error).context("it is not known whose memory it has"));
            }
            if matches!(stop, Stop::JobControl) {
                // The child was born into a group-stop. Have it stop again once the engine has it.
                tracee.interrupt()?;
            }
            let origin = (is_parent_recorded && !shares_memory).then_some(Origin::Forked(parent.tid()));
            this.proceed(child, origin)
        });
    }

    /// Starts new processes whose parents were killed before they could report them.
    pub fn adopt_orphans(&mut self) {
        for (tid, stop) in self.threads.claim_older_than(LINGERING_TIME) {
            self.threads.follow(Thread { pid: Pid(tid.0), tracee: Tracee(tid) }, Rc::default());
            self.on_status(tid, WaitStatus::Stopped(stop));
        }
    }

    /// A thread that is not its process's leader takes the leader's id when it execs. Its own was `former`.
    pub(super) fn on_exec(&mut self, tid: Tid, former: Tid) -> Result<()> {
        let thread = Thread { pid: Pid(tid.0), tracee: Tracee(tid) };
        if former != tid {
            // The old leader has been killed, and its death is never reported.
            self.end_stream(tid, Ending::Vanished(None));
        }
        let Some(traced) = self.threads.after_exec(former, thread) else {
            return Ok(thread.tracee.detach(0)?);
        };

        // The engine has to learn that the old program is gone, even if the new one cannot be followed.
        let path = seize::finish_exec(thread.tracee);
        let files = traced.space.borrow_mut().files(thread);
        if traced.is_recorded {
            self.engine.exec(thread, former, path.as_deref().unwrap_or_default(), files.as_ref().ok())?;
        }
        path?;
        files?;
        self.proceed(thread, None)
    }

    /// A thread's last stop, at which its registers and memory can still be read.
    pub(super) fn on_exit(&mut self, tid: Tid, termination: Termination) -> Result<()> {
        self.threads.claim(tid);
        if let Some(traced) = self.threads.get(tid).filter(|traced| traced.is_recorded) {
            let thread = traced.thread;
            let ending = match self.catching_panics(|this| this.record_last_stop(thread, termination)) {
                Some(Ok(())) => Ending::Exit,
                Some(Err(_)) | None => self.ending_without_last_stop(tid, termination),
            };
            self.end_stream(tid, ending);
        }
        self.threads.forget(tid);
        // This drops PTRACE_O_EXITKILL. The supervisor may end before the thread has, and that must not kill the rest
        // of its process.
        Tracee(tid).set_options(Tracee::FOLLOW)?;
        Ok(Tracee(tid).resume()?)
    }

    pub(super) fn on_death(&mut self, tid: Tid, termination: Termination) {
        self.threads.claim(tid);
        let ending = self.ending_without_last_stop(tid, termination);
        self.end_stream(tid, ending);
        self.threads.forget(tid);
        // A leader's death is reported last, and its id may then be used again.
        self.fatal_signals.forget(Pid(tid.0));
    }

    fn record_last_stop(&mut self, thread: Thread, termination: Termination) -> Result<()> {
        self.engine.stopped(thread, &Stop::Exiting(termination))?;
        if let Some(signal) = termination.signal() {
            self.note_fatal_signal(thread, signal)?;
        }
        Ok(())
    }

    /// Notes the signal in the stream of the thread that took it. No thread stops for SIGKILL, so that goes to the
    /// first to exit. It fails if the thread has left its last stop, which then counts as skipped.
    fn note_fatal_signal(&mut self, thread: Thread, signal: i32) -> io::Result<()> {
        if self.fatal_signals.is_noted(thread.pid) {
            return Ok(());
        }
        let mut of_process = self.threads.iter().filter(|traced| traced.thread.pid == thread.pid);
        let taker =
            of_process.find_map(|traced| Some((traced.thread.tid(), traced.signals.delivering(signal)?)));
        if taker.is_some_and(|(tid, _)| tid != thread.tid()) {
            return Ok(());
        }
        let registers = thread.tracee.registers()?;
        let files = self.threads[thread.tid()].space.borrow_mut().files(thread).ok();
        let memory = files.as_ref().map(|files| &*files.memory);
        let fatal = signals::describe_fatal(signal, taker.map(|(_, info)| info), registers, memory);
        self.fatal_signals.note(thread.pid);
        self.engine.note(thread, EventKind::FatalSignal(fatal));
        Ok(())
    }

    /// A kill that comes just before we resume a thread makes us skip its last stop. Its signal is still known then,
    /// and its registers are not.
    fn ending_without_last_stop(&mut self, tid: Tid, termination: Termination) -> Ending {
        if let Some(signal) = termination.signal()
            && let Some(traced) = self.threads.get(tid).filter(|traced| traced.is_recorded)
            && !self.fatal_signals.is_noted(traced.thread.pid)
        {
            self.fatal_signals.note(traced.thread.pid);
            return Ending::Vanished(Some(signals::describe_unseen_fatal(signal)));
        }
        Ending::Vanished(None)
    }
}

/// Sets up the address space of a fork's child, which has a copy of its parent's memory with any `int3` in it.
fn set_up_copy(
    space: &mut AddressSpace,
    parents: &AddressSpace,
    child: Tracee,
    call: &io::Result<CloneCall>,
) -> Result<()> {
    let files = match call.as_ref().ok().and_then(|call| call.syscall_instruction) {
        Some(instruction) => SpaceFiles::open_child(child, instruction),
        None => SpaceFiles::open(child),
    };
    // The breakpoints are taken over even if the files cannot be opened, so that they can be lifted.
    let memory = files.as_ref().ok().map(|files| Rc::clone(&files.memory));
    space.breakpoints = parents.breakpoints.for_copy(memory);
    space.set_files(files.map_err(seize::explain_unreadable_memory)?, child.0);
    Ok(())
}
