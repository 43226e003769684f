//! What the supervisor does when it cannot go on recording.
//!
//! The program matters more than the recording. So a failure never ends the supervisor while it holds threads:
//!
//! - An error about a thread ends the recording of that thread's process. Its threads get their own registers back,
//!   leave a gap, and run on natively. Other processes are still recorded.
//! - A panic, or a limit that is about to kill the supervisor, does the same for all processes.
//!
//! Either way the cause is named at once, and ptrec's status is 125.

use std::panic::{self, AssertUnwindSafe};

use anyhow::{Result, anyhow};
use ptrec_cli::MemoryReserve;
use ptrec_raw::{Event, EventKind, GapCause, Pid, StreamOffset, Tid};

use super::Supervisor;
use super::window::Phase;
use crate::engines::{Thread, Unsupported};
use crate::linux::{self, Tracee, limits, procfs};
use crate::{machine, say};

impl Supervisor<'_> {
    /// Runs a part of the supervisor's work, and turns a panic in it into an error.
    ///
    /// The panic hook has stopped the output by then, so nothing half-done reaches the disk, and the loop closes the
    /// window. All that must still work is giving threads their registers back.
    pub(super) fn catching_panics<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        panic::catch_unwind(AssertUnwindSafe(|| work(self))).unwrap_or_else(|_| {
            self.failed = true;
            Err(anyhow!("ptrec has a bug"))
        })
    }

    /// Closes the window if a resource limit is about to end the supervisor, and with it the program.
    pub(super) fn stay_within_limits(&mut self) {
        let reason = if let Some(budget) = self.cpu_budget.as_ref().filter(|budget| budget.is_nearly_spent())
        {
            format!("ptrec has used most of the {:?} of CPU time that `ulimit -t` allows", budget.limit)
        } else if MemoryReserve::is_spent() {
            format!("ptrec has run out of memory: {}", limits::our_memory_limit().unwrap_or_default())
        } else {
            return;
        };
        say(format_args!("error: {reason}; the program runs on unrecorded"));
        self.failed = true;
        self.enter(Phase::Closed(Some(GapCause::Unsupported(reason))));
    }

    /// Does something to a stopped thread. If that fails, the thread's process runs on unrecorded.
    pub(super) fn contain(&mut self, tid: Tid, work: impl FnOnce(&mut Self) -> Result<()>) {
        let Err(error) = self.catching_panics(work) else { return };
        // A dying thread makes calls fail in many ways. Its death is reported separately.
        if linux::is_gone(&error) || Tracee(tid).is_dying() {
            return;
        }
        let Some(followed) = self.threads.get_mut(&tid) else { return };
        let (thread, undelivered_signal) = (followed.thread, followed.undelivered_signal.take());
        let reason = limits::explain(&error);
        if followed.abandoned.is_none() {
            let name = String::from_utf8_lossy(&procfs::name(tid)).into_owned();
            say(format_args!("error: cannot record {name:?} (process {}) further: {reason}", thread.pid));
        }
        self.failed = true;
        let cause = GapCause::Unsupported(reason);
        self.abandon(thread.pid, &cause);

        let unsupported = error.downcast_ref::<Unsupported>();
        let wanted = unsupported.and_then(|what| self.threads.get(&what.wants_to_trace?));
        if let Some(wanted) = wanted.map(|followed| followed.thread) {
            self.abandon(wanted.pid, &cause);
            if wanted.pid != thread.pid {
                self.waiting_to_trace.push((tid, wanted.tid()));
            }
        }
        let signal = unsupported.and_then(|what| what.pending_signal).or(undelivered_signal);
        self.release(thread, Some(cause), signal);
    }

    /// Has each thread of a process let go at its next stop.
    fn abandon(&mut self, pid: Pid, cause: &GapCause) {
        for followed in self.threads.values_mut().filter(|followed| followed.thread.pid == pid) {
            followed.abandoned.get_or_insert_with(|| cause.clone());
            // This fails only for a thread that has died.
            followed.thread.tracee.interrupt().ok();
        }
    }

    /// Writes a stream without instructions for a thread that is let go before an engine has had it. Without one, the
    /// recording would not show that the thread existed.
    pub(super) fn note_unrecorded(&self, thread: Thread, cause: Option<GapCause>) {
        let gap = cause.map(|cause| EventKind::Gap { cause, address: None });
        let event = |kind| Event { anchor: Some(StreamOffset(0)), time: machine::now(), kind };
        let mut stream = self.output.new_stream(thread);
        let events: Vec<_> = gap.into_iter().chain([EventKind::Detach]).map(event).collect();
        stream.append(&[], &events);
    }
}
