//! What both decoders do besides finding the path.
//!
//! A decoder tells the [`Follower`] which block ran and how it was left, and where tracing began, ended or was
//! interrupted. The follower builds the [path](super::path) from that, and adds all that does not depend on the
//! decoder:
//!
//! - the stream's anchored events and the packets' annotations, each between the right two instructions;
//! - the version of the code that each block is read from: see [`scope`](super::scope);
//! - far branches, which the assembling stage needs for syscalls and kernel segments;
//! - entries into guests and exits from them;
//! - cycles of direct jumps, which write no packets, and so are either counted by an event or a gap;
//! - gaps, with what a message about them needs.
//!
//! Keeping this in one place is what lets the two decoders write the same trace.

use std::collections::VecDeque;
use std::ops::Range;

use ptrec_raw::{Address, Event, EventKind, StreamOffset};
use ptrec_trace::{Flow, Gap, GapCause, MachineId, Transaction};
use ptrec_x86::MAX_INSTRUCTION_LENGTH;

use super::cache::{BlockCache, CodeScope, Node};
use super::inputs::DecodeInputs;
use super::ips::IpId;
use super::path::{DecodeGap, Edge, NoteKind, PathBuilder};
use super::scan::{AnnotationKind, AsyncCause, Cursor, FlowEventKind, ScannedPeriod};
use super::scope::ScopeTracker;
use crate::memory::KernelEntry;
use crate::source::Batch;

/// A cycle of direct jumps with more blocks than this is not looked for.
const LONGEST_CYCLE: usize = 4096;
const HOST: MachineId = MachineId(0);

/// Follows one batch.
pub struct Follower<'a, 's> {
    pub inputs: DecodeInputs<'s>,
    pub cache: &'a mut BlockCache<'s>,
    pub path: &'a mut PathBuilder,
    pub scanned: &'a mut ScannedPeriod,
    /// The TNT bits and TIPs that have been used.
    pub cursor: Cursor,
    /// The next instruction, or none while tracing is off or the path is lost.
    pub ip: IpId,
    /// Whether the code changes during this period, so that each block must be looked up by its time.
    pub is_changing: bool,
    /// The range of progress in which the cache's scope is the right one.
    pub scope_holds: Range<u32>,
    /// Each scope of this period so far, with the pass at which it began. It is `None` while the code changes.
    pub period_scopes: Vec<(usize, Option<CodeScope>)>,
    scopes: ScopeTracker<'s>,
    /// The batch's offset in its stream.
    offset: StreamOffset,
    /// The anchored events that have not been reached.
    events: VecDeque<Event>,
    /// The index of the first annotation that has not been reached.
    next_annotation: usize,
    /// The machine that the notes have named last. A batch that may begin in a guest has none at first.
    machine: Option<MachineId>,
    /// Where the latest asynchronous event came, until tracing resumes.
    interrupted: IpId,
    /// Whether `ip` is none because of a gap.
    is_lost: bool,
    /// How many passes there were at the latest gap.
    gap_at: Option<usize>,
}

impl<'a, 's> Follower<'a, 's> {
    pub fn new(
        inputs: DecodeInputs<'s>,
        cache: &'a mut BlockCache<'s>,
        path: &'a mut PathBuilder,
        scanned: &'a mut ScannedPeriod,
        batch: &Batch,
    ) -> Self {
        Self {
            inputs,
            cache,
            path,
            scanned,
            cursor: Cursor::default(),
            ip: IpId::NONE,
            is_changing: false,
            scope_holds: 0..0,
            period_scopes: Vec::new(),
            scopes: ScopeTracker::new(inputs.memory, &inputs.streams[batch.stream], batch),
            offset: batch.offset,
            events: batch.anchored.iter().cloned().collect(),
            next_annotation: 0,
            machine: (!inputs.has_guests()).then_some(HOST),
            interrupted: IpId::NONE,
            is_lost: false,
            gap_at: None,
        }
    }

    pub fn address(&self) -> Option<Address> {
        (self.ip != IpId::NONE).then(|| self.cache.ips.address(self.ip))
    }

    fn in_stream(&self, offset: usize) -> StreamOffset {
        StreamOffset(self.offset.0.saturating_add(offset as u64))
    }

    /// Begins on a freshly scanned period, whose PSB is at this offset in the batch.
    pub fn begin_period(&mut self, offset: usize) {
        self.path.begin_period(self.in_stream(offset));
        self.scopes.begin_period(self.scanned, self.in_stream(offset));
        self.cursor = Cursor::default();
        self.next_annotation = 0;
        self.period_scopes.clear();
        self.choose_scope();
    }

