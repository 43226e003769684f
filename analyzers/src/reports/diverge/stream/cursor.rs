//! The end of a stream that a comparison reads from.

use std::rc::Rc;

use anyhow::Result;

use super::{Batch, Batches, Landmark, Located};
use crate::reports::diverge::code::{Code, Token};

/// How many tokens, and how many words they have.
#[derive(Clone, Copy, Default)]
pub struct Length {
    pub tokens: usize,
    pub words: usize,
}

pub struct Cursor {
    batches: Batches,
    previous: Option<Rc<Batch>>,
    batch: Option<Rc<Batch>>,
    /// How much of the batch has been read.
    done: Length,
}

impl Cursor {
    pub fn new(batches: Batches) -> Self {
        Self { batches, previous: None, batch: None, done: Length::default() }
    }

    /// Makes [`Self::tokens`] give at least one. Returns false at the stream's end.
    #[inline]
    pub fn fill(&mut self) -> Result<bool> {
        while self.tokens().is_empty() {
            let Some(batch) = self.batches.next().transpose()? else { return Ok(false) };
            if !batch.tokens.is_empty() {
                self.previous = self.batch.replace(batch);
                self.done = Length::default();
            }
        }
        Ok(true)
    }

    /// What is left of the batch.
    #[inline]
    pub fn tokens(&self) -> &[Token] {
        self.batch.as_ref().map_or(&[], |batch| &batch.tokens[self.done.tokens..])
    }

    #[inline]
    pub fn words(&self) -> &[u64] {
        self.batch.as_ref().map_or(&[], |batch| &batch.words[self.done.words..])
    }

    #[inline]
    pub fn advance(&mut self, length: Length) {
        self.done.tokens += length.tokens;
        self.done.words += length.words;
    }

    /// The length of the next so many tokens.
    pub fn length_of(&self, tokens: usize, code: &Code) -> Length {
        Length { tokens, words: code.word_count(&self.tokens()[..tokens]) }
    }

    /// How far two cursors' batches agree in their path.
    #[inline]
    pub fn common_length(&self, other: &Self, code: &Code) -> Length {
        let tokens = Token::common_length(self.tokens(), other.tokens());
        match [self, other].into_iter().find(|cursor| cursor.tokens().len() == tokens) {
            Some(whole) => Length { tokens, words: whole.words().len() },
            None => self.length_of(tokens, code),
        }
    }

    pub fn next(&self) -> Option<Located> {
        self.batch.as_ref()?.located(self.done.tokens)
    }

    /// The token that was read last.
    pub fn latest(&self) -> Option<Located> {
        match self.done.tokens.checked_sub(1) {
            Some(index) => self.batch.as_ref()?.located(index),
            None => self.previous.as_ref().and_then(|batch| batch.located(batch.tokens.len() - 1)),
        }
    }

    /// The tokens that were read, latest first, as far back as a batch at least.
    pub fn history(&self) -> impl Iterator<Item = Token> {
        let earlier = self.previous.iter().flat_map(|batch| &batch.tokens);
        earlier.chain(self.batch.iter().flat_map(|batch| &batch.tokens[..self.done.tokens])).rev().copied()
    }

    /// The landmarks among the next so many tokens, with indexes into [`Self::tokens`].
    pub fn landmarks(&self, tokens: usize) -> impl Iterator<Item = Landmark> {
        let all = self.batch.as_ref().map_or(&[][..], |batch| &batch.landmarks);
        let done = self.done.tokens;
        let coming = all[all.partition_point(|it| it.index < done)..].iter();
        coming
            .map(move |it| Landmark { index: it.index - done, ..*it })
            .take_while(move |it| it.index < tokens)
    }
}
