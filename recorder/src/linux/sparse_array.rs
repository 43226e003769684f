//! A large array of our own that never moves, so that threads can read it without a lock while it fills.

use std::io;
use std::ops::Deref;
use std::ptr::NonNull;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::MadeOfAtomics;
use super::limits::Resource;

/// Most arrays stay shorter than this, and a huge page would cost them more than it saves.
const SMALL_PAGES_BYTES: usize = 1 << 20;

/// A zeroed array, which costs nothing until it is touched.
pub struct SparseArray<T: MadeOfAtomics> {
    start: NonNull<T>,
    bytes: usize,
}

// SAFETY: the mapping belongs to no thread, and only shared references to `T`, which is `Sync`, are given out.
unsafe impl<T: MadeOfAtomics> Send for SparseArray<T> {}
// SAFETY: as above.
unsafe impl<T: MadeOfAtomics> Sync for SparseArray<T> {}

impl<T: MadeOfAtomics> SparseArray<T> {
    pub fn with_bytes(bytes: usize) -> io::Result<Self> {
        // Private memory is faster, but even its untouched pages count against `ulimit -d`.
        let sharing = if Resource::Data.our_limit().is_some() { MapFlags::SHARED } else { MapFlags::PRIVATE };
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing of ours is replaced.
        let start = unsafe {
            mm::mmap_anonymous(std::ptr::null_mut(), bytes, protection, sharing | MapFlags::NORESERVE)
        }?;
        // Huge pages spare page faults and TLB misses. A kernel without them refuses this, and is only slower.
        for (length, advice) in
            [(bytes, Advice::LinuxHugepage), (bytes.min(SMALL_PAGES_BYTES), Advice::LinuxNoHugepage)]
        {
            // SAFETY: the range is ours, and this advice changes no content.
            unsafe { mm::madvise(start, length, advice) }.ok();
        }
        Ok(Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?, bytes })
    }
}

impl<T: MadeOfAtomics> Deref for SparseArray<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is that long, is page-aligned and lives as long as `self`. Any bytes make a valid `T`.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.bytes / size_of::<T>()) }
    }
}

impl<T: MadeOfAtomics> Drop for SparseArray<T> {
    fn drop(&mut self) {
        // SAFETY: no borrow of the mapping outlives `self`. Unmapping a whole mapping cannot fail.
        unsafe { mm::munmap(self.start.as_ptr().cast(), self.bytes) }.ok();
    }
}
