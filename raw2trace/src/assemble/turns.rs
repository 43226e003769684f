//! Cuts CPUs' paths where one thread gives way to the next, and joins each thread's parts in order of time.

use std::collections::BTreeMap;

use ptrec_raw::{Address, Event, EventKind, Ticks};
use ptrec_trace::{Gap, GapCause, RunId};
use rustc_hash::FxHashSet;

use crate::decode::{Note, NoteKind, Path, SharedRuns, TABLE_LIMIT};
use crate::source::{Owner, Piece, PieceEnd, Source, Stream, TaskId, Turn};

/// A thread's parts become a chunk when they have this many passes or notes, and all do when they have many times that.
const CHUNK_PASSES: usize = 1 << 20;
const NOTE_WEIGHT: usize = 8;
const MOST_PENDING: usize = 16 * CHUNK_PASSES;

/// Passes through the shared runs, and their notes.
#[derive(Default)]
struct Part {
    passes: Vec<RunId>,
    notes: Vec<Note>,
}

impl Part {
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

#[derive(Clone, Default, PartialEq)]
enum Tracing {
    On,
    #[default]
    Off,
    /// Every thread that has a turn meanwhile lacks instructions.
    Absent(Absence),
}

/// Why a CPU's instructions are missing.
#[derive(Clone, PartialEq)]
enum Absence {
    /// They could not be decoded.
    Undecoded(GapCause),
    /// The recorder lost them.
    Unrecorded(ptrec_raw::GapCause),
    OnRequest,
}

/// How far a stream has been cut.
#[derive(Clone, Default)]
struct Progress {
    turn: Option<usize>,
    time: Ticks,
    tracing: Tracing,
    /// A guest's kernel may have its own switch of threads at the very address of the host's.
    is_in_guest: bool,
}

pub struct Splitter<'s> {
    source: &'s Source,
    progress: Vec<Progress>,
    shared: SharedRuns,
    /// The size of the shared tables when they were last rebuilt.
    live_runs: usize,
    /// Parts that an earlier one from another CPU may still have to precede, by the time that their turn began.
    waiting: BTreeMap<(Ticks, u64), (TaskId, Part)>,
    parts: u64,
    begun: FxHashSet<TaskId>,
    pending: BTreeMap<TaskId, Part>,
    /// Threads in the order in which they first ran, until the caller takes them.
    pub newcomers: Vec<TaskId>,
}

impl<'s> Splitter<'s> {
    pub fn new(source: &'s Source) -> Self {
        let (shared, live_runs, waiting, parts, begun, pending, newcomers) = Default::default();
        let progress = vec![Progress::default(); source.streams.len()];
        Self { source, progress, shared, live_runs, waiting, parts, begun, pending, newcomers }
    }

    /// Takes the next piece in order of time, and gives the paths that are large enough for a chunk.
    pub fn add(&mut self, piece: &Piece, path: Path) -> Vec<(TaskId, Path)> {
        let stream = &self.source.streams[piece.stream];
        let progress = std::mem::take(&mut self.progress[piece.stream]);
        let mut cutter = Cutter { stream, progress, part: Part::default(), cut: Vec::new() };
        cutter.cut_path(self.source.kernel.switch, self.shared.adopt(&path), path);
        cutter.end_piece(piece.end);
        self.progress[piece.stream] = cutter.progress;
        for (turn, part) in
            cutter.cut.into_iter().filter(|(turn, _)| !self.source.tasks[turn.task.0].is_left_out)
        {
            self.parts += 1;
            self.waiting.insert((turn.began, self.parts), (turn.task, part));
        }
        let later = self.waiting.split_off(&(piece.time, 0));
        let due = std::mem::replace(&mut self.waiting, later);
        self.dispatch(due);
        if self.shared.runs.ends.len() > TABLE_LIMIT + 2 * self.live_runs {
            let paths = self.take_paths(0);
            self.drop_unused_runs();
            return paths;
        }
        let is_crowded = self.pending.values().map(Part::weight).sum::<usize>() > MOST_PENDING;
        self.take_paths(if is_crowded { 0 } else { CHUNK_PASSES })
    }

