//! An array of TNT bits, whose oldest is the top bit of its first byte.

/// What is left of a word after a shift by up to 7.
const TNT_WORD_BITS: u32 = 25;

/// At least [`TNT_WORD_BITS`] bits from `position` on, with the oldest on top.
#[inline]
pub fn tnt_word(tnt_bits: &[u8], position: u32) -> u32 {
    let at = position as usize / 8;
    let bytes = tnt_bits.get(at..at + 4).and_then(|bytes| bytes.first_chunk());
    bytes.map_or(0, |bytes| u32::from_be_bytes(*bytes)) << (position % 8)
}

/// The TNT bit at `position`.
#[inline]
pub fn is_taken(tnt_bits: &[u8], position: u32) -> bool {
    tnt_word(tnt_bits, position).leading_ones() > 0
}

/// Appends TNT bits to an array.
#[derive(Clone, Copy, Default)]
pub struct TntAppender {
    /// The latest 64 bits. The newest is the lowest.
    recent: u64,
    pub count: u32,
}

impl TntAppender {
    /// Takes up to 47 bits, the most that a packet holds.
    ///
    /// The bits that the array's last byte already has are stored again with the new ones, in one write of 8 bytes.
    /// The rotation brings them all to the top of the word. What it leaves below them is overwritten later.
    #[inline]
    pub fn push(&mut self, array: &mut [u8], bits: u64, count: u32) {
        self.recent = self.recent << count | bits;
        let at = self.count as usize / 8;
        let stored = self.count % 8 + count;
        array[at..at + 8].copy_from_slice(&self.recent.rotate_right(stored).to_be_bytes());
        self.count += count;
    }

    /// Takes a TNT's payload. Its highest 1 is a stop bit, and the TNT bits are those below it.
    #[inline(always)]
    pub fn push_payload(&mut self, array: &mut [u8], payload: u64) {
        let count = payload.ilog2();
        self.push(array, payload ^ 1 << count, count);
    }

    /// Appends the bits from `source` on, until there are `total`. Those may include the ones that it appends.
    pub fn repeat(&mut self, array: &mut [u8], mut source: u32, total: u32) {
        let most = (self.count - source).min(TNT_WORD_BITS);
        while self.count < total {
            let count = most.min(total - self.count);
            self.push(array, u64::from(tnt_word(array, source) >> (u32::BITS - count)), count);
            source += count;
        }
    }
}
