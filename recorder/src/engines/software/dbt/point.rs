//! What an address in translated code says about the program.

use super::script::ExitId;

pub const RAX: u8 = 0;
pub const RCX: u8 = 1;
pub const RDX: u8 = 2;
pub const RBX: u8 = 3;
pub const RSI: u8 = 6;
pub const RDI: u8 = 7;
pub const R9: u8 = 9;
pub const R10: u8 = 10;
pub const R11: u8 = 11;

/// The state before one instruction of translated code, and those after it up to the next point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Point {
    pub place: Place,
    pub spilled: Spilled,
}

/// Where the program is, and what the log does not show yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// This many instructions of the fragment have retired.
    Step(u16),
    /// The path to this exit has retired. The program is at its target, which R10 holds if it is indirect.
    Leaving(ExitId),
    /// At the target of the log's last entry.
    LastExit,
    /// At the address in R10.
    InR10,
    /// As [`Self::InR10`], where the kernel may still step back to restart a syscall.
    Entering,
    /// At the syscall instruction before the address in R10.
    Restarting,
    /// At the address in the target slot.
    InSlot,
    /// At the syscall instruction before the address in the target slot.
    BeforeSyscall,
    /// Just after that instruction, with the syscall's record begun at the log's write position.
    Returning,
    /// As [`Self::Returning`], where the kernel has finished with the syscall.
    AfterSyscall,
    /// As [`Self::AfterSyscall`], at the address that `rt_sigreturn` has restored.
    AfterSigreturn,
}

/// The registers whose program values are in their slots, and whether the log's write position is in its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spilled(pub u32);

impl Spilled {
    pub const LOG: u8 = 16;
    /// Between fragments: R11 holds the log's write position.
    pub const USUAL: Self = Self(0).with(R11);

    pub const fn with(self, register: u8) -> Self {
        Self(self.0 | 1 << register)
    }

    pub const fn without(self, register: u8) -> Self {
        Self(self.0 & !(1 << register))
    }

    pub const fn has(self, register: u8) -> bool {
        self.0 >> register & 1 == 1
    }
}
