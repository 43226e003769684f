//! Works out threads, address spaces and who had which CPU when, from the kernel's reports.
//!
//! A source without a supervisor, which is perf's file or ptrec's recording of a whole machine, has only perf's
//! side-band records: `PERF_RECORD_FORK`, `COMM`, `MMAP2`, `SWITCH`, `EXIT` and `LOST`. They are replayed here in order
//! of time. A fork copies its parent's address space, an exec begins an empty one, and each switch begins a [`Turn`].
//!
//! Where records were lost, any thread may have run. That time becomes a turn of a stand-in thread without code, so
//! that its packets become a gap and are never charged to the wrong thread.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::ensure;
use ptrec_raw::{
    Address, Event, EventKind, MOST_THREADS, Pid, SpaceId, TaskEvent, TaskEventKind, Ticks, Tid,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::packet_source::PacketSource;
use super::stream::{PacketStream, StreamOwner};
use super::task::{Task, TaskId, Turn, TurnEnd};
use crate::memory::{EMPTY_SPACE, Layer, LayerBytes, SpaceDraft, TimedLayer};

/// A fork copies its parent's mappings, so a small file could otherwise ask for any amount of memory.
const MOST_MAPPINGS: usize = 20_000_000;
/// The ids of idle threads, and of those that have lost their id in exiting. Each CPU has its own.
const IDLE: Tid = Tid(0);
const NAMELESS: Tid = Tid(-1);

/// The kernel's reports, and how far they can be relied on.
pub struct TaskReports {
    pub events: Vec<TaskEvent<Layer>>,
    /// Whether the events' times can be compared with the packets'.
    pub has_time: bool,
    /// Whether the recorder finished. Otherwise each thread ends in a gap.
    pub is_whole: bool,
}

#[derive(Default)]
struct SpaceBuilder {
    draft: SpaceDraft,
    /// Disjoint ranges that have held code, by their start.
    used: BTreeMap<Address, Address>,
}

impl SpaceBuilder {
    /// Adds a mapping. One that replaces no other code is taken to have been there from the start: nothing can have run
    /// at its addresses before, and so the decoder needs no exact time for it.
    fn map(&mut self, mapping: TimedLayer) {
        let Range { mut start, mut end } = mapping.layer.range;
        let mut replaces = false;
        while let Some((&other, &other_end)) = self.used.range(..end).next_back().filter(|it| *it.1 > start) {
            self.used.remove(&other);
            start = start.min(other);
            end = end.max(other_end);
            replaces = true;
        }
        self.used.insert(start, end);
        if replaces && mapping.latest > Ticks(0) {
            self.draft.changes.push(mapping);
        } else {
            self.draft.layers.push(mapping.layer);
        }
    }

    /// The space of a child that is forked now.
    fn copy(&self) -> Self {
        let changes = self.draft.changes.iter().map(|change| &change.layer);
        let layers = self.draft.layers.iter().chain(changes).cloned().collect();
        Self { draft: SpaceDraft { layers, changes: Vec::new() }, used: self.used.clone() }
    }
}

/// What the reports so far have said.
#[derive(Default)]
struct Schedule {
    has_time: bool,
    tasks: Vec<Task>,
    /// The key's second part is the CPU for [`IDLE`] and [`NAMELESS`], and else 0.
    by_tid: FxHashMap<(Tid, u32), TaskId>,
    /// For each task, a turn for each address space that it has had. A stream that is one thread's gets these.
    lives: Vec<Vec<Turn>>,
    exited: FxHashMap<TaskId, Ticks>,
    /// The latest names of those that have changed theirs.
    renamed: FxHashMap<TaskId, Vec<u8>>,
    left_out: FxHashSet<Pid>,
    spaces: Vec<SpaceBuilder>,
    by_pid: FxHashMap<Pid, SpaceId>,
    /// How many mappings all spaces have together.
    mappings: usize,
    /// Each CPU's turns.
    cpus: BTreeMap<u32, Vec<Turn>>,
    /// The time of each CPU's latest record.
    latest_record: FxHashMap<u32, Ticks>,
    /// For a process that has just called exec: its task, and the index of the exec among that task's timed events. The
    /// kernel reports only the program's name, so the path is taken from the next file that the process maps.
    unnamed: FxHashMap<Pid, (TaskId, usize)>,
}

/// Gives a source its tasks and their code, and its streams their turns.
pub fn schedule(source: &mut PacketSource, reports: TaskReports) -> anyhow::Result<()> {
    let TaskReports { mut events, has_time, is_whole } = reports;
    events.sort_by_key(|event| event.time);
    let mut schedule = Schedule { has_time, ..Schedule::default() };
    for event in events {
        schedule.add(event);
        ensure!(
            schedule.mappings <= MOST_MAPPINGS,
            "its processes have more than {MOST_MAPPINGS} mappings of code in all"
        );
        ensure!(schedule.tasks.len() <= MOST_THREADS, "it has more than {MOST_THREADS} threads");
    }
    for stream in &mut source.streams {
        stream.turns = match stream.owner {
            StreamOwner::Cpu(cpu) => {
                schedule.cpus.remove(&cpu).unwrap_or_else(|| vec![schedule.unknown_turn(cpu, Ticks(0))])
            }
            StreamOwner::Thread(_, tid) => {
                let known = schedule.by_tid.get(&(tid, 0)).copied();
                let task = known.unwrap_or_else(|| schedule.task(Pid(tid.0), tid, 0));
                stream.owner = StreamOwner::Thread(schedule.tasks[task.0].pid, tid);
                schedule.lives[task.0].clone()
            }
        };
    }
    if source.streams.iter().any(|stream| matches!(stream.owner, StreamOwner::Cpu(_))) {
        // What a thread did on a CPU that was not traced is left out, and marked so.
        for (cpu, turns) in std::mem::take(&mut schedule.cpus) {
            source.streams.push(PacketStream {
                turns,
                ..PacketStream::new(StreamOwner::Cpu(cpu), 0, || Ok(Box::new(std::iter::empty())))
            });
        }
    }
    for (id, task) in schedule.tasks.iter_mut().enumerate().filter(|_| is_whole) {
        let kind =
            if schedule.exited.contains_key(&TaskId(id)) { EventKind::Exit } else { EventKind::Detach };
        task.unanchored.push(Event { anchor: None, time: Ticks(u64::MAX), kind });
    }
    for (space, id) in schedule.spaces.into_iter().zip(0..) {
        source.memory.add(SpaceId(id), space.draft);
    }
    source.tasks = schedule.tasks;
    Ok(())
}

impl Schedule {
    fn add(&mut self, TaskEvent { time, cpu, pid, tid, kind }: TaskEvent<Layer>) {
        let previous_time = self.latest_record.insert(cpu, time).unwrap_or_default();
        let event = |kind| Event { anchor: None, time, kind };
        match kind {
            TaskEventKind::Fork { parent, parent_thread } => self.fork(pid, tid, parent, parent_thread),
            TaskEventKind::Exec(name) => self.exec(time, cpu, pid, name),
            TaskEventKind::Map(_, layer) => {
                if let (LayerBytes::File { path, .. }, Some((task, index))) =
                    (&layer.bytes, self.unnamed.remove(&pid))
                {
                    self.tasks[task.0].timed[index].kind = EventKind::Exec { path: path.clone() };
                }
                let space = self.space(pid);
                let latest = if self.has_time { time } else { Ticks(u64::MAX) };
                self.spaces[space.0 as usize].map(TimedLayer { earliest: time, latest, layer });
                self.mappings += 1;
            }
            TaskEventKind::LeftOut => _ = self.left_out.insert(pid),
            TaskEventKind::Lost => {
                // The kernel reports a loss when it ends, so it began after this CPU's record before.
                let turn = self.unknown_turn(cpu, previous_time);
                self.tasks[turn.task.0].timed.push(event(EventKind::EventsLost));
                self.cpus.entry(cpu).or_default().push(turn);
            }
            TaskEventKind::Thread(kind) => {
                let id = self.task(pid, tid, cpu);
                let task = &mut self.tasks[id.0];
                match kind {
                    EventKind::SwitchIn { .. } => self.switch_in(time, cpu, id),
                    EventKind::SwitchOut { preempted } => {
                        self.running(cpu, id).ended = Some(TurnEnd { time, preempted })
                    }
                    EventKind::Exit => _ = self.exited.insert(id, time),
                    // perf gives time 0 to its description of the threads that already existed.
                    EventKind::Name(name) if time == Ticks(0) => task.name = name,
                    EventKind::Name(ref name) => {
                        self.renamed.insert(id, name.clone());
                        task.timed.push(event(kind));
                    }
                    EventKind::Syscall { .. } | EventKind::SyscallResult(_) => {
                        task.unanchored.push(event(kind))
                    }
                    _ => task.timed.push(event(kind)),
                }
            }
        }
    }

    /// The task that has this id now. A new one is made if there is none.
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
        let task = TaskId(self.tasks.len());
        let space = self.space(pid);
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
        self.by_pid.get(&pid).copied().unwrap_or_else(|| self.new_space(pid, SpaceBuilder::default()))
    }

    fn new_space(&mut self, pid: Pid, space: SpaceBuilder) -> SpaceId {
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
        // The id may have been that of a thread that has exited.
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
        let before = *self.running(cpu, task);
        let space = self.new_space(pid, SpaceBuilder::default());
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
        Turn { space: EMPTY_SPACE, is_unknown: true, ..self.turn(task, from, from) }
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
            Some(Turn { ended: Some(ended), .. }) => ended.time,
            Some(turn) if turn.task == task => return,
            // A thread that exits loses its own events first, so nothing reports that it left.
            Some(turn) => turn.from.max(self.exited.get(&turn.task).copied().unwrap_or(time)),
        };
        let turn = self.turn(task, from, time);
        self.cpus.entry(cpu).or_default().push(turn);
    }
}
