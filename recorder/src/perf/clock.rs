//! Turns the times in perf's records into ticks of the time-stamp counter (TSC), which PT's packets carry.
//!
//! perf's default clock converts to the TSC exactly, but the kernel withholds its factors on many machines. So our
//! events use `CLOCK_MONOTONIC`, as jitdump files do, and we relate the two clocks ourselves.
//!
//! NTP changes the rate of `CLOCK_MONOTONIC`, so no single factor holds for a whole recording. Instead both clocks are
//! read together at the start of each round of draining, and a time is interpolated between the readings on either
//! side of it. A time outside all readings is extrapolated from the nearest two.

use ptrec_raw::Ticks;
use rustix::time::{ClockId, clock_gettime};

use crate::linux::tsc;

const NANOS_PER_SECOND: i64 = 1_000_000_000;
/// How far apart the kept readings may be, in nanoseconds. This follows NTP's steering to well under a microsecond.
const READING_INTERVAL: u64 = 100_000_000;
/// The readings in [`PerfClock::recent`]. They span several seconds, and records wait only for a round or two.
const RECENT_READINGS: usize = 64;
/// An interrupt between the reads of the two clocks spoils a reading, so the tightest of this many is taken.
const TRIES_PER_READING: usize = 3;

/// A time on the kernel's `CLOCK_MONOTONIC`, outside any time namespace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Nanos(pub u64);

/// One moment on both clocks.
#[derive(Clone, Copy)]
struct Reading {
    nanos: Nanos,
    ticks: Ticks,
}

/// The relation between the clock of our events and the TSC.
#[derive(Clone)]
pub struct PerfClock {
    /// At least two, in order.
    readings: Vec<Reading>,
    /// What our time namespace adds to the clock, in nanoseconds. The times in records do not include it.
    namespace_offset: i64,
}

impl PerfClock {
    pub fn new() -> Self {
        let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
        let namespace_offset = monotonic_offset(&offsets);
        Self { readings: vec![read(namespace_offset), read(namespace_offset)], namespace_offset }
    }

    /// Reads both clocks, so that all times until now lie between two readings. Returns the time now.
    pub fn advance(&mut self) -> Nanos {
        let reading = read(self.namespace_offset);
        self.add(reading);
        reading.nanos
    }

    /// The newest reading is provisional: it is replaced until it is far enough from the one before. That bounds
    /// the list's growth by time, however often rounds come.
    fn add(&mut self, reading: Reading) {
        if let [_, .., before_newest, _] = self.readings[..]
            && reading.nanos.0 - before_newest.nanos.0 < READING_INTERVAL
        {
            self.readings.pop();
        }
        self.readings.push(reading);
    }

    /// A copy that is exact for the last few seconds, and stays small however long the recording is.
    pub fn recent(&self) -> Self {
        let first = self.readings.len().saturating_sub(RECENT_READINGS);
        Self { readings: self.readings[first..].to_vec(), ..*self }
    }

    /// Converts the time of a record.
    pub fn ticks(&self, time: Nanos) -> Ticks {
        let next = self.readings.partition_point(|reading| reading.nanos < time);
        let next = next.clamp(1, self.readings.len() - 1);
        let [before, after] = [self.readings[next - 1], self.readings[next]];
        let distance = |start: u64, end: u64| i128::from(end) - i128::from(start);
        let elapsed = distance(before.nanos.0, time.0) * distance(before.ticks.0, after.ticks.0)
            / distance(before.nanos.0, after.nanos.0).max(1);
        Ticks((i128::from(before.ticks.0) + elapsed).max(0) as u64)
    }

    /// Converts a time that the program read from its `CLOCK_MONOTONIC`, taking it to share our time namespace.
    pub fn ticks_of_program(&self, nanos: u64) -> Ticks {
        self.ticks(Nanos(nanos.wrapping_add_signed(-self.namespace_offset)))
    }
}

/// Finds the line `monotonic SECONDS NANOSECONDS` in the text of `/proc/self/timens_offsets`.
fn monotonic_offset(offsets: &str) -> i64 {
    let line = offsets.lines().find_map(|line| line.strip_prefix("monotonic")).unwrap_or_default();
    let mut numbers = line.split_whitespace().filter_map(|word| word.parse::<i64>().ok());
    let seconds = numbers.next().unwrap_or(0);
    seconds * NANOS_PER_SECOND + numbers.next().unwrap_or(0)
}

fn read(namespace_offset: i64) -> Reading {
    let tries = [(); TRIES_PER_READING].map(|()| {
        let before = tsc::now().0;
        let time = clock_gettime(ClockId::Monotonic);
        let spread = tsc::now().0.wrapping_sub(before);
        let nanos = time.tv_sec * NANOS_PER_SECOND + time.tv_nsec - namespace_offset;
        (spread, Reading { nanos: Nanos(nanos as u64), ticks: Ticks(before + spread / 2) })
    });
    let (_, tightest) = tries.into_iter().min_by_key(|(spread, _)| *spread).expect("there are tries");
    tightest
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(nanos: u64, ticks: u64) -> Reading {
        Reading { nanos: Nanos(nanos), ticks: Ticks(ticks) }
    }

    #[test]
    fn times_follow_the_nearest_readings() {
        let readings = vec![reading(100, 1000), reading(200, 1200), reading(300, 1600)];
        let clock = PerfClock { readings, namespace_offset: 0 };
        assert_eq!([50, 150, 250, 400].map(|nanos| clock.ticks(Nanos(nanos)).0), [900, 1100, 1400, 2000]);
    }

    #[test]
    fn frequent_readings_are_thinned_out_but_the_newest_is_kept() {
        let mut clock = PerfClock { readings: vec![reading(0, 0), reading(1, 1)], namespace_offset: 0 };
        for step in 1..=1000 {
            clock.add(reading(step * READING_INTERVAL / 100, step));
        }
        assert!((10..=14).contains(&clock.readings.len()), "{}", clock.readings.len());
        assert_eq!(clock.readings.last().unwrap().ticks, Ticks(1000));
    }

    #[test]
    fn a_time_namespace_is_taken_out_of_a_programs_times() {
        let namespace_offset = monotonic_offset("monotonic          -2         500\nboottime 7 0\n");
        assert_eq!(namespace_offset, -1_999_999_500);
        let clock = PerfClock { readings: vec![reading(0, 0), reading(1, 1)], namespace_offset };
        assert_eq!(clock.ticks_of_program(500), Ticks(2_000_000_000));
        assert_eq!(monotonic_offset(""), 0);
    }
}
