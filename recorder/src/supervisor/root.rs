//! The process whose status is ptrec's, and to which signals are passed on.

use anyhow::Result;
use ptrec_raw::{GapCause, Pid, Tid};

use super::{GRACE, Target};
use crate::front::{Notice, Notices};
use crate::linux::{self, Bell, End, Status, Tracee};

/// The process that was started or attached to.
pub struct Root {
    pid: Pid,
    is_child: bool,
    notices: Notices,
    front_died: bool,
    /// If so, SIGUSR2 asks for one and is not passed on.
    pub(super) takes_snapshots: bool,
    pub(super) wants_snapshot: bool,
    /// Its status, as a shell gives it.
    pub status: Option<u8>,
}

impl Root {
    pub fn new(target: &Target, notices: Notices) -> Self {
        Self {
            pid: target.pid,
            is_child: target.launched,
            notices,
            front_died: false,
            takes_snapshots: false,
            wants_snapshot: false,
            status: None,
        }
    }

    pub(super) fn on_death(&mut self, tid: Tid, end: End) {
        if tid.0 == self.pid.0 {
            self.status = self.status.or(Some(end.shell_status()));
        }
    }

    /// Passes signals on to the command. Returns whether the recording is asked to end.
    pub(super) fn take_notices(&mut self) -> bool {
        let mut asked = false;
        for notice in self.notices.take() {
            match notice {
                Notice::Died => (asked, self.front_died) = (true, true),
                Notice::Signal { number: libc::SIGUSR2, .. } if self.takes_snapshots => {
                    self.wants_snapshot = true
                }
                Notice::Signal { number, from_terminal } if self.is_child && self.status.is_none() => {
                    if !from_terminal {
                        linux::send_signal(self.pid, number);
                    }
                }
                Notice::Signal { number, .. } => asked |= ![libc::SIGUSR1, libc::SIGUSR2].contains(&number),
            }
        }
        asked
    }

    /// The gap that an end leaves now. One that the user asked for leaves none.
    pub fn closing_gap(&self) -> Option<GapCause> {
        self.front_died.then_some(GapCause::CutShort)
    }

    /// Where no thread is traced: whether the command has ended, or the recording is asked to.
    pub fn is_over(&mut self) -> Result<bool> {
        while let Some((tid, Status::Ended(end))) = linux::next_status()? {
            self.on_death(tid, end);
        }
        Ok(self.take_notices() || self.status.is_some())
    }

    /// Waits for a command that runs on after its window.
    pub fn wait(&mut self, bell: &Bell) -> Result<()> {
        loop {
            while let Some((tid, status)) = linux::next_status()? {
                match status {
                    Status::Ended(end) => self.on_death(tid, end),
                    Status::Stopped(_) => drop(Tracee(tid).detach(0)),
                }
            }
            self.take_notices();
            if !self.is_child || self.status.is_some() || self.front_died {
                return Ok(());
            }
            bell.wait(GRACE);
        }
    }
}
