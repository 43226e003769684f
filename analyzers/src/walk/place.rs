//! Where a walk stands.

use ptrec_trace::{Context, MachineId, Marker, MarkerKind, Segment, Thread, Time};
use rustc_hash::FxHashMap;

use crate::FunctionId;
use crate::stack::Stack;

/// Kernel segments never nest deeper.
const DEEPEST_NESTING: usize = 128;

/// A thread's state at one point of a walk.
#[non_exhaustive]
pub struct Place<'t> {
    /// The thread.
    pub thread: &'t Thread,
    /// The latest time known.
    pub time: Time,
    /// The thread's `comm`.
    pub name: String,
    /// Its CPU, where known.
    pub cpu: Option<u32>,
    /// The machine whose code it runs.
    pub machine: MachineId,
    /// The open segments, each with the instructions that it has run outside nested ones.
    segments: Vec<(Segment, u64)>,
    last_marker: u64,
    /// How many segments each machine had open when another took over.
    paused: FxHashMap<MachineId, usize>,
    /// How many of the running machine's have yet to start again.
    resuming: usize,
    is_crossing: bool,
    /// Grows at each marker, so that text made from this place can be kept until it does.
    pub(crate) version: u64,
    pub(super) stack: Option<Stack>,
}

impl<'t> Place<'t> {
    pub(super) fn new(thread: &'t Thread, stack: Option<Stack>) -> Self {
        let Context { time, cpu, machine, .. } = Context::default();
        Self {
            thread,
            time,
            name: String::new(),
            cpu,
            machine,
            segments: Vec::new(),
            last_marker: 0,
            paused: FxHashMap::default(),
            resuming: 0,
            is_crossing: false,
            version: 0,
            stack,
        }
    }

    pub(super) fn begin(&mut self, context: &Context, number: u64) {
        (self.time, self.cpu, self.machine) = (context.time, context.cpu, context.machine);
        self.name = String::from_utf8_lossy(&context.name).into_owned();
        self.segments = context.segments.iter().map(|&segment| (segment, 0)).collect();
        self.last_marker = number;
    }

    /// The open kernel segments, outermost first. A segment is open at both of its markers.
    pub fn segments(&self) -> impl DoubleEndedIterator<Item = Segment> {
        self.segments.iter().map(|(segment, _)| *segment)
    }

    /// Whether the code that runs here does so only for the recorder. An interrupt that arrives meanwhile does not.
    #[inline]
    pub(crate) fn is_in_recorder(&self) -> bool {
        matches!(self.segments.last(), Some((Segment::Recorder, _)))
    }

    /// The calls under way, innermost first, without those that left by a tail call. Empty unless the walk has a stack.
    pub fn stack(&self) -> Vec<FunctionId> {
        self.frames().into_iter().filter(|(_, has_left)| !has_left).map(|(function, _)| function).collect()
    }

    /// The calls under way, innermost first, each with whether it left by a tail call.
    pub(crate) fn frames(&self) -> Vec<(FunctionId, bool)> {
        self.stack.as_ref().map(Stack::functions).unwrap_or_default()
    }

    /// At a marker: the instructions that the innermost segment has run itself.
    pub(crate) fn segment_instructions(&self) -> u64 {
        self.segments.last().map_or(0, |(_, instructions)| *instructions)
    }

    /// At a segment's marker: whether the segment only pauses for another machine, or goes on after it.
    pub fn is_crossing(&self) -> bool {
        self.is_crossing
    }

    pub(super) fn reach(&mut self, marker: &Marker, following: &[Marker]) {
        self.is_crossing = match marker.kind {
            MarkerKind::SegmentStart(_) => self.resuming > 0,
            MarkerKind::SegmentEnd(_) => precedes_another_machine(marker, following),
            _ => false,
        };
        self.resuming = match marker.kind {
            MarkerKind::SegmentStart(_) => self.resuming.saturating_sub(1),
            MarkerKind::Machine(machine) => self.paused.remove(&machine).unwrap_or(0),
            _ => 0,
        };
        if let Some((_, instructions)) = self.segments.last_mut() {
            *instructions += marker.position.saturating_sub(self.last_marker);
        }
        (self.time, self.last_marker) = (marker.time, marker.position);
        self.version += 1;
        match &marker.kind {
            MarkerKind::Name(name) => self.name = String::from_utf8_lossy(name).into_owned(),
            MarkerKind::Cpu(cpu) => self.cpu = Some(*cpu),
            MarkerKind::Machine(machine) => self.machine = *machine,
            MarkerKind::SegmentStart(segment) => self.segments.push((*segment, 0)),
            _ => {}
        }
    }

    pub(super) fn leave(&mut self, marker: &Marker) {
        if let MarkerKind::SegmentEnd(_) = marker.kind {
            self.segments.pop();
            if self.is_crossing {
                *self.paused.entry(self.machine).or_default() += 1;
            }
        }
    }
}

fn precedes_another_machine(marker: &Marker, following: &[Marker]) -> bool {
    let kinds = following.iter().take_while(|it| it.position == marker.position).map(|it| &it.kind);
    let next = kinds.take(DEEPEST_NESTING).find(|kind| !matches!(kind, MarkerKind::SegmentEnd(_)));
    matches!(next, Some(MarkerKind::Machine(_)))
}
