//! What `waitpid` reports.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use ptrec_raw::{Pid, Tid};

use super::doorbell::ChildSignalCount;
use super::{SignalInfo, Tracee, checked, gone, procfs, retry_if};

#[derive(Clone, Copy, Debug)]
pub enum Status {
    Stopped(Stop),
    Ended(End),
}

/// Why a traced thread stopped.
#[derive(Clone, Copy, Debug)]
pub enum Stop {
    /// A signal is about to be delivered.
    Signal(SignalInfo),
    /// We interrupted it, it is new, or SIGCONT ended a job-control stop.
    Interrupted,
    /// Job control has stopped its process.
    JobControl,
    /// It is entering or leaving a syscall.
    Syscall,
    /// It has made a thread or process, and is still in the syscall.
    Spawned(Tid),
    /// It has become a new program, and is still in the syscall.
    Exec { former: Tid },
    /// It will run no more instructions.
    Exiting(End),
}

/// How a thread or process ended.
#[derive(Clone, Copy, Debug)]
pub struct End(i32);

impl End {
    pub fn signal(self) -> Option<i32> {
        libc::WIFSIGNALED(self.0).then(|| libc::WTERMSIG(self.0))
    }

    pub fn shell_status(self) -> u8 {
        self.signal().map_or(libc::WEXITSTATUS(self.0), |signal| 128 + signal) as u8
    }
}

thread_local! {
    /// Reports that have been taken from the kernel, and not handed on yet.
    static TAKEN: RefCell<VecDeque<(Tid, Status)>> = const { RefCell::new(VecDeque::new()) };
}

/// The next report about any child or traced thread, if one waits.
///
/// Linux always reports the same thread first, which would starve others while that one is stepped. So this takes all
/// reports that wait before it hands one on.
pub fn next_status() -> io::Result<Option<(Tid, Status)>> {
    TAKEN.with_borrow_mut(|taken| {
        while let Some((tid, status)) = taken.pop_front() {
            // A thread that has been killed since has a newer report.
            if matches!(status, Status::Ended(_) | Status::Stopped(Stop::Exiting(_)))
                || !Tracee(tid).is_dying()
            {
                return Ok(Some((tid, status)));
            }
        }
        loop {
            match wait(-1) {
                Ok(Some(report)) => taken.push_back(report),
                Err(error) if error.raw_os_error() != Some(libc::ECHILD) => return Err(error),
                _ => return Ok(taken.pop_front()),
            }
        }
    })
}

/// The next report about this child, if one waits.
pub fn poll_child(child: Pid) -> io::Result<Option<Status>> {
    Ok(wait(child.0)?.map(|(_, status)| status))
}

impl Tracee {
    /// Waits for this thread's next stop. Its exit is left for [`next_status`] to report, and is ESRCH here.
    /// [`super::Doorbell::ring_for_children`] must have been called.
    pub fn wait_for_stop(self) -> io::Result<Stop> {
        TAKEN.with_borrow_mut(|taken| {
            let position = loop {
                if let Some(position) = taken.iter().position(|(tid, _)| *tid == self.0) {
                    break position;
                }
                taken.push_back(self.await_report()?);
            };
            match taken[position].1 {
                Status::Ended(_) | Status::Stopped(Stop::Exiting(_)) => Err(gone()),
                Status::Stopped(stop) => taken.remove(position).map(|_| stop).ok_or_else(gone),
            }
        })
    }

    /// A blocking `waitpid` could last for ever. If the process is killed and our latest resume has skipped this
    /// thread's last stop, it may be a leader that is reported only after its siblings, which wait for us.
    fn await_report(self) -> io::Result<(Tid, Status)> {
        const SUSPICIOUS_DELAY: Duration = Duration::from_millis(20);
        loop {
            let signals = ChildSignalCount::now();
            if let Some(report) = wait(self.0.0)? {
                return Ok(report);
            }
            if !signals.wait_for_next(SUSPICIOUS_DELAY)
                && procfs::Status::of(self.0).is_ok_and(|it| it.is_ending())
            {
                return Err(gone());
            }
        }
    }

    fn describe(self, status: i32) -> io::Result<Stop> {
        let thread = || Ok::<_, io::Error>(Tid(self.event_message()? as i32));
        Ok(match (status >> 16, libc::WSTOPSIG(status)) {
            (0, signal) if signal == libc::SIGTRAP | 0x80 => Stop::Syscall,
            (0, _) => Stop::Signal(self.signal_info()?),
            (libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => Stop::Interrupted,
            (libc::PTRACE_EVENT_STOP, _) => Stop::JobControl,
            (libc::PTRACE_EVENT_EXEC, _) => Stop::Exec { former: thread()? },
            (libc::PTRACE_EVENT_EXIT, _) => Stop::Exiting(End(self.event_message()? as i32)),
            _ => Stop::Spawned(thread()?),
        })
    }
}

fn wait(id: i32) -> io::Result<Option<(Tid, Status)>> {
    loop {
        let mut status = 0;
        // SAFETY: `waitpid` writes only the status.
        let wait = || checked(unsafe { libc::waitpid(id, &mut status, libc::WNOHANG | libc::__WALL) });
        let tid = Tid(retry_if(wait, is_unexpected)?);
        if tid.0 == 0 {
            return Ok(None);
        } else if !libc::WIFSTOPPED(status) {
            return Ok(Some((tid, Status::Ended(End(status)))));
        } else if let Ok(stop) = Tracee(tid).describe(status) {
            return Ok(Some((tid, Status::Stopped(stop))));
        }
        // It was killed just after it stopped, and that will be reported.
    }
}

/// Waiting fails in the ordinary course of things only when there is nobody to wait for.
fn is_unexpected(error: &io::Error) -> bool {
    error.raw_os_error() != Some(libc::ECHILD)
}
