//! Pairs the threads of two runs, and reads what their markers say about memory.
//!
//! Ids differ from run to run, and the order in which threads begin is a race. What repeats is who started whom. So the
//! Nth thread or process that a thread starts goes with the Nth that its partner starts. Threads whose start is not in
//! the trace are paired in the order in which they began.

use std::collections::VecDeque;

use anyhow::Result;
use ptrec_trace::{MarkerKind, Thread, ThreadId, Tid, Trace};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::linux::{call_name, is_error};

/// The syscalls that show where memory lies.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum MappingKind {
    Heap,
    Mapped,
    /// `malloc` cuts an aligned arena out of a larger mapping, and only `mprotect` shows where.
    Protected,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Mapping {
    pub kind: MappingKind,
    pub start: u64,
    /// 0 for the heap, whose end moves.
    pub length: u64,
}

#[derive(Default)]
pub struct History {
    children: Vec<ThreadId>,
    /// The first instruction of each program that the thread went on to run.
    pub execs: Vec<u64>,
    /// In order, each once.
    pub mappings: Vec<Mapping>,
}

/// By thread.
pub fn histories(trace: &Trace) -> Result<Vec<History>> {
    let mut unclaimed = FxHashMap::<Tid, VecDeque<ThreadId>>::default();
    for thread in trace.threads() {
        unclaimed.entry(thread.tid).or_default().push_back(thread.id);
    }
    trace.threads().iter().map(|thread| history(trace, thread, &mut unclaimed)).collect()
}

fn history(
    trace: &Trace,
    thread: &Thread,
    unclaimed: &mut FxHashMap<Tid, VecDeque<ThreadId>>,
) -> Result<History> {
    let (mut history, mut known) = (History::default(), FxHashSet::default());
    let (mut arguments, mut has_heap) = (None, false);
    for chunk in trace.chunks_of(thread.id) {
        for marker in trace.markers(chunk)? {
            let (call, result) = match marker.kind {
                MarkerKind::Syscall { arguments: given, .. } => {
                    arguments = given;
                    continue;
                }
                MarkerKind::Exec { .. } => {
                    history.execs.extend(Some(marker.position).filter(|position| *position > 0));
                    has_heap = false;
                    continue;
                }
                MarkerKind::SyscallResult { call, value } if !is_error(value) => (call, value),
                _ => continue,
            };
            let returned = result.cast_unsigned();
            let (kind, start, length) = match (&*call_name(call), arguments) {
                ("clone" | "clone3" | "fork" | "vfork", _) => {
                    // A tid may be used again, by a later thread.
                    let same_tid = unclaimed.entry(Tid(result as i32)).or_default();
                    let later = same_tid.iter().position(|child| *child > thread.id);
                    history.children.extend(later.and_then(|index| same_tid.remove(index)));
                    continue;
                }
                ("brk", _) if !std::mem::replace(&mut has_heap, true) => (MappingKind::Heap, returned, 0),
                ("mmap", Some([_, length, ..])) | ("mremap", Some([_, _, length, ..])) => {
                    (MappingKind::Mapped, returned, length)
                }
                ("shmat", _) => (MappingKind::Mapped, returned, 0),
                ("mprotect", Some([start, length, ..])) => (MappingKind::Protected, start, length),
                _ => continue,
            };
            let mapping = Mapping { kind, start, length };
            history.mappings.extend(known.insert(mapping).then_some(mapping));
        }
    }
    Ok(history)
}

/// Each thread with its partner, if it has one, in the order in which those of the first run began.
pub fn pairs(histories: &[Vec<History>; 2]) -> Vec<[Option<ThreadId>; 2]> {
    let without_parent = |histories: &Vec<History>| {
        let children: FxHashSet<ThreadId> =
            histories.iter().flat_map(|it| it.children.iter().copied()).collect();
        (0..histories.len() as u32).map(ThreadId).filter(|id| !children.contains(id)).collect::<Vec<_>>()
    };
    let side_by_side = |lists: [&[ThreadId]; 2]| {
        let pair = |index| lists.map(|list| list.get(index).copied());
        (0..lists[0].len().max(lists[1].len())).map(pair).collect::<Vec<_>>()
    };
    let roots = histories.each_ref().map(without_parent);
    let mut pairs = side_by_side([&roots[0], &roots[1]]);
    let mut done = 0;
    while let Some(&pair) = pairs.get(done) {
        let children = |side: usize| pair[side].map_or(&[][..], |id| &histories[side][id.index()].children);
        pairs.extend(side_by_side([children(0), children(1)]));
        done += 1;
    }
    pairs.sort_by_key(|[first, second]| (first.is_none(), *first, *second));
    pairs
}
