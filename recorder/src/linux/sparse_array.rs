//! A large array of our own that never moves, so that threads can read it without a lock while it fills.

use std::io;
use std::marker::PhantomData;
use std::ops::Deref;

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::MadeOfAtomics;

/// Most arrays stay shorter than this, and a huge page would cost them more than it saves.
const SMALL_PAGES_BYTES: usize = 1 << 20;

/// A zeroed array, which costs nothing until it is touched.
pub struct SparseArray<T: MadeOfAtomics> {
    memory: MmapRaw,
    item: PhantomData<T>,
}

impl<T: MadeOfAtomics> SparseArray<T> {
    pub fn with_bytes(bytes: usize) -> io::Result<Self> {
        let memory = MmapRaw::from(MmapOptions::new().len(bytes).no_reserve_swap().map_anon()?);
        // Huge pages spare page faults and TLB misses. A kernel without them refuses this, and is only slower.
        memory.advise(Advice::HugePage).ok();
        memory.advise_range(Advice::NoHugePage, 0, SMALL_PAGES_BYTES.min(bytes)).ok();
        Ok(Self { memory, item: PhantomData })
    }
}

impl<T: MadeOfAtomics> Deref for SparseArray<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is that long, is page-aligned and lives as long as `self`. Any bytes make a valid `T`.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.memory.len() / size_of::<T>()) }
    }
}
