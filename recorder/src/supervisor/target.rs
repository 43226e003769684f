//! Taking hold of the command, or of a running process.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use ptrec_raw::{Pid, Tid};

use crate::linux::{self, Inheritance, Launch, Stop, Tracee, procfs};
use crate::options::Options;
use crate::say;

const WITH_PRIVILEGE: &str = "run ptrec as root, and in a container with CAP_SYS_PTRACE";

/// Threads that are traced, and that nothing has been done to yet.
pub struct Target {
    pub pid: Pid,
    pub threads: Vec<Tid>,
    /// If so, its one thread is stopped before the command's first instruction. Otherwise all are running.
    pub launched: bool,
    pub ptrace_options: i32,
}

impl Target {
    pub fn launch(options: &Options, inheritance: &Inheritance, alters_program: bool) -> Result<Self> {
        // SAFETY: the supervisor starts its other threads later.
        let mut launch = unsafe {
            Launch::prepare(&options.command, inheritance, !options.repeatable, options.run_as.as_ref())
        }
        .context("cannot start a process")?;
        let (pid, tracee) = (launch.pid, Tracee(Tid(launch.pid.0)));
        // Until the recording has begun, a failure of ours must not leave the command running.
        tracee
            .seize(libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_EXITKILL)
            .map_err(|error| refusal(tracee.0, &error))?;
        launch.go()?;
        loop {
            match tracee.wait_for_stop() {
                Ok(Stop::Exec { .. }) => break,
                Ok(Stop::Signal(info)) => tracee.resume_with(info.number()).ok(),
                Ok(_) => tracee.resume().ok(),
                Err(_) => return Err(launch.failure().into()),
            };
        }
        tracee.set_options(Tracee::FOLLOW | libc::PTRACE_O_EXITKILL)?;
        finish_exec(tracee)?;
        Ok(Self {
            pid,
            threads: vec![tracee.0],
            launched: true,
            ptrace_options: ptrace_options(alters_program),
        })
    }

    pub fn attach(given: Pid, alters_program: bool) -> Result<Self> {
        let pid = procfs::process_of(Tid(given.0))?;
        if alters_program {
            say(format_args!(
                "warning: process {pid} dies if ptrec's supervisor (process {}) is killed with SIGKILL; Ctrl-C detaches safely",
                std::process::id()
            ));
        }
        let (mut threads, mut seen) = (Vec::new(), std::collections::HashSet::new());
        // A thread that is not traced yet may start others.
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
        Ok(Self { pid, threads, launched: false, ptrace_options: ptrace_options(alters_program) })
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
pub fn unreadable_memory(error: io::Error) -> anyhow::Error {
    if error.kind() != io::ErrorKind::PermissionDenied {
        return anyhow::Error::new(error).context("cannot open the program's memory");
    }
    anyhow!(
        "Linux keeps its memory from ptrec, as it does when a program is setuid, has file capabilities or cannot \
         be read, and when a process's real, effective and saved ids differ; {WITH_PRIVILEGE}"
    )
}

fn ptrace_options(alters_program: bool) -> i32 {
    Tracee::FOLLOW | if alters_program { libc::PTRACE_O_EXITKILL } else { 0 }
}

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
