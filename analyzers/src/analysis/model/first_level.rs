//! Takes a part of a chunk through I1 and D1 caches that begin empty. `hierarchy` explains why that is enough.
//!
//! This is where the time goes. Each run is prepared once: the lines that it fetches, without those that repeat the one
//! before, and a *site* for each of its address words. The two caches know nothing of each other, so each has a loop of
//! its own over a batch of turns, which stops only where an access is no plain hit.

use std::ops::{ControlFlow, Range};

use anyhow::{Result, ensure};
use ptrec_trace::operand::{Extent, MemoryOperand, OperandTable};
use ptrec_trace::{AccessKind, Chunk, Instruction, InstructionId, Run, Trace};

use super::batch::Batch;
use super::cache::{Cache, Lookup};
use super::costs::{Event, Occurrence};
use super::geometry::Caches;
use super::hierarchy::{FirstLevelLog, Form, Purpose, Request};
use super::turns::{Turn, TurnVisitor, visit_turns};
use super::words::Words;

/// A part ends when its log or its prepared runs have this many entries, so that memory stays bounded if all misses.
const MOST_ENTRIES: usize = 1 << 20;
/// raw2trace writes no run that is nearly as long.
const LONGEST_RUN: u64 = 1 << 22;
/// A reach that leads into another line from any address, and so stops the loop.
const IRREGULAR: u32 = u32::MAX;
/// Guests have the host's addresses, so their machine goes into bits that only repeat the sign.
const MACHINE_SHIFT: u32 = 48;

/// The event that each of an operand's accesses is.
pub fn access_event(operand: &MemoryOperand) -> Option<Event> {
    match operand.kind {
        AccessKind::Read => Some(Event::Read),
        AccessKind::Write => Some(Event::Write),
        _ => None,
    }
}

/// An instruction in a run.
#[derive(Clone, Copy)]
struct Place {
    instruction: InstructionId,
    /// How many of the run's instructions come before it.
    offset: u32,
}

/// Indexes into the lists of [`FirstLevel`].
#[derive(Clone)]
struct PreparedRun {
    fetches: Range<u32>,
    sites: Range<u32>,
}

