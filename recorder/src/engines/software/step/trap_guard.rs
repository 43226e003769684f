//! Undoes the harm that our single steps do to a program that blocks or ignores SIGTRAP.
//!
//! The kernel does not let a trap's signal be blocked or ignored. If it is, the kernel resets its action to the default
//! and unblocks it, before we see the trap. So we note the mask and the action before a step, and put them back after.

use std::io;

use crate::engines::software::shared::context::SigtrapEpoch;
use crate::engines::software::shared::recorded_space::RecordedSpace;
use crate::engines::software::shared::recorded_thread::RecordedThread;
use crate::linux::{SignalInfo, Thread, procfs, signal_bit};

const TRAP: u64 = signal_bit(libc::SIGTRAP);
/// The last argument of `rt_sigaction`.
const SIGNAL_SET_BYTES: u64 = 8;

/// The kernel's `struct sigaction`.
type Sigaction = [u8; 32];

#[derive(Clone, Copy)]
struct TrapAction {
    is_ignored: bool,
    /// `None` for the default action.
    sigaction: Option<Sigaction>,
}

/// A thread's action for SIGTRAP as it was last read. Reading it takes several syscalls.
#[derive(Default)]
pub struct KnownTrapAction(Option<(SigtrapEpoch, TrapAction)>);

impl KnownTrapAction {
    fn get(&mut self, recorded: &RecordedThread, space: &mut RecordedSpace) -> io::Result<TrapAction> {
        let now = recorded.context.sigtrap_epoch();
        match self.0 {
            // Translated code changes actions without telling us.
            Some((epoch, action)) if epoch == now && recorded.only_steps => Ok(action),
            _ => {
                let action = read_action(recorded.thread, space)?;
                self.0 = Some((now, action));
                Ok(action)
            }
        }
    }
}

/// The state of SIGTRAP before a step.
pub struct TrapGuard {
    is_blocked: bool,
    action: TrapAction,
}

impl TrapGuard {
    pub fn new(
        recorded: &RecordedThread,
        space: &mut RecordedSpace,
        known: &mut KnownTrapAction,
    ) -> io::Result<Self> {
        let action = known.get(recorded, space)?;
        Ok(Self { is_blocked: recorded.thread.tracee.signal_mask()? & TRAP != 0, action })
    }

    /// Restores the state if the step has trapped. Returns whether the signal must be kept from the program.
    pub fn repair(
        &self,
        thread: Thread,
        space: &mut RecordedSpace,
        info: &SignalInfo,
        has_moved: bool,
    ) -> io::Result<bool> {
        let is_ours = [libc::TRAP_TRACE, libc::TRAP_HWBKPT, libc::TRAP_BRKPT].contains(&info.code());
        // A thread has at most one SIGTRAP pending. If the program's own was, ours has merged into it.
        let has_merged = !is_ours && (has_moved || self.is_blocked);
        if info.number() != libc::SIGTRAP || !(is_ours || has_merged) {
            return Ok(false);
        }
        if !self.is_blocked && !self.action.is_ignored {
            return Ok(is_ours);
        }
        if self.is_blocked {
            thread.tracee.set_signal_mask(thread.tracee.signal_mask()? | TRAP)?;
        }
        if self.action.sigaction.is_some() || has_merged {
            let mut injector = space.injector(thread)?;
            // The program's own signal goes back to wait until it is unblocked.
            injector.requeue = if has_merged && self.is_blocked { libc::SIGTRAP } else { 0 };
            let mut sigaction = self.action.sigaction.unwrap_or_default();
            injector.with_buffer(&space.code.memory, &mut sigaction, |injector, new| {
                injector.syscall(libc::SYS_rt_sigaction, &[libc::SIGTRAP as u64, new.0, 0, SIGNAL_SET_BYTES])
            })?;
        }
        Ok(true)
    }
}

fn read_action(thread: Thread, space: &mut RecordedSpace) -> io::Result<TrapAction> {
    let status = procfs::Status::of(thread.tid())?;
    let is_ignored = status.mask("SigIgn") & TRAP != 0;
    let has_handler = status.mask("SigCgt") & TRAP != 0;
    if !is_ignored && !has_handler {
        return Ok(TrapAction { is_ignored, sigaction: None });
    }
    let mut sigaction = Sigaction::default();
    space.injector(thread)?.with_buffer(&space.code.memory, &mut sigaction, |injector, old| {
        injector.syscall(libc::SYS_rt_sigaction, &[libc::SIGTRAP as u64, 0, old.0, SIGNAL_SET_BYTES])
    })?;
    Ok(TrapAction { is_ignored, sigaction: Some(sigaction) })
}
