//! The table in which translated code looks up each syscall's [`SyscallClass`].

use super::indirect_table;
use super::unit::CacheUnit;
use crate::engines::software::dbt::runtime::{CacheAddress, SyscallClass};
use crate::engines::software::shared::context::SoftwareSettings;
use crate::engines::software::shared::syscall_effects::{CHANGE_CODE, DELIVER_RANDOM_BYTES};
use crate::engines::software::shared::thread_names::DESCRIPTOR_SYSCALLS;
use crate::engines::software::step::MUST_BE_STEPPED;

/// It has a byte for each value of the number's low sixteen bits, and follows the indirect branch table.
pub const TABLE_BYTES: usize = 1 << 16;

pub fn address(first_unit: &CacheUnit) -> CacheAddress {
    first_unit.start().plus(indirect_table::TABLE_BYTES as u64)
}

/// All other syscalls are ordinary, as zeroed memory says.
pub fn initialize(first_unit: &CacheUnit, settings: &SoftwareSettings) {
    set(first_unit, &MUST_BE_STEPPED, SyscallClass::Stepped);
    set(first_unit, &CHANGE_CODE, SyscallClass::Reported);
    if settings.repeatable {
        set(first_unit, &DELIVER_RANDOM_BYTES, SyscallClass::Reported);
    }
    set(first_unit, &[libc::SYS_rt_sigreturn], SyscallClass::Sigreturn);
    set(first_unit, &[libc::SYS_open], SyscallClass::Open);
    set(first_unit, &[libc::SYS_openat], SyscallClass::OpenAt);
    set(first_unit, &[libc::SYS_exit, libc::SYS_exit_group], SyscallClass::Exit);
}

/// Sets the class of the syscalls that can rename a thread through its `comm` file.
pub fn set_descriptor_syscalls(first_unit: &CacheUnit, class: SyscallClass) {
    set(first_unit, &DESCRIPTOR_SYSCALLS, class);
}

fn set(first_unit: &CacheUnit, numbers: &[i64], class: SyscallClass) {
    for &number in numbers {
        first_unit.patch(address(first_unit).plus(number.cast_unsigned()), [class as u8]);
    }
}