    /// Gives all that is left.
    pub fn finish(&mut self) -> Vec<(TaskId, Path)> {
        let due = std::mem::take(&mut self.waiting);
        self.dispatch(due);
        self.take_paths(0)
    }

    fn dispatch(&mut self, due: BTreeMap<(Ticks, u64), (TaskId, Part)>) {
        for (task, mut part) in due.into_values() {
            if !self.begun.contains(&task) {
                if !part.shows_that_it_ran() {
                    continue;
                }
                self.begun.insert(task);
                self.newcomers.push(task);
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

    fn take_paths(&mut self, least: usize) -> Vec<(TaskId, Path)> {
        let full: Vec<TaskId> =
            self.pending.iter().filter(|(_, part)| part.weight() >= least).map(|(task, _)| *task).collect();
        let path = |task| {
            let Part { passes, notes } = self.pending.remove(&task).unwrap_or_default();
            (task, Path::new(passes, notes, &self.shared.runs, &self.shared.blocks))
        };
        full.into_iter().map(path).collect()
    }

    fn drop_unused_runs(&mut self) {
        let old = std::mem::take(&mut self.shared);
        let all = self.waiting.values().flat_map(|(_, part)| &part.passes).copied().collect();
        let mut renamed = self.shared.adopt(&Path::new(all, Vec::new(), &old.runs, &old.blocks)).into_iter();
        for (_, part) in self.waiting.values_mut() {
            part.passes = renamed.by_ref().take(part.passes.len()).collect();
        }
        self.live_runs = self.shared.runs.ends.len();
    }
}

/// Cuts one piece.
struct Cutter<'s> {
    stream: &'s Stream,
    progress: Progress,
    part: Part,
    cut: Vec<(Turn, Part)>,
}

impl Cutter<'_> {
    /// `passes` are the path's, as shared runs. `switch` is where the kernel's code changes threads.
    fn cut_path(&mut self, switch: Option<Address>, passes: Vec<RunId>, mut path: Path) {
        let switch = switch.filter(|_| matches!(self.stream.owner, Owner::Cpu(_)));
        let switches: Vec<bool> =
            path.runs.ids().map(|run| path.blocks_of(run).next().map(|it| it.address) == switch).collect();
        let (mut done, notes) = (0, std::mem::take(&mut path.notes));
        for (until, kind) in
            notes.into_iter().map(|note| (note.pass, Some(note.kind))).chain([(passes.len(), None)])
        {
            for pass in std::mem::replace(&mut done, until)..until {
                if switches[path.passes[pass].index()] && !self.progress.is_in_guest {
                    self.switch_threads(switch);
                }
                self.part.passes.push(passes[pass]);
            }
            kind.into_iter().for_each(|kind| self.take(kind));
        }
    }

    /// Time stamps may lag, but the kernel's code shows that the next thread has begun.
    fn switch_threads(&mut self, address: Option<Address>) {
        let (turns, current) = (&self.stream.turns, self.progress.turn.unwrap_or(0));
        let next = (current..turns.len()).find(|turn| turns[*turn].began != turns[current].began);
        // While records were lost, the reported switch may be any number of switches away.
        let next = next.filter(|_| !turns[current].is_unknown).unwrap_or(current);
        self.part.note(NoteKind::Exit(address));
        self.move_to(next.max(self.stream.turn_at(self.progress.time)));
        self.part
            .notes
            .extend(address.map(|at| Note { pass: self.part.passes.len(), kind: NoteKind::Enable(at) }));
    }

    fn take(&mut self, note: NoteKind) {
        let (is_on, mut tracing) = (self.progress.tracing == Tracing::On, None);
        let mut follows_time = !is_on;
        match &note {
            NoteKind::Time(ticks) => self.progress.time = *ticks,
            NoteKind::Machine(machine) => self.progress.is_in_guest = machine.index() > 0,
            NoteKind::Enable(_) => tracing = Some(Tracing::On),
            NoteKind::Far { to: None, .. } | NoteKind::Interrupt { to: None, .. } | NoteKind::Disable => {
                tracing = Some(Tracing::Off)
            }
            NoteKind::Far { to: Some(to), .. } => follows_time = !to.is_kernel(),
            NoteKind::Gap(gap) if gap.0.cause != GapCause::UncountedLoop => {
                tracing = Some(Tracing::Absent(Absence::Undecoded(gap.0.cause.clone())))
            }
            NoteKind::Event(Event { kind: EventKind::Gap { cause, .. }, .. }) => {
                tracing = Some(Tracing::Absent(Absence::Unrecorded(cause.clone())))
            }
            NoteKind::Event(Event { kind: EventKind::Filtered, .. }) => {
                tracing = Some(Tracing::Absent(Absence::OnRequest))
            }
            _ => {}
        }
        if follows_time && (self.progress.turn.is_some() || !matches!(note, NoteKind::Event(_))) {
            self.move_to(self.stream.turn_at(self.progress.time));
        }
        self.progress.tracing = tracing.unwrap_or(self.progress.tracing.clone());
        // Time that passes after a thread has left its CPU is not that thread's.
        let ended = self.progress.turn.and_then(|turn| self.stream.turns[turn].ended);
        if !matches!((&note, ended), (NoteKind::Time(ticks), Some((end, _))) if *ticks > end) {
            self.part.note(note);
        }
    }

    /// Goes through all turns up to this one.
    fn move_to(&mut self, wanted: usize) {
        let turns = &self.stream.turns;
        for next in self.progress.turn.map_or(0, |current| current + 1)..=wanted {
            let before = self.progress.turn.map(|turn| turns[turn]);
            let is_switch = before
                .is_none_or(|before| (before.began, before.task) != (turns[next].began, turns[next].task));
            if is_switch {
                self.end_turn();
            }
            self.progress.turn = Some(next);
            if let (Owner::Cpu(cpu), true) = (self.stream.owner, is_switch) {
                self.part.event(turns[next].began, EventKind::SwitchIn { cpu });
                match self.progress.tracing.clone() {
                    Tracing::Absent(Absence::Undecoded(cause)) => self.gap(cause),
                    Tracing::Absent(Absence::Unrecorded(cause)) => {
                        self.part.event(turns[next].began, EventKind::Gap { cause, address: None })
                    }
                    Tracing::Absent(Absence::OnRequest) => {
                        self.part.event(turns[next].began, EventKind::Filtered)
                    }
                    Tracing::On | Tracing::Off => {}
                }
            }
        }
    }

    fn end_turn(&mut self) {
        let Some(turn) = self.progress.turn.map(|turn| self.stream.turns[turn]) else { return };
        if let Some((time, preempted)) = turn.ended {
            self.part.event(time, EventKind::SwitchOut { preempted });
        }
        self.cut.push((turn, std::mem::take(&mut self.part)));
    }

    fn gap(&mut self, cause: GapCause) {
        self.part.note(NoteKind::Gap(Box::new((Gap { cause, address: None }, Vec::new(), None))));
    }

    fn end_piece(&mut self, end: PieceEnd) {
        let is_untraced =
            self.stream.weight == 0 && self.progress.turn.is_none() && self.progress.tracing == Tracing::Off;
        if is_untraced {
            self.progress.tracing = Tracing::Absent(Absence::OnRequest);
        }
        self.move_to(0);
        if end == PieceEnd::Damaged {
            self.gap(GapCause::Damaged);
            self.progress.tracing = Tracing::Absent(Absence::Undecoded(GapCause::Damaged));
        }
        if end == PieceEnd::Last && matches!(self.progress.tracing, Tracing::Absent(_)) {
            self.move_to(self.stream.turns.len() - 1);
        }
        let turn = self.stream.turns[self.progress.turn.unwrap_or(0)];
        self.cut.push((turn, std::mem::take(&mut self.part)));
    }
}
