//! How a child was made.
//!
//! ptrace's event does not say. It is chosen by the child's exit signal and `CLONE_VFORK`, and not by what the child
//! shares. So the flags are read from the parent, which is stopped in the syscall.

use std::io;

use ptrec_raw::{Abi, Address};
use ptrec_x86::SYSCALL_LENGTH;
use syscalls::x86::Sysno as I386;

use crate::linux::{Memory, Tracee};

/// A call of `fork`, `vfork`, `clone` or `clone3`.
pub struct CloneCall {
    /// `CLONE_THREAD`: the child belongs to its parent's process.
    pub makes_thread: bool,
    /// `CLONE_VM`.
    pub shares_memory: bool,
    /// The `syscall` instruction that made the call. `None` for the i386 ABI, which uses others.
    pub syscall_instruction: Option<Address>,
}

impl CloneCall {
    pub fn read(parent: Tracee, memory: Option<&Memory>) -> io::Result<Self> {
        let registers = parent.registers()?;
        let number = registers.orig_rax.cast_signed();
        // Of the syscalls that make children, only clone3 has the same number in both tables.
        let abi = match number {
            libc::SYS_clone | libc::SYS_fork | libc::SYS_vfork => Abi::X86_64,
            libc::SYS_clone3 => parent.syscall_abi()?,
            _ => Abi::I386,
        };
        let first_argument = if abi == Abi::X86_64 { registers.rdi } else { u64::from(registers.rbx as u32) };
        let flags = if number == libc::SYS_clone3 {
            // The flags are the first field of `struct clone_args`.
            let arguments = Address(first_argument);
            u64::from_le_bytes(match memory {
                Some(memory) => memory.read_stopped(parent, arguments)?,
                None => parent.peek(arguments)?,
            })
        } else if [libc::SYS_clone, I386::clone as i64].contains(&number) {
            first_argument
        } else if [libc::SYS_vfork, I386::vfork as i64].contains(&number) {
            libc::CLONE_VM as u64
        } else {
            0
        };
        Ok(Self {
            makes_thread: flags & libc::CLONE_THREAD as u64 != 0,
            shares_memory: flags & libc::CLONE_VM as u64 != 0,
            syscall_instruction: (abi == Abi::X86_64)
                .then(|| Address(registers.rip.wrapping_sub(SYSCALL_LENGTH))),
        })
    }
}
