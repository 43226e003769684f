//! Searches the selected instructions for a pattern.
//!
//! A match follows one thread's own flow, through its calls and syscalls. An interrupt, a fault or a guest can come
//! between any two instructions, and must neither break a match nor use up its slack. So each gets a `SearchLevel` of
//! its own, with a search of its own, and the level below counts positions as if it had not run.
//!
//! Which steps an instruction can stand for is worked out once. Blocks and groups of chunks with none are skipped.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use ptrec_trace::{
    BlockCount, BlockId, InstructionId, KernelSegment, MachineId, Marker, MarkerKind, Pid, ThreadId, Trace,
};
use rustc_hash::FxHashMap;

use super::pattern::{Matcher, Sequence, StepSet};
use crate::{Analyzer, Counts, Needs, Selection, Stretch, ThreadContext, opcode};

/// The matches that begin at one instruction of one process.
pub(super) struct MatchSite {
    pub machine: MachineId,
    pub pid: Pid,
    pub instruction: InstructionId,
    pub count: u64,
    /// The first match's thread, the name that it had, and the match's instructions.
    pub thread: ThreadId,
    pub comm: String,
    pub numbers: Range<u64>,
}

/// The sites with the most matches come first.
pub(super) fn search(selection: &Selection, counts: &Counts, sequence: Sequence) -> Result<Vec<MatchSite>> {
    let trace = selection.trace();
    let tables = StepTables::new(trace, counts, sequence);
    let steps_that_ran = tables.of_block.iter().fold(0, |all, steps| all | steps);
    if steps_that_ran != tables.sequence.all_steps() {
        return Ok(Vec::new());
    }
    let begin = |_| {
        Ok(ThreadSearch {
            tables: &tables,
            levels: vec![tables.level(0)],
            paused: FxHashMap::default(),
            machine: None,
            sites: FxHashMap::default(),
        })
    };
    let mut sites = BTreeMap::<_, MatchSite>::new();
    selection.analyze(Needs::Threads, begin, |thread| {
        for site in thread.sites.into_values() {
            // Blocks that overlap each have their own id for an instruction that they share.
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

/// Which steps each instruction that ran, and any of each block's, can stand for.
struct StepTables {
    sequence: Sequence,
    of_instruction: Vec<StepSet>,
    of_block: Vec<StepSet>,
}

impl StepTables {
    fn new(trace: &Trace, counts: &Counts, sequence: Sequence) -> Self {
        let mut of_opcode = FxHashMap::default();
        let steps_of =
            |encoding| *of_opcode.entry(opcode(encoding)).or_insert_with_key(|name| sequence.steps_of(name));
        let of_encoding: Vec<StepSet> = trace.encodings().iter().map(steps_of).collect();
        let mut of_instruction = vec![0; trace.instructions().len()];
        for (id, _) in counts.executed() {
            of_instruction[id.index()] = of_encoding[trace.instruction(id).encoding.index()];
        }
        let in_block =
            |block| &of_instruction[trace.block_start(block).index()..][..trace.block(block).len()];
        let of_block = (0..trace.block_count() as u32)
            .map(|block| in_block(BlockId(block)).iter().fold(0, |all, steps| all | steps))
            .collect();
        Self { sequence, of_instruction, of_block }
    }

    fn level(&self, start: u64) -> SearchLevel {
        SearchLevel { matcher: Matcher::new(&self.sequence), stepped_over: 0, start }
    }
}

/// The search in a thread's own code, or in one interrupt, fault or VM exit.
struct SearchLevel {
    /// It keeps the id and the number of a match's first instruction.
    matcher: Matcher<(InstructionId, u64)>,
    /// The instructions so far of the levels above it, which a match steps over.
    stepped_over: u64,
    /// The number of its first instruction.
    start: u64,
}

/// The search on a machine that is not running.
struct PausedSearch {
    levels: Vec<SearchLevel>,
    stopped_at: u64,
}

struct ThreadSearch<'a> {
    tables: &'a StepTables,
    /// Innermost last.
    levels: Vec<SearchLevel>,
    paused: FxHashMap<MachineId, PausedSearch>,
    /// Unknown at first, since the walk may begin in any.
    machine: Option<MachineId>,
    sites: FxHashMap<(MachineId, Pid, InstructionId), MatchSite>,
}

impl ThreadSearch<'_> {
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
        let fresh = || PausedSearch { levels: vec![self.tables.level(position)], stopped_at: position };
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
        level.matcher.reset();
    }
}

/// Whether a segment comes between a thread's instructions without being asked for by them.
fn interrupts(segment: KernelSegment) -> bool {
    !matches!(segment, KernelSegment::Syscall(_) | KernelSegment::Unknown)
}

impl Analyzer for ThreadSearch<'_> {
    #[inline]
    fn instructions(&mut self, stretch: &Stretch, context: &ThreadContext) -> Result<()> {
        let tables = self.tables;
        let is_relevant = stretch.steps().iter().any(|step| tables.of_block[step.block.index()] != 0);
        let Some(level) = self.levels.last_mut().filter(|_| is_relevant) else { return Ok(()) };
        self.machine = Some(context.machine);
        let ids = (0..stretch.times()).flat_map(|_| stretch.slices()).flat_map(|slice| slice.ids);
        let mut numbers = stretch.numbers();
        // `for_each` compiles to plain nested loops, and a `for` over `flat_map` does not.
        ids.for_each(|id| {
            let steps = tables.of_instruction[id as usize];
            let number = numbers.next().unwrap_or_default();
            let position = number - level.stepped_over;
            let found = level.matcher.advance(&tables.sequence, steps, position, (InstructionId(id), number));
            if let Some((instruction, start)) = found {
                let first = || MatchSite {
                    machine: context.machine,
                    pid: context.thread.pid,
                    instruction,
                    count: 0,
                    thread: context.thread.id,
                    comm: context.name.clone(),
                    numbers: start..number + 1,
                };
                self.sites
                    .entry((context.machine, context.thread.pid, instruction))
                    .or_insert_with(first)
                    .count += 1;
            }
        });
        Ok(())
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
                self.levels.push(self.tables.level(marker.position));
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

    fn wants_chunk(&self, mut counts_of_group: impl Iterator<Item = BlockCount>) -> bool {
        counts_of_group.any(|count| self.tables.of_block[count.block.index()] != 0)
    }
}
