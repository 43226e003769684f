//! Searches the selected instructions for a pattern.
//!
//! A match follows one thread's own flow, through its calls and syscalls. An interrupt, a fault or a guest can come
//! between any two instructions, and must neither break a match nor use up its slack. So each gets a `SearchLevel` of
//! its own, with a search of its own, and the level below counts positions as if it had not run.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use ptrec_trace::{
    Chunk, ChunkInfo, InstructionId, Items, KernelSegment, MachineId, Marker, MarkerKind, Trace,
};
use rustc_hash::FxHashMap;

use super::effect::{Matcher, PartialMatch};
use super::memo::{Memo, Start, apply};
use super::pattern::Sequence;
use super::plan::ChunkPlan;
use super::sites::{MatchSite, Sites};
use super::steps::{StepTables, ids_of};
use crate::{Analyzer, Counts, Needs, Selection, Stretch, ThreadContext, walk};

/// The effect of a longer run is not remembered, since it may list as many matches as the run has instructions.
const LONGEST_REMEMBERED: u64 = 1 << 18;

/// The sites with the most matches come first.
pub(super) fn search(selection: &Selection, counts: &Counts, sequence: Sequence) -> Result<Vec<MatchSite>> {
    let trace = selection.trace();
    let tables = StepTables::new(trace, counts, sequence);
    let steps_that_ran = tables.of_block.iter().fold(0, |all, steps| all | steps);
    if steps_that_ran != tables.sequence.all_steps() {
        return Ok(Vec::new());
    }
    // Unless the stack decides, the tables have left out the code that is not selected, and the walk need not.
    let of_all_code = (!selection.filter.code.callees).then(|| selection.filter.of_all_code());
    let filter = of_all_code.as_ref().unwrap_or(&selection.filter);
    let begin = |thread| {
        Ok(ThreadSearch {
            tables: &tables,
            plan: ChunkPlan::new(filter, thread, &tables),
            levels: vec![SearchLevel::new(&tables, 0)],
            paused: FxHashMap::default(),
            machine: None,
            matcher: Matcher::default(),
            memo: Memo::default(),
            sites: Sites::default(),
        })
    };
    let mut sites = BTreeMap::<_, MatchSite>::new();
    walk::in_parallel(filter, Needs::Threads, begin, |thread| {
        for site in thread.finish(trace) {
            // Blocks that overlap may each have their own id for an instruction that they share.
            let instruction = trace.instruction(site.instruction);
            let key = (site.machine, site.pid, instruction.address, instruction.module);
            sites.entry(key).and_modify(|known| known.count += site.count).or_insert(site);
        }
        Ok(())
    })?;
    let mut sites: Vec<MatchSite> = sites.into_values().collect();
    sites.sort_by_key(|site| std::cmp::Reverse(site.count));
    Ok(sites)
}

/// The search in a thread's own code, or in one interrupt, fault or VM exit.
struct SearchLevel {
    /// For each step but the last, the latest partial match that ends in it.
    partials: Vec<PartialMatch>,
    /// The instructions so far of the levels above it, which a match steps over.
    stepped_over: u64,
    /// The number of its first instruction.
    start: u64,
}

impl SearchLevel {
    fn new(tables: &StepTables, start: u64) -> Self {
        Self { partials: vec![PartialMatch::default(); tables.sequence.len() - 1], stepped_over: 0, start }
    }
}

/// The search on a machine that is not running.
struct PausedSearch {
    levels: Vec<SearchLevel>,
    stopped_at: u64,
}

struct ThreadSearch<'a> {
    tables: &'a StepTables,
    plan: ChunkPlan,
    /// Innermost last.
    levels: Vec<SearchLevel>,
    paused: FxHashMap<MachineId, PausedSearch>,
    /// Unknown at first, since the walk may begin in any.
    machine: Option<MachineId>,
    matcher: Matcher,
    memo: Memo,
    sites: Sites,
}

