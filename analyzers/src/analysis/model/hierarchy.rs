//! The caches as they really are, from one part of a thread to the next.
//!
//! A part has gone through first-level caches that began empty. That is exact for all but a few accesses. A hit there is
//! a real hit, and an eviction is a real miss: as many other lines have been used since as the set has ways. Only a line
//! that filled an empty way may have been in the real cache. Whether it was depends on which lines of its set came
//! before it, and not on how often or in what order. So the real cache decides, by being shown just those lines.
//! Afterwards it is shown what the part left behind, oldest first.
//!
//! The rules are cachegrind's. A write is treated as a read. An access that lies in two lines is at most one miss, and
//! then all of it goes to LL. LL is unified, and evicts nothing from the first level.

use std::ops::Range;

use ptrec_trace::InstructionId;

use super::cache::{Cache, Lookup};
use super::costs::{Event, Occurrence};
use super::geometry::Caches;

/// LL's tables are larger than the real CPU's nearer caches, so their parts are loaded for this many requests at once.
const PRELOADED_REQUESTS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Fetch,
    Read,
    Write,
    /// It brings its line in, and never counts as a miss.
    Prefetch,
}

/// An access that missed, or may have missed, in a first-level cache.
#[derive(Clone, Copy)]
pub struct Request {
    pub number: u64,
    pub instruction: InstructionId,
    pub purpose: Purpose,
    /// The addresses of its first and last byte.
    pub first: u64,
    pub last: u64,
    pub form: Form,
}

/// What the cache that began empty said.
#[derive(Clone, Copy)]
pub enum Form {
    /// Of the first line of an access, and of the second. Where there is only one, the second counts as a hit.
    Single([Lookup; 2]),
    /// Of some whole lines of a long access, each of which is a miss of its own. Only one line at a time is a fill.
    Sweep { lookup: Lookup, descending: bool },
}

/// What a part of a thread did to one first-level cache.
#[derive(Default)]
pub struct CacheLog {
    pub requests: Vec<Request>,
    /// The lines that it left there, the least recently used first.
    pub contents: Vec<u64>,
}

#[derive(Default)]
pub struct FirstLevelLog {
    pub i1: CacheLog,
    pub d1: CacheLog,
    /// The instructions of each turn that stands for several, and how many those are.
    pub weights: Vec<(Range<u64>, u64)>,
    /// The reads and writes of operands that have no fixed number of them.
    pub accesses: Vec<Occurrence>,
}

impl FirstLevelLog {
    /// Keeps the memory.
    pub fn clear(&mut self) {
        self.i1.requests.clear();
        self.d1.requests.clear();
        self.weights.clear();
        self.accesses.clear();
    }

    pub fn entries(&self) -> usize {
        self.i1.requests.len() + self.d1.requests.len() + self.accesses.len()
    }

    fn weight_at(&self, number: u64) -> u64 {
        let turn = self.weights.get(self.weights.partition_point(|(numbers, _)| numbers.end <= number));
        turn.filter(|(numbers, _)| numbers.contains(&number)).map_or(1, |&(_, weight)| weight)
    }
}

pub struct Hierarchy {
    i1: Cache,
    d1: Cache,
    /// Without data addresses, what it holds is unknown.
    ll: Option<Cache>,
}

impl Hierarchy {
    pub fn new(caches: Caches, has_addresses: bool) -> Self {
        let ll = has_addresses.then(|| Cache::new(caches.ll));
        Self { i1: Cache::new(caches.i1), d1: Cache::new(caches.d1), ll }
    }

    /// Goes on by one part of the thread, and tells `found` of its misses.
    pub fn run(&mut self, log: &FirstLevelLog, found: &mut impl FnMut(Occurrence)) {
        let mut fetches = &log.i1.requests[..];
        for requests in log.d1.requests.chunks(PRELOADED_REQUESTS) {
            self.ll.iter().for_each(|cache| cache.preload(requests.iter().map(|it| it.first)));
            for request in requests {
                if fetches.first().is_some_and(|fetch| fetch.number <= request.number) {
                    self.fetch_until(request.number, &mut fetches, log, found);
                }
                serve(request, 1, &mut self.d1, &mut self.ll, found);
            }
        }
        self.fetch_until(u64::MAX, &mut fetches, log, found);
        for (cache, log) in [(&mut self.i1, &log.i1), (&mut self.d1, &log.d1)] {
            log.contents.iter().for_each(|&line| _ = cache.touch(line));
        }
        log.accesses.iter().copied().for_each(found);
    }

    /// Serves the fetches up to and including that of instruction `number`.
    fn fetch_until(
        &mut self,
        number: u64,
        fetches: &mut &[Request],
        log: &FirstLevelLog,
        found: &mut impl FnMut(Occurrence),
    ) {
        while let Some((fetch, rest)) = fetches.split_first().filter(|(fetch, _)| fetch.number <= number) {
            serve(fetch, log.weight_at(fetch.number), &mut self.i1, &mut self.ll, found);
            *fetches = rest;
        }
    }
}

#[inline(always)]
fn serve(
    request: &Request,
    weight: u64,
    first_level: &mut Cache,
    last_level: &mut Option<Cache>,
    found: &mut impl FnMut(Occurrence),
) {
    let &Request { number, instruction, purpose, first, last, form } = request;
    let bits = first_level.line_bits;
    let mut is_miss = |lookup, address: u64| match lookup {
        Lookup::Fill => first_level.search(address >> bits) != Lookup::Hit,
        _ => lookup == Lookup::Eviction,
    };
    let first_level_misses = match form {
        Form::Single([Lookup::Eviction, Lookup::Hit]) => 1,
        Form::Single(lookups) => u64::from(is_miss(lookups[0], first) | is_miss(lookups[1], last)),
        Form::Sweep { lookup, .. } if is_miss(lookup, first) => (last >> bits) - (first >> bits) + 1,
        Form::Sweep { .. } => 0,
    };
    if first_level_misses == 0 {
        return;
    }
    let mut last_level_misses = 0;
    if let Some(cache) = last_level {
        let (first, last) = (first >> cache.line_bits, last >> cache.line_bits);
        match form {
            Form::Single(_) if first == last => {
                last_level_misses = u64::from(cache.touch(first) != Lookup::Hit)
            }
            Form::Single(_) => {
                for line in first..last + 1 {
                    last_level_misses |= u64::from(cache.touch(line) != Lookup::Hit);
                }
            }
            Form::Sweep { descending, .. } => {
                cache.sweep(first..=last, descending, |it, _| last_level_misses += it.end() - it.start() + 1);
            }
        }
    }
    let events = match purpose {
        Purpose::Fetch => [Event::I1Miss, Event::LlFetchMiss],
        Purpose::Read => [Event::D1ReadMiss, Event::LlReadMiss],
        Purpose::Write => [Event::D1WriteMiss, Event::LlWriteMiss],
        Purpose::Prefetch => return,
    };
    found(Occurrence { number, instruction, event: events[0], count: first_level_misses * weight });
    if last_level_misses > 0 {
        found(Occurrence { number, instruction, event: events[1], count: last_level_misses * weight });
    }
}
