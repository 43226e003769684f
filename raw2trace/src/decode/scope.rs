//! Which code is in force at each point of a PSB period.
//!
//! Four things decide that. A software engine's events name the address space and the generation outright. In a stream
//! with turns, the time says whose address space it is. Where code changed at a known time, the time also says which
//! generations are possible. And in a guest, the survey of guests has said whose code applies.
//!
//! The time of an instruction is known only to lie between two timing packets, so the result is a range of
//! generations. In most periods nothing changes, and one scope serves from end to end. Only in the others does the
//! follower ask for a new one at each timing packet.

use std::ops::Range;

use ptrec_raw::{Generation, SpaceId, StreamOffset, Ticks};

use super::cache::CodeScope;
use super::scan::{Annotation, AnnotationKind, ScannedPeriod};
use crate::memory::{Generations, Memory};
use crate::source::{Batch, GuestCode, MachineChange, PacketStream};

const END_OF_TIME: Ticks = Ticks(u64::MAX);

/// The times between which some instructions ran.
#[derive(Clone, Copy)]
struct TimeWindow {
    earliest: Ticks,
    latest: Ticks,
}

pub struct ScopeTracker<'s> {
    memory: &'s Memory,
    stream: &'s PacketStream,
    /// What the stream's events say.
    pub generation: (SpaceId, Generation),
    /// Window `n` is for the instructions just before the period's annotation `n`. One more is for those after all.
    windows: Vec<TimeWindow>,
    /// The guest at the period's start.
    guest: Option<GuestCode>,
    /// The machine changes in the period.
    changes: &'s [MachineChange],
}

impl<'s> ScopeTracker<'s> {
    pub fn new(memory: &'s Memory, stream: &'s PacketStream, batch: &Batch) -> Self {
        let windows = vec![TimeWindow { earliest: batch.time, latest: END_OF_TIME }];
        Self { memory, stream, generation: batch.generation, windows, guest: None, changes: &[] }
    }

    /// Begins the period whose PSB is at this offset.
    pub fn begin_period(&mut self, scanned: &ScannedPeriod, period: StreamOffset) {
        self.set_windows(scanned);
        let all = &self.stream.machine_changes;
        let (before, rest) = all.split_at(all.partition_point(|change| change.period < period));
        self.guest = before.last().and_then(|change| change.guest);
        self.changes = &rest[..rest.partition_point(|change| change.period == period)];
    }

    fn set_windows(&mut self, scanned: &ScannedPeriod) {
        let time = |annotation: &Annotation| match annotation.kind {
            AnnotationKind::Time(ticks) => Some(ticks),
            _ => None,
        };
        // Nothing runs before the PSB+ has ended. If that has no time, the last one of the period before still holds.
        let time_of_psb = scanned.annotations.first().filter(|first| first.progress == 0).and_then(time);
        let mut earliest = time_of_psb.unwrap_or(self.last_window().earliest);
        let mut latest = scanned.end_time.unwrap_or(END_OF_TIME);
        self.windows.clear();
        self.windows.push(TimeWindow { earliest, latest });
        for annotation in &scanned.annotations {
            earliest = time(annotation).unwrap_or(earliest);
            self.windows.push(TimeWindow { earliest, latest });
        }
        for (window, annotation) in self.windows.iter_mut().zip(&scanned.annotations).rev() {
            latest = time(annotation).unwrap_or(latest);
            window.latest = latest;
        }
    }

    fn last_window(&self) -> TimeWindow {
        self.windows[self.windows.len() - 1]
    }

    /// The scope of the whole period, and whether a narrower one is needed at each point.
    pub fn widest(&self) -> (CodeScope, bool) {
        let window = TimeWindow { earliest: self.windows[0].earliest, latest: self.last_window().latest };
        let scope = self.during(window, self.guest);
        let is_changing = scope.generations.iter().any(|generations| generations.first != generations.last)
            || self.stream.turn_at(window.earliest) != self.stream.turn_at(window.latest)
            || !self.changes.is_empty();
        (scope, is_changing)
    }

    /// The scope between the latest packet used and the next, and the range of progress in which it holds.
    pub fn at(&self, annotations: &[Annotation], progress: u32) -> (CodeScope, Range<u32>) {
        // The instructions between two branches may have run on either side of the annotations between those.
        let before = annotations.partition_point(|it| it.progress < progress);
        let after = before + annotations[before..].partition_point(|it| it.progress == progress);
        let window =
            TimeWindow { earliest: self.windows[before].earliest, latest: self.windows[after].latest };
        let next_annotation = annotations.get(before).map_or(u32::MAX, |it| it.progress.max(progress + 1));
        let next_change = self.changes.get(self.changes_before(progress)).map_or(u32::MAX, |it| it.progress);
        (self.during(window, self.guest_at(progress)), progress..next_annotation.min(next_change))
    }

    pub fn guest_at(&self, progress: u32) -> Option<GuestCode> {
        self.changes[..self.changes_before(progress)].last().map_or(self.guest, |change| change.guest)
    }

    fn changes_before(&self, progress: u32) -> usize {
        self.changes.partition_point(|change| change.progress <= progress)
    }

    fn during(&self, TimeWindow { earliest, latest }: TimeWindow, guest: Option<GuestCode>) -> CodeScope {
        let memory = self.memory;
        if let Some(spaces) = guest.and_then(|guest| guest.spaces) {
            // A guest's own recording has another clock, so any of its generations may be in force.
            let generations = spaces.map(|space| memory.generations_during(space, Ticks(0), END_OF_TIME));
            return CodeScope { spaces, generations };
        }
        let turn = self.stream.turns.get(self.stream.turn_at(earliest));
        let (space, generation) = turn.map_or(self.generation, |turn| (turn.space, Generation(0)));
        let user = if memory.is_timed(space) {
            memory.generations_during(space, earliest, latest)
        } else {
            Generations::only(generation)
        };
        if guest.is_some() {
            // This guest's code, its kernel's too, is in the memory of the process that runs it.
            return CodeScope { spaces: [space; 2], generations: [user; 2] };
        }
        CodeScope {
            spaces: [space, SpaceId::KERNEL],
            generations: [user, memory.generations_during(SpaceId::KERNEL, earliest, latest)],
        }
    }
}
