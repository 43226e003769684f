//! Cuts CPUs' paths where one thread gives way to the next, and joins each thread's parts in order of time.
//!
//! A CPU's stream is decoded whole and split only here, because return compression reaches across context switches. The
//! kernel's switch records give each CPU a list of [turns](Turn), with times. The packets' times are too coarse to cut
//! at any instruction, so the path moves on to a later turn only where a switch can have happened:
//!
//! - at `__switch_to`, if the kernel's code is traced and named. This is exact, and moves on even if the time lags;
//! - while tracing is off, as it is in the kernel when only user code is traced;
//! - at a far branch to user code.
//!
//! If a CPU's packets are lost, every thread that has a turn on it before they resume gets a gap with the same cause.
//!
//! A thread moves between CPUs, so its parts come from several streams. Batches arrive in order of their first time. So
//! once a batch has arrived, no later one can hold a turn that began before it, and such turns are passed on to their
//! threads. There they gather until they are worth a chunk. Meanwhile all parts use one shared table of runs.

use std::collections::BTreeMap;
use std::ops::Range;

use ptrec_raw::{Address, Event, EventKind, Ticks};
use ptrec_trace::{Gap, GapCause, RunId};
use rustc_hash::FxHashSet;

use crate::decode::{DecodeGap, DecodedPath, Note, NoteKind, SharedRuns, TABLE_LIMIT};
use crate::source::{Batch, BatchEnd, PacketStream, StreamOwner, Task, TaskId, Turn, TurnEnd};

/// A thread's parts become a chunk when they reach this [weight](TurnPath::weight).
const CHUNK_WEIGHT: usize = 1 << 20;
/// How many passes a note counts as, since it takes more memory.
const NOTE_WEIGHT: usize = 8;
/// When all threads' parts together exceed this, they all become chunks. It bounds memory, at the cost of small chunks.
const MOST_PENDING: usize = 16 * CHUNK_WEIGHT;

/// What a thread ran in one turn or in several: passes through the shared runs, and their notes.
#[derive(Default)]
struct TurnPath {
    passes: Vec<RunId>,
    notes: Vec<Note>,
}

impl TurnPath {
    fn note(&mut self, kind: NoteKind) {
        self.notes.push(Note { pass: self.passes.len(), kind });
    }

    fn event(&mut self, time: Ticks, kind: EventKind) {
        self.note(NoteKind::Event(Event { anchor: None, time, kind }));
    }

    fn weight(&self) -> usize {
        self.passes.len() + NOTE_WEIGHT * self.notes.len()
    }

    fn shows_that_it_ran(&self) -> bool {
        let is_gap = |note: &Note| {
            matches!(note.kind, NoteKind::Gap(_) | NoteKind::Event(Event { kind: EventKind::Gap { .. }, .. }))
        };
        !self.passes.is_empty() || self.notes.iter().any(is_gap)
    }
}

/// Whether a CPU's packets describe what it runs.
#[derive(Clone, Default, PartialEq)]
enum CpuTracing {
    On,
    #[default]
    Off,
    /// Every thread that has a turn meanwhile lacks instructions.
    Absent(Absence),
}

impl CpuTracing {
    /// The state that a note leads to, if it changes the state.
    fn after(note: &NoteKind) -> Option<Self> {
        Some(match note {
            NoteKind::Enable(_) => Self::On,
            NoteKind::Far { to: None, .. } | NoteKind::Async { to: None, .. } | NoteKind::Disable => {
                Self::Off
            }
            NoteKind::Gap(gap) if gap.gap.cause != GapCause::UncountedLoop => {
                Self::Absent(Absence::Undecoded(gap.gap.cause.clone()))
            }
            NoteKind::Event(Event { kind: EventKind::Gap { cause, .. }, .. }) => {
                Self::Absent(Absence::Unrecorded(cause.clone()))
            }
            NoteKind::Event(Event { kind: EventKind::Filtered, .. }) => Self::Absent(Absence::OnRequest),
            _ => return None,
        })
    }
}

