//! Takes one analyzer through chunks of one thread.

use std::cell::OnceCell;
use std::ops::Range;

use anyhow::Result;
use ptrec_trace::{BlockCount, ChunkInfo, Entry, Item, MachineId, Marker, MarkerKind, Pass, Segment, Thread};
use rustc_hash::FxHashMap;

use super::plan::{Part, Plan, changes_stack};
use super::{Analyzer, Needs, Place, Stretch};
use crate::linux::is_sigreturn;
use crate::stack::{Foresight, Stack};
use crate::{Functions, Selection, StackChange};

pub(super) struct Walker<'w, 't, A> {
    listener: Listener<'w, 't, A>,
    place: Place<'t>,
    /// Present if runs must be cut by function.
    functions: Option<&'w Functions<'t>>,
    needs: Needs,
    window: Range<u64>,
    /// The number after the last instruction walked.
    reached: u64,
    is_in_context: bool,
    /// Whether the code filter chose the latest instruction.
    follows_named_code: bool,
    /// Whether each machine's latest syscall was chosen. Its end goes with it, on whichever CPU that comes.
    chosen_syscalls: FxHashMap<MachineId, bool>,
    /// The stack, while a machine runs that `--machine` leaves out.
    idle_stack: Option<Stack>,
    snapshot_end: Option<u64>,
}

/// The part of the walker that hears of changes to the stack.
struct Listener<'w, 't, A> {
    selection: &'w Selection<'t>,
    analyzer: &'w mut A,
    /// Under `--callees`, how many of the named functions are on the stack.
    named_frames: usize,
    error: Option<anyhow::Error>,
}

impl<A: Analyzer> Listener<'_, '_, A> {
    #[inline]
    fn hear(&mut self, change: StackChange, number: u64) {
        if self.selection.callees {
            let is_named = |function| usize::from(self.selection.has_function(function));
            match change {
                StackChange::Call(it) | StackChange::Resume(it) => self.named_frames += is_named(it),
                StackChange::Return(it) | StackChange::Suspend(it) => self.named_frames -= is_named(it),
            }
        }
        if let Err(error) = self.analyzer.stack_changed(change, number) {
            self.error.get_or_insert(error);
        }
    }

    fn check(&mut self) -> Result<()> {
        self.error.take().map_or(Ok(()), Err)
    }
}

struct Nobody;

impl Analyzer for Nobody {}

impl<'w, 't, A: Analyzer> Walker<'w, 't, A> {
    pub fn new(
        selection: &'w Selection<'t>,
        thread: &'t Thread,
        needs: Needs,
        analyzer: &'w mut A,
    ) -> Result<Self> {
        let has_stack = needs == Needs::Stack || selection.callees;
        let stack = has_stack.then(|| foresee_callers(selection, thread).map(Stack::new)).transpose()?;
        Self::with_stack(selection, thread, needs, analyzer, stack)
    }

    fn with_stack(
        selection: &'w Selection<'t>,
        thread: &'t Thread,
        needs: Needs,
        analyzer: &'w mut A,
        stack: Option<Stack>,
    ) -> Result<Self> {
        let functions =
            (stack.is_some() || selection.code.is_some()).then(|| selection.functions()).transpose()?;
        Ok(Self {
            listener: Listener { selection, analyzer, named_frames: 0, error: None },
            place: Place::new(thread, stack),
            functions,
            needs,
            window: selection.window(thread.id),
            reached: 0,
            is_in_context: true,
            follows_named_code: selection.code.is_none(),
            chosen_syscalls: FxHashMap::default(),
            idle_stack: None,
            snapshot_end: None,
        })
    }

