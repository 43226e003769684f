//! Finds packets that repeat earlier ones of their period.
//!
//! An interpreter or a database writes the same TNTs and TIPs again and again, hundreds of bytes at a time. After a TIP
//! to the same address, the same bytes mean the same bits and TIPs. So the scan copies those, and lists the copy as a
//! [`Repeat`], whose passes the memo can then copy too. Repeats are found as LZ77 finds them, through a hash of the
//! next bytes. They only save time: the result is the same whichever are found.

use ptrec_trace::write::{HASH_MULTIPLIER, IdTable};

use super::scan::Tip;

/// No shorter repeat is worth the search.
const HASHED_BYTES: usize = 32;
const FEWEST_TIPS: usize = 4;
/// No TIP that gives an address has fewer bytes.
const SHORTEST_TIP: usize = 3;
const TABLE_BITS: u32 = 12;
/// Where searches fail, one more TIP is passed over between them for so many failures, up to a limit.
const FAILURES_FOR_EACH_SKIP: usize = 8;
const MOST_FAILURES: usize = 64 * FAILURES_FOR_EACH_SKIP;

/// The `count` TIPs after the one with the index `after`, and the bits between, are as those after `source`.
/// The two stretches may overlap.
#[derive(Clone, Copy)]
pub struct Repeat {
    pub source: usize,
    pub after: usize,
    pub count: usize,
}

pub struct RepeatFinder {
    /// By hash, the index of a TIP after which such bytes may have come.
    latest: Box<[u32; 1 << TABLE_BITS]>,
    failures: usize,
}

impl Default for RepeatFinder {
    fn default() -> Self {
        Self { latest: Box::new([0; _]), failures: 0 }
    }
}

impl RepeatFinder {
    /// How many TIPs to pass over before the next search.
    pub fn skips(&self) -> usize {
        self.failures / FAILURES_FOR_EACH_SKIP
    }

    /// Adds the TIPs that follow the last of `tips`, as far as they repeat others. From the TIP with the index `first`
    /// on, the bytes must have held nothing but TNTs and TIPs.
    #[inline]
    pub fn copy_tips(&mut self, bytes: &[u8], tips: &mut Vec<Tip>, first: usize) -> Option<Repeat> {
        self.failures = MOST_FAILURES.min(self.failures + 1);
        let (after, last) = (tips.len() - 1, *tips.last()?);
        let next = &bytes[last.end as usize..];
        let words =
            next.first_chunk::<HASHED_BYTES>()?.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it));
        let hash = words.fold(last.ip.0.into(), IdTable::mix).wrapping_mul(HASH_MULTIPLIER);
        let entry = &mut self.latest[(hash >> (u64::BITS - TABLE_BITS)) as usize];
        let source = std::mem::replace(entry, after as u32) as usize;
        let earlier = *tips[..after].get(source).filter(|tip| source >= first && tip.ip == last.ip)?;
        let end = last.end + common_length(&bytes[earlier.end as usize..], next) as u32;
        // If the repeat overlaps its source, each round can copy twice as much as the one before.
        loop {
            let (length, latest) = (tips.len(), tips[tips.len() - 1]);
            let (more_bits, more_bytes) = (latest.tnt - earlier.tnt, latest.end - earlier.end);
            let most = (length - source - 1).min((end - latest.end) as usize / SHORTEST_TIP);
            let copied = tips[source + 1..][..most].partition_point(|tip| tip.end + more_bytes <= end);
            tips.extend_from_within(source + 1..source + 1 + copied);
            for tip in &mut tips[length..] {
                (tip.tnt, tip.end) = (tip.tnt + more_bits, tip.end + more_bytes);
            }
            if source + 1 + copied < length {
                break;
            }
        }
        let count = tips.len() - 1 - after;
        if count < FEWEST_TIPS {
            tips.truncate(after + 1);
            return None;
        }
        self.failures = self.failures.saturating_sub(count / FEWEST_TIPS);
        Some(Repeat { source, after, count })
    }
}

/// How many bytes the two begin with alike, leaving out any last few that fill no word.
#[inline]
fn common_length(one: &[u8], other: &[u8]) -> usize {
    let mut length = 0;
    for (one, other) in one.as_chunks().0.iter().zip(other.as_chunks().0) {
        let difference = u64::from_le_bytes(*one) ^ u64::from_le_bytes(*other);
        if difference != 0 {
            return length + (difference.trailing_zeros() / u8::BITS) as usize;
        }
        length += size_of::<u64>();
    }
    length
}
