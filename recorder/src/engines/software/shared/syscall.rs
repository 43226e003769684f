//! One syscall of the program's.

use iced_x86::Code;
use ptrec_events::linux::ERESTART_RESTARTBLOCK;
use ptrec_raw::{Abi, Address, EventKind};

use super::instruction::Decoded;
use crate::linux::Registers;

#[derive(Clone, Copy)]
pub struct SyscallEntry {
    pub abi: Abi,
    pub number: u32,
    pub arguments: [u64; 6],
    /// The address after the syscall instruction.
    pub next: Address,
}

impl SyscallEntry {
    /// The syscall that a stopped thread makes when it is resumed, be it new or restarted.
    pub fn about_to_run(decoded: &Decoded, r: &Registers) -> Self {
        let abi = if decoded.instruction.code() == Code::Syscall { Abi::X86_64 } else { Abi::I386 };
        let arguments = if abi == Abi::X86_64 {
            r.syscall_arguments()
        } else {
            [r.rbx, r.rcx, r.rdx, r.rsi, r.rdi, r.rbp].map(|value| value & 0xffff_ffff)
        };
        let number = if !r.will_restart() {
            r.rax as u32
        } else if r.rax.cast_signed() != -ERESTART_RESTARTBLOCK {
            r.orig_rax as u32
        } else if abi == Abi::X86_64 {
            libc::SYS_restart_syscall as u32
        } else {
            syscalls::x86::Sysno::restart_syscall as u32
        };
        Self { abi, number, arguments, next: decoded.end() }
    }

    pub fn event(&self) -> EventKind {
        EventKind::Syscall { abi: self.abi, number: self.number, arguments: self.arguments, next: self.next }
    }

    /// The number, to compare with libc's `SYS_` constants. For a 32-bit syscall it is -1, which equals none of them.
    pub fn native_number(&self) -> i64 {
        if self.abi == Abi::X86_64 { self.number.into() } else { -1 }
    }
}