    /// While it walks one chunk, another core prepares the next.
    pub fn walk(&mut self, chunks: &'t [ChunkInfo], advanced: impl Fn()) -> Result<()> {
        let (selection, functions) = (self.listener.selection, self.functions);
        let Some(first) = chunks.first() else { return Ok(()) };
        self.place.begin(&first.start, first.first_instruction);
        self.is_in_context = selection.context.accepts_instructions(&self.place);
        self.follow_machine(first.first_instruction);
        let mut counts = GroupCounts::default();
        let mut prepared = None;
        for (index, info) in chunks.iter().enumerate() {
            let plan = match prepared.take() {
                None if self.wants(info, &mut counts) => Some(Plan::new(selection, info, functions)),
                plan => plan,
            };
            // A pool of one thread may be the thread that waits for this walk.
            let has_helpers = rayon::current_num_threads() > 1;
            let next = chunks.get(index + 1).filter(|next| has_helpers && self.wants(next, &mut counts));
            rayon::in_place_scope(|scope| {
                if let Some(next) = next {
                    scope.spawn(|_| prepared = Some(Plan::new(selection, next, functions)));
                }
                match plan {
                    Some(plan) => self.walk_chunk(&plan?),
                    None => self.walk_markers(&selection.trace().markers(info)?),
                }
            })?;
            self.listener.check()?;
            advanced();
        }
        if let Some(stack) = self.place.stack.as_mut().or(self.idle_stack.as_mut()) {
            stack.clear(&mut |change| self.listener.hear(change, self.reached));
        }
        self.listener.check()
    }

    fn wants(&self, chunk: &ChunkInfo, counts: &mut GroupCounts) -> bool {
        if self.functions.is_some() {
            return true;
        }
        let counts = std::iter::once_with(|| counts.of(self.listener.selection, chunk)).flatten().copied();
        self.needs != Needs::Markers && self.listener.analyzer.wants_chunk(counts)
    }

    fn walk_markers(&mut self, mut markers: &[Marker]) -> Result<()> {
        while let Some(marker) = markers.split_off_first() {
            self.marker(marker, markers)?;
        }
        Ok(())
    }

    fn walk_chunk(&mut self, plan: &Plan) -> Result<()> {
        let mut following = plan.chunk.markers();
        for item in plan.chunk.items() {
            match item {
                Item::Marker(marker) if marker.position > self.window.end => break,
                Item::Marker(marker) => {
                    following.split_off_first();
                    self.marker(marker, following)?;
                }
                Item::Pass(pass) if pass.number >= self.window.end => break,
                Item::Pass(pass) if pass.times == 1 => self.turns(plan, pass)?,
                Item::Pass(pass) => self.cycle(plan, pass)?,
            }
        }
        Ok(())
    }

    /// A cycle of direct jumps can turn billions of times, so turns that are all alike go in one stretch.
    #[cold]
    fn cycle(&mut self, plan: &Plan, pass: Pass) -> Result<()> {
        let is_plain = matches!(plan.parts(pass.run), [part] if !changes_stack(part.piece.exit));
        let (mut turns, mut left) = (pass, pass.times);
        while left > 0 && turns.number < self.window.end {
            let edge = if turns.number < self.window.start { self.window.start } else { self.window.end };
            let alike = if is_plain { (edge - turns.number) / pass.run.instructions } else { 1 };
            turns.times = alike.min(left - 1).max(1);
            left -= turns.times;
            turns.next = if left == 0 { pass.next } else { Some(pass.run.address) };
            self.turns(plan, turns)?;
            turns.number += turns.times * pass.run.instructions;
        }
        Ok(())
    }

    /// Several turns at once must have one part, and lie on one side of the window's edges.
    #[inline(always)]
    fn turns(&mut self, plan: &Plan, pass: Pass) -> Result<()> {
        let mut number = pass.number;
        for part in plan.parts(pass.run) {
            if number >= self.window.end {
                break;
            }
            if let Some(stack) = &mut self.place.stack {
                stack.arrive(&part.piece, &mut |change| self.listener.hear(change, number));
            }
            let (start, end) =
                (number.max(self.window.start), (number + part.piece.length).min(self.window.end));
            if self.selects(part) && start < end {
                let stretch = Stretch {
                    trace: self.listener.selection.trace(),
                    number: start,
                    length: end - start,
                    times: pass.times,
                    steps: &plan.chunk.steps(pass.run)[part.first_step as usize..],
                    skip: u64::from(part.skip) + (start - number),
                    exit: pass.next,
                    function: part.piece.function,
                };
                self.listener.analyzer.instructions(&stretch, &self.place)?;
            }
            number += part.piece.length * pass.times;
        }
        self.reached = number.min(self.window.end);
        Ok(())
    }

