//! The syscalls that matter to the software engines, and what is done about each.
#![allow(non_upper_case_globals, reason = "libc's names for syscalls")]

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, bail};
use iced_x86::Code;
use libc::*;
use ptrec_raw::{Abi, Address, EventKind, Tid};

use super::instruction::Decoded;
use super::recorded::Recorded;
use super::repeatable::{self, Random};
use super::space::Space;
use super::trap_guard;
use crate::engine::{Thread, Unsupported};
use crate::linux::{Registers, Tracee, procfs};

const PR_SET_SYSCALL_USER_DISPATCH: i32 = 59;
const ERESTART_RESTARTBLOCK: i64 = 516;

/// Translated code hands these back, to be run at the program's own address with its own registers.
pub const STEPPED: [i64; 11] = [
    SYS_clone,
    SYS_clone3,
    SYS_fork,
    SYS_vfork,
    SYS_execve,
    SYS_execveat,
    SYS_arch_prctl,
    SYS_prctl,
    SYS_seccomp,
    SYS_ptrace,
    SYS_rseq,
];

/// Translated code runs these, and waits for [`after`] before it goes on.
pub fn reported(repeatable: bool) -> impl Iterator<Item = i64> {
    let change_code = [
        SYS_mmap,
        SYS_munmap,
        SYS_mremap,
        SYS_mprotect,
        SYS_pkey_mprotect,
        SYS_madvise,
        SYS_shmat,
        SYS_shmdt,
    ];
    change_code.into_iter().chain([SYS_getrandom, SYS_read].into_iter().filter(move |_| repeatable))
}

#[derive(Clone, Copy)]
pub struct Call {
    pub abi: Abi,
    pub number: u32,
    pub arguments: [u64; 6],
    pub next: Address,
}

impl Call {
    pub fn about_to_run(decoded: &Decoded, r: &Registers) -> Self {
        let (abi, arguments, restart) = match decoded.instruction.code() {
            Code::Syscall => (Abi::X86_64, r.syscall_arguments(), SYS_restart_syscall as u64),
            _ => (Abi::I386, [r.rbx, r.rcx, r.rdx, r.rsi, r.rdi, r.rbp].map(|value| value & 0xffff_ffff), 0),
        };
        let number = match r.will_restart() {
            true if r.rax.cast_signed() == -ERESTART_RESTARTBLOCK => restart,
            true => r.orig_rax,
            false => r.rax,
        };
        Self { abi, number: number as u32, arguments, next: decoded.end() }
    }

    pub fn event(&self) -> EventKind {
        EventKind::Syscall { abi: self.abi, number: self.number, arguments: self.arguments, next: self.next }
    }

    /// The number, if it is one of the 64-bit table.
    fn native(&self) -> i64 {
        if self.abi == Abi::X86_64 { self.number.into() } else { -1 }
    }

    /// The seccomp mode that this call turns on.
    fn seccomp_mode(&self) -> Option<u32> {
        match (self.native(), self.arguments[0] as u32) {
            (SYS_seccomp, SECCOMP_SET_MODE_STRICT) => Some(SECCOMP_MODE_STRICT),
            (SYS_seccomp, SECCOMP_SET_MODE_FILTER) => Some(SECCOMP_MODE_FILTER),
            (SYS_prctl, option) if option == PR_SET_SECCOMP as u32 => Some(self.arguments[1] as u32),
            _ => None,
        }
    }
}

/// The result of a syscall that must not reach the kernel.
pub fn emulate(space: &Space, call: &Call) -> Option<i64> {
    // Restartable sequences are not atomic when translated, and never finish when stepped. glibc does without them.
    (call.native() == SYS_rseq && !space.ran_unrecorded).then_some(-i64::from(ENOSYS))
}

