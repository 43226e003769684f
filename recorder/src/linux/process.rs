//! Our own processes and threads.

use std::io;
use std::mem::MaybeUninit;
use std::thread::JoinHandle;
use std::time::Duration;

use ptrec_raw::Pid;
use rustix::process::Signal;
use rustix::time::ClockId;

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
///
/// Call it once the command has been forked, so that the command keeps what ptrec inherited.
pub fn become_supervisor() {
    SignalSet::all_but(&[libc::SIGCHLD]).set_as_mask();
    // This fails only for the leader of a session, which a fork's child is not.
    rustix::process::setpgid(None, None).ok();
    for resource in Resource::ALL {
        resource.raise_ours();
    }
}

/// Starts a thread that takes no signals.
pub fn start_worker<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    // A thread inherits its creator's mask, so there is no moment at which it could take one.
    let mask = SignalSet::all_but(&[]).set_as_mask();
    let worker = ptrec_cli::thread_builder().and_then(|builder| builder.name(name.to_owned()).spawn(work));
    mask.set_as_mask();
    worker
}

/// Sends one of the standard signals to a process, which may have ended.
pub fn send_signal(pid: Pid, signal: i32) {
    let signal = Signal::from_named_raw(signal);
    debug_assert!(signal.is_some(), "real-time signals are never sent on");
    if let (Some(pid), Some(signal)) = (rustix::process::Pid::from_raw(pid.0), signal) {
        rustix::process::kill_process(pid, signal).ok();
    }
}

/// The user and system time of all our threads.
pub fn our_cpu_time() -> Duration {
    rustix::time::clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

/// The user and system time of the children that we have waited for, and of those that they waited for.
pub fn ended_childrens_cpu_time() -> Duration {
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: zeros are a valid `rusage`, and the call writes only to it.
    let usage = unsafe {
        libc::getrusage(libc::RUSAGE_CHILDREN, usage.as_mut_ptr());
        usage.assume_init()
    };
    let duration = |time: libc::timeval| {
        Duration::from_secs(time.tv_sec.cast_unsigned()) + Duration::from_micros(time.tv_usec.cast_unsigned())
    };
    duration(usage.ru_utime) + duration(usage.ru_stime)
}
