//! What the kernel reports about tasks, where no supervisor follows them.

use serde::{Deserialize, Serialize};

use crate::perf::{Body, Stamp};
use crate::{Address, CodeSource, EventKind, Pid, Ticks, Tid};

/// Something that happened to a thread. `C` stands for code.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct TaskEvent<C = CodeSource> {
    /// 0 for what was so before recording began.
    pub time: Ticks,
    pub cpu: u32,
    pub pid: Pid,
    pub tid: Tid,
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
    /// The event that a perf record stands for, if it is about a thread's life.
    pub fn of_record(time: Ticks, stamp: Stamp, body: &Body) -> Option<Self> {
        let (thread, own) = (TaskEventKind::Thread, (stamp.pid, stamp.tid));
        let ((pid, tid), kind) = match *body {
            Body::Lost => (own, TaskEventKind::Lost),
            Body::Comm { pid, tid, name, is_exec: true } => ((pid, tid), TaskEventKind::Exec(name.to_vec())),
            Body::Comm { pid, tid, name, .. } => ((pid, tid), thread(EventKind::Name(name.to_vec()))),
            Body::Fork { pid, tid, parent, parent_thread } => {
                ((pid, tid), TaskEventKind::Fork { parent, parent_thread })
            }
            Body::Exit { pid, tid } => ((pid, tid), thread(EventKind::Exit)),
            Body::ItraceStart { pid, tid } => ((pid, tid), thread(EventKind::SwitchIn { cpu: stamp.cpu })),
            Body::SwitchIn => (own, thread(EventKind::SwitchIn { cpu: stamp.cpu })),
            Body::SwitchOut { preempted } => (own, thread(EventKind::SwitchOut { preempted })),
            _ => return None,
        };
        Some(Self { time, cpu: stamp.cpu, pid, tid, kind })
    }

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
