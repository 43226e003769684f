//! Adds up the selected instructions' events, by the rows of a report.
//!
//! The pipeline gives each event with its instruction's number and id. Mostly those say whether it is selected. Where
//! that depends on markers or on the stack, an ordinary walk goes through the thread as well, and takes the events that
//! lie in its stretches.

use std::hash::Hash;
use std::ops::Range;

use anyhow::Result;
use ptrec_cli::counted;
use ptrec_trace::operand::{Extent, OperandTable};
use ptrec_trace::{ChunkInfo, InstructionId, Thread, Trace};
use rustc_hash::FxHashMap;

use super::branches::branch_event;
use super::call_costs::{CallCosts, CallMeter, FixedSums};
use super::costs::{Costs, Event, Occurrence};
use super::first_level::access_event;
use super::geometry::Caches;
use super::pipeline::{Pipeline, Shared};
use crate::parallel::in_batches;
use crate::{Analyzer, Counts, Needs, Selection, StackChange, Stretch, ThreadContext};

const NOT_SELECTED: u32 = u32::MAX;
const ROWS_IN_A_PAGE: usize = 32;

/// Which row each selected instruction belongs to.
pub struct Rows<K> {
    counts: Counts,
    /// By instruction.
    indexes: Vec<u32>,
    keys: Vec<K>,
}

impl<K: Copy + Eq + Hash> Rows<K> {
    /// Instructions with the same key share a row.
    pub fn new(selection: &Selection, key_of: impl Fn(InstructionId) -> K) -> Result<Self> {
        let counts = selection.counts()?;
        let mut indexes = vec![NOT_SELECTED; selection.trace().instructions().len()];
        let (mut keys, mut known) = (Vec::new(), FxHashMap::default());
        for (id, _) in counts.executed() {
            indexes[id.index()] = *known.entry(key_of(id)).or_insert_with_key(|&key| {
                keys.push(key);
                keys.len() as u32 - 1
            });
        }
        Ok(Self { counts, indexes, keys })
    }
}

/// What the selected instructions cost on the model.
pub struct Simulation<K> {
    pub rows: Vec<(K, Costs)>,
    /// Empty unless it was asked for.
    pub calls: CallCosts,
    /// The selected instructions whose addresses were lost, so that their accesses and data misses are missing.
    pub unaddressed: u64,
}

impl<K> Simulation<K> {
    pub fn of(selection: &Selection, caches: Caches, rows: Rows<K>) -> Result<Self> {
        Self::run(selection, caches, rows, None)
    }

    pub fn with_calls(selection: &Selection, caches: Caches, rows: Rows<K>) -> Result<Self> {
        let trace = selection.trace();
        let operands = trace.operands()?;
        let sums = FixedSums::new(trace.instructions().len(), |id| fixed_costs(trace, operands, id, 1));
        Self::run(selection, caches, rows, Some(&sums))
    }

    /// Simulates nothing, and has only the instructions.
    pub fn of_instructions(Rows { counts, indexes, keys }: Rows<K>) -> Self {
        let sums = counts.sums(keys.len(), |id| indexes[id.index()] as usize);
        let rows = keys.into_iter().zip(sums.into_iter().map(Costs::of_instructions)).collect();
        Self { rows, calls: CallCosts::default(), unaddressed: 0 }
    }

    /// Says so if addresses were lost.
    pub fn warning(&self) -> Option<String> {
        let instructions = counted(self.unaddressed, "selected instruction");
        let warning =
            format!("warning: the addresses of {instructions} were lost, so their accesses are not counted");
        (self.unaddressed > 0).then_some(warning)
    }