/// Why a CPU's instructions are missing.
#[derive(Clone, PartialEq)]
enum Absence {
    /// They could not be decoded.
    Undecoded(GapCause),
    /// The recorder lost them.
    Unrecorded(ptrec_raw::GapCause),
    /// They were not asked for.
    OnRequest,
}

/// How far a stream has been cut.
#[derive(Clone, Default)]
struct StreamState {
    /// The index of the current turn, once the first has begun.
    turn: Option<usize>,
    time: Ticks,
    tracing: CpuTracing,
    /// A guest's kernel may have its own switch of threads at the very address of the host's.
    is_in_guest: bool,
}

/// Orders parts by when their turn began, and parts of one turn by when they were cut.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct PartOrder {
    began: Ticks,
    serial: u64,
}

pub struct ThreadSplitter<'s> {
    streams: &'s [PacketStream],
    tasks: &'s [Task],
    /// The address of the kernel's `__switch_to`, if it is known.
    switch_to: Option<Address>,
    /// One for each stream.
    state: Vec<StreamState>,
    shared: SharedRuns,
    /// The size of the shared tables when they were last rebuilt.
    live_runs: usize,
    /// Parts that an earlier one from another CPU may still have to precede.
    waiting: BTreeMap<PartOrder, (TaskId, TurnPath)>,
    parts_cut: u64,
    begun: FxHashSet<TaskId>,
    /// Each thread's parts since its last chunk, joined.
    pending: BTreeMap<TaskId, TurnPath>,
    new_threads: Vec<TaskId>,
}

impl<'s> ThreadSplitter<'s> {
    pub fn new(streams: &'s [PacketStream], tasks: &'s [Task], switch_to: Option<Address>) -> Self {
        Self {
            streams,
            tasks,
            switch_to,
            state: vec![StreamState::default(); streams.len()],
            shared: SharedRuns::default(),
            live_runs: 0,
            waiting: BTreeMap::new(),
            parts_cut: 0,
            begun: FxHashSet::default(),
            pending: BTreeMap::new(),
            new_threads: Vec::new(),
        }
    }

    /// Takes the next batch in order of time, and gives the paths that are large enough for a chunk.
    pub fn add(&mut self, batch: &Batch, path: DecodedPath) -> Vec<(TaskId, DecodedPath)> {
        let mut cutter = TurnCutter {
            stream: &self.streams[batch.stream],
            state: std::mem::take(&mut self.state[batch.stream]),
            part: TurnPath::default(),
            cut: Vec::new(),
        };
        cutter.cut_path(self.switch_to, self.shared.adopt(&path), path);
        cutter.end_batch(batch.end);
        self.state[batch.stream] = cutter.state;
        for (turn, part) in cutter.cut {
            if !self.tasks[turn.task.0].is_left_out {
                self.parts_cut += 1;
                self.waiting
                    .insert(PartOrder { began: turn.began, serial: self.parts_cut }, (turn.task, part));
            }
        }
        let later = self.waiting.split_off(&PartOrder { began: batch.time, serial: 0 });
        let due = std::mem::replace(&mut self.waiting, later);
        self.dispatch(due);
        // Allowing for twice the runs that were still in use keeps rebuilding rare, however many those are.
        if self.shared.runs.ends.len() > TABLE_LIMIT + 2 * self.live_runs {
            let paths = self.take_paths(0);
            self.drop_unused_runs();
            return paths;
        }
        let is_crowded = self.pending.values().map(TurnPath::weight).sum::<usize>() > MOST_PENDING;
        self.take_paths(if is_crowded { 0 } else { CHUNK_WEIGHT })
    }

    /// The threads that have first run since the last call, in order.
    pub fn take_new_threads(&mut self) -> Vec<TaskId> {
        std::mem::take(&mut self.new_threads)
    }

    /// Gives all that is left.
    pub fn finish(&mut self) -> Vec<(TaskId, DecodedPath)> {
        let due = std::mem::take(&mut self.waiting);
        self.dispatch(due);
        self.take_paths(0)
    }

