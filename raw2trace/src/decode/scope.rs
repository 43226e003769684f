//! Which code is in force at each point of a segment: by events, by time, by the thread that ran, and in a guest.

use std::ops::Range;

use ptrec_raw::{Generation, SpaceId, StreamOffset, Ticks};

use super::code::Scope;
use super::scan::{Mark, MarkKind, Tokens};
use crate::memory::Generations;
use crate::source::guest::{GuestCode, Shift};
use crate::source::{Piece, Source, Stream};

pub struct Scopes<'s> {
    source: &'s Source,
    stream: &'s Stream,
    /// What the stream's events say.
    pub generation: (SpaceId, Generation),
    /// The times before and after each place among the segment's marks.
    windows: Vec<(Ticks, Ticks)>,
    /// The guest at the segment's start, and the shifts in it.
    guest: Option<GuestCode>,
    shifts: &'s [Shift],
}

impl<'s> Scopes<'s> {
    pub fn new(source: &'s Source, piece: &Piece) -> Self {
        let (stream, windows) = (&source.streams[piece.stream], vec![(piece.time, Ticks(u64::MAX))]);
        Self { source, stream, generation: piece.generation, windows, guest: None, shifts: &[] }
    }

    pub fn begin_segment(&mut self, tokens: &Tokens, segment: StreamOffset) {
        let time = |mark: &Mark| if let MarkKind::Time(ticks) = mark.kind { Some(ticks) } else { None };
        let (mut earliest, mut latest) =
            (self.windows[self.windows.len() - 1].0, tokens.end_time.unwrap_or(Ticks(u64::MAX)));
        // Nothing runs before the PSB+ has ended.
        earliest = tokens.marks.first().filter(|mark| mark.progress == 0).and_then(time).unwrap_or(earliest);
        self.windows.clear();
        self.windows.push((earliest, latest));
        for mark in &tokens.marks {
            earliest = time(mark).unwrap_or(earliest);
            self.windows.push((earliest, latest));
        }
        for (window, mark) in self.windows.iter_mut().zip(&tokens.marks).rev() {
            latest = time(mark).unwrap_or(latest);
            window.1 = latest;
        }
        let (before, rest) =
            self.stream.shifts.split_at(self.stream.shifts.partition_point(|it| it.segment < segment));
        self.guest = before.last().and_then(|shift| shift.guest);
        self.shifts = &rest[..rest.partition_point(|shift| shift.segment == segment)];
    }

    /// The scope of the whole segment, and whether a narrower one is needed at each point.
    pub fn widest(&self) -> (Scope, bool) {
        let (from, to) = (self.windows[0].0, self.windows[self.windows.len() - 1].1);
        let scope = self.during(from, to, self.guest);
        let is_changing = scope.generations.iter().any(|generations| generations.first != generations.last)
            || self.stream.turn_at(from) != self.stream.turn_at(to)
            || !self.shifts.is_empty();
        (scope, is_changing)
    }

    /// The scope between the latest packet used and the next, and the progress for which it holds.
    pub fn at(&self, marks: &[Mark], progress: u32) -> (Scope, Range<u32>) {
        let before = marks.partition_point(|mark| mark.progress < progress);
        let after = before + marks[before..].partition_point(|mark| mark.progress == progress);
        let next_mark = marks.get(before).map_or(u32::MAX, |mark| mark.progress.max(progress + 1));
        let next_shift =
            self.shifts.get(self.shifts_before(progress)).map_or(u32::MAX, |shift| shift.progress);
        (
            self.during(self.windows[before].0, self.windows[after].1, self.guest_at(progress)),
            progress..next_mark.min(next_shift),
        )
    }

    pub fn guest_at(&self, progress: u32) -> Option<GuestCode> {
        self.shifts[..self.shifts_before(progress)].last().map_or(self.guest, |shift| shift.guest)
    }

    fn shifts_before(&self, progress: u32) -> usize {
        self.shifts.partition_point(|shift| shift.progress <= progress)
    }

    fn during(&self, from: Ticks, to: Ticks, guest: Option<GuestCode>) -> Scope {
        let memory = &self.source.memory;
        if let Some(spaces) = guest.and_then(|guest| guest.spaces) {
            // A guest's own recording has another clock, so any of its versions may be in force.
            return Scope {
                spaces,
                generations: spaces.map(|space| memory.generations_during(space, Ticks(0), Ticks(u64::MAX))),
            };
        }
        let (space, generation) = self
            .stream
            .turns
            .get(self.stream.turn_at(from))
            .map_or(self.generation, |turn| (turn.space, Generation(0)));
        let user = if memory.is_timed(space) {
            memory.generations_during(space, from, to)
        } else {
            Generations::only(generation)
        };
        if guest.is_some() {
            return Scope { spaces: [space; 2], generations: [user; 2] };
        }
        Scope {
            spaces: [space, SpaceId::KERNEL],
            generations: [user, memory.generations_during(SpaceId::KERNEL, from, to)],
        }
    }
}
