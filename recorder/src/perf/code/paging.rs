//! Arithmetic on addresses and pages.

use std::ops::Range;

use ptrec_raw::Address;
use ptrec_x86::PAGE_SIZE;

/// A run of pages is read with one call, into a buffer of at most this size.
const LONGEST_RUN: u64 = 1 << 20;

pub fn length_of(range: &Range<Address>) -> u64 {
    range.end.0 - range.start.0
}

/// Where the bytes of `part` are in a slice whose first byte has the address `start`.
pub fn indices_of(part: &Range<Address>, start: Address) -> Range<usize> {
    (part.start.0 - start.0) as usize..(part.end.0 - start.0) as usize
}

pub fn page_of(address: Address) -> Address {
    Address(address.0 / PAGE_SIZE * PAGE_SIZE)
}

pub fn pages_from(start: Address) -> impl Iterator<Item = Address> {
    (start.0..u64::MAX).step_by(PAGE_SIZE as usize).map(Address)
}

/// The pages that hold any of these addresses.
pub fn pages_of(range: &Range<Address>) -> impl Iterator<Item = Address> {
    pages_from(page_of(range.start)).take_while(|page| *page < range.end)
}

/// Joins pages that are in order into ranges.
pub fn runs(pages: impl Iterator<Item = Address>) -> Vec<Range<Address>> {
    let mut runs: Vec<Range<Address>> = Vec::new();
    for page in pages {
        match runs.last_mut() {
            Some(run) if run.end == page && length_of(run) < LONGEST_RUN => run.end = page.plus(PAGE_SIZE),
            _ => runs.push(page..page.plus(PAGE_SIZE)),
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_ends_at_a_hole_and_at_its_limit() {
        let page = |number: u64| Address(number * PAGE_SIZE);
        let pages = [0, 1].into_iter().chain(3..300).map(page);
        assert_eq!(runs(pages), [page(0)..page(2), page(3)..page(259), page(259)..page(300)]);
    }
}
