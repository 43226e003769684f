//! Readings that let a converter turn ticks of the time-stamp counter into the time of day.

use std::time::{Instant, SystemTime};

use ptrec_raw::Record;

use crate::linux::tsc;

/// The time of day, as it was at the start plus what has passed since. So setting the system's time does not disturb
/// later readings.
pub struct CalendarClock {
    started: Instant,
    unix_nanos_at_start: u64,
}

impl CalendarClock {
    pub fn start() -> Self {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { started: Instant::now(), unix_nanos_at_start: since_epoch.as_nanos() as u64 }
    }

    /// Both clocks, now.
    pub fn reading(&self) -> Record {
        let ticks = tsc::now();
        let unix_nanos = self.unix_nanos_at_start + self.started.elapsed().as_nanos() as u64;
        Record::Clock { ticks, unix_nanos }
    }
}
