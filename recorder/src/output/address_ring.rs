//! The memory addresses that belong to the packets in a snapshot ring.
//!
//! A piece of addresses is compressed as a whole, so it is kept for as long as one of its periods is. Its spans for the
//! other periods are then written without a PSB, which makes readers skip them.
//!
//! A loop without conditional branches makes addresses and next to no packets. So addresses have a limit of their own,
//! and when they exceed it, the packets of the oldest go with them.

use std::collections::VecDeque;

use ptrec_raw::addresses::Span;
use ptrec_raw::{StoredPiece, StreamOffset};

pub struct AddressRing {
    /// How many bytes of pieces a snapshot may have.
    limit: usize,
    pieces: VecDeque<StoredPiece>,
    bytes: usize,
    /// The periods that begin before this offset in the engine's stream have been dropped, or the rest of them has.
    first_period: StreamOffset,
}

impl AddressRing {
    pub fn new(limit: usize) -> Self {
        Self { limit, pieces: VecDeque::new(), bytes: 0, first_period: StreamOffset(0) }
    }

    pub fn add(&mut self, piece: StoredPiece) {
        self.bytes += memory_of(&piece);
        self.pieces.push_back(piece);
    }

    /// Whether it holds more than so many times its limit.
    pub fn exceeds(&self, times: usize) -> bool {
        self.bytes > times * self.limit
    }

    /// The PSB before which all must be dropped for the addresses to fit their limit, if they do not.
    ///
    /// As with packets, a snapshot that is too large is better than one with next to nothing in it. So at least half of
    /// the limit stays.
    pub fn first_period_that_fits(&self) -> Option<StreamOffset> {
        let (mut bytes_from_here, mut found) = (self.bytes, None);
        for piece in &self.pieces {
            if bytes_from_here < self.limit / 2 {
                break;
            }
            if bytes_from_here < self.bytes {
                found = piece.spans.iter().find(|span| span.first == 0).and_then(|span| span.psb).or(found);
            }
            if bytes_from_here <= self.limit {
                break;
            }
            bytes_from_here -= memory_of(piece);
        }
        found
    }

    /// The packets before this PSB have been dropped.
    pub fn drop_before(&mut self, psb: StreamOffset) {
        self.first_period = psb;
        while let Some(oldest) = self.pieces.front()
            && oldest.spans.iter().all(|span| span.psb < Some(psb))
        {
            self.bytes -= memory_of(oldest);
            self.pieces.pop_front();
        }
    }

    /// Takes all pieces, for a stream on disk that lacks `dropped` bytes of packets before them.
    pub fn take(&mut self, dropped: u64) -> Vec<StoredPiece> {
        let mut pieces = Vec::from(std::mem::take(&mut self.pieces));
        self.bytes = 0;
        for span in pieces.iter_mut().flat_map(|piece| &mut piece.spans) {
            span.psb =
                span.psb.filter(|&psb| psb >= self.first_period).map(|psb| StreamOffset(psb.0 - dropped));
        }
        pieces
    }
}

/// A stored length has the spans in their short form, and a loop's piece has hardly anything else.
fn memory_of(piece: &StoredPiece) -> usize {
    piece.stored_length() as usize + piece.spans.len() * size_of::<Span>()
}