    #[inline(always)]
    fn selects(&mut self, part: &Part) -> bool {
        let callees = self.listener.selection.callees;
        self.follows_named_code = if callees { self.listener.named_frames > 0 } else { part.is_named };
        let is_named = self.follows_named_code || (self.needs == Needs::Stack && !callees);
        is_named && self.is_in_context && part.is_in_space && self.needs != Needs::Markers
    }

    fn marker(&mut self, marker: &Marker, following: &[Marker]) -> Result<()> {
        self.place.reach(marker, following);
        let is_nested = self.place.segments().nth(1).is_some();
        if self.selects_marker(marker) {
            self.listener.analyzer.marker(marker, &self.place)?;
        } else if !self.place.is_crossing() {
            self.listener.analyzer.unselected_marker(marker);
        }
        self.place.leave(marker);
        self.is_in_context = self.listener.selection.context.accepts_instructions(&self.place);
        match marker.kind {
            MarkerKind::Machine(_) => self.follow_machine(marker.position),
            MarkerKind::Snapshot(_) => self.snapshot_end = Some(marker.position),
            // The kernel reaches the recorder's code by ordinary calls.
            MarkerKind::SegmentStart(Segment::Recorder) if is_nested => {
                self.place.stack.iter_mut().for_each(Stack::enter_recorder)
            }
            MarkerKind::SegmentEnd(Segment::Recorder) if is_nested => {
                self.place.stack.iter_mut().for_each(Stack::leave_recorder)
            }
            _ if self.place.is_crossing() => {}
            _ => self.change_stack(marker),
        }
        Ok(())
    }

    fn change_stack(&mut self, marker: &Marker) {
        let changed = &mut |change| self.listener.hear(change, marker.position);
        let ends_snapshot = marker.kind == MarkerKind::Filtered && self.snapshot_end == Some(marker.position);
        if ends_snapshot && let Some(stack) = self.place.stack.as_mut().or(self.idle_stack.as_mut()) {
            return stack.clear(changed);
        }
        let Some(stack) = &mut self.place.stack else { return };
        match marker.kind {
            MarkerKind::SegmentStart(_) => stack.enter_kernel(),
            MarkerKind::SegmentEnd(_) => stack.leave_kernel(changed),
            MarkerKind::Signal { .. } => stack.enter_signal_handler(changed),
            MarkerKind::Syscall { call, .. } if is_sigreturn(call) => stack.leave_signal_handler(changed),
            MarkerKind::Filtered => stack.skip(changed),
            MarkerKind::Gap(_) | MarkerKind::GuestSwitch => stack.lose_track(changed),
            MarkerKind::Exec { .. } => stack.clear(changed),
            _ => {}
        }
    }

    /// Under `--machine`, that machine's calls stay under way while another runs.
    fn follow_machine(&mut self, number: u64) {
        let Some(mut stack) = self.place.stack.take().or(self.idle_stack.take()) else { return };
        if self.listener.selection.context.accepts_machine(self.place.machine) {
            stack.enter_machine(self.place.machine, &mut |change| self.listener.hear(change, number));
            self.place.stack = Some(stack);
        } else {
            self.idle_stack = Some(stack);
        }
    }

