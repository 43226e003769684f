//! The syscalls that matter to the software engines, and what is done about each.
#![allow(non_upper_case_globals, reason = "libc's names for syscalls")]

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use iced_x86::Code;
use libc::*;
use ptrec_raw::{Abi, Address, EventKind, Tid};
use syscalls::x86::Sysno as I386;

use super::instruction::Decoded;
use super::recorded::Recorded;
use super::repeatable::{self, Random};
use super::space::{self, Space};
use super::{locked_memory, trap_guard};
use crate::engines::{Thread, Unsupported};
use crate::linux::{self, Memory, Registers, Tracee};
use crate::say_once;

const PR_SET_SYSCALL_USER_DISPATCH: i32 = 59;
const ERESTART_RESTARTBLOCK: i64 = 516;
const ARCH_SHSTK_ENABLE: u64 = 0x5001;

/// The advice that leaves what a page holds, and whether it can be run, as it was. Any other may not, also one that
/// a later kernel adds.
const HARMLESS_ADVICE: [i32; 18] = [
    MADV_NORMAL,
    MADV_RANDOM,
    MADV_SEQUENTIAL,
    MADV_WILLNEED,
    MADV_DONTFORK,
    MADV_DOFORK,
    MADV_MERGEABLE,
    MADV_UNMERGEABLE,
    MADV_HUGEPAGE,
    MADV_NOHUGEPAGE,
    MADV_DONTDUMP,
    MADV_DODUMP,
    MADV_WIPEONFORK,
    MADV_KEEPONFORK,
    MADV_COLD,
    MADV_PAGEOUT,
    MADV_POPULATE_READ,
    MADV_POPULATE_WRITE,
];

/// The syscalls of `int 0x80` that change mappings. They reach only the lowest 4 GiB.
const I386_CHANGE_CODE: [I386; 11] = [
    I386::mmap,
    I386::mmap2,
    I386::munmap,
    I386::mremap,
    I386::mprotect,
    I386::pkey_mprotect,
    I386::madvise,
    I386::remap_file_pages,
    I386::ipc,
    I386::shmat,
    I386::shmdt,
];

/// Translated code hands these back, to be run at the program's own address with its own registers.
pub const STEPPED: [i64; 13] = [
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
    SYS_mlockall,
    SYS_munlockall,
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
        SYS_process_madvise,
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
    match call.native() {
        // Restartable sequences are not atomic when translated, and never finish when stepped. glibc does without them.
        SYS_rseq if !space.ran_unrecorded => Some(-i64::from(ENOSYS)),
        // A translated return does not pop the shadow stack. This is the answer on a CPU that has none.
        SYS_arch_prctl if call.arguments[0] == ARCH_SHSTK_ENABLE => {
            say_once(
                "warning: the program asks for a shadow stack, and runs without one while it is recorded",
            );
            Some(-i64::from(EOPNOTSUPP))
        }
        _ => None,
    }
}

const NOT_REPEATABLE: &str = "its random bytes cannot be made repeatable";
const ESCAPES: &str = "it starts a thread that cannot be traced (CLONE_UNTRACED), as LeakSanitizer does at the end of \
                       an AddressSanitizer build; for that, set ASAN_OPTIONS=detect_leaks=0";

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
            return Err(Unsupported { reason, wants_to_trace, pending_signal: None }.into());
        }
        SYS_clone if escapes(first) => bail!(ESCAPES),
        SYS_clone3 if memory.read_word(Address(first)).is_ok_and(escapes) => bail!(ESCAPES),
        SYS_prctl if first as i32 == PR_SET_SYSCALL_USER_DISPATCH && second != 0 => {
            bail!("it intercepts its own syscalls by address (syscall user dispatch)")
        }
        SYS_execve => refuse_privileged_program(thread, memory, AT_FDCWD, Address(first))?,
        SYS_execveat => refuse_privileged_program(thread, memory, first as i32, Address(second))?,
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

