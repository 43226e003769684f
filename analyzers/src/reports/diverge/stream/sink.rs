//! The end of a stream that a walk writes to.

use std::ops::Range;
use std::sync::mpsc::{self, SyncSender};
use std::thread::Scope;

use anyhow::{Context, Result, anyhow};
use ptrec_cli::thread_builder;
use ptrec_trace::{Address, Flow, InstructionId, ThreadId};

use super::{Batch, Batches, Landmark, Position};
use crate::Stretch;
use crate::reports::diverge::code::{Code, Token};

/// A batch of this many tokens stays in the CPU's cache, with its words.
const TOKENS_IN_BATCH: usize = 1 << 15;
const BATCHES_IN_CHANNEL: usize = 8;

/// Its methods fail once the reader is gone, which ends the walk.
pub struct Sink<'a> {
    code: &'a Code<'a>,
    side: usize,
    batch: Batch,
    sender: SyncSender<Result<Batch>>,
    /// What follows the latest token without a break.
    expected: Option<Position>,
    latest: Token,
    /// The tokens of the stretches that the chunk has had so far, and where each part's are among them.
    known_tokens: Vec<Token>,
    parts: Vec<Range<usize>>,
}

impl Sink<'_> {
    pub fn wants_accesses(&self) -> bool {
        self.code.has_addresses
    }

    pub fn begin_chunk(&mut self, parts: usize) {
        self.known_tokens.clear();
        self.parts.clear();
        self.parts.resize(parts, 0..0);
    }

    pub fn has_just_returned(&self) -> bool {
        self.code.flow(self.latest) == Some(Flow::Return)
    }

    /// The next instruction does not follow from the latest, even if it has the next number.
    pub fn interrupt(&mut self) {
        self.expected = None;
    }

    pub fn boundary(&mut self, token: Token) -> Result<()> {
        self.interrupt();
        self.batch.tokens.push(token);
        self.send_if_full()
    }

    /// The stretch's addresses must not be lost.
    #[inline]
    pub fn instructions(&mut self, thread: ThreadId, stretch: &Stretch) -> Result<()> {
        let known = stretch.part().map(|part| self.parts[part].clone()).filter(|known| !known.is_empty());
        let tokens = known.unwrap_or_else(|| self.learn(stretch));
        let words = stretch.words().unwrap_or_default();
        let words_in_turn =
            if stretch.times() == 1 { words.len() } else { words.len() / stretch.times() as usize };
        let mut position = Position { thread, number: stretch.numbers().start };
        for turn in 0..stretch.times() as usize {
            let resumes = self.expected != Some(position);
            if resumes || self.batch.tokens.is_empty() {
                let address = stretch.instructions().next().map_or(Address(0), |it| it.instruction.address);
                self.batch.landmarks.push(Landmark {
                    index: self.batch.tokens.len(),
                    position,
                    address,
                    resumes,
                });
            }
            self.batch.tokens.extend_from_slice(&self.known_tokens[tokens.clone()]);
            self.batch.words.extend_from_slice(&words[turn * words_in_turn..][..words_in_turn]);
            position.number += tokens.len() as u64;
            self.expected = Some(position);
            self.send_if_full()?;
        }
        self.latest = self.known_tokens[tokens.end - 1];
        Ok(())
    }

    #[cold]
    fn learn(&mut self, stretch: &Stretch) -> Range<usize> {
        let start = self.known_tokens.len();
        for slice in stretch.slices() {
            let ids = InstructionId(slice.ids.start).index()..InstructionId(slice.ids.end).index();
            self.known_tokens.extend_from_slice(&self.code.tokens(self.side)[ids]);
            if let Some(last) = self.known_tokens.last_mut().filter(|_| slice.taken) {
                *last = last.taken();
            }
        }
        let tokens = start..self.known_tokens.len();
        if let Some(part) = stretch.part() {
            self.parts[part] = tokens.clone();
        }
        tokens
    }

    #[inline]
    fn send_if_full(&mut self) -> Result<()> {
        if self.batch.tokens.len() < TOKENS_IN_BATCH { Ok(()) } else { self.send() }
    }

    fn send(&mut self) -> Result<()> {
        let with_room = |length: usize| length + length / 4;
        let next = Batch {
            tokens: Vec::with_capacity(with_room(self.batch.tokens.len())),
            words: Vec::with_capacity(with_room(self.batch.words.len())),
            landmarks: Vec::new(),
        };
        let batch = std::mem::replace(&mut self.batch, next);
        self.sender.send(Ok(batch)).map_err(|_| anyhow!("the comparison is over"))
    }
}

/// Starts a walk of one side, and gives its batches. The scope cannot end until they are dropped or all read.
pub fn start<'scope, 'a: 'scope>(
    scope: &'scope Scope<'scope, '_>,
    code: &'a Code<'a>,
    side: usize,
    walk: impl FnOnce(&mut Sink<'a>) -> Result<()> + Send + 'scope,
) -> Result<Batches> {
    let (sender, receiver) = mpsc::sync_channel(BATCHES_IN_CHANNEL);
    let batch = Batch::default();
    let mut sink = Sink {
        code,
        side,
        batch,
        sender,
        expected: None,
        latest: Token::MISSING,
        known_tokens: Vec::new(),
        parts: Vec::new(),
    };
    let run = move || {
        if let Err(error) = walk(&mut sink).and_then(|()| sink.send()) {
            // If the reader is gone, it has its answer already.
            sink.sender.send(Err(error)).ok();
        }
    };
    let started = thread_builder().and_then(|builder| builder.spawn_scoped(scope, run));
    started.context("diverge takes a thread for each side; cannot start one")?;
    Ok(Batches::Walked(receiver))
}
