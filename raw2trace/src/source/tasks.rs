//! Works out threads, address spaces and who had which CPU when, from the kernel's reports.
//!
//! perf's files and ptrec's whole-machine recordings both come through here.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::ensure;
use ptrec_raw::{
    Address, Event, EventKind, MOST_THREADS, Pid, SpaceId, TaskEvent, TaskEventKind, Ticks, Tid,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Owner, Source, Stream};
use crate::memory::{Bytes, Layer, NOWHERE, SpaceDraft};

/// A fork copies its parent's mappings, so a small file could otherwise ask for any amount of memory.
const MOST_MAPPINGS: usize = 20_000_000;
/// The ids of idle threads, and of those that have lost their id in exiting. Each CPU has its own.
const IDLE: Tid = Tid(0);
const NAMELESS: Tid = Tid(-1);

/// A place in [`Source::tasks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId(pub usize);

/// A thread, with the events that are in no stream.
#[derive(Default)]
pub struct Task {
    pub pid: Pid,
    pub tid: Tid,
    pub name: Vec<u8>,
    /// Events that syscall instructions place, and the thread's end.
    pub loose: Vec<Event>,
    /// Events that only their time places, in order.
    pub timed: Vec<Event>,
    pub is_left_out: bool,
}

impl Task {
    /// Whether it belongs in the trace even without instructions.
    pub fn has_news(&self) -> bool {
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
    /// When it left the CPU, and whether against its will.
    pub ended: Option<(Ticks, bool)>,
    pub task: TaskId,
    pub space: SpaceId,
    /// Whether records were lost, so that the task only stands in for whichever threads ran.
    pub is_unknown: bool,
}

#[derive(Default)]
struct Space {
    draft: SpaceDraft,
    /// Disjoint ranges that have held code, by their start.
    used: BTreeMap<Address, Address>,
}

impl Space {
    /// Only code that replaces other code depends on time.
    fn map(&mut self, layer: Layer, (earliest, latest): (Ticks, Ticks)) {
        let (Range { mut start, mut end }, mut replaces) = (layer.range.clone(), false);
        while let Some((&other, &other_end)) = self.used.range(..end).next_back().filter(|it| *it.1 > start) {
            self.used.remove(&other);
            (start, end, replaces) = (start.min(other), end.max(other_end), true);
        }
        self.used.insert(start, end);
        if replaces && latest > Ticks(0) {
            self.draft.changes.push((earliest, latest, layer));
        } else {
            self.draft.layers.push(layer);
        }
    }

