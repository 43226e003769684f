//! A path and its address words, read at the reader's pace.
//!
//! A walk pushes what it finds, and a comparison must pull from two sides in turn. So each side is walked on a thread
//! of its own, which sends batches through a short channel. Memory stays flat however long the path is, and a walk
//! ends as soon as its reader is dropped.

mod cursor;
mod sink;

use std::rc::Rc;
use std::sync::mpsc::Receiver;

use anyhow::Result;
use ptrec_trace::{Address, ThreadId};

use super::code::Token;
pub use cursor::{Cursor, Length};
pub use sink::{Sink, start};

/// One execution of an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub thread: ThreadId,
    pub number: u64,
}

/// Says where a token ran. The tokens up to the next landmark ran directly after it.
#[derive(Clone, Copy)]
pub struct Landmark {
    /// The token's index in its batch.
    pub index: usize,
    pub position: Position,
    pub address: Address,
    /// Whether the instruction that ran before it is not the token before it.
    pub resumes: bool,
}

#[derive(Default)]
pub struct Batch {
    pub tokens: Vec<Token>,
    pub words: Vec<u64>,
    landmarks: Vec<Landmark>,
}

impl Batch {
    fn landmark_before(&self, index: usize) -> Option<&Landmark> {
        self.landmarks[..self.landmarks.partition_point(|it| it.index <= index)].last()
    }

    fn located(&self, index: usize) -> Option<Located> {
        let token = *self.tokens.get(index)?;
        let landmark = self.landmark_before(index).filter(|_| !token.is_boundary());
        let position = landmark
            .map(|it| Position { number: it.position.number + (index - it.index) as u64, ..it.position });
        Some(Located { token, position, resumes: landmark.is_some_and(|it| it.index == index && it.resumes) })
    }
}

/// A token, and where it ran unless it is a boundary.
#[derive(Clone, Copy)]
pub struct Located {
    pub token: Token,
    pub position: Option<Position>,
    pub resumes: bool,
}

pub enum Batches {
    Walked(Receiver<Result<Batch>>),
    Kept(std::vec::IntoIter<Rc<Batch>>),
}

impl Iterator for Batches {
    type Item = Result<Rc<Batch>>;

    fn next(&mut self) -> Option<Self::Item> {
        match self {
            Self::Walked(receiver) => Some(receiver.recv().ok()?.map(Rc::new)),
            Self::Kept(batches) => batches.next().map(Ok),
        }
    }
}
