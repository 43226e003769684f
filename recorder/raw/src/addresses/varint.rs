//! Numbers of variable length, which are written and read without a branch on that length.
//!
//! A number of up to 7 N bits takes N bytes, for N up to 8. They are little-endian, and begin with N - 1 zero bits and
//! a one. A larger number is a zero byte and then its eight bytes.

pub const MOST_BYTES: usize = 9;

/// Maps a difference to a number that is small if the difference is near zero, on either side.
#[inline]
pub fn zigzag(difference: u64) -> u64 {
    difference << 1 ^ (difference.cast_signed() >> 63).cast_unsigned()
}

#[inline]
pub fn unzigzag(number: u64) -> u64 {
    number >> 1 ^ (number & 1).wrapping_neg()
}

/// For each position of a number's highest bit, how many bytes it takes.
const LENGTHS: [u8; 64] = {
    let mut lengths = [0; 64];
    let mut bit = 0;
    while bit < 64 {
        lengths[bit] = bit as u8 / 7 + 1;
        bit += 1;
    }
    lengths
};

/// Writes a number at `at`, and returns where it ends. It may overwrite [`MOST_BYTES`], which must be there.
#[inline]
pub fn write(bytes: &mut [u8], at: usize, number: u64) -> usize {
    let room = &mut bytes[at..at + MOST_BYTES];
    if number >> 56 != 0 {
        room[0] = 0;
        room[1..].copy_from_slice(&number.to_le_bytes());
        return at + MOST_BYTES;
    }
    let length = LENGTHS[(number | 1).ilog2() as usize];
    room[..8].copy_from_slice(&((number << 1 | 1) << (length - 1)).to_le_bytes());
    at + usize::from(length)
}

/// Takes a number off the front of `bytes`.
#[inline]
pub fn read(bytes: &mut &[u8]) -> Option<u64> {
    let Some(&first) = bytes.first_chunk::<8>().filter(|first| first[0] != 0) else {
        let (number, rest) = read_rare(bytes)?;
        *bytes = rest;
        return Some(number);
    };
    let (number, length) = read_short(first);
    *bytes = &bytes[length..];
    Some(number)
}

/// The number in these bytes, whose first is not zero, and its length.
#[inline]
fn read_short(bytes: [u8; 8]) -> (u64, usize) {
    let word = u64::from_le_bytes(bytes);
    let length = (word | 0x80).trailing_zeros() + 1;
    (word << (64 - 8 * length) >> (64 - 7 * length), length as usize)
}

/// Reads a large number, or one near the end of the bytes. Returns it and what follows.
#[cold]
fn read_rare(bytes: &[u8]) -> Option<(u64, &[u8])> {
    if let (0, rest) = bytes.split_first()? {
        let (number, rest) = rest.split_first_chunk()?;
        return Some((u64::from_le_bytes(*number), rest));
    }
    let (number, length) = read_short(std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0)));
    Some((number, bytes.get(length..)?))
}
