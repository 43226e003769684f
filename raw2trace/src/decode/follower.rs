//! What both decoders do besides finding the path: events, time, versions of the code, loops and gaps.

use std::collections::VecDeque;
use std::ops::Range;

use ptrec_raw::{Address, Event, EventKind, StreamOffset};
use ptrec_trace::{Encoding, Flow, Gap, GapCause, MachineId, Transaction};

use super::code::{Code, Node};
use super::path::{Edge, NoteKind, PathBuilder};
use super::places::Place;
use super::scan::{Cursor, MarkKind, StopKind, Tokens};
use super::scope::Scopes;
use crate::memory::Entry;
use crate::source::Piece;

/// A cycle of direct jumps with more blocks than this is not looked for.
const LONGEST_CYCLE: usize = 4096;

/// Follows one piece.
pub struct Follower<'a, 's> {
    pub code: &'a mut Code<'s>,
    pub path: &'a mut PathBuilder,
    pub tokens: &'a mut Tokens,
    /// The outcomes and targets that have been used.
    pub cursor: Cursor,
    /// The next instruction, or none while tracing is off or the path is lost.
    pub place: Place,
    pub is_lost: bool,
    /// Whether the code changes during this segment, so that each block must be looked up by its time.
    pub is_changing: bool,
    offset: StreamOffset,
    events: VecDeque<Event>,
    scopes: Scopes<'s>,
    /// The progress for which the scope holds.
    pub scope_holds: Range<u32>,
    /// The machine that the notes have named last.
    machine: Option<MachineId>,
    next_mark: usize,
    /// Where the latest interrupt came, until tracing resumes.
    interrupted: Place,
    /// How many passes there were at the latest gap.
    gap_at: Option<usize>,
}

impl<'a, 's> Follower<'a, 's> {
    pub fn new(
        (code, path, tokens): (&'a mut Code<'s>, &'a mut PathBuilder, &'a mut Tokens),
        piece: &Piece,
    ) -> Self {
        let (cursor, place, is_lost, is_changing, next_mark, interrupted, gap_at) = Default::default();
        Self {
            scopes: Scopes::new(code.source, piece),
            scope_holds: 0..0,
            machine: code.source.guests.is_empty().then_some(MachineId(0)),
            offset: piece.offset,
            events: piece.anchored.iter().cloned().collect(),
            code,
            path,
            tokens,
            cursor,
            place,
            is_lost,
            is_changing,
            next_mark,
            interrupted,
            gap_at,
        }
    }

    pub fn address(&self) -> Option<Address> {
        (self.place != Place::NONE).then(|| self.code.places.address(self.place))
    }

    /// Begins on freshly scanned tokens, whose PSB is at this offset in the piece.
    pub fn begin_segment(&mut self, offset: usize) {
        self.scopes.begin_segment(self.tokens, self.in_stream(offset));
        (self.cursor, self.next_mark) = (Cursor::default(), 0);
        self.choose_scope();
    }

    /// Whether an event up to this offset changes the generation.
    #[cfg(feature = "libipt")]
    pub fn generation_changes_before(&self, offset: usize) -> bool {
        let before = self.events.iter().take_while(|event| event.anchor < Some(self.in_stream(offset)));
        before.into_iter().any(|event| matches!(event.kind, EventKind::Generation { .. }))
    }

    fn in_stream(&self, offset: usize) -> StreamOffset {
        StreamOffset(self.offset.0.saturating_add(offset as u64))
    }

    fn choose_scope(&mut self) {
        let (scope, is_changing) = self.scopes.widest();
        (self.is_changing, self.scope_holds) = (is_changing, if is_changing { 0..0 } else { 0..u32::MAX });
        self.code.enter(scope);
    }

    /// Narrows the scope to the time between the latest packet used and the next.
    #[inline]
    pub fn narrow_scope(&mut self) {
        if !self.scope_holds.contains(&self.cursor.progress()) {
            let scope;
            (scope, self.scope_holds) = self.scopes.at(&self.tokens.marks, self.cursor.progress());
            self.code.enter(scope);
        }
    }

    /// The block at the current place.
    #[inline]
    pub fn node(&mut self) -> Result<Node, GapCause> {
        self.narrow_scope();
        self.code.node(self.place)
    }

    /// If the packets up to this progress have led into another machine, notes that the path resumes there.
    fn cross(&mut self, progress: u32, to: Place) -> bool {
        let machine = match self.scopes.guest_at(progress) {
            // No code explains it, so a gap comes next.
            Some(guest) if guest.machine == MachineId(0) => return to != Place::NONE,
            guest => guest.map_or(MachineId(0), |guest| guest.machine),
        };
        let crosses = to != Place::NONE && self.machine.replace(machine) != Some(machine);
        if crosses {
            self.path.note(NoteKind::Machine(machine));
            self.path.note(NoteKind::Enable(self.code.places.address(to)));
        }
        crosses
    }