    /// Deals with the flow event that ends a period, once the path has come as far as is known.
    pub fn end_period(&mut self, kind: FlowEventKind) {
        match kind {
            FlowEventKind::NextPsb(address) if self.ip == IpId::NONE || address == self.address() => {
                self.check_for_uncounted_loop()
            }
            FlowEventKind::NextPsb(_) => self.lose(GapCause::Mismatch),
            FlowEventKind::Malformed => self.lose(GapCause::BadPacket),
            FlowEventKind::End if self.ip != IpId::NONE => self.lose(GapCause::CutShort),
            _ => {}
        }
        self.path.end_run();
    }
}

/// Which code applies.
impl Follower<'_, '_> {
    /// Whether an event up to this offset changes the generation.
    #[cfg(feature = "libipt")]
    pub fn generation_changes_before(&self, offset: usize) -> bool {
        let mut before = self.events.iter().take_while(|event| event.anchor < Some(self.in_stream(offset)));
        before.any(|event| matches!(event.kind, EventKind::Generation { .. }))
    }

    fn choose_scope(&mut self) {
        let (scope, is_changing) = self.scopes.widest();
        self.is_changing = is_changing;
        self.scope_holds = if is_changing { 0..0 } else { 0..u32::MAX };
        self.period_scopes.push((self.path.passes.len(), (!is_changing).then_some(scope)));
        self.cache.enter(scope);
    }

    /// Narrows the scope to the time between the latest packet used and the next.
    #[inline]
    pub fn narrow_scope(&mut self) {
        if !self.scope_holds.contains(&self.cursor.progress()) {
            let (scope, holds) = self.scopes.at(&self.scanned.annotations, self.cursor.progress());
            self.scope_holds = holds;
            self.cache.enter(scope);
        }
    }

    /// The block at the current address.
    #[inline]
    pub fn node(&mut self) -> Result<Node, GapCause> {
        self.narrow_scope();
        self.cache.node(self.ip)
    }

    /// The part of a block before `address`, if that is one of its instructions and not its first.
    pub fn before(&mut self, node: Node, address: Address) -> Option<Node> {
        let block = self.cache.block(node.block);
        if address.0.wrapping_sub(block.address.0) >= block.shape.length.into() {
            return None;
        }
        let length = block.instructions(&self.cache.bodies).position(|(at, _)| at == address)?;
        (length > 0).then(|| self.cache.prefix(node.block, length))
    }

    /// Whether the address filters, as far as they are known, leave an address out.
    pub fn is_filtered_out(&self, address: Address) -> bool {
        let DecodeInputs { address_filters, memory, .. } = self.inputs;
        if address_filters.is_empty() {
            return false;
        }
        let (space, generations) = self.cache.scope.at(address);
        let Some(origin) = memory.origin_at(space, generations.first, address) else { return true };
        let origin = memory.origin(origin);
        let offset = address.0.wrapping_sub(origin.bias);
        !address_filters.iter().any(|filter| filter.path == origin.path && filter.offsets.contains(&offset))
    }
}

/// Annotations and events.
impl Follower<'_, '_> {
    /// The progress at which the next annotation is due: that of the first branch after its packet.
    pub fn next_annotation(&self) -> u32 {
        self.scanned.annotations.get(self.next_annotation).map_or(u32::MAX, |it| it.progress + 1)
    }

    /// Notes the annotations that came before the latest packet used. A note ends the open run, so call this only
    /// between runs.
    #[inline]
    pub fn pass_annotations(&mut self) {
        while self.next_annotation() <= self.cursor.progress() {
            self.pass_annotation();
        }
    }

    fn pass_annotation(&mut self) {
        match self.scanned.annotations[self.next_annotation].kind {
            AnnotationKind::Time(ticks) => self.path.note(NoteKind::Time(ticks)),
            AnnotationKind::PtWrite(value) => self.path.note(NoteKind::PtWrite(value)),
            AnnotationKind::Guest(Some(guest)) => self.path.note(NoteKind::Guest(guest)),
            AnnotationKind::Guest(None) => {}
        }
        self.next_annotation += 1;
    }

