//! The process that ptrec started or attached to, and what becomes of the signals that ptrec gets.
//!
//! ptrec stands in for a command that it started, as `time` or `env` would. So while the command runs, signals are
//! passed on to it, and the recording ends only if the command does. When there is no such command, or no more, a
//! signal that would end a program ends the recording. Under `--snapshot`, SIGUSR2 always asks for a snapshot.

use std::time::Duration;

use anyhow::Result;
use ptrec_raw::{GapCause, Pid, Tid};

use super::front_pipe::{FrontReceiver, RelayedSignal};
use crate::linux::{self, Doorbell, Termination, Tracee, WaitStatus};

/// SIGCHLD and SIGIO ring the doorbell, so waiting for the command does not depend on this limit.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// The process from which all that are recorded descend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RootProcess {
    /// The command, which is our child.
    Launched(Pid),
    Attached(Pid),
    /// Whole CPUs are recorded, without a command.
    Absent,
}

/// What the user has asked of the recording with signals.
#[derive(Clone, Copy, Debug, Default)]
pub struct UserRequests {
    pub end: bool,
    pub snapshot: bool,
}

pub struct Root {
    process: RootProcess,
    front: FrontReceiver,
    takes_snapshots: bool,
    /// The process's status as a shell gives it, once it has ended.
    status: Option<u8>,
}

impl Root {
    pub fn new(process: RootProcess, front: FrontReceiver, takes_snapshots: bool) -> Self {
        Self { process, front, takes_snapshots, status: None }
    }

    pub fn status(&self) -> Option<u8> {
        self.status
    }

    /// The status, if the process is a command that we started.
    pub fn command_status(&self) -> Option<u8> {
        self.status.filter(|_| matches!(self.process, RootProcess::Launched(_)))
    }

    /// Takes in the end of any child or traced thread.
    pub fn on_death(&mut self, tid: Tid, termination: Termination) {
        if let RootProcess::Launched(pid) | RootProcess::Attached(pid) = self.process
            && pid.0 == tid.0
        {
            self.status.get_or_insert(termination.shell_status());
        }
    }

    /// Passes on the signals that are for the command, and returns what the others ask for.
    pub fn handle_signals(&mut self) -> UserRequests {
        let mut requests = UserRequests::default();
        for RelayedSignal { number, is_from_terminal } in self.front.take_signals() {
            if number == libc::SIGUSR2 && self.takes_snapshots {
                requests.snapshot = true;
            } else if let Some(command) = self.running_command() {
                if !is_from_terminal {
                    linux::send_signal(command, number);
                }
            } else if ![libc::SIGUSR1, libc::SIGUSR2].contains(&number) {
                requests.end = true;
            }
        }
        requests.end |= self.front.has_front_died();
        requests
    }

    /// The gap that ending the recording now leaves. An end that the user asked for leaves none.
    pub fn closing_gap(&self) -> Option<GapCause> {
        self.front.has_front_died().then_some(GapCause::CutShort)
    }

    /// Waits for a command that runs on after the recording, unless nobody is left to hear its status.
    pub fn wait(&mut self, doorbell: &Doorbell) -> Result<()> {
        loop {
            while let Some((tid, status)) = linux::next_status()? {
                match status {
                    WaitStatus::Ended(termination) => self.on_death(tid, termination),
                    // Detaching fails only for a thread that has been killed.
                    WaitStatus::Stopped(_) => drop(Tracee(tid).detach(0)),
                }
            }
            self.handle_signals();
            if self.running_command().is_none() || self.front.has_front_died() {
                return Ok(());
            }
            doorbell.wait(LONGEST_SLEEP);
        }
    }

    fn running_command(&self) -> Option<Pid> {
        match self.process {
            RootProcess::Launched(pid) if self.status.is_none() => Some(pid),
            _ => None,
        }
    }
}