    /// Whether the address filters, as far as they are known, leave an address out.
    pub fn is_filtered_out(&self, address: Address) -> bool {
        let (source, (space, generations)) = (self.code.source, self.code.scope.at(address));
        !source.address_filters.is_empty()
            && source.memory.origin_at(space, generations.first, address).is_none_or(|origin| {
                let origin = &source.memory.origins[origin.0 as usize];
                let offset = address.0.wrapping_sub(origin.bias);
                !source
                    .address_filters
                    .iter()
                    .any(|(path, offsets)| *path == origin.path && offsets.contains(&offset))
            })
    }

    /// The progress at which the next mark is due.
    pub fn next_mark(&self) -> u32 {
        self.tokens.marks.get(self.next_mark).map_or(u32::MAX, |mark| mark.progress + 1)
    }

    /// Notes the marks that came before the latest packet used. This never ends a run, so call it between runs.
    #[inline]
    pub fn pass_marks(&mut self) {
        while self.next_mark() <= self.cursor.progress() {
            self.pass_mark();
        }
    }

    fn pass_mark(&mut self) {
        match self.tokens.marks[self.next_mark].kind {
            MarkKind::Time(ticks) => self.path.note(NoteKind::Time(ticks)),
            MarkKind::PtWrite(value) => self.path.note(NoteKind::PtWrite(value)),
            MarkKind::Guest(guest) => guest.into_iter().for_each(|it| self.path.note(NoteKind::Guest(it))),
        }
        self.next_mark += 1;
    }

    /// Notes the marks and events up to an offset in the piece, in order.
    pub fn catch_up(&mut self, offset: usize) {
        loop {
            let mark =
                self.tokens.marks.get(self.next_mark).map(|mark| mark.offset).filter(|at| *at < offset);
            let until = Some(self.in_stream(mark.unwrap_or(offset)));
            while self.events.front().is_some_and(|event| event.anchor <= until)
                && let Some(event) = self.events.pop_front()
            {
                self.apply(event);
            }
            if mark.is_none() {
                return;
            }
            self.pass_mark();
        }
    }

    fn apply(&mut self, event: Event) {
        match event.kind {
            EventKind::Generation { space, generation } => {
                self.scopes.generation = (space, generation);
                self.choose_scope();
            }
            EventKind::Loop { turns: 0 } => {}
            EventKind::Loop { turns } => match self.cycle(self.interrupted) {
                Some(cycle) => {
                    self.path.repeat(cycle, turns);
                    self.path.exit(Some(self.code.places.address(self.interrupted)));
                }
                None if self.is_lost => {}
                None => self.gap(GapCause::Mismatch, None),
            },
            _ => {}
        }
        self.path.note(NoteKind::Event(event));
    }

    /// One turn of the cycle of direct jumps and calls that `start` lies on.
    fn cycle(&mut self, start: Place) -> Option<Vec<Edge>> {
        let (address, mut place, mut cycle) = (self.code.places.address(start), start, Vec::new());
        while place != Place::NONE && cycle.len() < LONGEST_CYCLE {
            let whole = self.code.node(place).ok()?;
            if !matches!(whole.flow, Flow::Next | Flow::Jump | Flow::Call) {
                return None;
            }
            let node = self.before(whole, address).unwrap_or(whole);
            cycle.push(Edge::new(&node, node.flow != Flow::Next));
            place = if node.flow == Flow::Next { node.next } else { node.target };
            if place == start {
                return Some(cycle);
            }
        }
        None
    }

    /// The part of a block before `address`, if that is one of its instructions and not its first.
    pub fn before(&mut self, node: Node, address: Address) -> Option<Node> {
        let length = self.code.block(node.block).instructions().position(|(at, _)| at == address)?;
        (length > 0).then(|| self.code.prefix(node.block, length))
    }

    /// Adds a block whose last instruction went to `next`, which is none if tracing ended there.
    #[inline]
    pub fn step(&mut self, node: &Node, taken: bool, next: Place) -> Option<ptrec_trace::RunId> {
        let run = self.path.step(node, taken);
        self.place = next;
        if !is_far(node.flow) {
            return run;
        }
        let (flow, after) = (node.flow, self.code.block(node.block).end);
        if next == Place::NONE {
            self.path.exit(None);
        }
        self.pass_marks();
        if !self.cross(self.cursor.progress(), next) {
            self.path.note(NoteKind::Far { flow, after, to: self.address() });
        }
        None
    }

    /// Adds the block at whose last instruction tracing ended.
    pub fn disable(&mut self, node: &Node, to: Option<Address>) {
        let falls = node.flow == Flow::Next
            || (node.flow == Flow::Conditional && to == Some(self.code.block(node.block).end));
        self.step(node, !falls, Place::NONE);
        if !is_far(node.flow) {
            self.path.exit(to);
            self.path.note(NoteKind::Disable);
        }
    }