    /// Appends parts to their threads. A thread enters the trace with its first instruction or gap.
    fn dispatch(&mut self, due: BTreeMap<PartOrder, (TaskId, TurnPath)>) {
        for (task, mut part) in due.into_values() {
            if !self.begun.contains(&task) {
                if !part.shows_that_it_ran() {
                    continue;
                }
                self.begun.insert(task);
                self.new_threads.push(task);
                // Nothing is left out of a thread before it has begun.
                part.notes.retain(|note| {
                    note.pass > 0
                        || !matches!(note.kind, NoteKind::Event(Event { kind: EventKind::Filtered, .. }))
                });
            }
            let pending = self.pending.entry(task).or_default();
            let before = pending.passes.len();
            pending
                .notes
                .extend(part.notes.into_iter().map(|note| Note { pass: before + note.pass, ..note }));
            pending.passes.append(&mut part.passes);
        }
    }

    /// Removes the pending parts of at least this weight.
    fn take_paths(&mut self, least: usize) -> Vec<(TaskId, DecodedPath)> {
        let full: Vec<TaskId> =
            self.pending.iter().filter(|(_, part)| part.weight() >= least).map(|(task, _)| *task).collect();
        let path = |task| {
            let TurnPath { passes, notes } = self.pending.remove(&task).unwrap_or_default();
            (task, DecodedPath::new(passes, notes, &self.shared.runs, &self.shared.blocks))
        };
        full.into_iter().map(path).collect()
    }

    /// Rebuilds the shared tables from the waiting parts. No part may be pending.
    fn drop_unused_runs(&mut self) {
        let old = std::mem::take(&mut self.shared);
        let all = self.waiting.values().flat_map(|(_, part)| &part.passes).copied().collect();
        let mut renamed =
            self.shared.adopt(&DecodedPath::new(all, Vec::new(), &old.runs, &old.blocks)).into_iter();
        for (_, part) in self.waiting.values_mut() {
            part.passes = renamed.by_ref().take(part.passes.len()).collect();
        }
        self.live_runs = self.shared.runs.ends.len();
    }
}

/// Cuts the path of one batch into turns.
struct TurnCutter<'s> {
    stream: &'s PacketStream,
    state: StreamState,
    /// What the current turn has so far.
    part: TurnPath,
    cut: Vec<(Turn, TurnPath)>,
}

