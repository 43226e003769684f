//! What an address in translated code says about the program. `recovery.rs` puts it to use.

use super::log_format::ExitId;
use super::register::Gpr;

/// The state before one instruction of translated code, and before those after it up to the next point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecoveryPoint {
    pub progress: Progress,
    pub spilled: Spilled,
}

/// Which of the program's instructions is next, and what has run that the log does not show yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// This many of the fragment's instructions have retired, and none of them is logged.
    Retired(u16),
    /// As [`Self::Retired`], and the next one may be half done. What it logs beforehand has been stored.
    Begun(u16),
    /// All instructions through this exit have retired, and are not logged. The program is at the exit's target, which
    /// R10 holds if the exit is indirect.
    Leaving(ExitId),

    // In the next six, the log is complete.
    /// At the target of the log's last entry.
    AtLastExitTarget,
    /// At the address in R10.
    AtR10,
    /// As [`Self::AtR10`], where the kernel may still step back to restart a syscall.
    Entering,
    /// The kernel has stepped back: at the syscall instruction that ends at the address in R10.
    Restarting,
    /// At the address in the `target` slot.
    AtTargetSlot,
    /// At the syscall instruction that ends at the address in the `target` slot.
    BeforeSyscall,

    // In the last three, a syscall has run. Its record is at the log's write position, and may lack the result.
    /// Just after that instruction, where the kernel may still decide to restart the syscall.
    SyscallReturning,
    /// At the address in the `target` slot.
    AfterSyscall,
    /// At the address that `rt_sigreturn` has restored, which is in the `resumed` slot.
    AfterSigreturn,
}

/// Which values are in their TLS slots rather than in their registers.
///
/// Bit N is for the program's value of the register with the number N. Bit 16 is for the log's write position, which is
/// otherwise in R11. `routines.s` builds the same sets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spilled(pub(super) u32);

impl Spilled {
    pub(super) const LOG_POSITION: u32 = 1 << 16;
    /// Between fragments, R11 holds the log's write position and all other registers are the program's.
    pub const BETWEEN_FRAGMENTS: Self = Self(0).with(Gpr::R11);

    pub const fn with(self, register: Gpr) -> Self {
        Self(self.0 | 1 << register.number())
    }

    pub const fn without(self, register: Gpr) -> Self {
        Self(self.0 & !(1 << register.number()))
    }

    pub const fn has(self, register: Gpr) -> bool {
        self.0 >> register.number() & 1 == 1
    }

    pub const fn with_log_position(self) -> Self {
        Self(self.0 | Self::LOG_POSITION)
    }

    pub const fn without_log_position(self) -> Self {
        Self(self.0 & !Self::LOG_POSITION)
    }

    pub const fn has_log_position(self) -> bool {
        self.0 & Self::LOG_POSITION != 0
    }

    pub fn registers(self) -> impl Iterator<Item = Gpr> {
        Gpr::ALL.into_iter().filter(move |&register| self.has(register))
    }
}
