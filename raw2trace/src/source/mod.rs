//! What the converter reads, in one shape whatever it came from.

pub mod bare;
mod cut;
pub mod recording;

use std::ops::Range;

pub use cut::{Piece, PieceEnd, Pieces};
use ptrec_raw::{Address, CpuModel, Hardware, Pid, Slice, SpaceId, Ticks, Tid};
use ptrec_trace::{Info, Time};
use rustc_hash::FxHashMap;

use crate::memory::{KernelSymbols, Memory};

/// Streams of packets, and all that is needed to decode them.
#[derive(Default)]
pub struct Source {
    pub info: Info,
    pub streams: Vec<Stream>,
    pub memory: Memory,
    pub kernel: KernelSymbols,
    /// Names of generated code, in the order in which they were given.
    pub names: FxHashMap<SpaceId, Vec<(Range<Address>, Vec<u8>)>>,
    pub clock: Clock,
    pub cpu: Option<CpuModel>,
    /// `None` if one of our software engines wrote the packets. Those anchor every event, count their loops and
    /// never defer a TIP.
    pub hardware: Option<Hardware>,
    /// Whether streams say how they end. A bare file just stops.
    pub has_end_events: bool,
    /// Whether records of code were lost, so that missing code is to be expected.
    pub is_damaged: bool,
}

/// One thread's packets and events.
pub struct Stream {
    pub pid: Pid,
    pub tid: Tid,
    pub name: Vec<u8>,
    pub open: Box<dyn Fn() -> anyhow::Result<Parts> + Send + Sync>,
    /// Its size in the units of [`Part::weight`].
    pub weight: u64,
}

pub type Parts = Box<dyn Iterator<Item = anyhow::Result<Part>> + Send>;

/// The next part of a stream.
pub struct Part {
    /// `None` where something was lost to damage.
    pub slice: Option<Slice>,
    /// Its share of the progress bar.
    pub weight: u64,
}

/// Turns ticks into time, by straight lines through readings of both.
#[derive(Default)]
pub struct Clock {
    readings: Vec<(Ticks, Time)>,
}

impl Clock {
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
        let after = self.readings.partition_point(|reading| reading.0 <= ticks);
        let line = &self.readings[after.min(self.readings.len().saturating_sub(1)).saturating_sub(1)..];
        let (from, at) = line.first().copied().unwrap_or_default();
        let rate =
            line.get(1).map_or(1.0, |(to, then)| then.0.saturating_sub(at.0) as f64 / (to.0 - from.0) as f64);
        Time(at.0.saturating_add_signed((ticks.0.wrapping_sub(from.0) as i64 as f64 * rate) as i64))
    }
}
