//! What `waitpid` reports.

use std::io;

use ptrec_raw::{Pid, Tid};

use super::{SignalInfo, Tracee, checked, gone};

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

/// The next report about any child or traced thread, if one waits.
pub fn next_status() -> io::Result<Option<(Tid, Status)>> {
    match wait(-1, libc::WNOHANG) {
        Err(error) if error.raw_os_error() == Some(libc::ECHILD) => Ok(None),
        other => other,
    }
}

/// The next report about this child, if one waits.
pub fn poll_child(child: Pid) -> io::Result<Option<Status>> {
    Ok(wait(child.0, libc::WNOHANG)?.map(|(_, status)| status))
}

impl Tracee {
    /// Waits for this thread's next stop. Its exit is left for [`next_status`] to report, and is ESRCH here.
    pub fn wait_for_stop(self) -> io::Result<Stop> {
        let mut peeked = std::mem::MaybeUninit::<libc::siginfo_t>::zeroed();
        let flags = libc::WEXITED | libc::WSTOPPED | libc::WNOWAIT | libc::__WALL;
        // SAFETY: zeros are a valid `siginfo_t`, and `waitid` fills in a child's fields.
        let (code, status) = unsafe {
            retry(|| {
                checked(libc::waitid(libc::P_PID, self.0.0.cast_unsigned(), peeked.as_mut_ptr(), flags))
            })?;
            (peeked.assume_init().si_code, peeked.assume_init().si_status())
        };
        if code != libc::CLD_TRAPPED || status >> 8 == libc::PTRACE_EVENT_EXIT {
            return Err(gone());
        }
        match wait(self.0.0, libc::WNOHANG)? {
            Some((_, Status::Stopped(stop))) if !matches!(stop, Stop::Exiting(_)) => Ok(stop),
            // It was killed between the two calls.
            late => {
                LATE.with_borrow_mut(|reports| reports.extend(late));
                Err(gone())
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

thread_local! {
    /// Reports that were taken while waiting for something else.
    static LATE: std::cell::RefCell<Vec<(Tid, Status)>> = const { std::cell::RefCell::new(Vec::new()) };
}

fn wait(id: i32, flags: i32) -> io::Result<Option<(Tid, Status)>> {
    if let Some(late) = LATE.with_borrow_mut(|reports| reports.pop_if(|_| id == -1)) {
        return Ok(Some(late));
    }
    loop {
        let mut status = 0;
        // SAFETY: `waitpid` writes only the status.
        let tid = Tid(retry(|| checked(unsafe { libc::waitpid(id, &mut status, flags | libc::__WALL) }))?);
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

fn retry<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}
