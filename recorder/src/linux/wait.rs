//! What `waitpid` reports about children and traced threads.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use ptrec_raw::{Pid, Tid};
use rustix::process::WaitOptions;

use super::doorbell::ChildSignalCount;
use super::{SignalInfo, Tracee, gone, procfs, retry_if};

/// `PTRACE_O_TRACESYSGOOD` adds this bit to SIGTRAP for a syscall-stop.
const SYSCALL_STOP_BIT: i32 = 0x80;
/// A wait status has the number of a ptrace event from this bit up.
const EVENT_SHIFT: u32 = 16;
/// A shell adds this to the number of the signal that killed a command.
const SHELL_SIGNAL_BASE: i32 = 128;

#[derive(Clone, Copy, Debug)]
pub enum WaitStatus {
    Stopped(Stop),
    Ended(Termination),
}

/// Why a traced thread stopped. Each variant gives the name that ptrace(2) has for it.
#[derive(Clone, Copy, Debug)]
pub enum Stop {
    /// A signal-delivery-stop: the signal is about to be delivered.
    Signal(SignalInfo),
    /// A `PTRACE_EVENT_STOP`: we interrupted it, it is new, or SIGCONT has ended a group-stop.
    Interrupted,
    /// A group-stop: job control has stopped its process.
    JobControl,
    /// A syscall-stop: it is entering or leaving a syscall.
    Syscall,
    /// A `PTRACE_EVENT_CLONE`, `FORK` or `VFORK`: it has made this thread or process, and is still in the syscall.
    Spawned(Tid),
    /// A `PTRACE_EVENT_EXEC`: it has become a new program, and is still in the syscall.
    Exec { former: Tid },
    /// A `PTRACE_EVENT_EXIT`: it will run no more instructions.
    Exiting(Termination),
}

/// How a thread or process ended, as a wait status.
#[derive(Clone, Copy, Debug)]
pub struct Termination(i32);

impl Termination {
    /// The signal that killed it, if one did.
    pub fn signal(self) -> Option<i32> {
        libc::WIFSIGNALED(self.0).then(|| libc::WTERMSIG(self.0))
    }

    pub fn shell_status(self) -> u8 {
        self.signal().map_or(libc::WEXITSTATUS(self.0), |signal| SHELL_SIGNAL_BASE + signal) as u8
    }
}

/// Reports that have been taken from the kernel, and not handed on yet.
///
/// There are two reasons to hold them. Linux always reports the same thread first, which would starve the others while
/// that one is stepped. And code that waits for one thread's next stop may find its exit, which is the main loop's to
/// handle.
struct ReportQueue {
    reports: VecDeque<(Tid, WaitStatus)>,
    /// How many stops have passed through it.
    stops: u64,
}

thread_local! {
    /// A tracee belongs to the one thread that seized it, and so do its reports. This queue only extends the kernel's
    /// own queue for that thread. A second one would take reports that the first is waiting for, so it is not a value
    /// that callers could make.
    static QUEUE: RefCell<ReportQueue> = const { RefCell::new(ReportQueue { reports: VecDeque::new(), stops: 0 }) };
}

/// The next report about any child or traced thread, if one waits. Threads take turns.
pub fn next_status() -> io::Result<Option<(Tid, WaitStatus)>> {
    QUEUE.with_borrow_mut(ReportQueue::next)
}

/// How many ptrace stops have been reported to this thread.
pub fn stops_so_far() -> u64 {
    QUEUE.with_borrow(|queue| queue.stops)
}

/// The next report about this child, if one waits. It is for a process that traces nothing.
pub fn poll_child(child: Pid) -> io::Result<Option<WaitStatus>> {
    Ok(poll(Some(Tid(child.0)))?.map(|(_, status)| status))
}

impl Tracee {
    /// Waits for this thread's next stop. Its exit is left for [`next_status`] to report, and is ESRCH here.
    /// [`super::Doorbell::ring_for_children`] must have been called.
    pub fn wait_for_stop(self) -> io::Result<Stop> {
        QUEUE.with_borrow_mut(|queue| queue.next_stop_of(self.0))
    }
}

