//! The address words of the chunks that a walk reads.

use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use ptrec_trace::operand::OperandTable;
use ptrec_trace::{Chunk, Trace};

/// What a walk has of a chunk's accesses, apart from the words.
#[derive(Clone, Copy)]
pub(super) enum Addresses<'t> {
    /// The trace has none, or the analyzer does not want them.
    Unread,
    Lost,
    Read(&'t OperandTable),
}

/// Vectors that have held words. A chunk's take many megabytes, and to have the kernel supply those anew for each
/// chunk would cost more than to decode them.
#[derive(Default)]
pub(super) struct WordBuffers(Mutex<Vec<Vec<u64>>>);

impl WordBuffers {
    /// Decodes a chunk's words. There are none unless they are [`Addresses::Read`].
    pub fn read<'t>(&self, trace: &'t Trace, chunk: &Chunk) -> Result<(Addresses<'t>, Vec<u64>)> {
        let Some(operands) = trace.operands()? else { return Ok((Addresses::Unread, Vec::new())) };
        let mut words = self.0.lock().unwrap_or_else(PoisonError::into_inner).pop().unwrap_or_default();
        let has_words = trace.read_words(chunk, &mut words)?;
        Ok((if has_words { Addresses::Read(operands) } else { Addresses::Lost }, words))
    }

    pub fn give_back(&self, words: Vec<u64>) {
        if words.capacity() > 0 {
            self.0.lock().unwrap_or_else(PoisonError::into_inner).push(words);
        }
    }
}
