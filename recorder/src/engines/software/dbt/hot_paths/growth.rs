//! Grows one hot path from the visits to a fragment.
//!
//! A cursor is put on each of a few visits, and all move on together. At each branch the path goes the way that most of
//! them go, and the others leave it. So branches are predicted in the light of the whole path before them, and a loop
//! is unrolled for as long as most visits stay in it. The path ends when one of these holds:
//!
//! - Too few visits are left on it to say anything.
//! - It is as long as a fragment may be, or no packet template could hold more.
//! - It has come to an indirect branch that has no favourite target.
//! - The visits have come to a syscall.

use ptrec_raw::Address;

use super::sample::{LogSample, Move, VisitCursor};
use crate::engines::software::dbt::pack::{FragmentId, TemplateBuilder};
use crate::engines::software::shared::instruction::RetiredInstruction;

/// At most this many visits are followed, spread over the sample. More would predict better, and take longer.
const MAX_CURSORS: usize = 32;
/// Longer paths mean fewer log entries, and more translating and more room in the CPU's caches.
const MAX_INSTRUCTIONS: usize = 512;
/// A path ends where less than one in this many visits is still on it.
const SMALLEST_SHARE: usize = 8;
/// It also ends where fewer visits than this are, since one visit shows no habit.
const MIN_CURSORS: usize = 2;
/// A path is cut back to the start of another hot path, if at least one in this many of its instructions is kept.
const SMALLEST_KEPT_SHARE: usize = 3;
/// A path is translated only if visits would stay in it for more than this share of what they run in the present
/// fragment.
const MIN_GAIN_PERCENT: usize = 125;

pub struct HotPath {
    pub instructions: Vec<RetiredInstruction>,
    /// Where it goes on, unless it ends in an indirect branch that has no favourite target.
    pub next: Option<Address>,
}

/// The way that most of these visits take, if they would stay on it clearly longer than in the present fragment.
///
/// `is_head` says whether a hot path starts at an address. `absorb` is told of the visits to other fragments that the
/// new path will make unnecessary, and how many each stands for.
pub fn grow(
    sample: LogSample,
    visits: &[u16],
    is_head: impl Fn(Address) -> bool,
    mut absorb: impl FnMut(FragmentId, usize),
) -> Option<HotPath> {
    let stride = visits.len().div_ceil(MAX_CURSORS);
    let cursors: Vec<_> = visits.iter().step_by(stride).filter_map(|&entry| sample.cursor(entry)).collect();
    let covered_now: usize = cursors.iter().map(VisitCursor::length_in_fragment).sum();
    let min_cursors = (cursors.len() / SMALLEST_SHARE).max(MIN_CURSORS);

    let mut growth = Growth::new(sample, cursors, is_head);
    while growth.on_path.len() >= min_cursors && growth.extend_through_next_branch() {}
    growth.cut_back_to_head();
    if 100 * growth.covered <= MIN_GAIN_PERCENT * covered_now {
        return None;
    }
    for entry in growth.left_path.iter().chain(&growth.on_path).flat_map(VisitCursor::passed_entries) {
        absorb(sample.exit(entry)?.fragment, stride);
    }
    Some(growth.path)
}

struct Growth<'a, F> {
    sample: LogSample<'a>,
    is_head: F,
    path: HotPath,
    /// This only shows when the path has outgrown a template.
    template: TemplateBuilder,
    on_path: Vec<VisitCursor<'a>>,
    left_path: Vec<VisitCursor<'a>>,
    /// How many instructions the visits would run on the path, all together.
    covered: usize,
    /// The path's length when it last came to the start of a hot path, and that address.
    last_head: Option<(usize, Address)>,
    /// What each cursor did at the latest branch. It is kept here to reuse its memory.
    moves: Vec<Option<Move>>,
}

