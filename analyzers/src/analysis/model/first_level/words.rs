//! A chunk's address words, decoded just before they are used, so that they never leave the real CPU's caches.

use ptrec_trace::WordReader;

pub struct Words<'c> {
    /// `None` if the chunk has no addresses.
    reader: Option<WordReader<'c>>,
    buffer: Vec<u64>,
    /// How many words of the buffer have been taken.
    taken: usize,
}

impl<'c> Words<'c> {
    pub fn new(reader: Option<WordReader<'c>>) -> Self {
        Self { reader, buffer: Vec::new(), taken: 0 }
    }

    /// The reader has checked that the chunk has as many words as its instructions need.
    #[inline(always)]
    pub fn take(&mut self, count: usize) -> &[u64] {
        if self.buffer.len() - self.taken < count {
            self.refill(count);
        }
        self.taken += count;
        &self.buffer[self.taken - count..self.taken]
    }

    #[inline(never)]
    fn refill(&mut self, count: usize) {
        self.buffer.drain(..std::mem::take(&mut self.taken));
        while self.buffer.len() < count
            && let Some(reader) = &mut self.reader
            && reader.next_passes(&mut self.buffer).is_some()
        {}
    }
}
