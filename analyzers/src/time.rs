//! Time as a function of the instruction number.
//!
//! A trace has clock readings only now and then. Between two, time is spread evenly over the instructions.

use std::ops::{AddAssign, Range, Sub};

use anyhow::Result;
use ptrec_trace::{Marker, MarkerKind, ThreadId, Time, Trace};
use serde_json::{Value, json};

use crate::Stretch;
use crate::output::{Column, duration};

/// What some instructions cost. Times are nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cost {
    pub instructions: u64,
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
    /// `elapsed` is the time of the latest marker.
    pub reading: Cost,
    /// Whether it was preempted, while it is off the CPU.
    switched_out: Option<bool>,
}

impl Stopwatch {
    pub fn advance(&mut self, marker: &Marker) {
        let reading = &mut self.reading;
        let passed = marker.time.0.saturating_sub(reading.elapsed);
        reading.instructions = marker.position;
        reading.elapsed += passed;
        reading.blocked += if self.switched_out == Some(false) { passed } else { 0 };
        reading.preempted += if self.switched_out == Some(true) { passed } else { 0 };
        match marker.kind {
            MarkerKind::SwitchOut { preempted } => self.switched_out = Some(preempted),
            MarkerKind::SwitchIn => self.switched_out = None,
            _ => {}
        }
    }
}

/// The clock readings just before one instruction.
struct Point {
    first: u64,
    /// After a syscall it is later than `first`, and the difference belongs to the instruction before.
    last: Cost,
}

/// One thread's clock readings.
pub(crate) struct Timeline {
    points: Vec<Point>,
    /// The readings at which a snapshot ends and instructions are left out. The time until the next is nobody's.
    breaks: Vec<Cost>,
    /// The instructions between the two readings last used, the cost at their start, and nanoseconds for each.
    span: (Range<u64>, Cost, f64),
}

impl Timeline {
    pub fn read(trace: &Trace, thread: ThreadId) -> Result<Self> {
        let (mut points, mut stopwatch) = (Vec::<Point>::new(), Stopwatch::default());
        let (mut breaks, mut snapshot_end) = (Vec::new(), None);
        for chunk in trace.chunks_of(thread) {
            for marker in trace.markers(chunk)? {
                let before = stopwatch.reading.elapsed;
                stopwatch.advance(&marker);
                match marker.kind {
                    MarkerKind::Snapshot(_) => snapshot_end = Some(stopwatch.reading),
                    MarkerKind::Filtered => {
                        breaks.extend(snapshot_end.take().filter(|end| end.instructions == marker.position))
                    }
                    _ => {}
                }
                match points.last_mut() {
                    _ if stopwatch.reading.elapsed == before => {}
                    Some(point) if point.last.instructions == marker.position => {
                        point.last = stopwatch.reading
                    }
                    _ => points.push(Point { first: marker.time.0, last: stopwatch.reading }),
                }
            }
        }
        Ok(Self { points, breaks, span: (0..0, Cost::default(), 0.0) })
    }

    /// The cost up to the start of an instruction, in which `elapsed` is the time of day.
    #[inline]
    pub fn at(&mut self, number: u64) -> Cost {
        if !self.span.0.contains(&number) {
            self.seek(number);
        }
        let (range, start, rate) = &self.span;
        let passed = ((number - range.start).cast_signed() as f64 * rate) as i64;
        Cost { instructions: number, elapsed: start.elapsed.wrapping_add_signed(passed), ..*start }
    }

    #[cold]
    fn seek(&mut self, number: u64) {
        let next = self.points.partition_point(|point| point.last.instructions <= number);
        self.span = match (self.points[..next].last(), self.points.get(next)) {
            (Some(from), Some(to)) => {
                let range = from.last.instructions..to.last.instructions;
                let rate = (to.first - from.last.elapsed) as f64 / (range.end - range.start) as f64;
                (range, from.last, rate)
            }
            (Some(from), None) => (from.last.instructions..u64::MAX, from.last, 0.0),
            (None, Some(to)) => (0..to.last.instructions, Cost { elapsed: to.first, ..Cost::default() }, 0.0),
            (None, None) => (0..u64::MAX, Cost::default(), 0.0),
        };
    }

    /// When these instructions began and ended.
    pub fn times_of(&mut self, numbers: Range<u64>) -> [u64; 2] {
        let start = self.at(numbers.start).elapsed;
        let at_break = self.breaks.iter().find(|it| it.instructions == numbers.end).copied();
        [start, at_break.unwrap_or_else(|| self.at(numbers.end)).elapsed.max(start)]
    }

    /// The first of a thread's instructions that began at this time or later.
    pub fn number_at(&mut self, time: Time, instructions: u64) -> u64 {
        let (mut low, mut high) = (0, instructions);
        while low < high {
            let middle = low.midpoint(high);
            if self.at(middle).elapsed < time.0 { low = middle + 1 } else { high = middle }
        }
        low
    }
}

/// Adds up the cost of the stretches that an analyzer is given.
pub(crate) struct Meter {
    pub timeline: Timeline,
    pub total: Cost,
    last_end: Cost,
    /// None of the timeline's breaks lies ahead before this instruction.
    next_break: u64,
}

