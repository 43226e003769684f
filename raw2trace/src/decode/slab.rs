//! A list that many threads fill and read at once.

use std::sync::OnceLock;

const LEVEL_BITS: u32 = 11;
const LEVEL_LENGTH: usize = 1 << LEVEL_BITS;

/// A cell for each 32-bit index, which is set once. Cells never move, so reading takes no lock.
///
/// It is a tree of three levels, whose parts are made when they are first needed.
pub struct Slab<T>(Level<Level<Level<T>>>);

struct Level<T>(Box<[OnceLock<T>]>);

impl<T> Level<T> {
    fn new() -> Self {
        Self((0..LEVEL_LENGTH).map(|_| OnceLock::new()).collect())
    }

    #[inline]
    fn cell(&self, index: u32) -> &OnceLock<T> {
        &self.0[index as usize % LEVEL_LENGTH]
    }
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self(Level::new())
    }
}

impl<T> Slab<T> {
    #[inline]
    pub fn cell(&self, index: u32) -> &OnceLock<T> {
        let middle = self.0.cell(index >> (2 * LEVEL_BITS)).get_or_init(Level::new);
        middle.cell(index >> LEVEL_BITS).get_or_init(Level::new).cell(index)
    }
}
