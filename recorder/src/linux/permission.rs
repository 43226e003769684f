//! Why ptrace is refused.

use std::os::unix::fs::MetadataExt;

use ptrec_raw::Tid;

use super::procfs::{self, Status};

/// The likely cause, with its fix, when a thread cannot be traced.
pub fn why_untraceable(tid: Tid) -> Option<String> {
    let ours = Status::ours().ok()?;
    let theirs = Status::of(tid).ok()?;
    let tracer = theirs.number("TracerPid");
    let privileged = ours.may_trace_anyone();
    // Linux gives the same EPERM for all of these. Several may hold, so the certain causes come before the guesses.
    Some(match procfs::ptrace_scope() {
        _ if tracer != 0 => {
            let name = String::from_utf8_lossy(&procfs::name(Tid(tracer))).into_owned();
            format!(
                "it is already traced by {name:?} (process {tracer}); a debugger or another ptrec must let go first"
            )
        }
        3 => "Yama forbids all tracing until the next boot (kernel.yama.ptrace_scope is 3)".to_owned(),
        2 if !privileged => "Yama lets only root trace (kernel.yama.ptrace_scope is 2); use sudo".to_owned(),
        _ if !privileged && theirs.effective("Uid") != ours.effective("Uid") => {
            "it belongs to another user; use sudo".to_owned()
        }
        _ if !privileged && is_not_dumpable(tid, &theirs) => {
            "it is not dumpable (PR_SET_DUMPABLE); use sudo, or start the program under ptrec".to_owned()
        }
        1 if !privileged => {
            "Yama lets a process trace only its descendants (kernel.yama.ptrace_scope is 1); \
                             use sudo, or start the program under ptrec"
                .to_owned()
        }
        _ if ours.number("Seccomp") != 0 => {
            "a seccomp filter, such as a container's, may forbid ptrace".to_owned()
        }
        _ => return None,
    })
}

/// Linux gives the files of such a process to root.
fn is_not_dumpable(tid: Tid, status: &Status) -> bool {
    procfs::path(tid, "mem").metadata().is_ok_and(|file| file.uid() != status.effective("Uid"))
}
