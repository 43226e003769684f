//! The part of a body that says how each value has changed.
//!
//! There are hundreds of millions of these numbers in a second of recording. So their lengths are kept apart from their
//! bytes, which lets each be written with one store and read with one load, and with no branch on its length. A value
//! that has not changed takes only its length, which is half a byte.

use super::varint::{unzigzag, zigzag};

/// The most numbers that are written at once.
const MOST_AT_ONCE: usize = 256;
/// Their bytes fit into this, which is a power of two so that masking can replace a bounds check.
const WINDOW: usize = 8 * MOST_AT_ONCE;
/// The bytes end with this many zeros, so that the last number can be read as a whole word.
const PADDING: usize = 8;

/// For each position of the highest bit of twice a number plus one, how many bytes the number has.
const LENGTHS: [u8; 64] = {
    let mut lengths = [0; 64];
    let mut bit = 0;
    while bit < 64 {
        lengths[bit] = (bit as u8).div_ceil(8);
        bit += 1;
    }
    lengths
};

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

/// Both lists have spare room after what is used.
#[derive(Default)]
pub struct DifferenceWriter {
    lengths: Vec<u8>,
    count: usize,
    bytes: Vec<u8>,
    used: usize,
}

pub struct DifferenceReader<'a> {
    lengths: &'a [u8],
    bytes: &'a [u8],
    used: usize,
}

impl DifferenceWriter {
    /// Writes how each of `latest` differs from its new value, and replaces it. There are [`MOST_AT_ONCE`] at most.
    #[inline]
    pub fn write(&mut self, latest: &mut [u64], values: impl Iterator<Item = u64>) {
        if self.lengths.len() < self.count + MOST_AT_ONCE || self.bytes.len() < self.used + WINDOW + 8 {
            self.grow();
        }
        let lengths = &mut self.lengths[self.count..][..latest.len()];
        let window = &mut self.bytes[self.used..][..WINDOW + 8];
        self.count += latest.len();
        let mut at = 0;
        for ((latest, length), value) in latest.iter_mut().zip(lengths).zip(values) {
            let number = zigzag(value.wrapping_sub(std::mem::replace(latest, value)));
            window[at % WINDOW..][..8].copy_from_slice(&number.to_le_bytes());
            // Doubling would lose the top bit, so that is copied down first.
            let bytes = LENGTHS[((number | (number & 1 << 63) >> 1) << 1 | 1).ilog2() as usize];
            *length = bytes;
            at += usize::from(bytes);
        }
        self.used += at;
    }

    /// How many numbers it has.
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn byte_count(&self) -> usize {
        self.count.div_ceil(2) + self.used + PADDING
    }

    /// Moves all to the end of a body: the lengths, two in each byte, and then the bytes.
    pub fn finish(&mut self, body: &mut Vec<u8>) {
        let (pairs, last) = self.lengths[..self.count].as_chunks();
        body.extend(pairs.iter().map(|&pair| u16::from_le_bytes(pair)).map(|pair| (pair | pair >> 4) as u8));
        body.extend(last);
        body.extend(&self.bytes[..self.used]);
        body.extend([0; PADDING]);
        (self.count, self.used) = (0, 0);
    }

    #[cold]
    fn grow(&mut self) {
        for (list, needed) in
            [(&mut self.lengths, self.count + MOST_AT_ONCE), (&mut self.bytes, self.used + WINDOW + 8)]
        {
            if list.len() < needed {
                list.resize(needed + needed / 2, 0);
            }
        }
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
