//! The model-specific registers of the PT unit, and of the PMU that reports its interrupt.

use std::collections::BTreeMap;

use crate::instruction::is_kernel;
use crate::timing::BUS_RATIO;

pub const CONTROL: u32 = 0x570;
const STATUS: u32 = 0x571;
pub const OUTPUT_BASE: u32 = 0x560;
const OUTPUT_POSITION: u32 = 0x561;
const ADDRESS_RANGES: u32 = 0x580;
const PLATFORM_INFO: u32 = 0xce;
const PMU_STATUS: u32 = 0x38e;
const PMU_STATUS_RESET: u32 = 0x390;

/// `IA32_RTIT_CTL`.
#[derive(Clone, Copy, Default)]
pub struct Control(pub u64);

impl Control {
    fn bit(self, number: u32) -> bool {
        self.0 >> number & 1 == 1
    }

    pub fn enabled(self) -> bool {
        self.bit(0)
    }

    pub fn traces_kernel(self) -> bool {
        self.bit(2)
    }

    /// Whether control flow at this address is traced. Linux's half of the addresses stands for ring 0.
    #[inline]
    pub fn traces(self, address: u64) -> bool {
        self.bit(13) && if is_kernel(address) { self.traces_kernel() } else { self.bit(3) }
    }

    pub fn uses_tables(self) -> bool {
        self.bit(8)
    }

    pub fn stamps_time(self) -> bool {
        self.bit(10)
    }

    pub fn compresses_returns(self) -> bool {
        !self.bit(11)
    }

    /// Which bit of the crystal clock makes an MTC packet.
    pub fn mtc_shift(self) -> Option<u64> {
        self.bit(9).then_some(self.0 >> 14 & 15)
    }

    /// The fewest cycles that make a CYC packet.
    pub fn cycle_threshold(self) -> Option<u64> {
        self.bit(1).then_some(1 << (self.0 >> 19 & 15).saturating_sub(1))
    }

    pub fn bytes_between_psbs(self) -> u64 {
        2048 << (self.0 >> 24 & 15)
    }
}

/// Registers that QEMU would read as zero.
#[derive(Default)]
pub struct Msrs {
    pub control: Control,
    pub status: u64,
    pub output_base: u64,
    pub output_position: u64,
    pub pmu_status: u64,
    /// The address ranges, and the counters. Those count nothing, but Linux checks that they keep what it writes.
    counters: BTreeMap<u32, u64>,
}

impl Msrs {
    pub const STATUS_ERROR: u64 = 1 << 4;
    pub const STATUS_STOPPED: u64 = 1 << 5;
    pub const START_OF_TABLE: u64 = 0x7f;
    pub const PMU_STATUS_PT: u64 = 1 << 55;

    /// The register's value, unless it is QEMU's own.
    pub fn read(&self, number: u32) -> Option<u64> {
        match number {
            CONTROL => Some(self.control.0),
            STATUS => Some(self.status),
            OUTPUT_BASE => Some(self.output_base),
            OUTPUT_POSITION => Some(self.output_position),
            PLATFORM_INFO => Some(u64::from(BUS_RATIO) << 8),
            PMU_STATUS => Some(self.pmu_status),
            _ => self.counters.get(&number).copied(),
        }
    }

    pub fn write(&mut self, number: u32, value: u64) {
        match number {
            CONTROL => self.control = Control(value),
            STATUS => self.status = value,
            OUTPUT_BASE => self.output_base = value,
            OUTPUT_POSITION => self.output_position = value,
            PMU_STATUS_RESET => self.pmu_status &= !value,
            0xc1..=0xc4 | ADDRESS_RANGES..=0x583 | 0x186..=0x189 | 0x309..=0x30b | 0x38d | 0x38f => {
                _ = self.counters.insert(number, value)
            }
            _ => {}
        }
    }

    /// The address ranges that tracing is limited to, if to any.
    pub fn filters(&self) -> Vec<std::ops::RangeInclusive<u64>> {
        let bound = |number| self.read(ADDRESS_RANGES + number).unwrap_or(0);
        let used = (0..2).filter(|range| self.control.0 >> (32 + 4 * range) & 15 == 1);
        used.map(|range| bound(2 * range)..=bound(2 * range + 1)).collect()
    }

    /// The bytes since the last PSB. Zero asks for one, and is what the driver writes to begin a new trace.
    pub fn packet_byte_count(&self) -> u64 {
        self.status >> 32
    }

    pub fn set_packet_byte_count(&mut self, count: u64) {
        self.status = self.status & 0xffff_ffff | count.clamp(1, 0x1_ffff) << 32;
    }
}
