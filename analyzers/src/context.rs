//! What is known about a thread at one point of a walk. It changes only at markers, apart from the call stack.
//!
//! One rule of the format needs care here. When a thread enters a guest, the host's open kernel segments only pause,
//! yet the trace marks that with ordinary `SegmentEnd` markers, directly before the `Machine` marker. They start again
//! directly after the `Machine` marker that returns to the host. Such a marker is a *crossing*. An analyzer must not
//! take it for the end or the start of a syscall, so the context looks ahead, and tells it.

use ptrec_trace::{Context, KernelSegment, MachineId, Marker, MarkerKind, Thread, Time};
use rustc_hash::FxHashMap;

use crate::code::FunctionId;
use crate::linux::lossy_text;
use crate::stack::{ActiveCall, Stack};

/// Kernel segments never nest deeper. This bounds the look ahead in a damaged trace.
const DEEPEST_NESTING: usize = 128;

/// A thread's state at one point of a walk.
#[derive(Clone)]
#[non_exhaustive]
pub struct ThreadContext<'t> {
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
    /// Outermost first.
    segments: Vec<OpenSegment>,
    /// The position of the latest marker.
    last_marker: u64,
    /// How many segments each machine had open when another took over.
    paused: FxHashMap<MachineId, usize>,
    /// How many of the running machine's paused segments have yet to start again.
    resuming: usize,
    is_crossing: bool,
    /// Grows at each marker, so that text made from this context can be kept until it does.
    pub(crate) version: u64,
    /// Present if the walk follows calls.
    pub(crate) stack: Option<Stack>,
}

/// Another name for [`ThreadContext`].
pub type Place<'t> = ThreadContext<'t>;

#[derive(Clone)]
struct OpenSegment {
    segment: KernelSegment,
    /// The instructions that it has run outside nested segments, up to the latest marker.
    own_instructions: u64,
}

impl OpenSegment {
    fn new(segment: KernelSegment) -> Self {
        Self { segment, own_instructions: 0 }
    }
}

impl<'t> ThreadContext<'t> {
    pub(crate) fn new(thread: &'t Thread, stack: Option<Stack>) -> Self {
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

    /// Takes over the state that the index has for a chunk that begins at instruction `number`.
    pub(crate) fn begin(&mut self, start: &Context, number: u64) {
        self.time = start.time;
        self.cpu = start.cpu;
        self.machine = start.machine;
        self.name = lossy_text(&start.name);
        self.segments = start.segments.iter().copied().map(OpenSegment::new).collect();
        self.last_marker = number;
    }

    /// The open kernel segments, outermost first. A segment is open at both of its markers.
    pub fn segments(&self) -> impl DoubleEndedIterator<Item = KernelSegment> {
        self.segments.iter().map(|open| open.segment)
    }

    /// Whether the code that runs here does so only for the recorder. An interrupt that arrives meanwhile does not.
    #[inline]
    pub(crate) fn is_in_recorder(&self) -> bool {
        matches!(self.segments.last(), Some(OpenSegment { segment: KernelSegment::Recorder, .. }))
    }

    /// The calls under way, innermost first, without those that left by a tail call. Empty unless the walk has a stack.
    pub fn stack(&self) -> Vec<FunctionId> {
        self.active_calls().filter(|call| !call.left_by_tail_call).map(|call| call.function).collect()
    }

    /// All calls under way, innermost first.
    pub(crate) fn active_calls(&self) -> impl Iterator<Item = ActiveCall> {
        self.stack.iter().flat_map(Stack::active_calls)
    }

    /// At a marker: the instructions that the innermost segment has run itself.
    pub(crate) fn segment_instructions(&self) -> u64 {
        self.segments.last().map_or(0, |open| open.own_instructions)
    }

    /// At a segment's marker: whether the segment only pauses for another machine, or goes on after it.
    pub fn is_crossing(&self) -> bool {
        self.is_crossing
    }

    /// Applies what an analyzer must see already when it is told of a marker. `following` is the rest of the chunk's.
    pub(crate) fn before_marker(&mut self, marker: &Marker, following: &[Marker]) {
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
        if let Some(innermost) = self.segments.last_mut() {
            innermost.own_instructions += marker.position.saturating_sub(self.last_marker);
        }
        self.time = marker.time;
        self.last_marker = marker.position;
        self.version += 1;
        match &marker.kind {
            MarkerKind::Name(name) => self.name = lossy_text(name),
            MarkerKind::Cpu(cpu) => self.cpu = Some(*cpu),
            MarkerKind::Machine(machine) => self.machine = *machine,
            MarkerKind::SegmentStart(segment) => self.segments.push(OpenSegment::new(*segment)),
            _ => {}
        }
    }

    /// Applies the rest of a marker: a segment closes only after the analyzer has seen its end.
    pub(crate) fn after_marker(&mut self, marker: &Marker) {
        if let MarkerKind::SegmentEnd(_) = marker.kind {
            self.segments.pop();
            if self.is_crossing {
                *self.paused.entry(self.machine).or_default() += 1;
            }
        }
    }
}

/// Whether only further ends of segments stand between this marker and a change of machine.
fn precedes_another_machine(marker: &Marker, following: &[Marker]) -> bool {
    let kinds = following.iter().take_while(|it| it.position == marker.position).map(|it| &it.kind);
    let next = kinds.take(DEEPEST_NESTING).find(|kind| !matches!(kind, MarkerKind::SegmentEnd(_)));
    matches!(next, Some(MarkerKind::Machine(_)))
}
