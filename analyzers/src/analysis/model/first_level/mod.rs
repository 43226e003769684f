//! Takes a part of a chunk through I1 and D1 caches that begin empty. `hierarchy` explains why that is enough.
//!
//! This is where the time goes. The two caches know nothing of each other, so each has a module. Each prepares a run
//! once, as a list of what it touches. A turn is then one short loop over that list, which stops only where an access
//! is no plain hit.

mod data;
mod fetches;
mod words;

use std::ops::{ControlFlow, Range};

use anyhow::{Result, ensure};
use ptrec_trace::{Chunk, InstructionId, Run, Trace};

use super::cache::{Cache, Lookup};
use super::geometry::Caches;
use super::hierarchy::{FirstLevelLog, Form};
use super::turns::{Turn, TurnVisitor, visit_turns};
use data::Data;
pub use data::access_event;
use fetches::Fetches;

/// A part ends when a log or a list has this many entries, so that memory stays bounded even if everything misses.
const MOST_ENTRIES: usize = 1 << 20;
/// raw2trace writes no run that is nearly as long.
const LONGEST_RUN: u64 = 1 << 22;

/// An instruction in a run.
#[derive(Clone, Copy)]
struct Place {
    instruction: InstructionId,
    /// How many of the run's instructions come before it.
    offset: u32,
}

pub struct FirstLevel<'a> {
    trace: &'a Trace,
    chunk: &'a Chunk<'a>,
    /// By run, where its sites are, once it has been prepared.
    sites: Vec<Option<Range<u32>>>,
    fetches: Fetches<'a>,
    data: Data<'a>,
    log: &'a mut FirstLevelLog,
    is_full: bool,
}

impl<'a> FirstLevel<'a> {
    pub fn new(
        trace: &'a Trace,
        chunk: &'a Chunk<'a>,
        caches: Caches,
        log: &'a mut FirstLevelLog,
    ) -> Result<Self> {
        ensure!(
            chunk.runs().iter().all(|run| run.instructions <= LONGEST_RUN),
            "the trace has a run of over {LONGEST_RUN} instructions, which is too long to simulate"
        );
        log.clear();
        Ok(Self {
            trace,
            chunk,
            sites: vec![None; chunk.runs().len()],
            fetches: Fetches::new(trace, chunk.runs().len(), caches.i1),
            data: Data::new(trace, chunk, caches.d1)?,
            log,
            is_full: false,
        })
    }

    /// Fills the log, with the arguments and the result of [`visit_turns`].
    pub fn run(mut self, numbers: Range<u64>, edge: u64) -> u64 {
        let end = visit_turns(self.chunk, numbers, edge, &mut self);
        self.log.i1.contents = self.fetches.contents();
        self.log.d1.contents = self.data.cache.contents();
        end
    }

    #[inline(always)]
    fn sites_of(&mut self, run: &Run) -> Range<u32> {
        self.sites[run.id.index()].clone().unwrap_or_else(|| self.prepare(run))
    }

    #[cold]
    fn prepare(&mut self, run: &Run) -> Range<u32> {
        let trace = self.trace;
        let places = self.chunk.steps(run).iter().flat_map(|step| {
            let start = trace.block_start(step.block).0;
            start..start + trace.block(step.block).len() as u32
        });
        let places = places.zip(0..).map(|(id, offset)| Place { instruction: InstructionId(id), offset });
        let (fetches, sites) = (self.fetches.prepare(run.id, places.clone()), self.data.prepare(places));
        self.is_full |= fetches.max(sites.end as usize) >= MOST_ENTRIES;
        self.sites[run.id.index()].insert(sites).clone()
    }
}

impl TurnVisitor for FirstLevel<'_> {
    #[inline(always)]
    fn visit(&mut self, Turn { run, number, weight, .. }: Turn) -> ControlFlow<()> {
        let sites = self.sites_of(run);
        if weight > 1 {
            self.log.weights.push((number..number + run.instructions, weight));
        }
        if !self.fetches.repeat(run.id) {
            self.fetches.run(run.id, number, self.log);
            self.is_full |= self.log.entries() >= MOST_ENTRIES;
        }
        if !self.data.run(sites, number, self.log) {
            self.is_full |= self.log.entries() >= MOST_ENTRIES;
        }
        if self.is_full { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn varies(&mut self, run: &Run) -> bool {
        !self.sites_of(run).is_empty()
    }

    fn skip(&mut self, run: &Run, turns: u64) {
        self.data.skip(self.chunk.steps(run), turns);
    }
}

/// Touches bytes that lie in two lines, or in one that its hint has not found. `None` if they hit.
#[inline(always)]
fn touch(cache: &mut Cache, first: u64, last: u64) -> Option<Form> {
    let (first, last) = (first >> cache.line_bits, last >> cache.line_bits);
    let lookups = if first == last {
        [cache.search(first), Lookup::Hit]
    } else {
        [cache.touch(first), cache.touch(last)]
    };
    (lookups != [Lookup::Hit; 2]).then_some(Form::Single(lookups))
}
