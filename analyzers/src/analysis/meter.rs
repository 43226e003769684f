//! The cost of the selected instructions.

use std::ops::Range;

use anyhow::Result;
use ptrec_trace::{ThreadId, Trace};

use crate::time::{Cost, Stopwatch, Timeline};
use crate::{Selection, Stretch, ThreadContext};

/// A stopwatch for one of a selection's threads. Under `--no-recorder`, it leaves out the recorder's time.
pub(crate) fn stopwatch(selection: &Selection) -> Stopwatch {
    if selection.filter.context.omits_recorder { Stopwatch::without_recorder() } else { Stopwatch::default() }
}

/// Adds up the cost of the stretches that an analyzer is given.
pub(crate) struct Meter {
    pub timeline: Timeline,
    pub total: Cost,
    /// The cost of all the thread's instructions up to the end of the latest stretch. The next one mostly begins there,
    /// which saves a look-up.
    last_end: Cost,
}

impl Meter {
    /// The stretches must lie within `numbers`.
    pub fn new(trace: &Trace, thread: ThreadId, numbers: Range<u64>) -> Result<Self> {
        let mut timeline = Timeline::read(trace, thread, numbers)?;
        Ok(Self { last_end: timeline.cost_before(0), timeline, total: Cost::default() })
    }

    /// Returns the stretch's own cost.
    #[inline]
    pub fn add(&mut self, stretch: &Stretch, context: &ThreadContext) -> Cost {
        self.add_numbers(stretch.numbers(), context)
    }

    #[inline]
    pub fn add_numbers(&mut self, numbers: Range<u64>, context: &ThreadContext) -> Cost {
        let follows = self.last_end.instructions == numbers.start;
        let start = if follows { self.last_end } else { self.timeline.cost_before(numbers.start) };
        self.last_end = self.timeline.cost_before(numbers.end);
        let mut cost = self.last_end - start;
        if context.is_in_recorder() {
            cost.recorder_instructions = cost.instructions;
        }
        self.total += cost;
        cost
    }

    /// Whether the latest stretch ended just before this instruction.
    pub fn has_reached(&self, number: u64) -> bool {
        self.last_end.instructions == number
    }
}