impl ReportQueue {
    fn next(&mut self) -> io::Result<Option<(Tid, WaitStatus)>> {
        while let Some((tid, status)) = self.reports.pop_front() {
            let is_last = matches!(status, WaitStatus::Ended(_) | WaitStatus::Stopped(Stop::Exiting(_)));
            // A thread that has been killed since this report was taken has a newer one.
            if is_last || !Tracee(tid).is_dying() {
                return Ok(Some((tid, status)));
            }
        }
        // All that wait are taken before one is handed on, so that each thread has its turn.
        loop {
            match poll(None) {
                Ok(Some(report)) => self.push(report),
                Err(error) if is_unexpected(&error) => return Err(error),
                Ok(None) | Err(_) => return Ok(self.reports.pop_front()),
            }
        }
    }

    fn next_stop_of(&mut self, tid: Tid) -> io::Result<Stop> {
        let index = loop {
            if let Some(index) = self.reports.iter().position(|(reported, _)| *reported == tid) {
                break index;
            }
            self.push(await_report(tid)?);
        };
        match self.reports[index].1 {
            WaitStatus::Ended(_) | WaitStatus::Stopped(Stop::Exiting(_)) => Err(gone()),
            WaitStatus::Stopped(stop) => {
                self.reports.remove(index);
                Ok(stop)
            }
        }
    }

    fn push(&mut self, report: (Tid, WaitStatus)) {
        if matches!(report.1, WaitStatus::Stopped(_)) {
            self.stops += 1;
        }
        self.reports.push_back(report);
    }
}

/// A blocking `waitpid` could last for ever. If the process is killed and our latest resume has skipped this thread's
/// last stop, it may be a leader that is reported only after its siblings, which wait for us.
fn await_report(tid: Tid) -> io::Result<(Tid, WaitStatus)> {
    /// After this long without a SIGCHLD, it is worth reading `/proc` to see whether the thread is still alive.
    const SUSPICIOUS_DELAY: Duration = Duration::from_millis(20);
    loop {
        let signals = ChildSignalCount::now();
        if let Some(report) = poll(Some(tid))? {
            return Ok(report);
        }
        if !signals.wait_for_next(SUSPICIOUS_DELAY)
            && procfs::Status::of(tid).is_ok_and(|status| status.is_ending())
        {
            return Err(gone());
        }
    }
}

/// Asks the kernel for a report about this thread, or about any, without waiting.
fn poll(wanted: Option<Tid>) -> io::Result<Option<(Tid, WaitStatus)>> {
    // `__WALL` includes threads, which are not children in the usual sense.
    let options = WaitOptions::NOHANG | WaitOptions::from_bits_retain(libc::__WALL.cast_unsigned());
    let wanted = wanted.and_then(|tid| rustix::process::Pid::from_raw(tid.0));
    let wait = || match wanted {
        Some(_) => Ok(rustix::process::waitpid(wanted, options)?),
        None => Ok(rustix::process::wait(options)?),
    };
    while let Some((id, status)) = retry_if(wait, is_unexpected)? {
        let tid = Tid(id.as_raw_pid());
        if !status.stopped() {
            return Ok(Some((tid, WaitStatus::Ended(Termination(status.as_raw())))));
        }
        // This fails if the thread was killed just after it stopped, and that will be reported.
        if let Ok(stop) = describe_stop(Tracee(tid), status.as_raw()) {
            return Ok(Some((tid, WaitStatus::Stopped(stop))));
        }
    }
    Ok(None)
}

fn describe_stop(tracee: Tracee, status: i32) -> io::Result<Stop> {
    const NO_EVENT: i32 = 0;
    let message = || tracee.event_message().map(|message| message as i32);
    Ok(match (status >> EVENT_SHIFT, libc::WSTOPSIG(status)) {
        (NO_EVENT, signal) if signal == libc::SIGTRAP | SYSCALL_STOP_BIT => Stop::Syscall,
        (NO_EVENT, _) => Stop::Signal(tracee.signal_info()?),
        (libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => Stop::Interrupted,
        (libc::PTRACE_EVENT_STOP, _) => Stop::JobControl,
        (libc::PTRACE_EVENT_EXEC, _) => Stop::Exec { former: Tid(message()?) },
        (libc::PTRACE_EVENT_EXIT, _) => Stop::Exiting(Termination(message()?)),
        _ => Stop::Spawned(Tid(message()?)),
    })
}

/// Waiting fails in the ordinary course of things only when there is nobody to wait for.
fn is_unexpected(error: &io::Error) -> bool {
    error.raw_os_error() != Some(libc::ECHILD)
}
