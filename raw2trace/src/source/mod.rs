//! What the converter reads, in one shape whatever it came from.

pub mod bare;
mod cut;
pub mod guest;
mod kcore;
pub mod perf;
pub mod recording;
mod tasks;

use std::ops::Range;

pub use cut::{Piece, PieceEnd, Pieces};
use ptrec_raw::loss::Evidence;
use ptrec_raw::{Address, CpuModel, Hardware, Pid, Settings, Slice, SpaceId, Ticks, Tid};
use ptrec_trace::{GapCause, Info, MachineId, Time};
use rustc_hash::FxHashMap;
pub use tasks::{Task, TaskId, Turn};

use crate::memory::{KernelSymbols, Memory};

type NamedCode = (Range<Address>, Vec<u8>);

/// Streams of packets, and all that is needed to decode them.
#[derive(Default)]
pub struct Source {
    pub info: Info,
    /// What ptrec was asked to record, if the recording says.
    pub settings: Option<Settings>,
    /// Which rules for deriving loss apply.
    pub evidence: Evidence,
    /// Why the recording's log may lack threads, if it may.
    pub incomplete: Option<GapCause>,
    pub streams: Vec<Stream>,
    pub tasks: Vec<Task>,
    /// Whether streams' turns say whose their packets are. Otherwise each stream is that of the task in its place.
    pub is_scheduled: bool,
    pub memory: Memory,
    pub kernel: KernelSymbols,
    /// The symbols of each guest's kernel.
    pub guests: Vec<KernelSymbols>,
    /// Names of generated code, in the order in which they were given.
    pub names: FxHashMap<SpaceId, Vec<NamedCode>>,
    pub clock: Clock,
    pub cpu: Option<CpuModel>,
    /// `None` if one of our software engines wrote the packets. Those anchor every event, count their loops and
    /// never defer a TIP.
    pub hardware: Option<Hardware>,
    /// Whether streams say how they end. A bare file just stops.
    pub has_end_events: bool,
    /// Whether records of code were lost, so that missing code is to be expected.
    pub is_damaged: bool,
    /// Whether only some of the code was recorded.
    pub is_filtered: bool,
    /// The parts of files that a PT unit traced, if that is known.
    pub address_filters: Vec<(Vec<u8>, Range<u64>)>,
}

impl Source {
    pub fn symbols(&self, machine: MachineId) -> &KernelSymbols {
        machine.index().checked_sub(1).map_or(&self.kernel, |guest| &self.guests[guest])
    }

    /// Only a supervisor sees signals.
    pub fn has_signal_events(&self) -> bool {
        self.has_end_events && !self.is_scheduled
    }

    fn add_name(&mut self, space: SpaceId, address: Address, length: u64, name: Vec<u8>) {
        self.names.entry(space).or_default().push((address..Address(address.0.saturating_add(length)), name));
    }
}

/// One thread's or one CPU's packets and events.
pub struct Stream {
    pub owner: Owner,
    pub open: Box<dyn Fn() -> anyhow::Result<Parts> + Send + Sync>,
    /// Its size in the units of [`Part::weight`].
    pub weight: u64,
    /// In a scheduled source, at least one.
    pub turns: Vec<Turn>,
    pub shifts: Vec<guest::Shift>,
}

impl Stream {
    pub fn new(
        owner: Owner,
        weight: u64,
        open: impl Fn() -> anyhow::Result<Parts> + Send + Sync + 'static,
    ) -> Self {
        Self { owner, open: Box::new(open), weight, turns: Vec::new(), shifts: Vec::new() }
    }

    /// The place of the turn in which a time lies.
    pub fn turn_at(&self, time: Ticks) -> usize {
        self.turns.partition_point(|turn| turn.from <= time).saturating_sub(1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    Thread(Pid, Tid),
    Cpu(u32),
}

impl std::fmt::Display for Owner {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Thread(pid, tid) => write!(f, "pid {pid} tid {tid}"),
            Self::Cpu(cpu) => write!(f, "cpu {cpu}"),
        }
    }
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