impl Meter {
    pub fn new(trace: &Trace, thread: ThreadId) -> Result<Self> {
        let mut timeline = Timeline::read(trace, thread)?;
        Ok(Self { last_end: timeline.at(0), timeline, total: Cost::default(), next_break: 0 })
    }

    /// Returns the stretch's own cost.
    #[inline]
    pub fn add(&mut self, stretch: &Stretch) -> Cost {
        let numbers = stretch.numbers();
        let follows = self.last_end.instructions == numbers.start;
        let start = if follows { self.last_end } else { self.timeline.at(numbers.start) };
        self.last_end = self.timeline.at(numbers.end);
        let end = if numbers.end < self.next_break { self.last_end } else { self.pass_breaks(start) };
        let cost = end - start;
        self.total += cost;
        cost
    }

    /// Where the latest stretch ended, without the time that was left out after it.
    #[cold]
    fn pass_breaks(&mut self, start: Cost) -> Cost {
        let (breaks, number) = (&self.timeline.breaks, self.last_end.instructions);
        let next = breaks.partition_point(|it| it.instructions <= number);
        self.next_break = breaks.get(next).map_or(u64::MAX, |it| it.instructions);
        match breaks[..next].last().filter(|it| it.instructions == number) {
            Some(&end) => end.combine(start, u64::max),
            None => self.last_end,
        }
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

/// How far a trace's times can be trusted.
pub(crate) struct Clock {
    /// The usual time between readings, if there is a clock.
    resolution: Option<u64>,
    knows_switches: bool,
    distortion: Option<String>,
}

impl Clock {
    pub fn of(trace: &Trace) -> Result<Self> {
        const SAMPLED_CHUNKS: usize = 32;
        let (mut intervals, mut knows_switches) = (Vec::new(), false);
        for chunk in trace.chunks().iter().step_by(trace.chunks().len().div_ceil(SAMPLED_CHUNKS).max(1)) {
            let mut markers = trace.markers(chunk)?;
            knows_switches |= markers.iter().any(|marker| marker.kind == MarkerKind::SwitchIn);
            markers.dedup_by_key(|marker| marker.time);
            let running =
                markers.windows(2).filter(|pair| pair[0].time.0 > 0 && pair[0].position < pair[1].position);
            intervals.extend(
                running.map(|pair| (pair[1].time.0 - pair[0].time.0, pair[1].position - pair[0].position)),
            );
        }
        // The interval that the median instruction lies in. Bursts of syscalls would flatter a plain median.
        intervals.sort_unstable();
        let mut left = intervals.iter().map(|interval| interval.1).sum::<u64>() / 2;
        let median = intervals
            .iter()
            .find(|(_, instructions)| left.checked_sub(*instructions).map(|rest| left = rest).is_none());
        let distortion = match &*trace.info().engine {
            engine @ ("soft" | "step") => Some(format!("the {engine} engine slows the program unevenly")),
            _ if crate::reports::is_emulated(trace) => Some("the CPU was emulated".to_owned()),
            _ => None,
        };
        Ok(Self { resolution: median.map(|interval| interval.0), knows_switches, distortion })
    }

    pub fn exists(&self) -> bool {
        self.resolution.is_some()
    }

    pub fn note(&self) -> String {
        let Some(resolution) = self.resolution else {
            return "this trace has no clock, so no times".to_owned();
        };
        let distortion =
            self.distortion.as_ref().map_or(String::new(), |why| format!(", and distorted: {why}"));
        format!("times are estimates between clock readings about {} apart{distortion}", duration(resolution))
    }

    /// A syscall's time lies between two readings, so only the engine can falsify it.
    pub fn syscall_note(&self) -> Option<String> {
        self.distortion.as_ref().map(|why| format!("times are read at each syscall, and distorted: {why}"))
    }

    pub fn to_json(&self) -> Value {
        json!({"resolution_nanoseconds": self.resolution, "distorted": self.distortion.is_some()})
    }

    /// The elapsed time and its parts, for [`Self::cells`].
    pub fn columns(&self, title: &'static str) -> [Column; 4] {
        let parts = ["running", "blocked", "preempted"];
        let [running, blocked, preempted] = [1, 2, 3]
            .map(|part| Column::time(Self::KEYS[part], parts[part - 1]).in_text_if(self.knows_switches));
        [Column::time(Self::KEYS[0], title).in_text_if(self.exists()), running, blocked, preempted]
    }

    pub const KEYS: [&str; 4] =
        ["nanoseconds", "running_nanoseconds", "blocked_nanoseconds", "preempted_nanoseconds"];

    /// What the trace does not know is null.
    pub fn cells(&self, cost: Cost) -> [Value; 4] {
        let running = cost.elapsed.saturating_sub(cost.blocked.saturating_add(cost.preempted));
        let [running, blocked, preempted] =
            [running, cost.blocked, cost.preempted].map(|part| self.knows_switches.then_some(part).into());
        [self.exists().then_some(cost.elapsed).into(), running, blocked, preempted]
    }

    /// The time off the CPU, as a remark to follow the elapsed time.
    pub fn waits(cost: Cost) -> String {
        let parts =
            [(cost.blocked, "blocked"), (cost.preempted, "preempted")].into_iter().filter(|part| part.0 > 0);
        parts.map(|(time, what)| format!(", {} {what}", duration(time))).collect()
    }
}
