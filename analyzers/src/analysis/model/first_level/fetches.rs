//! The instruction cache.

use std::ops::Range;

use ptrec_trace::{InstructionId, Trace};

use super::{Place, touch};
use crate::analysis::model::cache::{Cache, Fit};
use crate::analysis::model::geometry::Geometry;
use crate::analysis::model::hierarchy::{FirstLevelLog, Purpose, Request};

/// Guests have the host's addresses, so their machine goes into bits that only repeat the sign.
const MACHINE_SHIFT: u32 = 48;

pub struct Fetches<'a> {
    trace: &'a Trace,
    pub cache: Cache,
    /// For each run, the start of each line that it fetches, unless that is the line before again.
    lines: Vec<u64>,
    /// Beside each of those, the instruction that needs it.
    places: Vec<Place>,
}

impl<'a> Fetches<'a> {
    pub fn new(trace: &'a Trace, geometry: Geometry) -> Self {
        Self { trace, cache: Cache::new(geometry), lines: Vec::new(), places: Vec::new() }
    }

    /// Adds the list of a run with these instructions, and says where it is.
    pub(super) fn prepare(&mut self, places: impl Iterator<Item = Place>) -> Range<u32> {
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
        start..self.lines.len() as u32
    }

    /// The addresses of its first and last byte.
    #[inline]
    fn bytes_of(&self, id: InstructionId) -> [u64; 2] {
        let instruction = self.trace.instruction(id);
        let machine = self.trace.module(instruction.module).machine;
        let first = instruction.address.0 ^ u64::from(machine.0) << MACHINE_SHIFT;
        [first, first.saturating_add(u64::from(instruction.length) - 1)]
    }

    /// Fetches a run's list in the turn that begins with instruction `number`. Says whether all were plain hits.
    #[inline(always)]
    pub fn run(&mut self, list: Range<u32>, number: u64, log: &mut FirstLevelLog) -> bool {
        let mut left = list.start as usize..list.end as usize;
        let is_done = self.skip_hits(&mut left);
        if !is_done {
            self.finish(left, number, log);
        }
        is_done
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
