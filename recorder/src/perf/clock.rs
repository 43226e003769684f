//! Turns the kernel's timestamps into ticks of the time-stamp counter, which packets carry.
//!
//! Events use CLOCK_MONOTONIC, as jitdump files do. perf's own clock converts exactly, but the kernel withholds its
//! factors on many machines.

use ptrec_raw::Ticks;

use crate::machine;

/// Often enough to follow NTP's steering to well under a microsecond.
const READING_INTERVAL: u64 = 100_000_000;

/// A time on the kernel's CLOCK_MONOTONIC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Nanos(pub u64);

#[derive(Clone)]
pub struct Clock {
    /// At least two, in order.
    readings: Vec<(Nanos, Ticks)>,
    /// What our time namespace adds to the clock. Events do not have it.
    namespace_offset: i64,
}

impl Clock {
    pub fn new() -> Self {
        let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
        let line = offsets.lines().find_map(|line| line.strip_prefix("monotonic")).unwrap_or_default();
        let parts = line.split_whitespace().filter_map(|part| part.parse::<i64>().ok());
        let namespace_offset = parts.zip([1_000_000_000, 1]).map(|(part, unit)| part * unit).sum();
        let mut clock = Self { readings: Vec::new(), namespace_offset };
        clock.readings = vec![clock.read(), clock.read()];
        clock
    }

    /// Reads both clocks, so that all times until now lie between two readings.
    pub fn advance(&mut self) -> Nanos {
        let reading = self.read();
        if let [_, .., before, _] = self.readings[..]
            && reading.0.0 - before.0.0 < READING_INTERVAL
        {
            self.readings.pop();
        }
        self.readings.push(reading);
        reading.0
    }

    /// A copy that is exact for the last few seconds, and stays small however long the recording is.
    pub fn recent(&self) -> Self {
        Self { readings: self.readings[self.readings.len().saturating_sub(64)..].to_vec(), ..*self }
    }

    pub fn ticks(&self, time: Nanos) -> Ticks {
        let next = self.readings.partition_point(|(at, _)| *at < time).clamp(1, self.readings.len() - 1);
        let [(from, first), (to, last)] = [self.readings[next - 1], self.readings[next]];
        let between = |start: u64, end: u64| i128::from(end) - i128::from(start);
        let elapsed = between(from.0, time.0) * between(first.0, last.0) / between(from.0, to.0).max(1);
        Ticks((i128::from(first.0) + elapsed).max(0) as u64)
    }

    /// A time that a program read from its clock.
    pub fn ticks_of_program(&self, nanos: u64) -> Ticks {
        self.ticks(Nanos(nanos.wrapping_add_signed(-self.namespace_offset)))
    }

    /// The best of a few tries, because any may be interrupted.
    fn read(&self) -> (Nanos, Ticks) {
        let tries = [(); 3].map(|()| {
            let (before, mut time) = (machine::now().0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
            // SAFETY: the call writes only to `time`.
            unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
            let spread = machine::now().0.wrapping_sub(before);
            let nanos = time.tv_sec * 1_000_000_000 + time.tv_nsec - self.namespace_offset;
            (spread, (Nanos(nanos as u64), Ticks(before + spread / 2)))
        });
        tries.into_iter().min().expect("there are three").1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_follow_the_nearest_readings() {
        let readings =
            [(100, 1000), (200, 1200), (300, 1600)].map(|(nanos, ticks)| (Nanos(nanos), Ticks(ticks)));
        let clock = Clock { readings: readings.to_vec(), namespace_offset: 0 };
        assert_eq!([50, 150, 250, 400].map(|nanos| clock.ticks(Nanos(nanos)).0), [900, 1100, 1400, 2000]);
    }
}