    /// Notes the annotations and anchored events up to an offset in the batch, in order of their offsets.
    pub fn catch_up(&mut self, offset: usize) {
        loop {
            let annotation = self.scanned.annotations.get(self.next_annotation);
            let annotation_offset = annotation.map(|it| it.offset).filter(|at| *at < offset);
            let until = Some(self.in_stream(annotation_offset.unwrap_or(offset)));
            while self.events.front().is_some_and(|event| event.anchor <= until)
                && let Some(event) = self.events.pop_front()
            {
                self.apply(event);
            }
            if annotation_offset.is_none() {
                return;
            }
            self.pass_annotation();
        }
    }

    fn apply(&mut self, event: Event) {
        match event.kind {
            EventKind::Generation { space, generation } => {
                self.path.end_run();
                self.scopes.generation = (space, generation);
                self.choose_scope();
            }
            EventKind::Loop { turns: 0 } => {}
            EventKind::Loop { turns: iterations } => match self.cycle(self.interrupted) {
                Some(cycle) => {
                    self.path.repeat(cycle, iterations);
                    self.path.exit(Some(self.cache.ips.address(self.interrupted)));
                }
                None if self.is_lost => {}
                None => self.gap(GapCause::Mismatch, None),
            },
            _ => {}
        }
        self.path.note(NoteKind::Event(event));
    }
}

/// The path.
impl Follower<'_, '_> {
    /// Adds a block whose last instruction went to `next`, which is none if tracing ended there.
    #[inline]
    pub fn step(&mut self, node: &Node, taken: bool, next: IpId) {
        self.path.step(node, taken);
        self.ip = next;
        if !node.is_far() {
            return;
        }
        if next == IpId::NONE {
            self.path.exit(None);
        }
        self.pass_annotations();
        if !self.cross_machines(self.cursor.progress(), next) {
            let after = self.cache.block(node.block).end();
            self.path.note(NoteKind::Far { flow: node.flow, after, to: self.address() });
        }
    }

    /// Adds the block at whose last instruction tracing ended.
    pub fn disable(&mut self, node: &Node, to: Option<Address>) {
        // A TIP.PGD replaces a conditional branch's TNT bit, so only its address says which way that went.
        let falls_through = node.flow == Flow::Next
            || (node.flow == Flow::Conditional && to == Some(self.cache.block(node.block).end()));
        self.step(node, !falls_through, IpId::NONE);
        if !node.is_far() {
            self.path.exit(to);
            self.path.note(NoteKind::Disable);
        }
    }

    /// The path is at `ip`, as the packets up to `progress` say. A PSB+ usually just confirms where it is.
    pub fn enable(&mut self, ip: IpId, progress: u32) {
        if self.ip != ip {
            // Tracing cannot begin while it is on, so the packets that ended it are missing.
            if self.ip != IpId::NONE {
                self.lose(GapCause::Mismatch);
            }
            if !self.cross_machines(progress, ip) {
                self.path.note(NoteKind::Enable(self.cache.ips.address(ip)));
            }
        }
        self.ip = ip;
        self.is_lost = false;
        self.interrupted = IpId::NONE;
    }

    /// Control left the current address before its instruction. `event` is the index of that flow event.
    pub fn async_branch(&mut self, to: Option<IpId>, cause: AsyncCause, event: usize) {
        let progress = self.scanned.flow_events[event].cursor_after().progress();
        // If the event comes where a guest was entered, no block has been looked for, and so no gap is marked yet. The
        // guest may still have gone round a loop of direct jumps, and the event is not one of the host's.
        if self.ip != IpId::NONE && self.is_in_unexplained_guest() {
            self.lose(GapCause::Guest);
        }
        let Some(from) = self.address() else {
            // The path was lost, and the event's target says where it goes on.
            if let Some(to) = to {
                self.enable(to, progress);
            }
            return;
        };
        let target = to.map(|to| self.cache.ips.address(to));
        let next = to.unwrap_or(IpId::NONE);
        if self.inputs.capabilities.shows_int_as_async_event
            && let Ok(node) = self.node()
            && self.is_executed_int(&node, target, event)
        {
            self.step(&node, true, next);
            return;
        }
        self.check_for_uncounted_loop();
        self.path.exit(Some(from));
        match cause {
            AsyncCause::Interrupt => {
                if !self.cross_machines(progress, next) {
                    self.path.note(NoteKind::Async { from, to: target });
                }
            }
            AsyncCause::TransactionAbort => {
                self.path.note(NoteKind::Transaction(Transaction::Abort));
                self.cross_machines(progress, next);
                if to.is_none() {
                    self.path.note(NoteKind::Disable);
                }
            }
        }
        self.interrupted = self.ip;
        self.ip = next;
    }

