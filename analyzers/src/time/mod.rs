//! Time as a function of the instruction number.
//!
//! A trace has clock readings only at its markers. A `Stopwatch` follows those, and so gives measured times, as of a
//! syscall. A `Timeline` estimates the time of any instruction between two readings. `Clock` says how far either can be
//! trusted, so that reports can pass that on.
//!
//! A clock reading of 0 means that the time is unknown.

mod clock;
mod timeline;

use std::ops::{AddAssign, Sub};

use anyhow::Result;
use ptrec_trace::{KernelSegment, Marker, MarkerKind, Time, Trace};

pub(crate) use clock::Clock;
pub(crate) use timeline::Timeline;

/// What some instructions cost. Times are nanoseconds.
///
/// Sums and differences wrap, so that a total can subtract a meter's reading at a call and add it at the return.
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

    /// Adds to the two parts that nearly every cost has.
    #[inline(always)]
    pub fn add_usual(&mut self, instructions: u64, elapsed: u64) {
        self.instructions = self.instructions.wrapping_add(instructions);
        self.elapsed = self.elapsed.wrapping_add(elapsed);
    }

    /// Whether it has only those parts.
    pub fn is_usual(&self) -> bool {
        self.recorder_instructions == 0 && self.blocked == 0 && self.preempted == 0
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

#[derive(Clone, Copy, Default)]
enum RunState {
    #[default]
    Running,
    Blocked,
    Preempted,
}

/// Adds up a thread's time from its markers.
#[derive(Clone, Default)]
pub(crate) struct Stopwatch {
    /// `elapsed` is the time of the latest marker, less any time for which the stopwatch was stopped.
    pub reading: Cost,
    latest: Time,
    state: RunState,
    stops_for_recorder: bool,
    /// The open segments, if it stops for the recorder's.
    segments: Vec<KernelSegment>,
}

impl Stopwatch {
    /// One that stands still while the recorder's code runs. The default one never does.
    pub fn without_recorder() -> Self {
        Self { stops_for_recorder: true, ..Self::default() }
    }

    /// One that has run up to this reading.
    fn at(latest: Time, state: RunState) -> Self {
        Self { reading: Cost { elapsed: latest.0, ..Cost::default() }, latest, state, ..Self::default() }
    }

    pub fn advance(&mut self, marker: &Marker) {
        let is_stopped = self.segments.last() == Some(&KernelSegment::Recorder);
        let passed = if is_stopped { 0 } else { marker.time.0.saturating_sub(self.latest.0) };
        self.latest = self.latest.max(marker.time);
        let reading = &mut self.reading;
        reading.instructions = marker.position;
        reading.elapsed += passed;
        match self.state {
            RunState::Running => {}
            RunState::Blocked => reading.blocked += passed,
            RunState::Preempted => reading.preempted += passed,
        }
        match marker.kind {
            MarkerKind::SwitchOut { preempted: true } => self.state = RunState::Preempted,
            MarkerKind::SwitchOut { preempted: false } => self.state = RunState::Blocked,
            MarkerKind::SwitchIn => self.state = RunState::Running,
            MarkerKind::SegmentStart(segment) if self.stops_for_recorder => self.segments.push(segment),
            MarkerKind::SegmentEnd(_) => _ = self.segments.pop(),
            _ => {}
        }
    }
}

/// The time at which a trace begins, or 0 if it has no clock.
pub(crate) fn origin(trace: &Trace) -> Result<Time> {
    let Some(first) = trace.threads().first() else { return Ok(Time(0)) };
    let starts = trace.threads().iter().filter_map(|thread| trace.chunks_of(thread.id).first());
    let mut earliest = starts.map(|chunk| chunk.start.time).filter(|time| time.0 > 0).min();
    // The index has no time for a chunk that begins before the first reading.
    if let Some(chunk) = trace.chunks_of(first.id).first() {
        let first_reading = trace.markers(chunk)?.iter().map(|marker| marker.time).find(|time| time.0 > 0);
        earliest = earliest.into_iter().chain(first_reading).min();
    }
    Ok(earliest.unwrap_or_default())
}