impl TurnCutter<'_> {
    /// `shared_passes` are the path's passes, as runs of the shared table.
    fn cut_path(&mut self, switch_to: Option<Address>, shared_passes: Vec<RunId>, mut path: DecodedPath) {
        let switch_to = switch_to.filter(|_| matches!(self.stream.owner, StreamOwner::Cpu(_)));
        let first_address = |run| path.blocks_of(run).next().map(|block| block.address);
        let is_switch: Vec<bool> = path.runs.ids().map(|run| first_address(run) == switch_to).collect();
        let notes = std::mem::take(&mut path.notes);
        let add_passes = |cutter: &mut Self, passes: Range<usize>| {
            for pass in passes {
                if is_switch[path.passes[pass].index()] && !cutter.state.is_in_guest {
                    cutter.switch_threads(switch_to);
                }
                cutter.part.passes.push(shared_passes[pass]);
            }
        };
        let mut done = 0;
        for Note { pass, kind } in notes {
            add_passes(self, done..pass);
            done = pass;
            self.add_note(kind);
        }
        add_passes(self, done..shared_passes.len());
    }

    /// The kernel's code shows that the next thread begins at this address, even if the time stamps lag.
    fn switch_threads(&mut self, address: Option<Address>) {
        let turns = &self.stream.turns;
        let current = self.state.turn.unwrap_or(0);
        let next = (current..turns.len()).find(|turn| turns[*turn].began != turns[current].began);
        // While records were lost, the reported switch may be any number of switches away.
        let next = next.filter(|_| !turns[current].is_unknown).unwrap_or(current);
        self.part.note(NoteKind::Exit(address));
        self.move_to(next.max(self.stream.turn_at(self.state.time)));
        if let Some(address) = address {
            self.part.note(NoteKind::Enable(address));
        }
    }

    fn add_note(&mut self, note: NoteKind) {
        match note {
            NoteKind::Time(ticks) => self.state.time = ticks,
            NoteKind::Machine(machine) => self.state.is_in_guest = machine.index() > 0,
            _ => {}
        }
        let may_have_switched = match note {
            NoteKind::Far { to: Some(to), .. } => !to.is_kernel(),
            _ => self.state.tracing != CpuTracing::On,
        };
        // An event may come before any time is known, and then must not begin the first turn.
        if may_have_switched && (self.state.turn.is_some() || !matches!(note, NoteKind::Event(_))) {
            self.move_to(self.stream.turn_at(self.state.time));
        }
        if let Some(tracing) = CpuTracing::after(&note) {
            self.state.tracing = tracing;
        }
        // Time that passes after a thread has left its CPU is not that thread's.
        let ended = self.state.turn.and_then(|turn| self.stream.turns[turn].ended);
        if !matches!((&note, ended), (NoteKind::Time(ticks), Some(end)) if *ticks > end.time) {
            self.part.note(note);
        }
    }

    /// Goes through all turns up to this one.
    fn move_to(&mut self, wanted: usize) {
        let turns = &self.stream.turns;
        for next in self.state.turn.map_or(0, |current| current + 1)..=wanted {
            let before = self.state.turn.map(|turn| turns[turn]);
            // An exec begins a new turn, but the thread keeps its CPU.
            let is_switch = before
                .is_none_or(|before| (before.began, before.task) != (turns[next].began, turns[next].task));
            if is_switch {
                self.end_turn();
            }
            self.state.turn = Some(next);
            if let (StreamOwner::Cpu(cpu), true) = (self.stream.owner, is_switch) {
                self.part.event(turns[next].began, EventKind::SwitchIn { cpu });
                match self.state.tracing.clone() {
                    CpuTracing::Absent(Absence::Undecoded(cause)) => self.gap(cause),
                    CpuTracing::Absent(Absence::Unrecorded(cause)) => {
                        self.part.event(turns[next].began, EventKind::Gap { cause, address: None })
                    }
                    CpuTracing::Absent(Absence::OnRequest) => {
                        self.part.event(turns[next].began, EventKind::Filtered)
                    }
                    CpuTracing::On | CpuTracing::Off => {}
                }
            }
        }
    }

    fn end_turn(&mut self) {
        let Some(turn) = self.state.turn.map(|turn| self.stream.turns[turn]) else { return };
        if let Some(TurnEnd { time, preempted }) = turn.ended {
            self.part.event(time, EventKind::SwitchOut { preempted });
        }
        self.cut.push((turn, std::mem::take(&mut self.part)));
    }

    fn gap(&mut self, cause: GapCause) {
        self.part.note(NoteKind::Gap(DecodeGap::new(Gap { cause, address: None })));
    }

    fn end_batch(&mut self, end: BatchEnd) {
        // A CPU that was not traced has an empty stream, so that its turns are marked as left out.
        let is_untraced = self.stream.stored_length == 0
            && self.state.turn.is_none()
            && self.state.tracing == CpuTracing::Off;
        if is_untraced {
            self.state.tracing = CpuTracing::Absent(Absence::OnRequest);
        }
        self.move_to(0);
        if end == BatchEnd::Damaged {
            self.gap(GapCause::Damaged);
            self.state.tracing = CpuTracing::Absent(Absence::Undecoded(GapCause::Damaged));
        }
        // The packets never resumed, so all the remaining turns lack instructions.
        if end == BatchEnd::Last && matches!(self.state.tracing, CpuTracing::Absent(_)) {
            self.move_to(self.stream.turns.len() - 1);
        }
        let turn = self.stream.turns[self.state.turn.unwrap_or(0)];
        self.cut.push((turn, std::mem::take(&mut self.part)));
    }
}