    fn copy(&self) -> Self {
        let changes = self.draft.changes.iter().map(|(_, _, layer)| layer);
        let layers = self.draft.layers.iter().chain(changes).cloned().collect();
        Self { draft: SpaceDraft { layers, changes: Vec::new() }, used: self.used.clone() }
    }
}

#[derive(Default)]
struct Builder {
    has_time: bool,
    tasks: Vec<Task>,
    by_tid: FxHashMap<(Tid, u32), TaskId>,
    /// For each task, a turn for each address space that it has had.
    lives: Vec<Vec<Turn>>,
    exited: FxHashMap<TaskId, Ticks>,
    /// The latest names of those that have changed theirs.
    renamed: FxHashMap<TaskId, Vec<u8>>,
    left_out: FxHashSet<Pid>,
    spaces: Vec<Space>,
    by_pid: FxHashMap<Pid, SpaceId>,
    mappings: usize,
    cpus: BTreeMap<u32, Vec<Turn>>,
    /// The time of each CPU's latest record.
    heard: FxHashMap<u32, Ticks>,
    /// Where an exec's event waits for the path of the program.
    unnamed: FxHashMap<Pid, (TaskId, usize)>,
}

/// Gives a source its tasks and their code, and its streams their turns. Unless `is_whole`, each thread ends in a gap.
pub fn schedule(
    source: &mut Source,
    mut events: Vec<TaskEvent<Layer>>,
    has_time: bool,
    is_whole: bool,
) -> anyhow::Result<()> {
    events.sort_by_key(|event| event.time);
    let mut builder = Builder { has_time, ..Builder::default() };
    for event in events {
        builder.add(event);
        ensure!(
            builder.mappings <= MOST_MAPPINGS,
            "its processes have more than {MOST_MAPPINGS} mappings of code in all"
        );
        ensure!(builder.tasks.len() <= MOST_THREADS, "it has more than {MOST_THREADS} threads");
    }
    for stream in &mut source.streams {
        stream.turns = match stream.owner {
            Owner::Cpu(cpu) => {
                builder.cpus.remove(&cpu).unwrap_or_else(|| vec![builder.unknown_turn(cpu, Ticks(0))])
            }
            Owner::Thread(_, tid) => {
                let known = builder.by_tid.get(&(tid, 0)).copied();
                let task = known.unwrap_or_else(|| builder.task(Pid(tid.0), tid, 0));
                stream.owner = Owner::Thread(builder.tasks[task.0].pid, tid);
                builder.lives[task.0].clone()
            }
        };
    }
    if source.streams.iter().any(|stream| matches!(stream.owner, Owner::Cpu(_))) {
        // What a thread did on a CPU that was not traced is left out, and marked so.
        for (cpu, turns) in std::mem::take(&mut builder.cpus) {
            source.streams.push(Stream {
                turns,
                ..Stream::new(Owner::Cpu(cpu), 0, || Ok(Box::new(std::iter::empty())))
            });
        }
    }
    for (id, task) in builder.tasks.iter_mut().enumerate().filter(|_| is_whole) {
        let kind = if builder.exited.contains_key(&TaskId(id)) { EventKind::Exit } else { EventKind::Detach };
        task.loose.push(Event { anchor: None, time: Ticks(u64::MAX), kind });
    }
    for (space, id) in builder.spaces.into_iter().zip(0..) {
        source.memory.add(SpaceId(id), space.draft);
    }
    (source.tasks, source.is_scheduled) = (builder.tasks, true);
    Ok(())
}

impl Builder {
    fn add(&mut self, TaskEvent { time, cpu, pid, tid, kind }: TaskEvent<Layer>) {
        let heard = self.heard.insert(cpu, time).unwrap_or_default();
        let event = |kind| Event { anchor: None, time, kind };
        match kind {
            TaskEventKind::Fork { parent, parent_thread } => self.fork(pid, tid, parent, parent_thread),
            TaskEventKind::Exec(name) => self.exec(time, cpu, pid, name),
            TaskEventKind::Map(_, layer) => {
                if let (Bytes::File { path, .. }, Some((task, place))) =
                    (&layer.bytes, self.unnamed.remove(&pid))
                {
                    self.tasks[task.0].timed[place].kind = EventKind::Exec { path: path.clone() };
                }
                let (space, latest) = (self.space(pid), if self.has_time { time } else { Ticks(u64::MAX) });
                self.spaces[space.0 as usize].map(layer, (time, latest));
                self.mappings += 1;
            }
            TaskEventKind::LeftOut => _ = self.left_out.insert(pid),
            TaskEventKind::Lost => {
                let turn = self.unknown_turn(cpu, heard);
                self.tasks[turn.task.0].timed.push(event(EventKind::EventsLost));
                self.cpus.entry(cpu).or_default().push(turn);
            }
            TaskEventKind::Thread(kind) => {
                let id = self.task(pid, tid, cpu);
                let task = &mut self.tasks[id.0];
                match kind {
                    EventKind::SwitchIn { .. } => self.switch_in(time, cpu, id),
                    EventKind::SwitchOut { preempted } => {
                        self.running(cpu, id).ended = Some((time, preempted))
                    }
                    EventKind::Exit => _ = self.exited.insert(id, time),
                    EventKind::Name(name) if time == Ticks(0) => task.name = name,
                    EventKind::Name(ref name) => {
                        self.renamed.insert(id, name.clone());
                        task.timed.push(event(kind));
                    }
                    EventKind::Syscall { .. } | EventKind::SyscallResult(_) => task.loose.push(event(kind)),
                    _ => task.timed.push(event(kind)),
                }
            }
        }
    }

    fn task(&mut self, pid: Pid, tid: Tid, cpu: u32) -> TaskId {
        let key = (tid, if [IDLE, NAMELESS].contains(&tid) { cpu } else { 0 });
        if let Some(id) = self.by_tid.get(&key) {
            return *id;
        }
        let name = match tid {
            IDLE => format!("swapper/{cpu}").into_bytes(),
            NAMELESS => b"[unknown]".to_vec(),
            _ => Vec::new(),
        };
        let (task, space) = (TaskId(self.tasks.len()), self.space(pid));
        self.tasks.push(Task {
            pid,
            tid,
            name,
            is_left_out: self.left_out.contains(&pid),
            ..Task::default()
        });
        self.lives.push(vec![Turn {
            from: Ticks(0),
            began: Ticks(0),
            ended: None,
            task,
            space,
            is_unknown: false,
        }]);
        self.by_tid.insert(key, task);
        task
    }

