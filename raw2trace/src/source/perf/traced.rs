//! Works out which threads perf traced.
//!
//! Where it may, perf asks for the context switches of every thread on the machine, although PT runs only in the
//! threads that it was told to follow. The others must not get turns on a CPU. A loss of packets would give each of
//! them a gap, and they would appear in the trace.

use ptrec_raw::{EventKind, TaskEvent, TaskEventKind, Ticks, Tid};
use rustc_hash::{FxHashMap, FxHashSet};

/// What perf writes in range of a thread's id for an event that is attached to a CPU.
const EVERY_THREAD: Tid = Tid(-1);

/// What a file says about the PT event's threads.
#[derive(Default)]
pub struct ThreadEvidence {
    /// The threads that the event was opened for. Old versions of perf name only the first of them.
    pub attached: FxHashSet<Tid>,
    /// Whether the file has perf's index of events, which names all of them.
    pub lists_all_attached: bool,
    /// The threads in which the kernel reported that PT started or wrote packets.
    pub seen_running: FxHashSet<Tid>,
    /// Whether new threads and processes inherit the event.
    pub is_inherited: bool,
}

/// Removes the events that would give a CPU to a thread that was not traced. `events` are in order of time.
pub fn drop_other_threads<C>(events: &mut Vec<TaskEvent<C>>, evidence: ThreadEvidence) {
    if evidence.attached.is_empty() || evidence.attached.contains(&EVERY_THREAD) {
        return;
    }
    let traced = traced_threads(events, evidence);
    let traced_processes: FxHashSet<_> =
        events.iter().filter(|event| traced.contains(&event.tid)).map(|event| event.pid).collect();
    events.retain(|event| match event.kind {
        TaskEventKind::Thread(EventKind::SwitchIn { .. } | EventKind::SwitchOut { .. }) => {
            traced.contains(&event.tid)
        }
        // Whichever thread calls exec, the record has the id of the process's first thread.
        TaskEventKind::Exec(_) => traced_processes.contains(&event.pid),
        _ => true,
    });
}

/// In doubt a thread counts as traced, so that a gap in it is never hidden.
fn traced_threads<C>(events: &[TaskEvent<C>], evidence: ThreadEvidence) -> FxHashSet<Tid> {
    let ThreadEvidence { attached: mut traced, lists_all_attached, seen_running, is_inherited } = evidence;
    traced.extend(seen_running);
    let first_loss = start_of_first_loss(events);
    let mut known = FxHashSet::default();
    for event in events {
        let is_new = known.insert(event.tid);
        let is_traced = if event.time == Ticks(0) {
            // perf itself describes the threads that it attaches to, and gives those records no time.
            !lists_all_attached
        } else if let TaskEventKind::Fork { parent_thread, .. } = event.kind {
            is_inherited && traced.contains(&parent_thread)
        } else {
            // The record of this thread's creation may be among the lost ones.
            let may_be_a_child = is_new && event.tid.0 > 0;
            is_inherited && may_be_a_child && first_loss.is_some_and(|start| event.time >= start)
        };
        if is_traced {
            traced.insert(event.tid);
        }
    }
    traced
}

/// The earliest time from which records may be missing. The kernel reports a loss when it ends, so it began after
/// that CPU's record before the report.
fn start_of_first_loss<C>(events: &[TaskEvent<C>]) -> Option<Ticks> {
    let mut latest_on_cpu = FxHashMap::default();
    let starts = events.iter().filter_map(|event| {
        let before = latest_on_cpu.insert(event.cpu, event.time).unwrap_or_default();
        matches!(event.kind, TaskEventKind::Lost).then_some(before)
    });
    starts.min()
}
