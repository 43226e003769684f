//! Memory that traced processes can map too.
//!
//! It is System V memory because a process attaches that with one syscall, needs no descriptor for it, and does not
//! have it counted against its file-size limit as a memfd would be.

use std::io;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use super::checked;

/// Zeroed memory, which costs nothing until it is touched and vanishes with its last user.
pub struct SharedMemory {
    id: i32,
    start: NonNull<u8>,
    length: usize,
}

// SAFETY: the memory is reached only through atomics and raw copies.
unsafe impl Send for SharedMemory {}
// SAFETY: as above.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    pub fn new(length: usize) -> io::Result<Self> {
        // SAFETY: the call touches no memory.
        let created =
            checked(unsafe { libc::shmget(libc::IPC_PRIVATE, length, libc::SHM_NORESERVE | 0o700) });
        let id = created.map_err(|error| match error.raw_os_error() {
            Some(libc::ENOSPC | libc::EINVAL) => io::Error::other(
                "System V shared memory is used up; raise kernel.shmmni, kernel.shmall or kernel.shmmax",
            ),
            _ => error,
        })?;
        // SAFETY: the kernel picks the address, so nothing of ours is replaced.
        let start = checked(unsafe { libc::shmat(id, std::ptr::null(), 0) } as isize);
        // Linux lets others attach a removed segment for as long as anyone has it attached. One that is not removed
        // would stay until the next boot.
        // SAFETY: this command touches no memory.
        let removed =
            super::retry(|| checked(unsafe { libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()) }));
        let start = NonNull::new(start? as *mut u8).ok_or(io::ErrorKind::OutOfMemory)?;
        let memory = Self { id, start, length };
        removed.map(|_| memory)
    }

    /// What a process passes to `shmat`.
    pub fn id(&self) -> u64 {
        self.id as u64
    }

    pub fn length(&self) -> usize {
        self.length
    }

    /// Lets this user attach the memory, as well as ours.
    pub fn grant(&self, user: u32) -> io::Result<()> {
        let mut about = self.describe()?;
        about.shm_perm.uid = user;
        // SAFETY: the call only reads `about`.
        checked(unsafe { libc::shmctl(self.id, libc::IPC_SET, &mut about) }).map(drop)
    }

    /// Whether any other process has attached the memory.
    pub fn is_attached_elsewhere(&self) -> io::Result<bool> {
        Ok(self.describe()?.shm_nattch > 1)
    }

    fn describe(&self) -> io::Result<libc::shmid_ds> {
        let mut about = std::mem::MaybeUninit::<libc::shmid_ds>::zeroed();
        // SAFETY: zeros are a valid `shmid_ds`, and the call writes nothing else.
        unsafe {
            checked(libc::shmctl(self.id, libc::IPC_STAT, about.as_mut_ptr()))?;
            Ok(about.assume_init())
        }
    }

    pub fn u8s(&self) -> &[AtomicU8] {
        // SAFETY: the mapping is that long and lives as long as `self`, and atomics allow others to write.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().cast(), self.length) }
    }

    pub fn u32s(&self) -> &[AtomicU32] {
        // SAFETY: as in `u8s`, and the mapping is page-aligned.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().cast(), self.length / 4) }
    }

    pub fn u64s(&self) -> &[AtomicU64] {
        // SAFETY: as in `u32s`.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().cast(), self.length / 8) }
    }

    /// Copies bytes to a part that nobody reads yet.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let target = &self.u8s()[offset..offset + bytes.len()];
        // SAFETY: the slicing checked the bounds, and atomics may be written through a shared reference.
        unsafe {
            std::ptr::copy_nonoverlapping(bytes.as_ptr(), target.as_ptr().cast_mut().cast(), bytes.len())
        }
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: no borrow of the mapping outlives `self`.
        unsafe { libc::shmdt(self.start.as_ptr().cast()) };
    }
}
