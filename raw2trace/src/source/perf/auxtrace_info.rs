//! How perf set up the PT unit, from its `PERF_RECORD_AUXTRACE_INFO`.

use ptrec_raw::perf::Fields;
use ptrec_raw::{CpuModel, Ticks};
use ptrec_trace::Time;

use super::abi::PERF_AUXTRACE_INTEL_PT;
use crate::source::{AddressFilter, WallClock};

// The record holds a list of values. These are the indices of those that we use, under perf's names.
const PMU_TYPE: usize = 0;
const TIME_SHIFT: usize = 1;
const TIME_MULT: usize = 2;
const TIME_ZERO: usize = 3;
const CAP_USER_TIME_ZERO: usize = 4;
const HAVE_SCHED_SWITCH: usize = 7;
const SNAPSHOT_MODE: usize = 8;
const TSC_CTC_N: usize = 12;
const TSC_CTC_D: usize = 13;
const MAX_NONTURBO_RATIO: usize = 15;
const FILTER_STR_LEN: usize = 16;

// The values at `HAVE_SCHED_SWITCH` that mean `PERF_RECORD_SWITCH` and `PERF_RECORD_SWITCH_CPU_WIDE`.
const SWITCH_RECORDS: u64 = 2;
const CPU_WIDE_SWITCH_RECORDS: u64 = 3;

/// How far apart the two readings are that stand for perf's clock, in nanoseconds. Far enough that rounding is
/// negligible.
const CLOCK_SPAN: u64 = 1 << 40;

#[derive(Default)]
pub struct AuxtraceInfo {
    /// The `type` of the PT event.
    pub event_kind: u32,
    /// Absent where the kernel did not say how its clock follows the time-stamp counter.
    pub conversion: Option<TscConversion>,
    pub has_switch_records: bool,
    /// Whether those are about all threads, and not only the traced ones.
    pub is_cpu_wide: bool,
    pub takes_snapshots: bool,
    pub tsc_per_crystal: (u32, u32),
    pub nominal_ratio: u8,
    pub filter: Vec<u8>,
}

impl AuxtraceInfo {
    /// `None` if the record is about another kind of trace.
    pub fn parse(mut fields: Fields) -> Option<Self> {
        if fields.u64()? as u32 != PERF_AUXTRACE_INTEL_PT {
            return None;
        }
        // Older versions of perf have fewer values.
        let values: [u64; FILTER_STR_LEN + 1] = std::array::from_fn(|_| fields.u64().unwrap_or(0));
        let clock = TscConversion {
            shift: values[TIME_SHIFT],
            multiplier: values[TIME_MULT],
            zero: values[TIME_ZERO],
        };
        let is_usable =
            values[CAP_USER_TIME_ZERO] != 0 && (1..1 << 32).contains(&clock.multiplier) && clock.shift < 64;
        Some(Self {
            event_kind: values[PMU_TYPE] as u32,
            conversion: is_usable.then_some(clock),
            has_switch_records: values[HAVE_SCHED_SWITCH] >= SWITCH_RECORDS,
            is_cpu_wide: values[HAVE_SCHED_SWITCH] == CPU_WIDE_SWITCH_RECORDS,
            takes_snapshots: values[SNAPSHOT_MODE] != 0,
            tsc_per_crystal: (values[TSC_CTC_N] as u32, values[TSC_CTC_D] as u32),
            nominal_ratio: values[MAX_NONTURBO_RATIO] as u8,
            filter: fields.items(values[FILTER_STR_LEN], 1).unwrap_or_default().to_vec(),
        })
    }

    /// The parts of files that were traced. Nothing if the filter also has other kinds of term.
    pub fn traced_parts(&self) -> Vec<AddressFilter> {
        let text = String::from_utf8_lossy(&self.filter);
        let parts = text.split(',').map(|term| {
            let (range, path) = term.trim().strip_prefix("filter ")?.split_once('@')?;
            let (start, size) = range.split_once('/')?;
            let [start, size] = [start, size].map(|number| ptrec_cli::parse_address(number).ok());
            Some(AddressFilter {
                path: path.trim_end_matches('\0').into(),
                offsets: start?..start?.checked_add(size?)?,
            })
        });
        parts.collect::<Option<_>>().unwrap_or_default()
    }
}

/// perf's time is `zero + (ticks * multiplier >> shift)`, and wraps.
#[derive(Clone, Copy)]
pub struct TscConversion {
    shift: u64,
    multiplier: u64,
    zero: u64,
}

impl TscConversion {
    /// perf gives time 0 to the records that it makes up about the time before it began. That stays 0.
    pub fn ticks(self, time: u64) -> Ticks {
        let ticks = (u128::from(time.wrapping_sub(self.zero)) << self.shift) / u128::from(self.multiplier);
        Ticks(if time == 0 { 0 } else { ticks as u64 })
    }

    pub fn clock(self, start: u64) -> WallClock {
        WallClock::new(
            [start, start.saturating_add(CLOCK_SPAN)].map(|time| (self.ticks(time), Time(time))).to_vec(),
        )
    }
}

/// `GenuineIntel,6,78,3`.
pub fn parse_cpu(text: &str) -> Option<CpuModel> {
    crate::source::bare::parse_cpu(&text.strip_prefix("GenuineIntel,")?.replace(',', "/")).ok()
}
