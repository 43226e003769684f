//! Which of a thread's chunks a search must read, by the stored counts of their groups.
//!
//! To leave out instructions that are part of no match changes no result. A match has an instruction for each step,
//! and is no longer than its steps and their slack. So a chunk is read only if each step ran within that distance.
//!
//! A pattern of one step matches as often as its instructions ran, which the counts say. A group must then be read only
//! to find the first match in a block that has not run before.

use std::ops::Range;

use ptrec_trace::{BlockId, ChunkInfo, Group, Thread, Trace};
use rustc_hash::FxHashMap;

use super::pattern::{StepSet, steps_in};
use super::steps::StepTables;
use crate::filter::TraceFilter;

pub(super) struct ChunkPlan {
    /// For each step, the instructions of the groups in which it ran, in order.
    groups_with_step: Vec<Vec<Range<u64>>>,
    /// The instructions of the groups that may be read, in order.
    useful_groups: Vec<Range<u64>>,
    /// No match has more instructions from its first to its last.
    longest_match: u64,
    /// How often blocks ran in groups that need not be read, since their counts give the matches.
    pub counted: FxHashMap<BlockId, u64>,
}

impl ChunkPlan {
    pub fn new(filter: &TraceFilter, thread: &Thread, tables: &StepTables) -> Self {
        let (trace, sequence, window) = (filter.trace, &tables.sequence, filter.windows.of(thread.id));
        let has_kernel_code = trace.chunks_of(thread.id).iter().any(|chunk| chunk.kernel_instructions > 0);
        // A match steps over interrupts and other machines, however long they run.
        let is_interrupted = has_kernel_code || !trace.info().guests.is_empty();
        let mut plan = Self {
            groups_with_step: vec![Vec::new(); sequence.len()],
            useful_groups: Vec::new(),
            longest_match: if is_interrupted { u64::MAX } else { sequence.longest_match() },
            counted: FxHashMap::default(),
        };
        let can_count = sequence.len() == 1 && filter.accepts_whole_window(thread.id);
        for (group, numbers) in groups_of(trace, thread).filter(|(_, numbers)| overlap(numbers, &window)) {
            let Ok(mut counts) = trace.counts(group) else {
                // If the counts are damaged, any block may have run in the group.
                plan.add(numbers, sequence.all_steps());
                continue;
            };
            counts.retain(|count| count.executed > 0 && tables.of_block[count.block.index()] != 0);
            if can_count && window.start <= numbers.start && numbers.end <= window.end {
                let is_counted = counts.iter().all(|count| plan.counted.contains_key(&count.block));
                for count in &counts {
                    *plan.counted.entry(count.block).or_default() +=
                        if is_counted { count.executed } else { 0 };
                }
                if is_counted {
                    continue;
                }
            }
            plan.add(numbers, counts.iter().fold(0, |all, count| all | tables.of_block[count.block.index()]));
        }
        plan
    }

    fn add(&mut self, numbers: Range<u64>, steps: StepSet) {
        for step in steps_in(steps) {
            self.groups_with_step[step].push(numbers.clone());
        }
        if steps != 0 {
            self.useful_groups.push(numbers);
        }
    }

    pub fn reads(&self, chunk: &ChunkInfo) -> bool {
        let own = chunk.range();
        let near = own.start.saturating_sub(self.longest_match)..own.end.saturating_add(self.longest_match);
        any_overlaps(&self.useful_groups, &own)
            && self.groups_with_step.iter().all(|groups| any_overlaps(groups, &near))
    }
}

/// A thread's groups, each with the numbers of its instructions.
fn groups_of<'t>(trace: &'t Trace, thread: &Thread) -> impl Iterator<Item = (&'t Group, Range<u64>)> {
    let groups = &trace.groups()[trace.groups().partition_point(|group| group.thread < thread.id)..];
    groups.iter().take_while(|group| group.thread == thread.id).filter_map(|group| {
        let chunks = &trace.chunks()[group.chunks.clone()];
        Some((group, chunks.first()?.range().start..chunks.last()?.range().end))
    })
}

fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start < other.end && other.start < one.end
}

/// The ranges must be in order, and apart.
fn any_overlaps(ranges: &[Range<u64>], numbers: &Range<u64>) -> bool {
    let first_not_before = ranges.get(ranges.partition_point(|range| range.end <= numbers.start));
    first_not_before.is_some_and(|range| overlap(range, numbers))
}
