//! Shares a stream's address words out among its batches, without expanding any.
//!
//! A batch's words are all in memory at once, so they too decide where it ends. A piece can only be expanded whole, so
//! that end is put where a piece begins. A piece is shared by two batches only if its packets or events fill the first,
//! or if it is too large for one.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use ptrec_raw::addresses::MOST_WORDS_IN_PIECE;
use ptrec_raw::{AddressFile, StoredPiece, StreamOffset};

/// A batch has at most this many words, unless one period has more.
const BATCH_WORDS: usize = 4 << 20;
/// Words past this many are left out, and so count as lost. No engine writes a period that is nearly so long.
const MOST_BATCH_WORDS: usize = MOST_WORDS_IN_PIECE as usize;

/// Consecutive words of one PSB period, and the piece that has them.
pub struct StoredSpan {
    /// The offset of the period's PSB.
    pub psb: StreamOffset,
    /// How many of the period's words come before these.
    pub first: u64,
    pub piece: Arc<StoredPiece>,
    /// Which of the piece's words they are.
    pub words: Range<usize>,
    /// Whether the piece has no words after them. Only then can the period go on in another piece.
    pub ends_piece: bool,
}

/// Cuts one stream's spans.
pub struct SpanCutter {
    file: AddressFile,
    /// The spans that the next batch may get, and how many words they have.
    queue: VecDeque<StoredSpan>,
    queued_words: usize,
    /// The period of the first span that [`Self::extend_queue`] added last time.
    latest_start: StreamOffset,
    /// The rest of a piece that is too large for one batch.
    unqueued: VecDeque<StoredSpan>,
}

impl SpanCutter {
    pub fn new(file: AddressFile) -> Self {
        let (queue, unqueued) = (VecDeque::new(), VecDeque::new());
        Self { file, queue, queued_words: 0, latest_start: StreamOffset(0), unqueued }
    }

    /// The offset from which on the next PSB must end a batch that begins at `start`, if its words set one.
    pub fn full_at(&mut self, start: StreamOffset) -> Result<Option<StreamOffset>> {
        // These lost their packets to damage.
        while self.pop_before(start)?.is_some() {}
        while self.queued_words <= BATCH_WORDS {
            if !self.extend_queue()? {
                return Ok(None);
            }
        }
        // A batch has at least one period with words.
        let after_first = self.queue.front().map(|first| StreamOffset(first.psb.0.saturating_add(1)));
        Ok(after_first.max(Some(self.latest_start)))
    }

    /// Takes the spans of the periods that begin before `end`.
    pub fn take(&mut self, end: StreamOffset) -> Result<Vec<StoredSpan>> {
        let (mut spans, mut words) = (Vec::new(), 0);
        while let Some(span) = self.pop_before(end)? {
            words += span.words.len();
            if words <= MOST_BATCH_WORDS {
                spans.push(span);
            }
        }
        Ok(spans)
    }

    fn pop_before(&mut self, offset: StreamOffset) -> Result<Option<StoredSpan>> {
        if self.queue.is_empty() {
            self.extend_queue()?;
        }
        if self.queue.front().is_none_or(|span| span.psb >= offset) {
            return Ok(None);
        }
        Ok(self.queue.pop_front().inspect(|span| self.queued_words -= span.words.len()))
    }

    /// Queues the next piece, or the next span of one that is too large. Gives whether there was any.
    fn extend_queue(&mut self) -> Result<bool> {
        let mut is_new_piece = false;
        while self.unqueued.is_empty() {
            let Some(piece) = self.file.next().transpose()? else { return Ok(false) };
            self.unqueued = spans_of(Arc::new(piece));
            is_new_piece = true;
        }
        let fits =
            is_new_piece && self.unqueued.iter().map(|it| it.words.len()).sum::<usize>() <= BATCH_WORDS;
        self.latest_start = self.unqueued[0].psb;
        for span in self.unqueued.drain(..if fits { self.unqueued.len() } else { 1 }) {
            self.queued_words += span.words.len();
            self.queue.push_back(span);
        }
        Ok(true)
    }
}

/// Those of a piece's spans that have words and packets.
fn spans_of(piece: Arc<StoredPiece>) -> VecDeque<StoredSpan> {
    let word_count = piece.word_count() as usize;
    let mut end = 0;
    let spans = piece.spans.iter().filter_map(|span| {
        let words = end..end + span.words as usize;
        end = words.end;
        let psb = span.psb.filter(|_| span.words > 0)?;
        Some(StoredSpan {
            psb,
            first: span.first,
            piece: Arc::clone(&piece),
            words,
            ends_piece: end == word_count,
        })
    });
    spans.collect()
}
