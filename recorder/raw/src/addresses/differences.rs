//! The part of a body that says how each value has changed.
//!
//! There are hundreds of millions of these numbers in a second of recording. So their lengths are kept apart from their
//! bytes, which lets each be written with one store and read with one load, and with no branch on its length. A value
//! that has not changed takes only its length, which is half a byte.

use super::varint::{unzigzag, zigzag};

/// Differences wait until there are this many, and are then encoded in one long loop.
const ENCODED_AT_ONCE: usize = 512;
/// That loop takes this many in each turn. Their lengths fill a word of 32 bits.
const GROUP: usize = 8;
/// The bytes end with this many zeros, so that the last number can be read as a whole word.
const PADDING: usize = 8;

/// For each length, the bits of a word that belong to the number.
const MASKS: [u64; 16] = {
    let mut masks = [u64::MAX; 16];
    let mut length = 0;
    while length < 8 {
        masks[length] = (1 << (8 * length)) - 1;
        length += 1;
    }
    masks
};

#[derive(Default)]
pub struct DifferenceWriter {
    waiting: Vec<u64>,
    lengths: Vec<[u8; GROUP / 2]>,
    /// It has spare room after what is used.
    bytes: Vec<u8>,
    used: usize,
}

pub struct DifferenceReader<'a> {
    lengths: &'a [u8],
    bytes: &'a [u8],
    used: usize,
}

impl DifferenceWriter {
    /// Writes how each of `latest` differs from its new value, and replaces it.
    #[inline]
    pub fn write(&mut self, latest: &mut [u64], values: impl Iterator<Item = u64>) {
        let difference =
            |(latest, value): (&mut u64, u64)| value.wrapping_sub(std::mem::replace(latest, value));
        self.waiting.extend(latest.iter_mut().zip(values).map(difference));
        if self.waiting.len() >= ENCODED_AT_ONCE {
            self.encode_whole_groups();
        }
    }

    /// How many numbers it has.
    pub fn count(&self) -> usize {
        GROUP * self.lengths.len() + self.waiting.len()
    }

    /// About how many bytes they take.
    pub fn byte_count(&self) -> usize {
        self.count().div_ceil(2) + self.used + PADDING
    }

    /// Moves all to the end of a body: the lengths, two in each byte, and then the bytes.
    pub fn finish(&mut self, body: &mut Vec<u8>) {
        let count = self.count();
        // Zeros take no bytes.
        self.waiting.resize(self.waiting.len().next_multiple_of(GROUP), 0);
        self.encode_whole_groups();
        body.extend_from_slice(&self.lengths.as_flattened()[..count.div_ceil(2)]);
        body.extend_from_slice(&self.bytes[..self.used]);
        body.extend([0; PADDING]);
        self.lengths.clear();
        self.used = 0;
    }

    /// Where a number is stored depends on the lengths of all before it, and some CPUs let no load pass a store whose
    /// address is not known yet. So a whole group is loaded before any of it is stored.
    #[inline(never)]
    fn encode_whole_groups(&mut self) {
        let needed = self.used + 8 * self.waiting.len();
        if self.bytes.len() < needed {
            self.bytes.resize(needed + needed / 2, 0);
        }
        let (groups, rest) = self.waiting.as_chunks::<GROUP>();
        let (bytes, mut used) = (self.bytes.as_mut_slice(), self.used);
        self.lengths.extend(groups.iter().map(|group| {
            let room = &mut bytes[used..][..8 * GROUP];
            let (mut at, mut lengths) = (0, 0);
            for (index, number) in group.map(zigzag).into_iter().enumerate() {
                let length = (u64::BITS + 7 - number.leading_zeros()) / 8;
                room[at..at + 8].copy_from_slice(&number.to_le_bytes());
                at += length as usize;
                lengths |= length << (4 * index);
            }
            used += at;
            lengths.to_le_bytes()
        }));
        self.used = used;
        self.waiting.drain(..self.waiting.len() - rest.len());
    }
}

impl<'a> DifferenceReader<'a> {
    /// Reads `count` numbers from the end of a body. `lengths` is room to unpack into.
    pub fn new(stored: &'a [u8], count: usize, lengths: &'a mut Vec<[u8; 2]>) -> Option<Self> {
        let (pairs, bytes) = stored.split_at_checked(count.div_ceil(2))?;
        lengths.clear();
        lengths.extend(
            pairs.iter().map(|&pair| u16::from(pair)).map(|pair| ((pair | pair << 4) & 0x0f0f).to_le_bytes()),
        );
        Some(Self { lengths: &lengths.as_flattened()[..count], bytes, used: 0 })
    }

    /// Changes each of `latest` by the next number, and copies it to `values`, which is at least as long.
    #[inline]
    pub fn read(&mut self, latest: &mut [u64], values: &mut [u64]) -> Option<()> {
        let lengths = self.lengths.split_off(..latest.len())?;
        let last_start = self.bytes.len().checked_sub(8)?;
        let mut at = self.used;
        for ((latest, value), &length) in latest.iter_mut().zip(values).zip(lengths) {
            if at > last_start {
                return None;
            }
            let word = u64::from_le_bytes(*self.bytes[at..].first_chunk()?);
            *latest = latest.wrapping_add(unzigzag(word & MASKS[usize::from(length) % MASKS.len()]));
            *value = *latest;
            at += usize::from(length);
        }
        self.used = at;
        Some(())
    }

    /// Whether every number and every byte has been read.
    pub fn is_finished(&self) -> bool {
        self.lengths.is_empty() && self.used + PADDING == self.bytes.len()
    }
}
