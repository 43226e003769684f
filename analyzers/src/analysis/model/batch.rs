//! Joins the short lists of many turns into one long one.
//!
//! A run has a few instruction lines, operands and branches, each in a list that is prepared once. A loop over such a
//! list ends after a number of steps that the real CPU cannot predict, and that costs more than the steps. So a turn
//! only appends its list's indexes to a batch, a fixed number at a time, and one loop goes through the whole batch.

use std::ops::Range;

/// How many indexes are written at once. Those past the list's end are overwritten by the next turn's.
const STRIDE: usize = 16;
/// A turn is known by one byte.
const MOST_TURNS: usize = 1 << u8::BITS;

pub struct Batch {
    indexes: Vec<u32>,
    /// Beside each index, its turn.
    turns: Vec<u8>,
    length: usize,
    /// By turn, the number of its first instruction.
    numbers: [u64; MOST_TURNS],
    turn_count: usize,
}

impl Batch {
    pub fn new() -> Self {
        Self { indexes: Vec::new(), turns: Vec::new(), length: 0, numbers: [0; MOST_TURNS], turn_count: 0 }
    }

    /// Appends the list of the turn that begins with instruction `number`. The batch must not be full.
    #[inline(always)]
    pub fn push(&mut self, list: Range<u32>, number: u64) {
        let turn = self.turn_count as u8;
        self.numbers[usize::from(turn)] = number;
        self.turn_count += 1;
        let (mut at, mut index) = (self.length, list.start);
        self.length += (list.end - list.start) as usize;
        if self.indexes.len() < self.length + STRIDE {
            self.grow();
        }
        loop {
            let indexes: [u32; STRIDE] = std::array::from_fn(|step| index + step as u32);
            self.indexes[at..][..STRIDE].copy_from_slice(&indexes);
            self.turns[at..][..STRIDE].fill(turn);
            at += STRIDE;
            index += STRIDE as u32;
            if at >= self.length {
                break;
            }
        }
    }

    #[cold]
    fn grow(&mut self) {
        let room = 2 * (self.length + STRIDE);
        self.indexes.resize(room, 0);
        self.turns.resize(room, 0);
    }

    /// Whether it has room for no more turns, or has outgrown the real CPU's cache.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.turn_count == MOST_TURNS || self.length > MOST_TURNS * STRIDE
    }

    #[inline]
    pub fn indexes(&self) -> &[u32] {
        &self.indexes[..self.length]
    }

    /// The number of the first instruction of the turn that has this position in the batch.
    #[inline]
    pub fn turn_start(&self, position: usize) -> u64 {
        self.numbers[usize::from(self.turns[position])]
    }

    pub fn clear(&mut self) {
        (self.length, self.turn_count) = (0, 0);
    }
}