pub struct FirstLevel<'a> {
    trace: &'a Trace,
    chunk: &'a Chunk<'a>,
    operands: Option<&'a OperandTable>,
    words: Words<'a>,
    i1: Cache,
    d1: Cache,
    log: &'a mut FirstLevelLog,

    runs: Vec<Option<PreparedRun>>,
    fetched_lines: Vec<u64>,
    places_of_fetches: Vec<Place>,
    /// For each site, how far its last byte is from its first.
    reaches: Vec<u32>,
    /// Only an operand's first word has it.
    sites: Vec<(Place, Option<MemoryOperand>)>,

    fetch_batch: Batch,
    site_batch: Batch,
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
        let reader = trace.word_reader(chunk)?;
        Ok(Self {
            trace,
            chunk,
            operands: trace.operands()?.filter(|_| reader.is_some()),
            words: Words::new(reader),
            i1: Cache::new(caches.i1),
            d1: Cache::new(caches.d1),
            log,
            runs: vec![None; chunk.runs().len()],
            fetched_lines: Vec::new(),
            places_of_fetches: Vec::new(),
            reaches: Vec::new(),
            sites: Vec::new(),
            fetch_batch: Batch::new(),
            site_batch: Batch::new(),
        })
    }

    /// Fills the log, with the arguments and the result of [`visit_turns`].
    pub fn run(mut self, numbers: Range<u64>, edge: u64) -> u64 {
        let end = visit_turns(self.chunk, numbers, edge, &mut self);
        _ = self.run_batches();
        self.log.i1.contents = self.i1.contents();
        self.log.d1.contents = self.d1.contents();
        end
    }

    #[inline(always)]
    fn prepared(&mut self, run: &Run) -> PreparedRun {
        self.runs[run.id.index()].clone().unwrap_or_else(|| self.prepare(run))
    }

    #[inline(never)]
    fn prepare(&mut self, run: &Run) -> PreparedRun {
        let (first_fetch, first_site) = (self.fetched_lines.len() as u32, self.sites.len() as u32);
        let mut latest_line = u64::MAX;
        let mut offset = 0;
        for step in self.chunk.steps(run) {
            let block = self.trace.block(step.block);
            let machine = machine_bits(self.trace, &block[0]);
            for (instruction, id) in block.iter().zip(self.trace.block_start(step.block).0..) {
                let place = Place { instruction: InstructionId(id), offset };
                offset += 1;
                for byte in bytes_of(instruction, machine) {
                    let line = byte >> self.i1.line_bits;
                    if std::mem::replace(&mut latest_line, line) != line {
                        self.fetched_lines.push(line);
                        self.places_of_fetches.push(place);
                    }
                }
                for &operand in self.operands.map_or(&[][..], |table| table.of(place.instruction)) {
                    self.add_sites(place, operand);
                }
            }
        }
        let fetches = first_fetch..self.fetched_lines.len() as u32;
        let prepared = PreparedRun { fetches, sites: first_site..self.sites.len() as u32 };
        self.runs[run.id.index()].insert(prepared).clone()
    }

    #[inline]
    fn add_sites(&mut self, place: Place, operand: MemoryOperand) {
        let is_regular = operand.extent == Extent::Whole
            && operand.kind != AccessKind::Flush
            && operand.size <= 1 << self.d1.line_bits;
        self.reaches.push(if is_regular { operand.size.saturating_sub(1) } else { IRREGULAR });
        self.sites.push((place, Some(operand)));
        for _ in 1..operand.word_count() {
            self.reaches.push(IRREGULAR);
            self.sites.push((place, None));
        }
    }

    /// Breaks if the part must end.
    #[inline(never)]
    fn run_batches(&mut self) -> ControlFlow<()> {
        self.run_fetches();
        self.run_sites();
        let entries = self.log.entries().max(self.fetched_lines.len()).max(self.sites.len());
        if entries < MOST_ENTRIES { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }

    #[inline(never)]
    fn run_fetches(&mut self) {
        let (indexes, lines) = (self.fetch_batch.indexes(), &self.fetched_lines[..]);
        let mut position = 0;
        loop {
            position += self.i1.touch_hinted(indexes[position..].iter().map(|&index| lines[index as usize]));
            let Some(&index) = indexes.get(position) else { break };
            // An instruction in two lines may come here for either. Touching the other one twice changes nothing.
            let Place { instruction, offset } = self.places_of_fetches[index as usize];
            let fetched = self.trace.instruction(instruction);
            let [first, last] = bytes_of(fetched, machine_bits(self.trace, fetched));
            if let Some(form) = touch(&mut self.i1, first, last) {
                let number = self.fetch_batch.turn_start(position) + u64::from(offset);
                let purpose = Purpose::Fetch;
                self.log.i1.requests.push(Request { number, instruction, purpose, first, last, form });
            }
            position += 1;
        }
        self.fetch_batch.clear();
    }

    #[inline(never)]
    fn run_sites(&mut self) {
        let (indexes, reaches) = (self.site_batch.indexes(), &self.reaches[..]);
        let words = self.words.take(indexes.len());
        let bits = self.d1.line_bits;
        let only_line = |(&word, &index): (&u64, &u32)| {
            let last = word.wrapping_add(reaches[index as usize].into());
            (word ^ last < 1 << bits).then_some(word >> bits)
        };
        let mut position = 0;
        loop {
            let accesses = words[position..].iter().zip(&indexes[position..]);
            position += self.d1.touch_hinted(accesses.map_while(only_line));
            let Some(&index) = indexes.get(position) else { break };
            if let (Place { instruction, offset }, Some(operand)) = self.sites[index as usize] {
                let number = self.site_batch.turn_start(position) + u64::from(offset);
                let reach = reaches[index as usize];
                if reach == IRREGULAR {
                    touch_operand(&mut self.d1, self.log, number, instruction, operand, &words[position..]);
                } else {
                    let (first, last) = (words[position], words[position].saturating_add(reach.into()));
                    if let Some(form) = touch(&mut self.d1, first, last) {
                        let purpose = purpose_of(operand);
                        self.log.d1.requests.push(Request {
                            number,
                            instruction,
                            purpose,
                            first,
                            last,
                            form,
                        });
                    }
                }
            }
            position += 1;
        }
        self.site_batch.clear();
    }
}

impl TurnVisitor for FirstLevel<'_> {
    #[inline(always)]
    fn visit(&mut self, Turn { run, number, weight, .. }: Turn) -> ControlFlow<()> {
        let PreparedRun { fetches, sites } = self.prepared(run);
        self.fetch_batch.push(fetches, number);
        self.site_batch.push(sites, number);
        if weight > 1 {
            self.log.weights.push((number..number + run.instructions, weight));
        }
        let is_full = self.fetch_batch.is_full() || self.site_batch.is_full();
        if is_full { self.run_batches() } else { ControlFlow::Continue(()) }
    }

    fn varies(&mut self, run: &Run) -> bool {
        !self.prepared(run).sites.is_empty()
    }

    fn skip(&mut self, run: &Run, turns: u64) {
        let Some(operands) = self.operands else { return };
        for step in self.chunk.steps(run) {
            let start = self.trace.block_start(step.block).0;
            let words = operands.word_count(start..start + self.trace.block(step.block).len() as u32);
            self.words.take(words * turns as usize);
        }
    }
}

fn machine_bits(trace: &Trace, instruction: &Instruction) -> u64 {
    u64::from(trace.module(instruction.module).machine.0) << MACHINE_SHIFT
}

/// The addresses of its first and last byte.
#[inline]
fn bytes_of(instruction: &Instruction, machine_bits: u64) -> [u64; 2] {
    let first = instruction.address.0 ^ machine_bits;
    [first, first.saturating_add(u64::from(instruction.length) - 1)]
}

#[inline]
fn purpose_of(operand: MemoryOperand) -> Purpose {
    match operand.kind {
        AccessKind::Read => Purpose::Read,
        AccessKind::Write => Purpose::Write,
        _ => Purpose::Prefetch,
    }
}

/// Touches bytes that lie in one line or in two. `None` if they hit.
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
