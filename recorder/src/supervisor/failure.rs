//! What the supervisor does when it cannot go on recording.
//!
//! The program matters more than the recording, and with `-p` it may be somebody's server. A thread that runs translated
//! code dies with the supervisor, and one that we left stopped would hang. So a failure never ends the supervisor while
//! it holds threads:
//!
//! - An error about a thread ends the recording of that thread's process. Its threads get their own registers back,
//!   leave a gap, and run on natively. Other processes are still recorded. The whole process goes because its threads
//!   share code, and one that ran unrecorded could change that code unseen.
//! - A panic, or a limit that is about to kill the supervisor, does the same for all processes. After a panic nothing
//!   more is written, since the state that packets are made from can no longer be trusted.
//!
//! Either way the cause is named at once, and ptrec's status is 125. An error that only says that a thread has died is
//! no failure: any thread may be killed at any moment, and its death is reported in its turn.

use std::panic::{self, AssertUnwindSafe};

use anyhow::{Result, anyhow};
use ptrec_cli::MemoryReserve;
use ptrec_raw::{GapCause, Tid};

use super::Supervisor;
use crate::engines::interface::Unsupported;
use crate::linux::{self, Tracee, limits, procfs};
use crate::messages::say;

impl Supervisor {
    /// Closes the window if a resource limit is about to end the supervisor, and with it the program.
    pub fn stay_within_limits(&mut self) {
        let reason = if let Some(budget) = self.cpu_budget.as_ref().filter(|budget| budget.is_nearly_spent())
        {
            format!("ptrec has used most of the {:?} of CPU time that `ulimit -t` allows", budget.limit)
        } else if MemoryReserve::is_spent() {
            format!("ptrec has run out of memory: {}", limits::our_memory_limit().unwrap_or_default())
        } else {
            return;
        };
        say(format_args!("error: {reason}; the program runs on unrecorded"));
        self.has_failed = true;
        self.close_window(Some(GapCause::Unsupported(reason)));
    }

    /// Runs a part of the supervisor's work. Returns `None` if it panics.
    ///
    /// The session's panic hook has stopped the output by then, so nothing half-done reaches the disk, and its loop
    /// closes the window. All that must still work is giving threads their registers back.
    pub(super) fn catching_panics<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Option<T> {
        let result = panic::catch_unwind(AssertUnwindSafe(|| work(self)));
        self.has_failed |= result.is_err();
        result.ok()
    }

    /// Does something to a stopped thread. If that fails, the thread's process runs on unrecorded.
    pub(super) fn contain(&mut self, tid: Tid, work: impl FnOnce(&mut Self) -> Result<()>) {
        let result = self.catching_panics(work).unwrap_or_else(|| Err(anyhow!("ptrec has a bug")));
        // A dying thread makes calls fail in many ways, and not only with ESRCH.
        if let Err(error) = result
            && !linux::is_gone(&error)
            && !Tracee(tid).is_dying()
        {
            self.give_up(tid, &error);
        }
    }

    /// Lets a stopped thread go now, and the rest of its process at their next stops.
    fn give_up(&mut self, tid: Tid, error: &anyhow::Error) {
        let Some(traced) = self.threads.get_mut(tid) else { return };
        let thread = traced.thread;
        let undelivered_signal = traced.signals.take_undelivered();
        let reason = limits::explain(error);
        if traced.abandoned.is_none() {
            let name = String::from_utf8_lossy(&procfs::name(tid)).into_owned();
            say(format_args!("error: cannot record {name:?} (process {}) further: {reason}", thread.pid));
        }
        self.has_failed = true;
        let cause = GapCause::Unsupported(reason);
        self.threads.abandon_process(thread.pid, &cause);

        let unsupported = error.downcast_ref::<Unsupported>();
        if let Some(wanted) = unsupported.and_then(|unsupported| unsupported.wants_to_trace)
            && let Some(wanted) = self.threads.get(wanted).map(|traced| traced.thread)
        {
            self.threads.abandon_process(wanted.pid, &cause);
            // Linux refuses to trace a thread of the caller's own process anyway, so that is not worth waiting for.
            if wanted.pid != thread.pid {
                self.threads.wait_to_trace(tid, wanted.tid());
            }
        }
        let signal = unsupported.and_then(|unsupported| unsupported.pending_signal).or(undelivered_signal);
        self.release(thread, Some(cause), signal);
    }
}
