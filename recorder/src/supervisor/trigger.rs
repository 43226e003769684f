//! Snapshots: on request, and when a slow call returns.

use std::time::Instant;

use anyhow::Result;
use ptrec_raw::{Address, EventKind};

use super::Supervisor;
use super::breakpoints::Breakpoints;
use super::landmarks::Landmark;
use crate::engines::Thread;
use crate::linux::SpaceFiles;
use crate::say;

/// A call of the trigger function that is under way.
pub struct Call {
    /// Where its return address is.
    slot: u64,
    began: Instant,
}

impl Supervisor<'_> {
    /// Each thread adds its part at its next stop.
    pub(super) fn take_snapshot(&mut self, reason: impl std::fmt::Display) {
        let number = self.output.begin_snapshot();
        say(format_args!("snapshot {number}: {reason}"));
        for followed in self.threads.values_mut().filter(|followed| followed.recorded) {
            followed.owed_snapshots.push(number);
            followed.thread.tracee.interrupt().ok();
        }
    }

    pub(super) fn add_to_snapshots(&mut self, thread: Thread) {
        for number in std::mem::take(&mut self.followed(thread.tid()).owed_snapshots) {
            self.engine.note(thread, EventKind::Snapshot(number));
        }
    }

    /// Notes a thread that enters the trigger function, or has returned from it.
    pub(super) fn time_calls(
        &mut self,
        thread: Thread,
        files: &SpaceFiles,
        breakpoints: &mut Breakpoints,
    ) -> Result<()> {
        let Some(landmarks) = breakpoints.landmarks.as_mut().filter(|_| self.window.has_trigger()) else {
            return Ok(());
        };
        let registers = thread.tracee.registers()?;
        let is_at = |kind| landmarks.contains(&(registers.ip(), kind));
        let (enters, returns, calls) =
            (is_at(Landmark::Trigger), is_at(Landmark::Return), &mut self.followed(thread.tid()).calls);
        let mut took = None;
        // Calls that `longjmp` or an exception left are dropped here too.
        while let Some(call) = calls
            .pop_if(|call| (returns && call.slot < registers.rsp) || (enters && call.slot <= registers.rsp))
        {
            took = (returns && call.slot + 8 == registers.rsp).then(|| call.began.elapsed());
        }
        if enters {
            let site = Address(files.memory.read_word(Address(registers.rsp))?);
            calls.push(Call { slot: registers.rsp, began: Instant::now() });
            if !breakpoints.return_sites.contains(&site) {
                breakpoints.return_sites.push(site);
                landmarks.push((site, Landmark::Return));
                breakpoints.set_for = None;
            }
        }
        if let Some(took) = took.filter(|took| Some(*took) >= self.options.slower_than) {
            self.window.count_snapshot();
            self.take_snapshot(format_args!("a call in thread {} took {took:.1?}", thread.tid()));
        }
        Ok(())
    }
}