    fn selects_marker(&mut self, marker: &Marker) -> bool {
        let (selection, place) = (self.listener.selection, &self.place);
        let is_in_window = match marker.position.checked_sub(1) {
            Some(before) => self.window.contains(&before),
            None => self.window.start == 0,
        };
        let call_was_chosen = |call| {
            let unseen = || selection.code.is_none() && selection.context.accepts_syscall(place, call);
            self.chosen_syscalls.get(&place.machine).copied().unwrap_or_else(unseen)
        };
        let is_chosen = match marker.kind {
            MarkerKind::Gap(_) => true,
            MarkerKind::SegmentStart(Segment::Recorder) | MarkerKind::SegmentEnd(Segment::Recorder)
                if selection.context.omits_recorder =>
            {
                false
            }
            MarkerKind::Syscall { call, .. } => {
                let is_chosen = self.follows_named_code && selection.context.accepts_syscall(place, call);
                self.chosen_syscalls.insert(place.machine, is_chosen);
                is_chosen
            }
            MarkerKind::SyscallResult { call, .. } | MarkerKind::SegmentEnd(Segment::Syscall(call)) => {
                call_was_chosen(call)
            }
            _ => self.follows_named_code && selection.context.accepts(place),
        };
        is_in_window && is_chosen
    }
}

/// The counts of the group that was asked about last.
#[derive(Default)]
struct GroupCounts(usize, OnceCell<Vec<BlockCount>>);

impl GroupCounts {
    fn of(&mut self, selection: &Selection, chunk: &ChunkInfo) -> &[BlockCount] {
        let trace = selection.trace();
        let key = |chunk: &ChunkInfo| (chunk.thread, chunk.first_instruction);
        let group =
            trace.groups().partition_point(|group| key(&trace.chunks()[group.chunks.start]) <= key(chunk))
                - 1;
        if self.0 != group {
            *self = Self(group, OnceCell::new());
        }
        // Without its counts, any block may have run in the group.
        let all = |_| {
            (0..trace.block_count() as u32)
                .map(|id| BlockCount { block: ptrec_trace::BlockId(id), executed: 1, taken: 0 })
                .collect()
        };
        self.1.get_or_init(|| trace.counts(&trace.groups()[group]).unwrap_or_else(all))
    }
}

/// A trace that begins or resumes in mid-stack shows those callers only when it returns to them. This finds them first.
fn foresee_callers<'t>(selection: &Selection<'t>, thread: &'t Thread) -> Result<Foresight> {
    let chunks = selection.trace().chunks_of(thread.id);
    if begins_a_program(selection, chunks)? && is_unbroken(selection, chunks)? {
        return Ok(Foresight::default());
    }
    let (mut nobody, stack) = (Nobody, Stack::new(Foresight::default()));
    let mut walker = Walker::with_stack(selection, thread, Needs::Markers, &mut nobody, Some(stack))?;
    walker.window = 0..thread.instructions;
    walker.walk(chunks, || {})?;
    Ok(walker.place.stack.or(walker.idle_stack).map(Stack::into_discovered).unwrap_or_default())
}

fn is_unbroken(selection: &Selection, chunks: &[ChunkInfo]) -> Result<bool> {
    let is_break = |it: &Marker| matches!(it.kind, MarkerKind::Filtered | MarkerKind::Machine(_));
    for chunk in chunks {
        if chunk.gaps > 0 || selection.trace().markers(chunk)?.iter().any(is_break) {
            return Ok(false);
        }
    }
    Ok(true)
}

fn begins_a_program<'t>(selection: &Selection<'t>, chunks: &'t [ChunkInfo]) -> Result<bool> {
    let Some(info) = chunks.iter().find(|chunk| chunk.instructions > 0) else { return Ok(true) };
    let functions = selection.functions()?;
    let is_entry_point = |entry| match entry {
        Entry::Instruction(first) => {
            let (image, address) = functions.image_at(first.instruction);
            Some(address == image.symbols.entry)
        }
        Entry::Marker(_) => None,
    };
    Ok(selection.trace().read(info)?.entries().find_map(is_entry_point) == Some(true))
}
