//! Threads, and their turns on CPUs.

use ptrec_raw::{Event, EventKind, Pid, SpaceId, Ticks, Tid};

/// An index into a source's tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId(pub usize);

/// A thread, with the events that are in no stream.
#[derive(Default)]
pub struct Task {
    pub pid: Pid,
    pub tid: Tid,
    pub name: Vec<u8>,
    /// Its syscalls and their results, which are paired with syscall instructions, and then its end.
    pub unanchored: Vec<Event>,
    /// Events that go into the trace at their time, in order of that.
    pub timed: Vec<Event>,
    /// Whether it stays out of the trace although it had turns, as ptrec's own threads do.
    pub is_left_out: bool,
}

impl Task {
    /// Whether it belongs in the trace even without instructions.
    pub fn has_reportable_events(&self) -> bool {
        self.timed.iter().any(|event| matches!(event.kind, EventKind::Tracepoint(_) | EventKind::EventsLost))
    }
}

/// A time in which a stream's packets are one thread's, with one address space.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    /// When the turn before ended. PT may start before the kernel reports that this one began.
    pub from: Ticks,
    /// When the thread got the CPU. The turns before and after an exec share this.
    pub began: Ticks,
    /// How it left the CPU, if the kernel reported that.
    pub ended: Option<TurnEnd>,
    pub task: TaskId,
    pub space: SpaceId,
    /// Whether records were lost, so that the task only stands in for whichever threads ran.
    pub is_unknown: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct TurnEnd {
    pub time: Ticks,
    pub preempted: bool,
}