impl ThreadSearch<'_> {
    fn finish(mut self, trace: &Trace) -> Vec<MatchSite> {
        self.memo.restart(0, &mut self.sites);
        for (block, count) in self.plan.counted {
            for index in ids_of(trace, block).filter(|index| self.tables.of_instruction[*index] != 0) {
                let site = self.sites.id(InstructionId(index as u32));
                self.sites.add_more(site, count);
            }
        }
        self.sites.into_matched()
    }

    /// Searches instructions one by one, and remembers their effect in the tree `root`.
    #[inline(never)]
    fn search_anew(
        &mut self,
        root: Option<usize>,
        slices: impl Iterator<Item = Range<u32>>,
        numbers: Range<u64>,
        context: &ThreadContext,
    ) {
        let Self { tables, levels, matcher, memo, sites, .. } = self;
        let Some(level) = levels.last_mut() else { return };
        let start = Start { number: numbers.start, position: numbers.start - level.stepped_over, context };
        let length = (numbers.end - numbers.start) as u32;
        let effect = matcher.effect_of(tables, slices, length, &level.partials, start.position, sites);
        apply(effect, &start, &mut level.partials, sites);
        if let Some(root) = root {
            memo.remember(root, effect, sites);
        }
        self.machine = Some(context.machine);
    }

    /// Searches one turn of a stretch.
    #[inline(always)]
    fn search_turn(&mut self, stretch: &Stretch, numbers: Range<u64>, context: &ThreadContext) {
        let slices = || stretch.slices().map(|slice| slice.ids);
        let mut number = numbers.start;
        let Some(root) = stretch.part().filter(|_| numbers.end - number <= LONGEST_REMEMBERED) else {
            for ids in slices() {
                let end = number + ids.len() as u64;
                self.search_anew(None, std::iter::once(ids), number..end, context);
                number = end;
            }
            return;
        };
        let Some(level) = self.levels.last_mut() else { return };
        let start = Start { number, position: number - level.stepped_over, context };
        if !self.memo.repeat(root, &start, &mut level.partials, &mut self.sites) {
            self.search_anew(Some(root), slices(), numbers, context);
        }
    }

    /// Searches a cycle of direct jumps. It may turn billions of times, and mostly has no instruction of the pattern.
    #[cold]
    fn search_cycle(&mut self, stretch: &Stretch, context: &ThreadContext) {
        if stretch.steps().iter().any(|step| self.tables.of_block[step.block.index()] != 0) {
            let length = stretch.instruction_count() / stretch.times();
            for number in stretch.numbers().step_by(length as usize) {
                self.search_turn(stretch, number..number + length, context);
            }
        }
    }

    fn leave_level(&mut self, position: u64) {
        if let [.., outer, inner] = &mut self.levels[..] {
            outer.stepped_over += position - inner.start;
            self.levels.pop();
        } else {
            // The walk began inside the segment, so what has matched so far was the segment's.
            reset(&mut self.levels);
        }
    }

    fn switch_machine(&mut self, machine: MachineId, position: u64) {
        let fresh =
            || PausedSearch { levels: vec![SearchLevel::new(self.tables, position)], stopped_at: position };
        let mut resumed = self.paused.remove(&machine).unwrap_or_else(fresh);
        if let Some(innermost) = resumed.levels.last_mut() {
            innermost.stepped_over += position - resumed.stopped_at;
        }
        let levels = std::mem::replace(&mut self.levels, resumed.levels);
        if let Some(former) = self.machine.replace(machine) {
            self.paused.insert(former, PausedSearch { levels, stopped_at: position });
        }
    }
}

fn reset(levels: &mut [SearchLevel]) {
    for level in levels {
        level.partials.fill(PartialMatch::default());
    }
}

/// Whether a segment comes between a thread's instructions without being asked for by them.
fn interrupts(segment: KernelSegment) -> bool {
    !matches!(segment, KernelSegment::Syscall(_) | KernelSegment::Unknown)
}

impl Analyzer for ThreadSearch<'_> {
    fn skips_chunk(&self, chunk: &ChunkInfo) -> bool {
        !self.plan.reads(chunk)
    }

    fn begin_chunk(&mut self, _: &Chunk, parts: usize) {
        self.memo.restart(parts, &mut self.sites);
    }

    #[inline]
    fn instructions(&mut self, stretch: &Stretch, context: &ThreadContext) -> Result<()> {
        if stretch.times() == 1 {
            self.search_turn(stretch, stretch.numbers(), context);
        } else {
            self.search_cycle(stretch, context);
        }
        Ok(())
    }

    #[inline(never)]
    fn take_passes(&mut self, items: &mut Items, end: u64, context: &ThreadContext) {
        let Self { levels, memo, sites, .. } = self;
        let Some(SearchLevel { partials, stepped_over, .. }) = levels.last_mut() else { return };
        let (partials, stepped_over) = (&mut partials[..], *stepped_over);
        items.take_plain_passes(end, |run, number| {
            memo.repeat(
                run.index(),
                &Start { number, position: number - stepped_over, context },
                partials,
                sites,
            )
        });
    }

    fn marker(&mut self, marker: &Marker, context: &ThreadContext) -> Result<()> {
        // Markers shape the levels whether or not they are selected.
        if !context.is_crossing() {
            self.unselected_marker(marker);
        }
        Ok(())
    }

    fn unselected_marker(&mut self, marker: &Marker) {
        match marker.kind {
            MarkerKind::SegmentStart(segment) if interrupts(segment) => {
                self.levels.push(SearchLevel::new(self.tables, marker.position));
            }
            MarkerKind::SegmentEnd(segment) if interrupts(segment) => self.leave_level(marker.position),
            MarkerKind::Machine(machine) if Some(machine) != self.machine => {
                self.switch_machine(machine, marker.position);
            }
            MarkerKind::GuestSwitch => reset(&mut self.levels),
            MarkerKind::Gap(ref gap) if gap.lacks_only_addresses() => {}
            MarkerKind::Gap(_) | MarkerKind::Filtered | MarkerKind::Exec { .. } => {
                reset(&mut self.levels);
                for paused in self.paused.values_mut() {
                    reset(&mut paused.levels);
                }
            }
            _ => {}
        }
    }
}
