//! How a run ended.
//!
//! The command's status is not enough: a shell, a pipeline or a test runner can succeed although the program that
//! was to be measured crashed in it.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::Result;
use ptrec_trace::{ChunkInfo, MarkerKind, Trace};
use serde::{Deserialize, Serialize};

use crate::linux::{call_name, signal_name};
use crate::parallel::in_batches;

/// The signals by which a program dies of its own fault.
const CRASHES: [&str; 7] = ["SIGILL", "SIGTRAP", "SIGABRT", "SIGBUS", "SIGFPE", "SIGSEGV", "SIGSYS"];
/// A shell's statuses for a command that it could not start.
const NOT_STARTED: [u8; 2] = [126, 127];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunEnding {
    /// The command's status as a shell gives it, where known.
    pub status: Option<i32>,
    /// The signals that killed the other processes, or any process if that status is unknown.
    pub other_signals: BTreeSet<String>,
    /// The statuses other than 0 with which such processes exited.
    pub other_statuses: BTreeSet<u8>,
}

impl RunEnding {
    pub fn of(trace: &Trace) -> Result<Self> {
        let status = trace.info().status;
        let command = trace.threads().first().filter(|_| status.is_some()).map(|thread| thread.pid);
        let is_other = |chunk: &&ChunkInfo| Some(trace.threads()[chunk.thread.index()].pid) != command;
        let chunks: Vec<&ChunkInfo> = trace.chunks().iter().filter(is_other).collect();
        let mut ending = Self { status, ..Self::default() };
        in_batches(
            &chunks,
            |chunk| Ok(trace.markers(chunk)?),
            |markers| {
                for marker in markers {
                    match marker.kind {
                        MarkerKind::FatalSignal(fatal) => {
                            ending.other_signals.insert(signal_name(fatal.number).into_owned());
                        }
                        // Linux keeps only the low byte of the argument.
                        MarkerKind::Syscall { call, arguments: Some([status, ..]), .. }
                            if status as u8 != 0 && matches!(&*call_name(call), "exit_group" | "exit") =>
                        {
                            ending.other_statuses.insert(status as u8);
                        }
                        _ => {}
                    }
                }
                Ok(())
            },
        )?;
        Ok(ending)
    }

    /// Whether the command failed, or a process of it crashed or could not start.
    /// Other statuses and signals are everyday for the children of a script that works.
    pub fn is_failure(&self) -> bool {
        self.status.is_some_and(|status| status != 0)
            || CRASHES.iter().any(|signal| self.other_signals.contains(*signal))
            || NOT_STARTED.iter().any(|status| self.other_statuses.contains(status))
    }
}

/// Such as `status 0, and a process killed by SIGSEGV`.
impl fmt::Display for RunEnding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.status {
            Some(status) => write!(f, "status {status}")?,
            None => f.write_str("an unknown status")?,
        }
        for signal in &self.other_signals {
            write!(f, ", and a process killed by {signal}")?;
        }
        for status in &self.other_statuses {
            write!(f, ", and a process that exited with {status}")?;
        }
        Ok(())
    }
}