/// What comes after a stretch of instructions that all visits run alike.
enum StretchEnd {
    /// The address of a branch at which visits may part.
    Branch(Address),
    /// The visit that was asked has come to a syscall, or to the end of the sample.
    Unknown,
    PathIsFull,
}

impl<'a, F: Fn(Address) -> bool> Growth<'a, F> {
    fn new(sample: LogSample<'a>, cursors: Vec<VisitCursor<'a>>, is_head: F) -> Self {
        Self {
            sample,
            is_head,
            path: HotPath { instructions: Vec::new(), next: None },
            template: TemplateBuilder::default(),
            on_path: cursors,
            left_path: Vec::new(),
            covered: 0,
            last_head: None,
            moves: Vec::new(),
        }
    }

    /// Returns whether the path can go on after that branch.
    fn extend_through_next_branch(&mut self) -> bool {
        let length_before = self.path.instructions.len();
        let branch = match self.extend_to_next_branch() {
            StretchEnd::Branch(address) => Some(address),
            StretchEnd::Unknown => None,
            StretchEnd::PathIsFull => return false,
        };
        let stretch = self.path.instructions.len() - length_before;
        self.moves.clear();
        self.moves.extend(self.on_path.iter_mut().map(|cursor| self.sample.advance(cursor, stretch)));
        // If the code has changed during the sample, the visits may not even agree on where the branch is.
        let Some(favourite) = commonest(&self.moves).filter(|it| Some(it.instruction.address()) == branch)
        else {
            return false;
        };
        self.covered += self.on_path.len();
        let mut moves = self.moves.iter();
        self.left_path.extend(self.on_path.extract_if(.., |_| moves.next() != Some(&Some(favourite))));

        // A conditional branch must go one way or the other. An indirect one is followed only if most visits agree,
        // since each of the others then pays for a comparison before its lookup.
        let is_conditional = favourite.instruction.is_conditional();
        let has_majority = 2 * self.on_path.len() > self.moves.len();
        if is_conditional || has_majority {
            self.push(favourite);
            return true;
        }
        self.path.instructions.push(favourite.instruction);
        self.path.next = None;
        false
    }

    /// Up to the next branch that needs a packet, all visits go the same way. So one of them is enough to ask.
    fn extend_to_next_branch(&mut self) -> StretchEnd {
        let mut scout = self.on_path[0];
        while let Some(next) = self.sample.advance(&mut scout, 0) {
            if self.path.instructions.len() == MAX_INSTRUCTIONS || !self.template.add(next.instruction) {
                return StretchEnd::PathIsFull;
            }
            if !next.instruction.is_packetless() {
                return StretchEnd::Branch(next.instruction.address());
            }
            self.covered += self.on_path.len();
            self.push(next);
        }
        StretchEnd::Unknown
    }

    fn push(&mut self, Move { instruction, next }: Move) {
        self.path.instructions.push(instruction);
        self.path.next = Some(next);
        if (self.is_head)(next) {
            self.last_head = Some((self.path.instructions.len(), next));
        }
    }

    /// Ends the path where a hot path starts, its own included, so that hot paths lead into each other.
    ///
    /// A path that ended just anywhere in a loop would make that address hot too, and the loop would in time get a
    /// translation for each of its instructions.
    fn cut_back_to_head(&mut self) {
        if let Some((length, head)) = self.last_head
            && self.path.next.is_some()
            && SMALLEST_KEPT_SHARE * length >= self.path.instructions.len()
        {
            self.path.instructions.truncate(length);
            self.path.next = Some(head);
        }
    }
}

fn commonest(moves: &[Option<Move>]) -> Option<Move> {
    let count = |wanted: &Move| moves.iter().filter(|other| other.as_ref() == Some(wanted)).count();
    // The first usually has a majority, which spares comparing all with all.
    let first = moves.iter().flatten().next()?;
    if 2 * count(first) > moves.len() {
        Some(*first)
    } else {
        moves.iter().flatten().copied().max_by_key(count)
    }
}
