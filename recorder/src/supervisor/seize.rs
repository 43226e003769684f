//! Taking hold of the command, or of a running process.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use ptrec_raw::{Pid, Tid};

use crate::linux::{self, CommandSettings, Inheritance, Launch, Stop, Thread, Tracee, procfs};
use crate::messages::say;

const WITH_PRIVILEGE: &str = "run ptrec as root, and in a container with CAP_SYS_PTRACE";

/// What is to become of the traced threads if the supervisor is killed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfSupervisorDies {
    RunOn,
    /// They run code that depends on the supervisor, and would hang or go astray.
    Kill,
}

/// The threads of one process, traced with `PTRACE_SEIZE`, and otherwise untouched.
pub struct Seized {
    pid: Pid,
    /// There is at least one.
    threads: Vec<Tid>,
    /// If so, its one thread is stopped before the command's first instruction. Otherwise all are running.
    is_launched: bool,
    fate: IfSupervisorDies,
}

impl Seized {
    /// Starts the command. The process must have one thread.
    pub fn launch(
        command: &CommandSettings,
        inheritance: &Inheritance,
        fate: IfSupervisorDies,
    ) -> Result<Self> {
        // SAFETY: the session starts its other threads later.
        let mut launch =
            unsafe { Launch::prepare(command, inheritance) }.context("cannot start a process")?;
        let pid = launch.pid;
        let tracee = Tracee(Tid(pid.0));
        // Until the recording has begun, a failure of ours must not leave the command running.
        tracee
            .seize(libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_EXITKILL)
            .map_err(|error| refusal(tracee.0, &error))?;
        launch.go()?;
        loop {
            // Resuming fails only for a child that has been killed, which the next wait finds out.
            match tracee.wait_for_stop() {
                Ok(Stop::Exec { .. }) => break,
                Ok(Stop::Signal(info)) => tracee.resume_with(info.number()).ok(),
                Ok(_) => tracee.resume().ok(),
                Err(_) => return Err(launch.failure().into()),
            };
        }
        tracee.set_options(Tracee::FOLLOW | libc::PTRACE_O_EXITKILL)?;
        finish_exec(tracee)?;
        Ok(Self { pid, threads: vec![tracee.0], is_launched: true, fate })
    }

    /// Attaches to all threads of the process that this thread belongs to.
    pub fn attach(given: Tid, fate: IfSupervisorDies) -> Result<Self> {
        let pid = procfs::process_of(given)?;
        if fate == IfSupervisorDies::Kill {
            say(format_args!(
                "warning: process {pid} dies if ptrec's supervisor (process {}) is killed with SIGKILL; Ctrl-C detaches safely",
                std::process::id()
            ));
        }
        let mut threads = Vec::new();
        let mut seen = HashSet::new();
        // A thread that is not traced yet may start others, so the list is read until it has no new ones.
        loop {
            let mut new = match procfs::threads(pid) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
                listed => listed.with_context(|| format!("cannot list the threads of process {pid}"))?,
            };
            new.retain(|&tid| seen.insert(tid));
            if new.is_empty() {
                break;
            }
            for tid in new {
                match Tracee(tid).seize(Tracee::FOLLOW) {
                    Ok(()) => threads.push(tid),
                    Err(_) if is_gone_or_ours(tid) => {}
                    Err(error) => return Err(refusal(tid, &error)),
                }
            }
        }
        if threads.is_empty() {
            bail!("process {pid} has ended");
        }
        Ok(Self { pid, threads, is_launched: false, fate })
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    pub(super) fn is_launched(&self) -> bool {
        self.is_launched
    }

    pub(super) fn threads(&self) -> impl Iterator<Item = Thread> {
        self.threads.iter().map(|&tid| Thread { pid: self.pid, tracee: Tracee(tid) })
    }

    pub(super) fn first_thread(&self) -> Thread {
        Thread { pid: self.pid, tracee: Tracee(self.threads[0]) }
    }

    /// The options for each thread from its first stop on.
    pub(super) fn ptrace_options(&self) -> i32 {
        match self.fate {
            IfSupervisorDies::RunOn => Tracee::FOLLOW,
            IfSupervisorDies::Kill => Tracee::FOLLOW | libc::PTRACE_O_EXITKILL,
        }
    }
}

/// Runs a thread from its exec event to just before the new program's first instruction. Returns the program's path.
pub fn finish_exec(tracee: Tracee) -> Result<Vec<u8>> {
    tracee.resume_to_syscall(0)?;
    tracee.wait_for_stop()?;
    let program = procfs::program(tracee.0);
    let withheld = linux::withheld_privilege(tracee.0, &procfs::path(tracee.0, "exe"))
        .context("cannot tell whether the program is setuid")?;
    if let Some(privilege) = withheld {
        let program = Path::new(OsStr::from_bytes(&program)).display();
        bail!("{program} {privilege}, and Linux withholds that from a traced program; {WITH_PRIVILEGE}");
    }
    Ok(program)
}

/// Explains a failure to open a thread's memory.
pub fn explain_unreadable_memory(error: io::Error) -> anyhow::Error {
    if error.kind() != io::ErrorKind::PermissionDenied {
        return anyhow::Error::new(error).context("cannot open the program's memory");
    }
    anyhow!(
        "Linux keeps its memory from ptrec, as it does when a program is setuid, has file capabilities or cannot \
         be read, and when a process's real, effective and saved ids differ; {WITH_PRIVILEGE}"
    )
}

/// A thread that a seized one has started is traced by us already.
fn is_gone_or_ours(tid: Tid) -> bool {
    let ours = std::process::id().cast_signed();
    match procfs::Status::of(tid) {
        Ok(status) => status.is_zombie() || status.number("TracerPid") == ours,
        Err(error) => error.raw_os_error() == Some(libc::ESRCH),
    }
}

fn refusal(tid: Tid, error: &io::Error) -> anyhow::Error {
    anyhow!(
        "cannot trace process {tid}: {}",
        linux::why_untraceable(tid).unwrap_or_else(|| error.to_string())
    )
}
