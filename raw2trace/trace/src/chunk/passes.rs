//! Turns a chunk's selectors into its passes. [`stored::runs`](crate::stored::runs) explains the encoding.
//!
//! Each pass says which list the next selector chooses from, so the time of a pass is that of a chain of dependent
//! loads. To make that one load, all lists lie in one table, and each entry has the start of the list that comes next.
//!
//! A list that is full moves to the table's end, and entries that lead to it are out of date until they are next used.
//! Each entry therefore names the start of its own list. A selector that follows an old start, or that points past the
//! end of its list, finds an entry that names another, and takes the slow path.

use super::Run;
use crate::RunId;
use crate::stored::runs::{Edge, WIDE_SELECTOR};

#[derive(Clone, Copy)]
struct Entry {
    /// Where its own list starts.
    list: u32,
    /// Where the list of its run's last edge started, when that was last looked up.
    next_list: u32,
    run: RunId,
}

impl Entry {
    const UNUSED: Self = Self { list: u32::MAX, next_list: 0, run: RunId(0) };
}

/// The runs that have followed an edge. It has room for the next power of two, or for none while it is empty.
#[derive(Clone, Copy, Default)]
struct List {
    start: u32,
    length: u32,
}

struct Successors<'a> {
    /// The first entry stays unused, and is the start of all empty lists.
    entries: Vec<Entry>,
    /// By edge.
    lists: Vec<List>,
    first_edge: Edge,
    last_edges: &'a [Edge],
    additions: &'a [u32],
    first_unused: u32,
}

impl Successors<'_> {
    /// The index of the entry that a choice means after the entry at `previous`, which is 0 before the first pass.
    #[cold]
    fn look_up(&mut self, previous: usize, choice: usize) -> Option<usize> {
        let run = self.entries[previous].run;
        let edge = if previous == 0 { self.first_edge } else { self.last_edges[run.index()] };
        if choice == self.lists[edge.index()].length as usize {
            self.extend(edge)?;
        }
        let List { start, length } = self.lists[edge.index()];
        self.entries[previous].next_list = start;
        (choice < length as usize).then_some(start as usize + choice)
    }

    fn extend(&mut self, edge: Edge) -> Option<()> {
        let addition = *self.additions.split_off_first()?;
        let run = RunId(addition.checked_sub(1).unwrap_or(self.first_unused));
        self.first_unused += u32::from(addition == 0);
        let next_list = self.lists[self.last_edges.get(run.index())?.index()].start;
        let list = &mut self.lists[edge.index()];
        let length = list.length as usize;
        if length == 0 || length.is_power_of_two() {
            let (old, new) = (list.start as usize, self.entries.len());
            list.start = new.try_into().ok()?;
            self.entries.resize(new + (2 * length).max(1), Entry::UNUSED);
            for index in 0..length {
                self.entries[new + index] = Entry { list: list.start, ..self.entries[old + index] };
                self.entries[old + index].list = Entry::UNUSED.list;
            }
        }
        self.entries[list.start as usize + length] = Entry { list: list.start, next_list, run };
        list.length += 1;
        Some(())
    }
}

/// The run of each pass, and the sum of their instructions. `last_edges` has the last edge of each run.
pub(super) fn decode_passes(
    selectors: &[u8],
    additions: &[u32],
    runs: &[Run],
    last_edges: &[Edge],
    block_count: usize,
) -> Option<(Vec<RunId>, u64)> {
    let first_edge = Edge::before_first(block_count);
    let lists = vec![List::default(); first_edge.index() + 1];
    let mut successors = Successors {
        entries: vec![Entry::UNUSED],
        lists,
        first_edge,
        last_edges,
        additions,
        first_unused: 0,
    };
    let mut passes = vec![RunId(0); selectors.len()];
    let (mut count, mut instructions) = (0, 0u64);
    let (mut previous, mut list) = (0, 0);
    // The sum of the wide selectors just before this one.
    let mut carried = 0;
    let mut entries = &successors.entries[..];
    for &selector in selectors {
        let choice = carried + usize::from(selector);
        if selector == WIDE_SELECTOR {
            carried = choice;
            continue;
        }
        carried = 0;
        let mut index = list as usize + choice;
        if entries.get(index).is_none_or(|entry| entry.list != list) {
            index = successors.look_up(previous, choice)?;
            entries = &successors.entries;
        }
        let Entry { next_list, run, .. } = entries[index];
        (previous, list) = (index, next_list);
        passes[count] = run;
        count += 1;
        instructions = instructions.checked_add(runs[run.index()].instructions)?;
    }
    passes.truncate(count);
    Some((passes, instructions))
}
