//! How perf set up the PT unit, from its `AUXTRACE_INFO` record.

use std::ops::Range;

use ptrec_raw::perf::Fields;
use ptrec_raw::{CpuModel, Ticks};
use ptrec_trace::Time;

use crate::source::Clock;

const INTEL_PT: u32 = 1;

#[derive(Default)]
pub struct Settings {
    /// The `type` of the PT event.
    pub event_kind: u32,
    /// Absent where the kernel did not say how its clock follows the time-stamp counter.
    pub conversion: Option<Conversion>,
    pub has_switch_records: bool,
    /// Whether those are about all threads, and not only the traced ones.
    pub is_cpu_wide: bool,
    pub takes_snapshots: bool,
    pub tsc_per_crystal: (u32, u32),
    pub nominal_ratio: u8,
    pub filter: Vec<u8>,
}

impl Settings {
    /// `None` if the record is about another kind of trace.
    pub fn parse(mut fields: Fields) -> Option<Self> {
        (fields.u64()? as u32 == INTEL_PT).then_some(())?;
        // Older versions of perf have fewer values.
        let values: [u64; 17] = std::array::from_fn(|_| fields.u64().unwrap_or(0));
        let [event_kind, shift, multiplier, zero, has_zero, _, _, switches, snapshots, ..] = values;
        let is_usable = has_zero != 0 && (1..1 << 32).contains(&multiplier) && shift < 64;
        Some(Self {
            event_kind: event_kind as u32,
            conversion: is_usable.then_some(Conversion { shift, multiplier, zero }),
            has_switch_records: switches >= 2,
            is_cpu_wide: switches == 3,
            takes_snapshots: snapshots != 0,
            tsc_per_crystal: (values[12] as u32, values[13] as u32),
            nominal_ratio: values[15] as u8,
            filter: fields.items(values[16], 1).unwrap_or_default().to_vec(),
        })
    }

    /// The parts of files that were traced. Nothing if the filter also has other kinds of term.
    pub fn traced_parts(&self) -> Vec<(Vec<u8>, Range<u64>)> {
        let text = String::from_utf8_lossy(&self.filter);
        let parts = text.split(',').map(|term| {
            let (range, path) = term.trim().strip_prefix("filter ")?.split_once('@')?;
            let (start, size) = range.split_once('/')?;
            let [start, size] = [start, size].map(|number| ptrec_cli::parse_address(number).ok());
            Some((path.trim_end_matches('\0').into(), start?..start?.checked_add(size?)?))
        });
        parts.collect::<Option<_>>().unwrap_or_default()
    }
}

/// perf's time is `zero + (ticks * multiplier >> shift)`, and wraps.
#[derive(Clone, Copy)]
pub struct Conversion {
    shift: u64,
    multiplier: u64,
    zero: u64,
}

impl Conversion {
    /// What perf made up about the time before it began has time 0, and keeps it.
    pub fn ticks(self, time: u64) -> Ticks {
        let ticks = (u128::from(time.wrapping_sub(self.zero)) << self.shift) / u128::from(self.multiplier);
        Ticks(if time == 0 { 0 } else { ticks as u64 })
    }

    pub fn clock(self, start: u64) -> Clock {
        Clock::new([start, start.saturating_add(1 << 40)].map(|time| (self.ticks(time), Time(time))).to_vec())
    }
}

/// `GenuineIntel,6,78,3`.
pub fn parse_cpu(text: &str) -> Option<CpuModel> {
    crate::source::bare::parse_cpu(&text.strip_prefix("GenuineIntel,")?.replace(',', "/")).ok()
}
