//! What is known about a chunk's accesses without decoding them.
//!
//! Memory is cut into *granules*, and a bitmap has a bit for each. A granule shares its bit with those that are a
//! multiple of 16 MiB away, so the bitmap has a fixed size, and is exact for a program that uses little memory.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::{Parsed, require};
use crate::section::MALFORMED;
use crate::{Access, AccessKind, Address};

/// A granule has 2 to this power bytes.
const GRANULE_BITS: u32 = 9;
/// How many bits a bitmap has.
const GRANULES: usize = 1 << 15;
/// An access of at most this many bytes need only mark the granule in which it begins. A search makes up for that by
/// looking a little lower.
pub(crate) const LARGEST_SMALL_ACCESS: u32 = 64;

/// How many accesses a chunk has, and roughly where. [`Trace::access_summary`](crate::Trace::access_summary) gives it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AccessSummary {
    /// How many are reads.
    pub reads: u64,
    /// How many are writes.
    pub writes: u64,
    bitmaps: Bitmaps,
}

/// As they are stored. Bytes that one lacks at its end are 0.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Bitmaps {
    written: Vec<u8>,
    /// Of all other kinds of access.
    others: Vec<u8>,
}

impl AccessSummary {
    /// Returns false if no access of the chunk has a byte in this range. If it returns true, one may.
    pub fn may_touch(&self, range: Range<Address>) -> bool {
        self.may_write(range.clone()) || is_marked(&self.bitmaps.others, range)
    }

    /// As [`Self::may_touch`], for writes alone.
    pub fn may_write(&self, range: Range<Address>) -> bool {
        is_marked(&self.bitmaps.written, range)
    }

    /// Whether it has all the marks that this access must leave.
    #[doc(hidden)]
    #[inline]
    pub fn covers(&self, access: &Access) -> bool {
        let Bitmaps { written, others } = &self.bitmaps;
        let bitmap = if access.kind == AccessKind::Write { written } else { others };
        marks_of(access).all(|granule| has_bit(bitmap, granule))
    }

    pub(crate) fn parse(content: &[u8]) -> Parsed<Self> {
        /// Far more than any chunk has, and little enough that the sum over a trace cannot overflow.
        const MOST_ACCESSES: u64 = 1 << 32;
        let (reads, writes, bitmaps): (u64, u64, _) = postcard::from_bytes(content).or(Err(MALFORMED))?;
        require(reads.max(writes) < MOST_ACCESSES, MALFORMED)?;
        Ok(Self { reads, writes, bitmaps })
    }

    pub(crate) fn stored(&self) -> impl Serialize {
        (self.reads, self.writes, &self.bitmaps)
    }
}

fn is_marked(bitmap: &[u8], range: Range<Address>) -> bool {
    let lowest_start = range.start.0.saturating_sub(u64::from(LARGEST_SMALL_ACCESS) - 1);
    !range.is_empty() && granules(lowest_start, range.end.0 - 1).any(|granule| has_bit(bitmap, granule))
}

#[inline]
fn has_bit(bitmap: &[u8], granule: usize) -> bool {
    bitmap.get(granule / 8).is_some_and(|byte| byte >> (granule % 8) & 1 == 1)
}

/// The bits of the granules from one byte to another.
#[inline]
fn granules(first: u64, last: u64) -> impl Iterator<Item = usize> {
    let all = first >> GRANULE_BITS..(last >> GRANULE_BITS) + 1;
    all.take(GRANULES).map(|granule| granule as usize % GRANULES)
}

#[inline]
fn marks_of(access: &Access) -> impl Iterator<Item = usize> + use<> {
    let further = if access.size <= LARGEST_SMALL_ACCESS.into() { 0 } else { access.size - 1 };
    granules(access.address.0, access.address.0.saturating_add(further))
}

/// Makes a summary. It has a byte for each granule, so that a mark is a single store.
pub(crate) struct SummaryBuilder {
    pub reads: u64,
    pub writes: u64,
    /// For other kinds of access, and for writes.
    marks: [[u8; GRANULES]; 2],
}

impl SummaryBuilder {
    pub fn new() -> Self {
        Self { reads: 0, writes: 0, marks: [[0; GRANULES]; 2] }
    }

    /// Marks a small access. The caller counts those.
    #[inline]
    pub fn mark(&mut self, address: u64, is_write: bool) {
        self.marks[usize::from(is_write)][(address >> GRANULE_BITS) as usize % GRANULES] = 1;
    }

    pub fn count(&mut self, kind: AccessKind, accesses: u64) {
        match kind {
            AccessKind::Read => self.reads += accesses,
            AccessKind::Write => self.writes += accesses,
            AccessKind::Prefetch | AccessKind::Flush => {}
        }
    }

    /// Marks and counts any access.
    pub fn add(&mut self, access: &Access) {
        self.count(access.kind, 1);
        let marks = &mut self.marks[usize::from(access.kind == AccessKind::Write)];
        marks_of(access).for_each(|granule| marks[granule] = 1);
    }

    pub fn finish(self) -> AccessSummary {
        let [others, written] = self.marks.each_ref().map(|marks| {
            let byte = |marks: &[u8]| marks.iter().rev().fold(0, |byte, mark| byte << 1 | mark);
            let mut bitmap: Vec<u8> = marks.chunks_exact(8).map(byte).collect();
            bitmap.truncate(bitmap.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1));
            bitmap
        });
        AccessSummary { reads: self.reads, writes: self.writes, bitmaps: Bitmaps { written, others } }
    }
}