/// Lets a thread go before an exec that would lose its privilege. The name is relative to the descriptor `folder`.
fn refuse_privileged_program(thread: Thread, memory: &Memory, folder: i32, name: Address) -> Result<()> {
    let name = memory.read_string(name);
    let name = Path::new(OsStr::from_bytes(&name));
    let withheld =
        linux::withheld_privilege(thread.tid(), &linux::program_of_exec(thread.tid(), folder, name));
    if let Some(privilege) = withheld.context("cannot tell whether its next program is setuid")? {
        let name = if name.as_os_str().is_empty() { "a program".as_ref() } else { name };
        bail!("it runs {}, which {privilege}; to record that, run ptrec as root", name.display());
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

/// Completes and records a stepped syscall, which has returned.
pub fn after_stepping(
    recorded: &mut Recorded,
    call: &Call,
    mut result: i64,
    registers: &mut Registers,
) -> Result<()> {
    let thread = recorded.thread;
    restore_arguments(thread.tracee, call, registers)?;
    let [first, second, ..] = call.arguments.map(|argument| argument as i32);
    match call.native() {
        SYS_mlockall if recorded.runner.is_some() => {
            result = locked_memory::finish_mlockall(thread, &mut recorded.space.borrow_mut(), first, result)
                .context("its mlockall cannot be completed")?;
            registers.rax = result.cast_unsigned();
            thread.tracee.set_registers(registers)?;
        }
        SYS_munlockall => recorded.space.borrow_mut().locks_new_mappings = false,
        SYS_prctl if first == PR_SET_NAME => recorded.note_new_name(),
        SYS_clone | SYS_clone3 | SYS_fork | SYS_vfork if result == -i64::from(EAGAIN) => say_once(
            "warning: the program could not start a thread or process; ptrec's own two processes count against \
             `ulimit -u` and a container's limit too",
        ),
        _ => {}
    }
    recorded.note(EventKind::SyscallResult(result));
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
    after(thread, &mut recorded.space.borrow_mut(), &mut recorded.random, call, result)
}

/// Takes in the effects of a syscall, before its thread runs another instruction.
pub fn after(thread: Thread, space: &mut Space, random: &mut Random, call: &Call, result: i64) -> Result<()> {
    let [first, second, third, fourth, ..] = call.arguments;
    if call.native() == SYS_pkey_mprotect && result == 0 {
        space.code.keys.assign(fourth as i32, Address(first)..Address(first.saturating_add(second)));
    }
    if let Ok(result @ 0..) = i32::try_from(result) {
        space.renaming = space.comm_files.after(&space.code.memory, call.native(), call.arguments, result);
        space.cache.step_descriptor_syscalls(space.comm_files.any_is_open());
    }
    let mut forget =
        |start: u64, length: u64| space.code.forget(Address(start)..Address(start.saturating_add(length)));
    let is_harmless = |advice: u64| HARMLESS_ADVICE.contains(&(advice as i32));
    match call.native() {
        _ if call.abi == Abi::I386 && I386_CHANGE_CODE.iter().any(|&it| it as u32 == call.number) => {
            forget(0, 1 << 32);
        }
        SYS_mmap if result >= 0 => forget(result.cast_unsigned(), second),
        // The program may have set this limit on itself since it started.
        SYS_mmap if result == -i64::from(ENOMEM) => space::name_changed_limits(thread, space.settings),
        // These may fail after they have done a part.
        SYS_munmap | SYS_mprotect | SYS_pkey_mprotect => forget(first, second),
        SYS_madvise if !is_harmless(third) => forget(first, second),
        // A process may give itself any advice this way, for a list of ranges.
        SYS_process_madvise if !is_harmless(fourth) => forget(0, u64::MAX),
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
            random.overwrite(&space.code.memory, Address(first), result).context(NOT_REPEATABLE)?;
        }
        SYS_read
            if space.settings.repeatable
                && result > 0
                && repeatable::is_random_device(thread, first as i32).context(NOT_REPEATABLE)? =>
        {
            random.overwrite(&space.code.memory, Address(second), result).context(NOT_REPEATABLE)?;
        }
        _ => {}
    }
    space.discard_outdated();
    Ok(())
}
