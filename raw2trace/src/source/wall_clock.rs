//! From the time-stamp counter to the time of day.

use ptrec_raw::Ticks;
use ptrec_trace::Time;

/// Turns ticks into time, by straight lines through readings of both.
#[derive(Default)]
pub struct WallClock {
    readings: Vec<(Ticks, Time)>,
}

impl WallClock {
    pub fn new(mut readings: Vec<(Ticks, Time)>) -> Self {
        readings.sort_unstable();
        readings.dedup_by_key(|reading| reading.0);
        Self { readings }
    }

    /// Ticks near which the recording began.
    pub fn start(&self) -> Ticks {
        self.readings.first().map_or(Ticks(0), |reading| reading.0)
    }

    /// With fewer than two readings the rate is unknown, and a tick counts as a nanosecond.
    pub fn time(&self, ticks: Ticks) -> Time {
        // Before the first reading and after the last, the line through the nearest two is extended.
        let later = self.readings.partition_point(|reading| reading.0 <= ticks);
        let line = &self.readings[later.min(self.readings.len().saturating_sub(1)).saturating_sub(1)..];
        let (from_ticks, from_time) = line.first().copied().unwrap_or_default();
        let nanos_per_tick = line.get(1).map_or(1.0, |(to_ticks, to_time)| {
            to_time.0.saturating_sub(from_time.0) as f64 / (to_ticks.0 - from_ticks.0) as f64
        });
        let elapsed_ticks = ticks.0.wrapping_sub(from_ticks.0) as i64;
        Time(from_time.0.saturating_add_signed((elapsed_ticks as f64 * nanos_per_tick) as i64))
    }
}
