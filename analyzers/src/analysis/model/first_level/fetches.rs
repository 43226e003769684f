//! The instruction cache.
//!
//! Hot code often runs for long without a miss. Call such a time an *epoch*. A run that has hit once in an epoch will hit
//! for the rest of it, and only its last turn matters to the order of the lines. So further turns just note their time,
//! and the lines are touched when the epoch ends.

use std::ops::Range;

use ptrec_trace::{InstructionId, RunId, Trace};

use super::{Place, touch};
use crate::analysis::model::cache::{Cache, Fit};
use crate::analysis::model::geometry::Geometry;
use crate::analysis::model::hierarchy::{FirstLevelLog, Purpose, Request};

/// Guests have the host's addresses, so their machine goes into bits that only repeat the sign.
const MACHINE_SHIFT: u32 = 48;

#[derive(Clone, Default)]
struct RunFetches {
    /// Where its list is.
    list: Range<u32>,
    /// The latest epoch in which it has hit. They count from 1.
    epoch: u64,
    /// The time of its last turn, if that has yet to touch its lines. Times count from 1.
    put_off: u64,
}

pub struct Fetches<'a> {
    trace: &'a Trace,
    cache: Cache,
    runs: Vec<RunFetches>,
    epoch: u64,
    /// The runs that have hit in this epoch.
    resident: Vec<RunId>,
    /// For each run, the start of each line that it fetches, unless that is the line before again.
    lines: Vec<u64>,
    /// Beside each of those, the instruction that needs it.
    places: Vec<Place>,
}

impl<'a> Fetches<'a> {
    pub fn new(trace: &'a Trace, run_count: usize, geometry: Geometry) -> Self {
        let (cache, runs) = (Cache::new(geometry), vec![RunFetches::default(); run_count]);
        Self { trace, cache, runs, epoch: 1, resident: Vec::new(), lines: Vec::new(), places: Vec::new() }
    }

    /// Adds the list of a run with these instructions, and says how long all lists now are.
    pub(super) fn prepare(&mut self, run: RunId, places: impl Iterator<Item = Place>) -> usize {
        let (start, mask) = (self.lines.len() as u32, u64::MAX << self.cache.line_bits);
        let mut latest = u64::MAX;
        for place in places {
            for line in self.bytes_of(place.instruction).map(|byte| byte & mask) {
                if std::mem::replace(&mut latest, line) != line {
                    self.lines.push(line);
                    self.places.push(place);
                }
            }
        }
        self.runs[run.index()].list = start..self.lines.len() as u32;
        self.lines.len()
    }

    /// The addresses of its first and last byte.
    #[inline]
    fn bytes_of(&self, id: InstructionId) -> [u64; 2] {
        let instruction = self.trace.instruction(id);
        let machine = self.trace.module(instruction.module).machine;
        let first = instruction.address.0 ^ u64::from(machine.0) << MACHINE_SHIFT;
        [first, first.saturating_add(u64::from(instruction.length) - 1)]
    }

    /// Takes a turn through a run that is known to hit, or else says that it is not.
    #[inline(always)]
    pub fn repeat(&mut self, run: RunId) -> bool {
        let RunFetches { list, epoch, put_off } = &mut self.runs[run.index()];
        if *epoch == self.epoch {
            *put_off = self.cache.reserve_times((list.end - list.start).into());
        }
        *epoch == self.epoch
    }

    /// Takes the turn that begins with instruction `number` through any run that has been prepared.
    #[inline(always)]
    pub fn run(&mut self, run: RunId, number: u64, log: &mut FirstLevelLog) {
        let list = &self.runs[run.index()].list;
        let mut left = list.start as usize..list.end as usize;
        if self.skip_hits(&mut left) {
            self.runs[run.index()].epoch = self.epoch;
            self.resident.push(run);
        } else {
            self.end_epoch();
            self.finish(left, number, log);
        }
    }

    fn end_epoch(&mut self) {
        self.epoch += 1;
        for run in self.resident.drain(..) {
            let RunFetches { list, put_off, .. } = &mut self.runs[run.index()];
            if *put_off != 0 {
                self.cache
                    .touch_late(&self.lines[list.start as usize..list.end as usize], std::mem::take(put_off));
            }
        }
    }

    /// As [`Cache::contents`].
    pub fn contents(&mut self) -> Vec<u64> {
        self.end_epoch();
        self.cache.contents()
    }

    /// Says whether none are left.
    #[inline(always)]
    fn skip_hits(&mut self, left: &mut Range<usize>) -> bool {
        left.start +=
            self.cache.touch_hinted(self.lines[left.clone()].iter().map(|&line| (line, Fit::START)));
        left.start == left.end
    }

    /// The first of those left is no plain hit.
    #[inline(never)]
    fn finish(&mut self, mut left: Range<usize>, turn_start: u64, log: &mut FirstLevelLog) {
        loop {
            // An instruction in two lines may come here for either. Touching the other one twice changes nothing.
            let Place { instruction, offset } = self.places[left.start];
            let [first, last] = self.bytes_of(instruction);
            if let Some(form) = touch(&mut self.cache, first, last) {
                let (number, purpose) = (turn_start + u64::from(offset), Purpose::Fetch);
                log.i1.requests.push(Request { number, instruction, purpose, first, last, form });
            }
            left.start += 1;
            if self.skip_hits(&mut left) {
                break;
            }
        }
    }
}
