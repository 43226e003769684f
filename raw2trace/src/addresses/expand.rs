//! Derives a batch's words from its pieces.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use ptrec_raw::StreamOffset;

use crate::source::StoredSpan;

/// The words that the recording has of one period: all from its first one up to any that are lost.
pub struct RecordedPeriod {
    pub psb: StreamOffset,
    /// Where they are among the batch's.
    pub words: Range<usize>,
    /// Whether it is sure that the engine wrote no more.
    pub is_whole: bool,
}

/// Puts the spans' words into an empty buffer, and gives their periods in order. An error means that memory ran out.
pub fn expand(spans: &[StoredSpan], words: &mut Vec<u64>) -> io::Result<Vec<RecordedPeriod>> {
    let mut periods = Vec::<RecordedPeriod>::new();
    for spans in spans.chunk_by(|one, other| Arc::ptr_eq(&one.piece, &other.piece)) {
        let start = words.len();
        let Some(piece) = spans[0].piece.unpack()? else { continue };
        words.try_reserve(piece.word_count() as usize)?;
        if piece.expand(words).is_err() {
            words.truncate(start);
            continue;
        }
        // The words that are wanted move down over the others, if there are any.
        let mut end = start;
        for span in spans {
            if span.first == 0 && periods.last().is_none_or(|last| last.psb < span.psb) {
                periods.push(RecordedPeriod { psb: span.psb, words: end..end, is_whole: false });
            }
            let goes_on =
                |it: &&mut RecordedPeriod| it.psb == span.psb && it.words.len() as u64 == span.first;
            let Some(period) = periods.last_mut().filter(goes_on) else { continue };
            if start + span.words.start != end {
                words.copy_within(start + span.words.start..start + span.words.end, end);
            }
            end += span.words.len();
            period.words.end = end;
            period.is_whole = !span.ends_piece;
        }
        words.truncate(end);
    }
    Ok(periods)
}