    fn space(&mut self, pid: Pid) -> SpaceId {
        self.by_pid.get(&pid).copied().unwrap_or_else(|| self.new_space(pid, Space::default()))
    }

    fn new_space(&mut self, pid: Pid, space: Space) -> SpaceId {
        let id = SpaceId(self.spaces.len() as u32);
        self.mappings += space.draft.layers.len();
        self.spaces.push(space);
        self.by_pid.insert(pid, id);
        id
    }

    fn fork(&mut self, pid: Pid, tid: Tid, parent: Pid, parent_thread: Tid) {
        let parent_task = self.by_tid.get(&(parent_thread, 0));
        let name = parent_task.map(|id| self.renamed.get(id).unwrap_or(&self.tasks[id.0].name).clone());
        if pid != parent && pid.0 == tid.0 {
            let copy = self.by_pid.get(&parent).map(|space| self.spaces[space.0 as usize].copy());
            self.new_space(pid, copy.unwrap_or_default());
        }
        self.by_tid.remove(&(tid, 0));
        let task = self.task(pid, tid, 0);
        self.tasks[task.0].name = name.unwrap_or_default();
    }

    fn exec(&mut self, time: Ticks, cpu: u32, pid: Pid, name: Vec<u8>) {
        let mut task = self.task(pid, Tid(pid.0), cpu);
        // A thread that is not the leader takes the leader's id.
        let current = self.cpus.get(&cpu).and_then(|turns| turns.last()).filter(|turn| turn.ended.is_none());
        if let Some(turn) = current.filter(|turn| self.tasks[turn.task.0].pid == pid) {
            task = turn.task;
            self.by_tid.insert((Tid(pid.0), 0), task);
        }
        if !self.has_time {
            self.tasks[task.0].name = name;
            return;
        }
        let (before, space) = (*self.running(cpu, task), self.new_space(pid, Space::default()));
        let first = self.lives[task.0][0];
        self.lives[task.0].push(Turn { from: time, space, ..first });
        if before.task == task && before.ended.is_none() {
            self.cpus.entry(cpu).or_default().push(Turn { from: time, space, ..before });
        }
        self.renamed.insert(task, name.clone());
        let timed = &mut self.tasks[task.0].timed;
        self.unnamed.insert(pid, (task, timed.len()));
        let kinds = [EventKind::Exec { path: name.clone() }, EventKind::Name(name)];
        timed.extend(kinds.map(|kind| Event { anchor: None, time, kind }));
    }

    fn turn(&mut self, task: TaskId, from: Ticks, began: Ticks) -> Turn {
        Turn { from, began, ended: None, task, space: self.space(self.tasks[task.0].pid), is_unknown: false }
    }

    fn unknown_turn(&mut self, cpu: u32, from: Ticks) -> Turn {
        let task = self.task(Pid(NAMELESS.0), NAMELESS, cpu);
        Turn { space: NOWHERE, is_unknown: true, ..self.turn(task, from, from) }
    }

    /// A CPU's latest turn. If it has none, this task has had it from the start.
    fn running(&mut self, cpu: u32, task: TaskId) -> &mut Turn {
        let first = self.turn(task, Ticks(0), Ticks(0));
        let turns = self.cpus.entry(cpu).or_insert_with(|| vec![first]);
        turns.last_mut().expect("a CPU's list is never empty")
    }

    fn switch_in(&mut self, time: Ticks, cpu: u32, task: TaskId) {
        let from = match self.cpus.get(&cpu).and_then(|turns| turns.last()) {
            None => Ticks(0),
            Some(Turn { ended: Some((ended, _)), .. }) => *ended,
            Some(turn) if turn.task == task => return,
            // A thread that exits loses its own events first, so nothing reports that it left.
            Some(turn) => turn.from.max(self.exited.get(&turn.task).copied().unwrap_or(time)),
        };
        let turn = self.turn(task, from, time);
        self.cpus.entry(cpu).or_default().push(turn);
    }
}