/// Prepares a stepped syscall, or refuses it while the thread can still be let go to run it.
pub fn before(recorded: &mut Recorded, call: &Call, registers: &mut Registers) -> Result<()> {
    let (thread, space) = (recorded.thread, recorded.space.borrow());
    let ([first, second, third, ..], memory) = (call.arguments, &space.code.memory);
    let escapes = |flags: u64| flags & CLONE_UNTRACED as u64 != 0;
    match call.native() {
        SYS_ptrace => {
            let wants_to_trace =
                [PTRACE_ATTACH, PTRACE_SEIZE].contains(&(first as u32)).then_some(Tid(second as i32));
            let reason = "it calls ptrace, and a thread can have only one tracer";
            return Err(Unsupported { reason, wants_to_trace, pending_signal: 0 }.into());
        }
        SYS_clone if escapes(first) => bail!("it starts a thread that cannot be traced (CLONE_UNTRACED)"),
        SYS_clone3 if memory.read_word(Address(first)).is_ok_and(escapes) => {
            bail!("it starts a thread that cannot be traced (CLONE_UNTRACED)")
        }
        SYS_prctl if first as i32 == PR_SET_SYSCALL_USER_DISPATCH && second != 0 => {
            bail!("it intercepts its own syscalls by address (syscall user dispatch)")
        }
        SYS_execve => {
            let name = memory.read_string(Address(first));
            let name = Path::new(OsStr::from_bytes(&name));
            let base = procfs::path(thread.tid(), if name.is_absolute() { "root" } else { "cwd" });
            if procfs::would_lose_privilege(thread.tid(), &base.join(name.strip_prefix("/").unwrap_or(name)))
            {
                bail!(
                    "it runs {}, which is setuid or setgid; to record that, run ptrec as root",
                    name.display()
                );
            }
        }
        _ if call.seccomp_mode() == Some(SECCOMP_MODE_FILTER) => {
            if let Some(amended) =
                recorded.runner.as_ref().and_then(|runner| runner.amend_filter(memory, Address(third)))
            {
                registers.rdx = amended.0;
                thread.tracee.set_registers(registers)?;
            }
        }
        _ => {}
    }
    Ok(())
}

/// Undoes what [`before`] did to the registers.
pub fn restore_arguments(tracee: Tracee, call: &Call, registers: &mut Registers) -> io::Result<()> {
    if call.seccomp_mode().is_some() {
        registers.rdx = call.arguments[2];
        tracee.set_registers(registers)?;
    }
    Ok(())
}

pub fn after_stepping(
    recorded: &mut Recorded,
    call: &Call,
    result: i64,
    registers: &mut Registers,
) -> Result<()> {
    restore_arguments(recorded.thread.tracee, call, registers)?;
    let [first, second, ..] = call.arguments.map(|argument| argument as i32);
    let loses_clock = call.native() == SYS_prctl && (first, second) == (PR_SET_TSC, PR_TSC_SIGSEGV);
    if result == 0
        && !recorded.only_steps
        && (loses_clock || call.seccomp_mode() == Some(SECCOMP_MODE_STRICT))
    {
        let tid = recorded.thread.tid();
        crate::say(format_args!(
            "thread {tid} has given up what translated code needs, and is single-stepped from here"
        ));
        recorded.only_steps = true;
    }
    if call.native() == SYS_rt_sigaction && first == SIGTRAP {
        trap_guard::actions_changed();
    }
    after(recorded.thread, &mut recorded.space.borrow_mut(), &mut recorded.random, call, result);
    Ok(())
}

/// Takes in the effects of a syscall, before its thread runs another instruction.
pub fn after(thread: Thread, space: &mut Space, random: &mut Random, call: &Call, result: i64) {
    let [first, second, third, ..] = call.arguments;
    let mut forget =
        |start: u64, length: u64| space.code.forget(Address(start)..Address(start.saturating_add(length)));
    let drops_pages = [MADV_DONTNEED, MADV_FREE, MADV_REMOVE, MADV_DONTNEED_LOCKED].contains(&(third as i32));
    match call.native() {
        SYS_mmap if result >= 0 => forget(result.cast_unsigned(), second),
        // These may fail after they have done a part.
        SYS_munmap | SYS_mprotect | SYS_pkey_mprotect => forget(first, second),
        SYS_madvise if drops_pages => forget(first, second),
        SYS_mremap if result >= 0 => {
            forget(first, second);
            forget(result.cast_unsigned(), third);
        }
        // The arguments do not give the segment's length. Shared code checks itself, unless it is gone or covered.
        SYS_shmat if result >= 0 && third as i32 & SHM_REMAP != 0 => forget(result.cast_unsigned(), u64::MAX),
        SYS_shmdt if result == 0 => {
            let length = space.code.length_of_mapping(Address(first));
            space.code.forget(Address(first)..Address(first).plus(length));
        }
        SYS_getrandom if space.settings.repeatable => {
            random.overwrite(&space.code.memory, Address(first), result)
        }
        SYS_read if space.settings.repeatable && repeatable::is_random_device(thread, first as i32) => {
            random.overwrite(&space.code.memory, Address(second), result);
        }
        _ => {}
    }
    space.discard_outdated();
}
