//! What a finished syscall means for our knowledge of the program, whether it was stepped or ran in translated code.
#![allow(non_upper_case_globals, reason = "libc's names for syscalls")]

use anyhow::{Context, Result};
use libc::*;
use ptrec_raw::{Abi, Address, Tid};
use syscalls::x86::Sysno as I386;

use super::code::{MappingChange, ProgramCode};
use super::recorded_space::RecordedSpace;
use super::recorded_thread::RecordedThread;
use super::repeatable;
use super::syscall::SyscallEntry;

/// The advice that leaves what a page holds, and whether it can be run, as it was. Any other advice may not,
/// including advice that a later kernel adds.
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

/// The syscalls that can change what code is at an address.
pub const CHANGE_CODE: [i64; 9] = [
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

/// The syscalls whose data `--repeatable` may replace.
pub const DELIVER_RANDOM_BYTES: [i64; 2] = [SYS_getrandom, SYS_read];

/// Applies the effects of a syscall. This must happen before its thread runs another instruction.
pub fn apply(
    recorded: &mut RecordedThread,
    space: &mut RecordedSpace,
    call: &SyscallEntry,
    result: i64,
) -> Result<()> {
    let number = call.native_number();
    if let Ok(result @ 0..) = i32::try_from(result) {
        space.renaming = space.comm_files.after(&space.code.memory, number, call.arguments, result);
    }
    // The program may have set this limit on itself since it started.
    if number == SYS_mmap && result == -i64::from(ENOMEM) {
        space.warn_of_limits(recorded.thread);
    }
    invalidate_changed_code(&mut space.code, recorded.thread.tid(), call, result);
    if space.context.settings.repeatable {
        replace_random_bytes(recorded, space, call, result)
            .context("its random bytes cannot be made repeatable")?;
    }
    Ok(())
}

fn invalidate_changed_code(code: &mut ProgramCode, tid: Tid, call: &SyscallEntry, result: i64) {
    let [first, second, third, fourth, fifth, offset] = call.arguments;
    let range = |start: u64, length: u64| Address(start)..Address(start.saturating_add(length));
    let is_harmless = |advice: u64| HARMLESS_ADVICE.contains(&(advice as i32));
    if call.native_number() == SYS_pkey_mprotect && result == 0 {
        code.keys.assign(fourth as i32, range(first, second));
    }
    match call.native_number() {
        _ if call.abi == Abi::I386 && I386_CHANGE_CODE.iter().any(|&it| it as u32 == call.number) => {
            code.invalidate(range(0, 1 << 32));
        }
        SYS_mmap if result >= 0 => {
            let change = MappingChange::Mapped {
                protection: third,
                flags: fourth as i32,
                descriptor: fifth as i32,
                offset,
            };
            code.apply(tid, range(result.cast_unsigned(), second), change);
        }
        SYS_mprotect | SYS_pkey_mprotect if result == 0 => {
            code.apply(tid, range(first, second), MappingChange::Protected { protection: third });
        }
        // These may fail after they have done a part.
        SYS_munmap | SYS_mprotect | SYS_pkey_mprotect => code.invalidate(range(first, second)),
        SYS_madvise if !is_harmless(third) => code.invalidate(range(first, second)),
        // A process may give itself any advice this way, for a list of ranges.
        SYS_process_madvise if !is_harmless(fourth) => code.invalidate(range(0, u64::MAX)),
        SYS_mremap if result >= 0 => {
            code.invalidate(range(first, second));
            code.invalidate(range(result.cast_unsigned(), third));
        }
        // The arguments do not give the segment's length. Without SHM_REMAP it covers nothing that was there.
        SYS_shmat if result >= 0 && third as i32 & SHM_REMAP != 0 => {
            code.invalidate(range(result.cast_unsigned(), u64::MAX));
        }
        SYS_shmdt if result == 0 => {
            let length = code.mappings().region_at(Address(first)).map_or(0, |region| region.length());
            code.invalidate(range(first, length));
        }
        _ => {}
    }
}

fn replace_random_bytes(
    recorded: &mut RecordedThread,
    space: &RecordedSpace,
    call: &SyscallEntry,
    result: i64,
) -> std::io::Result<()> {
    let [first, second, ..] = call.arguments;
    let buffer = match call.native_number() {
        SYS_getrandom => first,
        SYS_read if result > 0 && repeatable::is_random_device(recorded.thread, first as i32)? => second,
        _ => return Ok(()),
    };
    recorded.random.overwrite(&space.code.memory, Address(buffer), result)
}