    fn run(selection: &Selection, caches: Caches, rows: Rows<K>, sums: Option<&FixedSums>) -> Result<Self> {
        let trace = selection.trace();
        let operands = trace.operands()?;
        let mut costs = vec![Costs::default(); rows.keys.len()];
        for (id, count) in rows.counts.executed() {
            costs[rows.indexes[id.index()] as usize].add(&fixed_costs(trace, operands, id, count));
        }
        let threads: Vec<&Thread> = selection.threads().collect();
        let chunk_count = threads.iter().map(|thread| chunks_of(selection, thread).len() as u64).sum();
        let progress = selection.filter.progress("Simulating", chunk_count);
        let shared = Shared::new(trace, caches, progress);
        let (mut calls, mut unaddressed) = (CallCosts::default(), 0u64);
        let indexes = &rows.indexes[..];
        let simulate = |thread| simulate_thread(selection, &shared, thread, indexes, sums);
        in_batches(
            &threads,
            |thread| simulate(*thread),
            |thread| {
                thread.events.rows().for_each(|(row, found)| costs[row].add(found));
                for (row, lost) in thread.unaddressed.rows() {
                    unaddressed = unaddressed.saturating_add(lost[Event::Instruction]);
                    let mut accesses = Costs::default();
                    [Event::Read, Event::Write]
                        .into_iter()
                        .for_each(|event| accesses.count(event, lost[event]));
                    costs[row] = costs[row].minus(&accesses);
                }
                thread.calls.iter().for_each(|(pair, found)| calls.entry(*pair).or_default().add(found));
                Ok(())
            },
        )?;
        Ok(Self { rows: rows.keys.into_iter().zip(costs).collect(), calls, unaddressed })
    }
}

/// What executions of an instruction cost whatever the model's state and the addresses.
fn fixed_costs(trace: &Trace, operands: Option<&OperandTable>, id: InstructionId, executions: u64) -> Costs {
    let whole = operands.into_iter().flat_map(|table| table.of(id)).filter(|it| it.extent == Extent::Whole);
    let events = whole.filter_map(access_event).chain(branch_event(trace.instruction(id).flow));
    let mut costs = Costs::of_instructions(executions);
    events.for_each(|event| costs.count(event, executions));
    costs
}

/// From the thread's start to its window's end.
fn chunks_of<'t>(selection: &Selection<'t>, thread: &Thread) -> &'t [ChunkInfo] {
    let (chunks, window) = (selection.trace().chunks_of(thread.id), selection.window(thread.id));
    &chunks[..chunks.partition_point(|chunk| chunk.first_instruction < window.end && !window.is_empty())]
}

/// Costs by row. Most threads of a large trace run little of its code, so rows are made a page at a time.
struct SparseCosts<'a> {
    indexes: &'a [u32],
    pages: Vec<Option<Box<[Costs; ROWS_IN_A_PAGE]>>>,
}

#[cold]
fn new_page() -> Box<[Costs; ROWS_IN_A_PAGE]> {
    Box::default()
}

impl<'a> SparseCosts<'a> {
    fn new(indexes: &'a [u32]) -> Self {
        Self { indexes, pages: Vec::new() }
    }

    /// `None` if the instruction is never selected.
    #[inline]
    fn of(&mut self, instruction: InstructionId) -> Option<&mut Costs> {
        let row = Some(self.indexes[instruction.index()]).filter(|&row| row != NOT_SELECTED)? as usize;
        let page = row / ROWS_IN_A_PAGE;
        if page >= self.pages.len() {
            self.pages.resize(page + 1, None);
        }
        Some(&mut self.pages[page].get_or_insert_with(new_page)[row % ROWS_IN_A_PAGE])
    }

    #[inline]
    fn count(&mut self, Occurrence { instruction, event, count, .. }: Occurrence) {
        if let Some(costs) = self.of(instruction) {
            costs.count(event, count);
        }
    }

    fn rows(&self) -> impl Iterator<Item = (usize, &Costs)> {
        let pages = self.pages.iter().enumerate().filter_map(|(page, costs)| Some((page, costs.as_ref()?)));
        let rows = pages.flat_map(|(page, costs)| (page * ROWS_IN_A_PAGE..).zip(costs.iter()));
        rows.filter(|(_, costs)| **costs != Costs::default())
    }
}

struct ThreadCosts<'a> {
    /// What the pipeline found.
    events: SparseCosts<'a>,
    /// The fixed costs of the executions whose addresses were lost.
    unaddressed: SparseCosts<'a>,
    calls: CallCosts,
}

