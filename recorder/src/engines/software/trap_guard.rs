//! Undoes the harm of our single steps. When SIGTRAP is blocked or ignored, the kernel resets its action and unblocks
//! it before we see the trap.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::recorded::Recorded;
use crate::linux::{SignalInfo, procfs, signal_bit};

const TRAP: u64 = signal_bit(libc::SIGTRAP);

/// The kernel's `struct sigaction`.
type Action = [u8; 32];

static GENERATION: AtomicU64 = AtomicU64::new(0);

/// Some thread may have changed its action for SIGTRAP.
pub fn actions_changed() {
    GENERATION.fetch_add(1, Relaxed);
}

#[derive(Clone, Copy)]
pub struct TrapAction {
    generation: u64,
    is_ignored: bool,
    /// `None` for the default action.
    action: Option<Action>,
}

pub struct TrapGuard {
    is_blocked: bool,
    action: TrapAction,
}

impl TrapGuard {
    /// Notes the state before a step.
    pub fn new(recorded: &mut Recorded) -> io::Result<Self> {
        // Translated code changes actions without telling us.
        let is_current =
            |known: &TrapAction| recorded.only_steps && known.generation == GENERATION.load(Relaxed);
        let action = recorded.trap_action.filter(is_current).map_or_else(|| read_action(recorded), Ok)?;
        recorded.trap_action = Some(action);
        Ok(Self { is_blocked: recorded.thread.tracee.signal_mask()? & TRAP != 0, action })
    }

    /// If the signal is the step's trap, restores the state and returns true.
    pub fn repair(&self, recorded: &Recorded, info: &SignalInfo, has_moved: bool) -> io::Result<bool> {
        let is_ours = [libc::TRAP_TRACE, libc::TRAP_HWBKPT, libc::TRAP_BRKPT].contains(&info.code());
        // A SIGTRAP that was pending absorbs ours.
        let absorbed = !is_ours && (has_moved || self.is_blocked);
        if info.number() != libc::SIGTRAP || !(is_ours || absorbed) {
            return Ok(false);
        } else if !self.is_blocked && !self.action.is_ignored {
            return Ok(is_ours);
        }
        let tracee = recorded.thread.tracee;
        if self.is_blocked {
            tracee.set_signal_mask(tracee.signal_mask()? | TRAP)?;
        }
        if self.action.action.is_some() || absorbed {
            let mut space = recorded.space.borrow_mut();
            let mut injector = space.injector(recorded.thread)?;
            injector.requeue = if absorbed && self.is_blocked { libc::SIGTRAP } else { 0 };
            injector.with_buffer(
                &space.code.memory,
                &mut self.action.action.unwrap_or_default(),
                |injector, action| {
                    injector.syscall(libc::SYS_rt_sigaction, &[libc::SIGTRAP as u64, action.0, 0, 8])
                },
            )?;
        }
        Ok(true)
    }
}

fn read_action(recorded: &Recorded) -> io::Result<TrapAction> {
    let status = procfs::Status::of(recorded.thread.tid())?;
    let (is_ignored, mut action) = (status.mask("SigIgn") & TRAP != 0, None);
    if is_ignored || status.mask("SigCgt") & TRAP != 0 {
        let mut space = recorded.space.borrow_mut();
        let buffer = action.insert(Action::default());
        space.injector(recorded.thread)?.with_buffer(&space.code.memory, buffer, |injector, old| {
            injector.syscall(libc::SYS_rt_sigaction, &[libc::SIGTRAP as u64, 0, old.0, 8])
        })?;
    }
    Ok(TrapAction { generation: GENERATION.load(Relaxed), is_ignored, action })
}
