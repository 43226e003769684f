//! The data cache.

use std::ops::Range;

use anyhow::Result;
use ptrec_trace::operand::{Extent, MemoryOperand, OperandTable};
use ptrec_trace::{AccessKind, Chunk, InstructionId, Step, Trace};

use super::words::Words;
use super::{Place, touch};
use crate::analysis::model::cache::{Cache, Fit};
use crate::analysis::model::costs::{Event, Occurrence};
use crate::analysis::model::geometry::Geometry;
use crate::analysis::model::hierarchy::{FirstLevelLog, Form, Purpose, Request};

/// The event that each of an operand's accesses is.
pub fn access_event(operand: &MemoryOperand) -> Option<Event> {
    match operand.kind {
        AccessKind::Read => Some(Event::Read),
        AccessKind::Write => Some(Event::Write),
        _ => None,
    }
}

/// One address word of a run.
#[derive(Clone, Copy)]
struct Site {
    place: Place,
    /// Only an operand's first word has it.
    operand: Option<MemoryOperand>,
}

pub struct Data<'a> {
    trace: &'a Trace,
    /// `None` if the chunk has no addresses.
    operands: Option<&'a OperandTable>,
    words: Words<'a>,
    pub cache: Cache,
    sites: Vec<Site>,
    /// Beside each site, where in a line its access fits.
    fits: Vec<Fit>,
}

impl<'a> Data<'a> {
    pub fn new(trace: &'a Trace, chunk: &'a Chunk<'a>, geometry: Geometry) -> Result<Self> {
        let reader = trace.word_reader(chunk)?;
        let operands = trace.operands()?.filter(|_| reader.is_some());
        let (words, cache) = (Words::new(reader), Cache::new(geometry));
        Ok(Self { trace, operands, words, cache, sites: Vec::new(), fits: Vec::new() })
    }

    /// Adds the sites of a run with these instructions, and says where they are.
    pub(super) fn prepare(&mut self, places: impl Iterator<Item = Place>) -> Range<u32> {
        let start = self.sites.len() as u32;
        let Some(operands) = self.operands else { return start..start };
        for place in places {
            for &operand in operands.of(place.instruction) {
                let is_plain = operand.extent == Extent::Whole && operand.kind != AccessKind::Flush;
                self.fits.push(if is_plain { self.cache.fit(operand.size) } else { Fit::NOWHERE });
                self.sites.push(Site { place, operand: Some(operand) });
                for _ in 1..operand.word_count() {
                    self.fits.push(Fit::NOWHERE);
                    self.sites.push(Site { place, operand: None });
                }
            }
        }
        start..self.sites.len() as u32
    }

    /// Passes over the words of some turns through these steps.
    pub fn skip(&mut self, steps: &[Step], turns: u64) {
        let Some(operands) = self.operands else { return };
        for step in steps {
            let start = self.trace.block_start(step.block).0;
            let count = operands.word_count(start..start + self.trace.block(step.block).len() as u32);
            self.words.take(count * turns as usize);
        }
    }

    /// Makes a run's accesses in the turn that begins with instruction `number`. Says whether all were plain hits.
    #[inline(always)]
    pub fn run(&mut self, list: Range<u32>, number: u64, log: &mut FirstLevelLog) -> bool {
        let list = list.start as usize..list.end as usize;
        let fits = &self.fits[list.clone()];
        let words = self.words.take(fits.len());
        let hits = self.cache.touch_hinted(words.iter().copied().zip(fits.iter().copied()));
        if hits < fits.len() {
            finish(&mut self.cache, &words[hits..], &fits[hits..], &self.sites[list][hits..], number, log);
        }
        hits == fits.len()
    }
}

/// Makes the rest of a turn's accesses, of which the first is no plain hit.
#[inline(never)]
fn finish(
    cache: &mut Cache,
    words: &[u64],
    fits: &[Fit],
    sites: &[Site],
    turn_start: u64,
    log: &mut FirstLevelLog,
) {
    let mut done = 0;
    while let Some(&Site { place: Place { instruction, offset }, operand }) = sites.get(done) {
        let number = turn_start + u64::from(offset);
        match operand {
            Some(operand) if fits[done] != Fit::NOWHERE => {
                let (first, purpose) = (words[done], purpose_of(operand));
                let last = first.saturating_add(operand.size.saturating_sub(1).into());
                if let Some(form) = touch(cache, first, last) {
                    log.d1.requests.push(Request { number, instruction, purpose, first, last, form });
                }
            }
            Some(operand) => touch_operand(cache, log, number, instruction, operand, &words[done..]),
            None => {}
        }
        done += 1;
        done += cache.touch_hinted(words[done..].iter().copied().zip(fits[done..].iter().copied()));
    }
}

#[inline]
fn purpose_of(operand: MemoryOperand) -> Purpose {
    match operand.kind {
        AccessKind::Read => Purpose::Read,
        AccessKind::Write => Purpose::Write,
        _ => Purpose::Prefetch,
    }
}

/// For an operand of any kind and size. `words` begins with its own.
#[inline(never)]
fn touch_operand(
    d1: &mut Cache,
    log: &mut FirstLevelLog,
    number: u64,
    instruction: InstructionId,
    operand: MemoryOperand,
    words: &[u64],
) {
    if operand.kind == AccessKind::Flush {
        return;
    }
    let (bits, purpose) = (d1.line_bits, purpose_of(operand));
    let mut request =
        |first, last, form| log.d1.requests.push(Request { number, instruction, purpose, first, last, form });
    let mut count = 0;
    for access in operand.accesses(words) {
        count += 1;
        let first = access.address.0;
        let last = first.saturating_add(access.size.saturating_sub(1));
        if operand.extent == Extent::Repeated || access.size > 1 << bits {
            let descending = access.descending;
            d1.sweep(first >> bits..=last >> bits, descending, |lines, lookup| {
                let last = lines.end() << bits | ((1 << bits) - 1);
                request(lines.start() << bits, last, Form::Sweep { lookup, descending });
            });
        } else if let Some(form) = touch(d1, first, last) {
            request(first, last, form);
        }
    }
    if let Some(event) = access_event(&operand).filter(|_| operand.extent != Extent::Whole && count > 0) {
        log.accesses.push(Occurrence { number, instruction, event, count });
    }
}