    /// The path is at `place`, as the packets up to `progress` say.
    pub fn enable(&mut self, place: Place, progress: u32) {
        if self.place != place {
            // Tracing cannot begin while it is on, so the packets that ended it are missing.
            if self.place != Place::NONE {
                self.lose(GapCause::Mismatch);
            }
            if !self.cross(progress, place) {
                self.path.note(NoteKind::Enable(self.code.places.address(place)));
            }
        }
        (self.place, self.is_lost, self.interrupted) = (place, false, Place::NONE);
    }

    /// Control left the current place before its instruction. `stop` is this interrupt's place among the stops.
    pub fn interrupt(&mut self, to: Option<Place>, aborts: bool, stop: usize) {
        let progress = self.tokens.stops[stop].cursor.progress() + 1;
        let Some(from) = self.address() else {
            return to.into_iter().for_each(|to| self.enable(to, progress));
        };
        let target = to.map(|to| self.code.places.address(to));
        if self.code.source.hardware.is_some() {
            if let Ok(node) = self.node()
                && self.retires(&node, target, stop)
            {
                self.step(&node, true, to.unwrap_or(Place::NONE));
                return;
            }
            self.check_for_loop();
        }
        self.path.exit(Some(from));
        if aborts {
            self.path.note(NoteKind::Transaction(Transaction::Abort));
        }
        if !self.cross(progress, to.unwrap_or(Place::NONE)) && !aborts {
            self.path.note(NoteKind::Interrupt { from, to: target });
        }
        if aborts && to.is_none() {
            self.path.note(NoteKind::Disable);
        }
        (self.interrupted, self.place) = (self.place, to.unwrap_or(Place::NONE));
    }

    /// Hardware shows an `int` just as it shows an interrupt before one. Where control goes tells them apart.
    fn retires(&self, node: &Node, to: Option<Address>, stop: usize) -> bool {
        let [Encoding { flow: Flow::FarCall | Flow::Syscall, .. }] = *self.code.block(node.block).encodings
        else {
            return false;
        };
        if !matches!(self.code.block(node.block).last().bytes(), [0xcc] | [0xcd, _]) {
            return false;
        }
        match (to, self.tokens.stops.get(stop + 1).map(|next| next.kind)) {
            (Some(to), _) => {
                matches!(
                    self.code.source.symbols(self.machine.unwrap_or_default()).entry(to),
                    Some(Entry::Breakpoint | Entry::CompatSyscall)
                )
            }
            (None, next) => self.code.source.has_end_events && next != Some(StopKind::Enable(self.place)),
        }
    }

    /// Hardware does not count the turns of a cycle of direct jumps.
    pub fn check_for_loop(&mut self) {
        if self.code.source.hardware.is_some()
            && let Some(address) = self.address()
            && self.cycle(self.place).is_some()
        {
            self.gap(GapCause::UncountedLoop, Some(address));
        }
    }

    /// Gives up the path until a packet says where it is.
    pub fn lose(&mut self, cause: GapCause) {
        // Nobody vouches for a guest's code, so where it does not fit it is as good as absent.
        let is_misfit =
            matches!(cause, GapCause::MissingCode | GapCause::Mismatch | GapCause::InvalidInstruction);
        let cause = if is_misfit && self.scopes.guest_at(self.cursor.progress()).is_some() {
            GapCause::Guest
        } else {
            cause
        };
        self.gap(cause, self.address());
        (self.place, self.is_lost) = (Place::NONE, true);
    }

    fn gap(&mut self, cause: GapCause, address: Option<Address>) {
        self.path.exit(address);
        if self.gap_at.replace(self.path.passes.len()) == Some(self.path.passes.len()) && self.is_lost {
            return;
        }
        let (memory, mut buffer) = (&self.code.source.memory, [0; Encoding::MAX_LENGTH]);
        let found = address.map(|address| {
            let (space, generations) = self.code.scope.at(address);
            (
                memory.copy(space, generations.first, address, &mut buffer).0.to_vec(),
                memory.origin_at(space, generations.first, address),
            )
        });
        let (bytes, origin) = found.unwrap_or_default();
        self.path.note(NoteKind::Gap(Box::new((Gap { cause, address }, bytes, origin))));
    }

    /// Deals with the stop that ends a segment, once the path has come as far as is known.
    pub fn end_segment(&mut self, kind: StopKind) {
        match kind {
            StopKind::Sync(address) if self.place == Place::NONE || address == self.address() => {
                self.check_for_loop()
            }
            StopKind::Sync(_) => self.lose(GapCause::Mismatch),
            StopKind::Malformed => self.lose(GapCause::BadPacket),
            StopKind::End if self.place != Place::NONE => self.lose(GapCause::CutShort),
            _ => {}
        }
        self.path.end_run();
    }
}

pub fn is_far(flow: Flow) -> bool {
    matches!(flow, Flow::Syscall | Flow::FarCall | Flow::FarReturn | Flow::FarJump)
}
