//! What a recording says about the machine that made it.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::time::SystemTime;

use ptrec_raw::{Header, Record, Ticks};

use crate::options::{EngineName, Options};

/// The recording's clock: the time-stamp counter, which translated code and PT hardware read too.
pub fn now() -> Ticks {
    // SAFETY: every x86-64 CPU has `rdtsc`, and it touches no memory.
    Ticks(unsafe { std::arch::x86_64::_rdtsc() })
}

/// Relates the recording's clock to the calendar.
pub struct Clock {
    started: std::time::Instant,
    unix_nanos: u64,
}

impl Clock {
    pub fn start() -> Self {
        let unix = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Self { started: std::time::Instant::now(), unix_nanos: unix.as_nanos() as u64 }
    }

    /// Both clocks now. Setting the system's time does not disturb later readings.
    pub fn reading(&self) -> Record {
        Record::Clock { ticks: now(), unix_nanos: self.unix_nanos + self.started.elapsed().as_nanos() as u64 }
    }
}

/// A header for a recording made here.
pub fn header(engine: EngineName, options: &Options) -> Header {
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let about_cpu =
        |key: &str| cpu.lines().find_map(|line| line.strip_prefix(key)?.split_once(':')).map(|(_, v)| v);
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").ok();
    let facts = [
        ("kernel", kernel.as_deref()),
        ("cpu", about_cpu("model name")),
        ("cpu-features", about_cpu("flags")),
    ];
    Header {
        engine: engine.as_str(),
        command: options.command.iter().map(|word| word.as_bytes().to_vec()).collect(),
        facts: facts
            .iter()
            .filter_map(|(key, value)| Some(((*key).to_owned(), (*value)?.trim().to_owned())))
            .collect(),
        is_filtered: options.only.is_some(),
        ..Header::default()
    }
}
