//! Reading the memory of a process that is running.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use ptrec_raw::{Address, Tid};
use ptrec_x86::PAGE_SIZE;

use crate::linux::{Memory, Region, procfs};
use crate::perf::code::paging::{length_of, pages_from, pages_of};

/// A larger mapping without a file is address space that a runtime has reserved, not code.
const LARGEST_COPY: u64 = 256 << 20;

// `/proc/PID/pagemap` has a word for each page. The kernel's `admin-guide/mm/pagemap.rst` gives its bits.
const PAGEMAP_ENTRY_BYTES: u64 = 8;
const PM_FILE: u64 = 1 << 61;
const PM_SWAP: u64 = 1 << 62;
const PM_PRESENT: u64 = 1 << 63;

/// Access to an address space. It is opened while a thread is stopped, and never follows an exec.
pub struct AddressSpaceReader {
    memory: Memory,
    pagemap: File,
}

impl AddressSpaceReader {
    pub fn open(tid: Tid) -> io::Result<Self> {
        Ok(Self { memory: Memory::open(tid)?, pagemap: File::open(procfs::path(tid, "pagemap"))? })
    }

    /// `None` if the range is too large, or no longer mapped.
    pub(super) fn read(&self, range: &Range<Address>) -> Option<Vec<u8>> {
        let length = length_of(range);
        if length > LARGEST_COPY {
            return None;
        }
        let mut bytes = vec![0; length as usize];
        self.memory.read(range.start, &mut bytes).ok()?;
        Some(bytes)
    }

    /// The pages of a file's mapping that the process may have its own copy of, because it wrote to them.
    pub(super) fn written_pages(&self, region: &Region) -> Vec<Address> {
        let mut entries = vec![0; (region.length() / PAGE_SIZE * PAGEMAP_ENTRY_BYTES) as usize];
        match self.pagemap.read_exact_at(&mut entries, region.range.start.0 / PAGE_SIZE * PAGEMAP_ENTRY_BYTES)
        {
            Ok(()) => {}
            // An exec has ended the address space, and only the file is left.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Vec::new(),
            Err(_) => return pages_of(&region.range).collect(),
        }
        let is_private_copy = |entry: u64| entry & PM_FILE == 0 && entry & (PM_PRESENT | PM_SWAP) != 0;
        let pages = pages_from(region.range.start).zip(entries.as_chunks().0);
        pages
            .filter(|(_, entry)| is_private_copy(u64::from_le_bytes(**entry)))
            .map(|(page, _)| page)
            .collect()
    }
}