fn simulate_thread<'a, 't>(
    selection: &Selection<'t>,
    shared: &Shared<'t>,
    thread: &'t Thread,
    indexes: &'a [u32],
    sums: Option<&FixedSums>,
) -> Result<ThreadCosts<'a>> {
    let (trace, filter) = (selection.trace(), &selection.filter);
    let (chunks, window) = (chunks_of(selection, thread), selection.window(thread.id));
    let is_lost = |chunk: &&ChunkInfo| trace.has_accesses() && !chunk.has_addresses();
    let lost: Vec<Range<u64>> = chunks.iter().filter(is_lost).map(ChunkInfo::range).collect();
    let needs_walk = sums.is_some()
        || filter.code.callees
        || !filter.context.accepts_all_of(thread.id)
        || !lost.is_empty();
    let (events, unaddressed) = (SparseCosts::new(indexes), SparseCosts::new(indexes));
    let mut costs = ThreadCosts { events, unaddressed, calls: CallCosts::default() };
    rayon::in_place_scope_fifo(|scope| {
        let mut pipeline = Pipeline::new(scope, shared, chunks, window.clone());
        if !needs_walk {
            let mut count = |found: Occurrence| {
                if window.contains(&found.number) {
                    costs.events.count(found);
                }
            };
            while pipeline.advance(&mut count)?.is_some() {}
            return Ok(costs);
        }
        let mut walk = SelectedEvents {
            trace,
            operands: trace.operands()?,
            advance: |mut found: &mut dyn FnMut(Occurrence)| pipeline.advance(&mut found),
            reached: 0,
            waiting: Vec::new(),
            taken: 0,
            lost: &lost,
            costs: &mut costs,
            calls: sums.map(CallMeter::new),
        };
        selection.walk(thread, if sums.is_some() { Needs::Stack } else { Needs::Threads }, &mut walk)?;
        costs.calls = walk.calls.map(CallMeter::into_costs).unwrap_or_default();
        Ok(costs)
    })
}

/// Takes the events that lie in a walk's stretches.
struct SelectedEvents<'w, 'a, F> {
    trace: &'w Trace,
    operands: Option<&'w OperandTable>,
    /// [`Pipeline::advance`].
    advance: F,
    /// The number up to which the pipeline has come.
    reached: u64,
    /// The events of its latest part, in order, and how many of them the walk has passed.
    waiting: Vec<Occurrence>,
    taken: usize,
    /// The chunks ahead whose addresses were lost.
    lost: &'w [Range<u64>],
    costs: &'w mut ThreadCosts<'a>,
    calls: Option<CallMeter<'w>>,
}

impl<F: FnMut(&mut dyn FnMut(Occurrence)) -> Result<Option<u64>>> Analyzer for SelectedEvents<'_, '_, F> {
    fn wants_history(&self) -> bool {
        false
    }

    #[inline]
    fn instructions(&mut self, stretch: &Stretch, _: &ThreadContext) -> Result<()> {
        let numbers = stretch.numbers();
        loop {
            while let Some(&found) = self.waiting.get(self.taken).filter(|it| it.number < numbers.end) {
                self.taken += 1;
                if found.number >= numbers.start {
                    self.costs.events.count(found);
                    self.calls.iter_mut().for_each(|calls| calls.meter.count(found.event, found.count));
                }
            }
            if self.reached >= numbers.end {
                break;
            }
            self.waiting.clear();
            self.taken = 0;
            self.reached = (self.advance)(&mut |found| self.waiting.push(found))?.unwrap_or(u64::MAX);
            self.waiting.sort_by_key(|found| found.number);
        }
        while self.lost.first().is_some_and(|chunk| chunk.end <= numbers.start) {
            self.lost = &self.lost[1..];
        }
        let is_lost = self.lost.first().is_some_and(|chunk| chunk.contains(&numbers.start));
        if is_lost {
            for id in stretch.slices().flat_map(|slice| slice.ids).map(InstructionId) {
                let fixed = fixed_costs(self.trace, self.operands, id, stretch.times());
                self.costs.unaddressed.of(id).into_iter().for_each(|costs| costs.add(&fixed));
            }
        }
        if let Some(calls) = &mut self.calls {
            calls.add(stretch, !is_lost);
        }
        Ok(())
    }

    fn stack_changed(&mut self, change: StackChange, _: u64) -> Result<()> {
        if let Some(calls) = &mut self.calls {
            calls.stack_changed(change);
        }
        Ok(())
    }
}