    fn is_in_unexplained_guest(&self) -> bool {
        self.scopes.guest_at(self.cursor.progress()).is_some_and(|guest| guest.machine == HOST)
    }

    /// Whether an asynchronous event at this block is really its `int` or `int3`, which then counts as executed.
    ///
    /// Hardware shows such an instruction just as it shows an interrupt that came before it. If the kernel is traced,
    /// the entry point tells them apart. If not, an interrupt returns to the instruction, and an `int` does not.
    fn is_executed_int(&self, node: &Node, to: Option<Address>, event: usize) -> bool {
        if !self.cache.body(node.block).is_software_interrupt() {
            return false;
        }
        match to {
            Some(to) => {
                let entry = self.inputs.kernels.of(self.machine.unwrap_or(HOST)).entry(to);
                matches!(entry, Some(KernelEntry::Breakpoint | KernelEntry::CompatSyscall))
            }
            None => {
                let next = self.scanned.flow_events.get(event + 1).map(|next| next.kind);
                self.inputs.capabilities.async_disable_enters_kernel
                    && next != Some(FlowEventKind::Enable(self.ip))
            }
        }
    }

    /// If the packets up to this progress have led into another machine, notes that the path resumes there at `to`.
    /// Gives whether they have, in which case the branch needs no other note.
    fn cross_machines(&mut self, progress: u32, to: IpId) -> bool {
        if to == IpId::NONE {
            return false;
        }
        let machine = match self.scopes.guest_at(progress) {
            // No code explains this guest, so a gap comes next.
            Some(guest) if guest.machine == HOST => return true,
            Some(guest) => guest.machine,
            None => HOST,
        };
        let crosses = self.machine.replace(machine) != Some(machine);
        if crosses {
            self.path.note(NoteKind::Machine(machine));
            self.path.note(NoteKind::Enable(self.cache.ips.address(to)));
        }
        crosses
    }
}

/// Loops and gaps.
impl Follower<'_, '_> {
    /// One iteration of the cycle of direct jumps and calls that `start` lies on, if it lies on one.
    fn cycle(&mut self, start: IpId) -> Option<Vec<Edge>> {
        let address = self.cache.ips.address(start);
        let mut cycle = Vec::new();
        let mut ip = start;
        while ip != IpId::NONE && cycle.len() < LONGEST_CYCLE {
            let whole = self.cache.node(ip).ok()?;
            if whole.needs_packet() {
                return None;
            }
            // The start may lie in the middle of the cycle's last block.
            let node = self.before(whole, address).unwrap_or(whole);
            cycle.push(Edge::new(&node, node.flow != Flow::Next));
            ip = node.static_successor()?;
            if ip == start {
                return Some(cycle);
            }
        }
        None
    }

    /// Marks a gap if the path is on a cycle of direct jumps, and nothing says how often it went round.
    fn check_for_uncounted_loop(&mut self) {
        if !self.inputs.capabilities.counts_loops
            && let Some(address) = self.address()
            && self.cycle(self.ip).is_some()
        {
            self.gap(GapCause::UncountedLoop, Some(address));
        }
    }

    /// Gives up the path until a packet says where it is.
    pub fn lose(&mut self, mut cause: GapCause) {
        // A guest's code was not recorded with its packets, so where it does not fit it counts as not supplied.
        let is_misfit =
            matches!(cause, GapCause::MissingCode | GapCause::Mismatch | GapCause::InvalidInstruction);
        if is_misfit && self.scopes.guest_at(self.cursor.progress()).is_some() {
            cause = GapCause::Guest;
        }
        self.gap(cause, self.address());
        self.ip = IpId::NONE;
        self.is_lost = true;
    }

    fn gap(&mut self, cause: GapCause, address: Option<Address>) {
        self.path.exit(address);
        let passes = self.path.passes.len();
        let is_same_gap = self.gap_at.replace(passes) == Some(passes) && self.is_lost;
        if is_same_gap {
            return;
        }
        let mut gap = DecodeGap::new(Gap { cause, address });
        if let Some(address) = address {
            let (space, generations) = self.cache.scope.at(address);
            let mut buffer = [0; MAX_INSTRUCTION_LENGTH];
            gap.bytes = self.inputs.memory.copy(space, generations.first, address, &mut buffer).0.to_vec();
            gap.origin = self.inputs.memory.origin_at(space, generations.first, address);
        }
        self.path.note(NoteKind::Gap(gap));
    }
}
