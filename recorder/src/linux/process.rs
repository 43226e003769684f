//! Our own processes and threads.

use std::io;
use std::thread::{self, JoinHandle};

use ptrec_raw::Pid;

use super::{SignalSet, checked};

/// Forks. The parent gets the child's id, and the child gets `None`.
///
/// # Safety
///
/// The process must have one thread.
pub unsafe fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: with one thread, no lock can be held in the child.
    let pid = checked(unsafe { libc::fork() })?;
    Ok((pid != 0).then_some(Pid(pid)))
}

/// Shields this process from the signals of the terminal and the job, and lifts the limits that it may.
pub fn become_supervisor() {
    SignalSet::all_but(&[libc::SIGCHLD]).set_as_mask();
    // SAFETY: these calls write only to the local that they are given.
    unsafe {
        libc::setpgid(0, 0);
        for resource in [libc::RLIMIT_NOFILE, libc::RLIMIT_MEMLOCK] {
            let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
            if libc::getrlimit(resource, &mut limit) == 0 {
                libc::setrlimit(resource, &libc::rlimit { rlim_cur: limit.rlim_max, ..limit });
            }
        }
    }
}

/// Starts a thread that takes no signals.
pub fn spawn_worker<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    let mask = SignalSet::all_but(&[]).set_as_mask();
    let worker = thread::Builder::new().name(name.to_owned()).spawn(work).expect("a thread can be started");
    mask.set_as_mask();
    worker
}

/// Sends a signal to a process, which may have ended.
pub fn send_signal(pid: Pid, signal: i32) {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(pid.0, signal) };
}
