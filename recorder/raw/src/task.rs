//! What the kernel reports about threads where no supervisor follows them: on whole CPUs, and in perf's files.
//!
//! Such an event is not in a thread's own stream. It names its thread, and the converter places it by its time.

use serde::{Deserialize, Serialize};

use crate::{Address, CodeSource, EventKind, Pid, Ticks, Tid};

/// Something that happened to a thread, which the kernel calls a task. `C` describes mapped code.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskEvent<C = CodeSource> {
    /// When it happened, or 0 for what was so before recording began.
    pub time: Ticks,
    /// The CPU that reported it.
    pub cpu: u32,
    /// The thread's process.
    pub pid: Pid,
    /// The thread.
    pub tid: Tid,
    /// What happened.
    pub kind: TaskEventKind<C>,
}

/// The kinds of [`TaskEvent`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants document their fields")]
pub enum TaskEventKind<C = CodeSource> {
    /// The thread is new. A new process has a copy of its parent's code.
    Fork { parent: Pid, parent_thread: Tid },
    /// The thread began a new program with this name, and its process has no code yet.
    Exec(Vec<u8>),
    /// Its process mapped code.
    Map(Address, C),
    /// Its process is to be left out of the trace.
    LeftOut,
    /// Records from this CPU were lost.
    Lost,
    /// What a thread's own stream would say.
    Thread(EventKind),
}

impl<C> TaskEvent<C> {
    /// The same event, with its code in another form.
    pub fn with_code<D>(self, convert: impl FnOnce(Address, C) -> D) -> TaskEvent<D> {
        let Self { time, cpu, pid, tid, kind } = self;
        let kind = match kind {
            TaskEventKind::Map(address, code) => TaskEventKind::Map(address, convert(address, code)),
            TaskEventKind::Fork { parent, parent_thread } => TaskEventKind::Fork { parent, parent_thread },
            TaskEventKind::Exec(name) => TaskEventKind::Exec(name),
            TaskEventKind::LeftOut => TaskEventKind::LeftOut,
            TaskEventKind::Lost => TaskEventKind::Lost,
            TaskEventKind::Thread(event) => TaskEventKind::Thread(event),
        };
        TaskEvent { time, cpu, pid, tid, kind }
    }
}
