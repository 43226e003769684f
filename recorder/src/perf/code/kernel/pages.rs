//! What the kernel's pages held when they were last read, and how they differ now.

use std::collections::BTreeMap;

use ptrec_raw::{Address, Ticks};
use ptrec_x86::PAGE_SIZE;

use crate::perf::code::paging::{page_of, pages_from};

/// BPF programs share pages in chunks of this size. Nothing smaller is allocated.
const CHUNK: usize = 64;
/// The kernel fills free executable memory with this. Unmapped memory reads as zeros.
const INT3: u8 = 0xcc;

/// What happened to some bytes between two readings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChangeKind {
    /// They were free, and are in use.
    Filled,
    Replaced,
    Freed,
}

/// Adjacent chunks that changed in the same way.
#[derive(Debug, PartialEq, Eq)]
pub struct Difference {
    pub address: Address,
    /// As they are now. They lie in one page.
    pub bytes: Vec<u8>,
    pub change: ChangeKind,
    pub read_at: Ticks,
}

/// Pages that have been seen mapped, by their address.
#[derive(Default)]
pub struct PageCopies(BTreeMap<Address, Box<[u8]>>);

impl PageCopies {
    /// Takes a new reading of whole pages, and says how it differs from the one before.
    pub fn update(&mut self, start: Address, bytes: &[u8], read_at: Ticks) -> Vec<Difference> {
        let mut differences = Vec::new();
        for (address, page) in pages_from(start).zip(bytes.chunks(PAGE_SIZE as usize)) {
            // Most of the module area has never been mapped, and needs no copy.
            if is_all(page, 0) && !self.0.contains_key(&address) {
                continue;
            }
            let known = self.page(address);
            if known == page {
                continue;
            }
            let changes: Vec<_> =
                known.chunks(CHUNK).zip(page.chunks(CHUNK)).map(|(old, new)| change_of(old, new)).collect();
            known.copy_from_slice(page);
            let mut offset = 0;
            for alike in changes.chunk_by(|one, other| one == other) {
                let part = &page[offset..][..CHUNK * alike.len()];
                if let Some(change) = alike[0] {
                    let address = address.plus(offset as u64);
                    differences.push(Difference { address, bytes: part.to_vec(), change, read_at });
                }
                offset += part.len();
            }
        }
        differences
    }

    /// Takes in whole pages whose past is of no interest.
    pub fn insert(&mut self, start: Address, bytes: &[u8]) {
        self.0.extend(pages_from(start).zip(bytes.chunks(PAGE_SIZE as usize).map(Box::from)));
    }

    /// Applies a patch, and says whether it replaced any code.
    pub fn patch(&mut self, start: Address, bytes: &[u8]) -> bool {
        let mut was_code = false;
        for (address, &byte) in (start.0..).map(Address).zip(bytes) {
            let known = &mut self.page(page_of(address))[(address.0 % PAGE_SIZE) as usize];
            was_code |= !matches!(std::mem::replace(known, byte), 0 | INT3);
        }
        was_code
    }

    fn page(&mut self, address: Address) -> &mut [u8] {
        self.0.entry(address).or_insert_with(|| vec![0; PAGE_SIZE as usize].into())
    }

    /// The bytes of the pages from this one on, up to `end` or the first page that is free.
    pub fn in_use_from(&self, start: Address, end: Address) -> Vec<u8> {
        let known = pages_from(start).take_while(|page| *page < end).map_while(|page| self.0.get(&page));
        known.take_while(|page| !is_free(page)).flatten().copied().collect()
    }

    /// The pages that have no free room for code.
    pub fn full(&self) -> impl Iterator<Item = Address> {
        let has_room = |page: &[u8]| page.chunks(CHUNK).any(|chunk| is_all(chunk, INT3));
        self.0.iter().filter(move |(_, page)| !has_room(page)).map(|(address, _)| *address)
    }

    /// The last page that is in use.
    pub fn highest(&self) -> Option<Address> {
        self.0.iter().rev().find(|(_, page)| !is_free(page)).map(|(address, _)| *address)
    }
}

fn change_of(old: &[u8], new: &[u8]) -> Option<ChangeKind> {
    match (is_free(old), is_free(new)) {
        (true, true) => None,
        (true, false) => Some(ChangeKind::Filled),
        (false, true) => Some(ChangeKind::Freed),
        (false, false) => (old != new).then_some(ChangeKind::Replaced),
    }
}

/// Whether memory is unmapped, or mapped and not allocated.
pub fn is_free(bytes: &[u8]) -> bool {
    is_all(bytes, 0) || is_all(bytes, INT3)
}

fn is_all(bytes: &[u8], value: u8) -> bool {
    // All bytes are equal if each equals the one before it, and that comparison is a single call of memcmp.
    bytes.first() == Some(&value) && bytes[1..] == bytes[..bytes.len() - 1]
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Address = Address(0xffff_ffff_c000_0000);

    /// A page of `filler` whose first chunks have these bytes.
    fn page(filler: u8, chunks: &[u8]) -> Vec<u8> {
        let mut page: Vec<u8> = chunks.iter().flat_map(|&byte| [byte; CHUNK]).collect();
        page.resize(PAGE_SIZE as usize, filler);
        page
    }

    fn changes(pages: &mut PageCopies, bytes: &[u8]) -> Vec<(u64, usize, ChangeKind)> {
        let described = |it: Difference| (it.address.0 - START.0, it.bytes.len(), it.change);
        pages.update(START, bytes, Ticks(0)).into_iter().map(described).collect()
    }

    #[test]
    fn free_memory_is_never_taken_for_code() {
        for filler in [0, INT3] {
            let mut pages = PageCopies::default();
            assert_eq!(changes(&mut pages, &page(filler, &[])), []);
            assert_eq!(changes(&mut pages, &page(filler, &[1, 2])), [(0, 128, ChangeKind::Filled)]);
            assert_eq!(
                changes(&mut pages, &page(filler, &[filler, 3, 4])),
                [(0, 64, ChangeKind::Freed), (64, 64, ChangeKind::Replaced), (128, 64, ChangeKind::Filled)]
            );
            assert_eq!(changes(&mut pages, &page(0, &[])), [(64, 128, ChangeKind::Freed)]);
        }
    }

    #[test]
    fn an_allocation_ends_at_a_page_that_is_unmapped_or_filled_with_int3() {
        for filler in [0, INT3] {
            let mut pages = PageCopies::default();
            pages.update(START, &[page(INT3, &[1]), page(filler, &[]), page(INT3, &[2])].concat(), Ticks(0));
            assert_eq!(pages.in_use_from(START, START.plus(3 * PAGE_SIZE)), page(INT3, &[1]));
        }
    }
}
