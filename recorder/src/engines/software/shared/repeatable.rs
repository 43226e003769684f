//! Takes away what the kernel gives a program that differs from run to run.

use std::io;
use std::os::unix::fs::MetadataExt;

use ptrec_raw::Address;

use crate::linux::{self, Memory, Thread, procfs};
use crate::messages::say_once;

const WORD: u64 = 8;

/// Bytes that look random, and are the same in every run for the thread with the same ordinal.
pub struct Random(u64);

impl Random {
    pub fn new(thread_ordinal: u32) -> Self {
        // The low bits count the thread's calls, so that no two calls are seeded alike.
        Self(u64::from(thread_ordinal) << 40)
    }

    /// Replaces the bytes that a syscall has just delivered. A negative length is its failure.
    pub fn overwrite(&mut self, memory: &Memory, address: Address, length: i64) -> io::Result<()> {
        let mut bytes = vec![0; length.try_into().unwrap_or(0)];
        blake3::Hasher::new().update(&self.0.to_le_bytes()).finalize_xof().fill(&mut bytes);
        self.0 += 1;
        memory.write(address, &bytes)
    }
}

/// Fixes the sixteen bytes that seed stack canaries and pointer guards.
pub fn fix_startup_bytes(thread: Thread, memory: &Memory) -> io::Result<()> {
    let address = procfs::auxiliary(thread.tid(), libc::AT_RANDOM)?;
    address.map_or(Ok(()), |address| memory.write(Address(address), b"ptrec repeatable"))
}

/// Removes the vDSO from a new program's auxiliary vector. Its clocks retry whenever the kernel updates them.
pub fn hide_vdso(thread: Thread, memory: &Memory) -> io::Result<()> {
    let registers = thread.tracee.registers()?;
    if !registers.is_64_bit() {
        return Ok(());
    }
    // The stack begins with the number of arguments.
    let mut entry = Address(registers.rsp).plus(WORD);
    // The arguments and the environment come first, and each ends in a null pointer.
    for _ in 0..2 {
        while memory.read_word(entry)? != 0 {
            entry = entry.plus(WORD);
        }
        entry = entry.plus(WORD);
    }
    loop {
        match memory.read_word(entry)? {
            libc::AT_NULL => return Ok(()),
            libc::AT_SYSINFO_EHDR => return memory.write(entry, &libc::AT_IGNORE.to_le_bytes()),
            _ => entry = entry.plus(2 * WORD),
        }
    }
}

/// Whether a descriptor is open on `/dev/random` or `/dev/urandom`, under whatever name.
pub fn is_random_device(thread: Thread, descriptor: i32) -> io::Result<bool> {
    let path = procfs::path(thread.tid(), &format!("fd/{descriptor}"));
    match linux::as_user_of(thread.tid(), || path.metadata()) {
        Ok(about) => Ok(about.mode() & libc::S_IFMT == libc::S_IFCHR
            && [libc::makedev(1, 8), libc::makedev(1, 9)].contains(&about.rdev())),
        // Another thread has closed it since.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            say_once(
                "warning: a process is not dumpable, so --repeatable cannot fix what it reads from /dev/urandom",
            );
            Ok(false)
        }
        Err(error) => Err(error),
    }
}
