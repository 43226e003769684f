//! Time as a function of the instruction number.
//!
//! A trace has clock readings only now and then. Between two, time is spread evenly over the instructions.

mod clock;
mod timeline;

use std::ops::{AddAssign, Sub};

use anyhow::Result;
use ptrec_trace::{Marker, MarkerKind, Segment, ThreadId, Time, Trace};

use crate::{Place, Selection, Stretch};
pub(crate) use clock::Clock;
pub(crate) use timeline::Timeline;

/// What some instructions cost. Times are nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cost {
    pub instructions: u64,
    /// The part of the instructions that ran only for the recorder.
    pub recorder_instructions: u64,
    pub elapsed: u64,
    /// The parts of the elapsed time spent off the CPU.
    pub blocked: u64,
    pub preempted: u64,
}

impl Cost {
    #[inline]
    fn combine(self, other: Self, operation: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            instructions: operation(self.instructions, other.instructions),
            recorder_instructions: operation(self.recorder_instructions, other.recorder_instructions),
            elapsed: operation(self.elapsed, other.elapsed),
            blocked: operation(self.blocked, other.blocked),
            preempted: operation(self.preempted, other.preempted),
        }
    }

    pub fn divided_by(self, count: u64) -> Self {
        self.combine(self, |sum, _| sum / count.max(1))
    }
}

impl AddAssign for Cost {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        *self = self.combine(other, u64::wrapping_add);
    }
}

impl Sub for Cost {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        self.combine(other, u64::wrapping_sub)
    }
}

/// Adds up a thread's time from its markers.
#[derive(Clone, Default)]
pub(crate) struct Stopwatch {
    /// `elapsed` is the time of the latest marker, less any time for which the stopwatch was stopped.
    pub reading: Cost,
    latest: Time,
    /// Whether it was preempted, while it is off the CPU.
    switched_out: Option<bool>,
    stops_for_recorder: bool,
    /// The open segments, if it stops for the recorder's.
    segments: Vec<Segment>,
}

impl Stopwatch {
    /// Under `--no-recorder`, it stands still while the recorder's code runs.
    pub fn new(selection: &Selection) -> Self {
        Self { stops_for_recorder: selection.context.omits_recorder, ..Self::default() }
    }

    pub fn advance(&mut self, marker: &Marker) {
        let is_stopped = self.segments.last() == Some(&Segment::Recorder);
        let passed = if is_stopped { 0 } else { marker.time.0.saturating_sub(self.latest.0) };
        self.latest = self.latest.max(marker.time);
        let reading = &mut self.reading;
        reading.instructions = marker.position;
        reading.elapsed += passed;
        reading.blocked += if self.switched_out == Some(false) { passed } else { 0 };
        reading.preempted += if self.switched_out == Some(true) { passed } else { 0 };
        match marker.kind {
            MarkerKind::SwitchOut { preempted } => self.switched_out = Some(preempted),
            MarkerKind::SwitchIn => self.switched_out = None,
            MarkerKind::SegmentStart(segment) if self.stops_for_recorder => self.segments.push(segment),
            MarkerKind::SegmentEnd(_) => _ = self.segments.pop(),
            _ => {}
        }
    }
}

/// Adds up the cost of the stretches that an analyzer is given.
pub(crate) struct Meter {
    pub timeline: Timeline,
    pub total: Cost,
    last_end: Cost,
}

impl Meter {
    pub fn new(trace: &Trace, thread: ThreadId) -> Result<Self> {
        let mut timeline = Timeline::read(trace, thread)?;
        Ok(Self { last_end: timeline.cost_before(0), timeline, total: Cost::default() })
    }

    /// Returns the stretch's own cost.
    #[inline]
    pub fn add(&mut self, stretch: &Stretch, place: &Place) -> Cost {
        let numbers = stretch.numbers();
        let follows = self.last_end.instructions == numbers.start;
        let start = if follows { self.last_end } else { self.timeline.cost_before(numbers.start) };
        self.last_end = self.timeline.cost_before(numbers.end);
        let mut cost = self.last_end - start;
        if place.is_in_recorder() {
            cost.recorder_instructions = cost.instructions;
        }
        self.total += cost;
        cost
    }
}

/// The time at which a trace begins.
pub(crate) fn origin(trace: &Trace) -> Result<Time> {
    let Some(first) = trace.threads().first() else { return Ok(Time(0)) };
    let starts = trace.threads().iter().filter_map(|thread| trace.chunks_of(thread.id).first());
    let mut earliest = starts.map(|chunk| chunk.start.time).filter(|time| time.0 > 0).min();
    if let Some(chunk) = trace.chunks_of(first.id).first() {
        let first_reading = trace.markers(chunk)?.iter().map(|marker| marker.time).find(|time| time.0 > 0);
        earliest = earliest.into_iter().chain(first_reading).min();
    }
    Ok(earliest.unwrap_or_default())
}
