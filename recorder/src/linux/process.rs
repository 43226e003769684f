//! Our own processes and threads.

use std::io;
use std::thread::JoinHandle;

use ptrec_raw::Pid;

use super::limits::Resource;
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
    // SAFETY: the call touches no memory.
    unsafe { libc::setpgid(0, 0) };
    use Resource::*;
    for resource in [AddressSpace, CpuSeconds, Data, LockedMemory, OpenFiles, Processes] {
        resource.raise_ours();
    }
}

/// Starts a thread that takes no signals.
pub fn start_worker<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let mask = SignalSet::all_but(&[]).set_as_mask();
    let worker = ptrec_cli::thread_builder().and_then(|builder| builder.name(name.to_owned()).spawn(work));
    mask.set_as_mask();
    worker
}

/// Sends a signal to a process, which may have ended.
pub fn send_signal(pid: Pid, signal: i32) {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(pid.0, signal) };
}
