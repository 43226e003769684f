//! The front process: the `ptrec` that the user started.
//!
//! It forks the process that runs the session, and then only relays signals to it. A thread that runs translated code
//! cannot outlive its tracer, so the tracer must not be the process that a shell, `timeout` or an impatient user kills.
//! If the front process dies, the session sees their pipe close, and lets every thread go.

use std::io;

use anyhow::{Context, Result, bail};
use ptrec_raw::Pid;

use super::status::{FAILED, exit_status};
use crate::linux::{self, Inheritance, SignalSet, WaitStatus, procfs};
use crate::session::{self, FrontSender, RelayedSignal, SessionOutcome, SessionSettings};

const RELAYED: [i32; 6] =
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2];

/// Records as the settings say, and returns ptrec's exit status.
pub fn run(settings: SessionSettings) -> Result<u8> {
    let awaited = SignalSet::of(&[RELAYED.as_slice(), &[libc::SIGCHLD]].concat());
    let inheritance = Inheritance::capture(&awaited);
    let (reader, writer) = io::pipe().context("cannot make a pipe")?;
    // SAFETY: no other thread has been started.
    match unsafe { linux::fork() }.context("cannot start the supervisor")? {
        None => {
            drop(writer);
            // After `unshare --pid` without `--fork`, only children are in the new namespace. So ask again here.
            let outcome =
                procfs::check_namespace().and_then(|()| session::run(settings, &inheritance, reader));
            std::process::exit(exit_status(outcome.map(status_of)).into())
        }
        Some(supervisor) => {
            drop(reader);
            inheritance.close_descriptors();
            relay_signals(supervisor, &awaited, FrontSender::new(writer))
        }
    }
}

fn status_of(outcome: SessionOutcome) -> u8 {
    match outcome {
        SessionOutcome::Recorded { command_status } => command_status.unwrap_or(0),
        SessionOutcome::Failed => FAILED,
    }
}

/// Returns the supervisor's exit status, once it has one.
fn relay_signals(supervisor: Pid, awaited: &SignalSet, mut sender: FrontSender) -> Result<u8> {
    loop {
        let signal = awaited.wait();
        if signal.number() != libc::SIGCHLD {
            let is_from_terminal = signal.code() == libc::SI_KERNEL;
            sender.send(RelayedSignal { number: signal.number(), is_from_terminal });
        } else if let Some(WaitStatus::Ended(termination)) = linux::poll_child(supervisor)? {
            if let Some(signal) = termination.signal() {
                bail!("the supervisor was killed by signal {signal}; what it wrote can be converted");
            }
            return Ok(termination.shell_status());
        }
    }
}
