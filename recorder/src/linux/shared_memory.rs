//! Memory that traced processes can map too.
//!
//! It is System V memory because a process attaches that with one syscall, needs no descriptor for it, and does not
//! have it counted against its file-size limit as a memfd would be.
//!
//! The memory is an array of one type that is made of atomics. So each byte is always accessed at one size, and no
//! write by another thread or process, however wild, can break a rule of Rust's.

use std::io;
use std::ops::{Deref, Range};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::checked;

/// A type that can lie in [`SharedMemory`].
///
/// # Safety
///
/// It must hold nothing but atomic integers, and need no alignment above a page's.
pub unsafe trait MadeOfAtomics: Sync {}

// SAFETY: it is an atomic integer.
unsafe impl MadeOfAtomics for AtomicU64 {}
// SAFETY: as above.
unsafe impl MadeOfAtomics for AtomicU32 {}

/// A zeroed array, which costs nothing until it is touched and vanishes with its last user.
pub struct SharedMemory<T: MadeOfAtomics> {
    id: i32,
    start: NonNull<T>,
    count: usize,
}

// SAFETY: the mapping belongs to no thread, and only shared references to `T`, which is `Sync`, are given out.
unsafe impl<T: MadeOfAtomics> Send for SharedMemory<T> {}
// SAFETY: as above.
unsafe impl<T: MadeOfAtomics> Sync for SharedMemory<T> {}

impl<T: MadeOfAtomics> SharedMemory<T> {
    pub fn new(count: usize) -> io::Result<Self> {
        let length = count.checked_mul(size_of::<T>()).ok_or(io::ErrorKind::OutOfMemory)?;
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
        let start = NonNull::new(start? as *mut T).ok_or(io::ErrorKind::OutOfMemory)?;
        let memory = Self { id, start, count };
        removed.map(|_| memory)
    }

    /// What a process passes to `shmat`.
    pub fn id(&self) -> u64 {
        self.id as u64
    }

    pub fn byte_length(&self) -> usize {
        self.count * size_of::<T>()
    }

    /// Makes the pages of these bytes in one go, from a page's start on. A process that then touches one of them has
    /// its neighbours mapped too.
    pub fn populate(&self, bytes: Range<usize>) {
        let length = bytes.end.min(self.byte_length()).saturating_sub(bytes.start);
        let start = self.start.as_ptr().wrapping_byte_add(bytes.start).cast();
        // SAFETY: the range is ours, and this advice changes no content. Before Linux 5.14 it fails, and each page is
        // made when it is touched.
        unsafe { libc::madvise(start, length, libc::MADV_POPULATE_WRITE) };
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

    /// Whether no other process has the memory, and no other user could attach it.
    pub fn is_ours_alone(&self) -> io::Result<bool> {
        let about = self.describe()?;
        Ok(about.shm_nattch == 1 && about.shm_perm.uid == about.shm_perm.cuid)
    }

    fn describe(&self) -> io::Result<libc::shmid_ds> {
        let mut about = std::mem::MaybeUninit::<libc::shmid_ds>::zeroed();
        // SAFETY: zeros are a valid `shmid_ds`, and the call writes nothing else.
        unsafe {
            checked(libc::shmctl(self.id, libc::IPC_STAT, about.as_mut_ptr()))?;
            Ok(about.assume_init())
        }
    }
}

impl<T: MadeOfAtomics> Deref for SharedMemory<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is that long, is page-aligned and lives as long as `self`. Any bytes make a valid `T`.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.count) }
    }
}

impl<T: MadeOfAtomics> Drop for SharedMemory<T> {
    fn drop(&mut self) {
        // SAFETY: no borrow of the mapping outlives `self`.
        unsafe { libc::shmdt(self.start.as_ptr().cast()) };
    }
}
