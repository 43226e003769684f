//! The model-specific registers of the PT unit, and of the PMU that reports its interrupt.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::instruction::is_kernel;

const IA32_PMC0: u32 = 0xc1;
const IA32_PMC3: u32 = 0xc4;
const MSR_PLATFORM_INFO: u32 = 0xce;
const IA32_PERFEVTSEL0: u32 = 0x186;
const IA32_PERFEVTSEL3: u32 = 0x189;
const IA32_FIXED_CTR0: u32 = 0x309;
const IA32_FIXED_CTR2: u32 = 0x30b;
const IA32_FIXED_CTR_CTRL: u32 = 0x38d;
const IA32_PERF_GLOBAL_STATUS: u32 = 0x38e;
const IA32_PERF_GLOBAL_CTRL: u32 = 0x38f;
const IA32_PERF_GLOBAL_STATUS_RESET: u32 = 0x390;
pub const IA32_RTIT_OUTPUT_BASE: u32 = 0x560;
const IA32_RTIT_OUTPUT_MASK_PTRS: u32 = 0x561;
pub const IA32_RTIT_CTL: u32 = 0x570;
const IA32_RTIT_STATUS: u32 = 0x571;
/// Each address range has a register A for its first address, and then B for its last.
const IA32_RTIT_ADDR0_A: u32 = 0x580;
const IA32_RTIT_ADDR1_B: u32 = 0x583;

/// How many address ranges the unit has.
pub const ADDRESS_RANGES: u32 = 2;
/// Reported as both the nominal and the current core-to-bus ratio, so that a cycle is a tick of the TSC.
pub const BUS_RATIO: u8 = 20;
/// Where `MSR_PLATFORM_INFO` has the maximum non-turbo ratio.
const PLATFORM_INFO_RATIO_SHIFT: u32 = 8;

/// `IA32_RTIT_CTL`.
#[derive(Clone, Copy, Default)]
pub struct RtitCtl(pub u64);

impl RtitCtl {
    const TRACE_EN: u64 = 1 << 0;
    const CYC_EN: u64 = 1 << 1;
    const OS: u64 = 1 << 2;
    const USER: u64 = 1 << 3;
    const TOPA: u64 = 1 << 8;
    const MTC_EN: u64 = 1 << 9;
    const TSC_EN: u64 = 1 << 10;
    const DIS_RETC: u64 = 1 << 11;
    const BRANCH_EN: u64 = 1 << 13;
    // Where its fields of four bits begin.
    const MTC_FREQ: u32 = 14;
    const CYC_THRESH: u32 = 19;
    const PSB_FREQ: u32 = 24;
    const ADDR0_CFG: u32 = 32;
    /// The value of ADDRn_CFG with which a range limits tracing.
    const ADDR_CFG_FILTER_EN: u64 = 1;
    /// The distance between PSBs where PSBFreq is 0. Each step doubles it.
    const SHORTEST_PSB_DISTANCE: u64 = 2048;

    fn has(self, bit: u64) -> bool {
        self.0 & bit != 0
    }

    fn field(self, shift: u32) -> u64 {
        self.0 >> shift & 0xf
    }

    pub fn trace_en(self) -> bool {
        self.has(Self::TRACE_EN)
    }

    pub fn traces_kernel(self) -> bool {
        self.has(Self::OS)
    }

    /// Whether control flow at this address is traced. Linux's half of the addresses stands for ring 0.
    #[inline]
    pub fn traces(self, address: u64) -> bool {
        self.has(Self::BRANCH_EN) && self.has(if is_kernel(address) { Self::OS } else { Self::USER })
    }

    /// Whether output goes through ToPA tables, and not into a single range.
    pub fn topa(self) -> bool {
        self.has(Self::TOPA)
    }

    pub fn tsc_en(self) -> bool {
        self.has(Self::TSC_EN)
    }

    pub fn compresses_returns(self) -> bool {
        !self.has(Self::DIS_RETC)
    }

    /// Which bit of the crystal clock makes an MTC packet, if those are enabled.
    pub fn mtc_shift(self) -> Option<u64> {
        self.has(Self::MTC_EN).then_some(self.field(Self::MTC_FREQ))
    }

    /// The fewest cycles that make a CYC packet, if those are enabled.
    pub fn cycle_threshold(self) -> Option<u64> {
        self.has(Self::CYC_EN).then_some(1 << self.field(Self::CYC_THRESH).saturating_sub(1))
    }

    pub fn bytes_between_psbs(self) -> u64 {
        Self::SHORTEST_PSB_DISTANCE << self.field(Self::PSB_FREQ)
    }

    fn filters_by(self, range: u32) -> bool {
        self.field(Self::ADDR0_CFG + 4 * range) == Self::ADDR_CFG_FILTER_EN
    }
}

/// Registers that QEMU would read as zero.
#[derive(Default)]
pub struct Msrs {
    pub ctl: RtitCtl,
    pub status: u64,
    pub output_base: u64,
    pub output_mask_ptrs: u64,
    pub perf_global_status: u64,
    /// Registers that only keep what is written: the address ranges, and the counters. Those count nothing, but Linux
    /// checks that they keep their values.
    plain: BTreeMap<u32, u64>,
}

impl Msrs {
    /// Error, in `IA32_RTIT_STATUS`.
    pub const STATUS_ERROR: u64 = 1 << 4;
    /// Stopped, in `IA32_RTIT_STATUS`.
    pub const STATUS_STOPPED: u64 = 1 << 5;
    /// PacketByteCnt, in `IA32_RTIT_STATUS`, has 17 bits.
    const PACKET_BYTE_CNT_SHIFT: u32 = 32;
    const LARGEST_PACKET_BYTE_CNT: u64 = 0x1_ffff;
    /// Trace_ToPA_PMI, in `IA32_PERF_GLOBAL_STATUS`.
    pub const TRACE_TOPA_PMI: u64 = 1 << 55;

    /// The register's value, unless it is QEMU's own.
    pub fn read(&self, number: u32) -> Option<u64> {
        match number {
            IA32_RTIT_CTL => Some(self.ctl.0),
            IA32_RTIT_STATUS => Some(self.status),
            IA32_RTIT_OUTPUT_BASE => Some(self.output_base),
            IA32_RTIT_OUTPUT_MASK_PTRS => Some(self.output_mask_ptrs),
            MSR_PLATFORM_INFO => Some(u64::from(BUS_RATIO) << PLATFORM_INFO_RATIO_SHIFT),
            IA32_PERF_GLOBAL_STATUS => Some(self.perf_global_status),
            _ => self.plain.get(&number).copied(),
        }
    }

    pub fn write(&mut self, number: u32, value: u64) {
        match number {
            IA32_RTIT_CTL => self.ctl = RtitCtl(value),
            IA32_RTIT_STATUS => self.status = value,
            IA32_RTIT_OUTPUT_BASE => self.output_base = value,
            IA32_RTIT_OUTPUT_MASK_PTRS => self.output_mask_ptrs = value,
            IA32_PERF_GLOBAL_STATUS_RESET => self.perf_global_status &= !value,
            IA32_RTIT_ADDR0_A..=IA32_RTIT_ADDR1_B
            | IA32_PMC0..=IA32_PMC3
            | IA32_PERFEVTSEL0..=IA32_PERFEVTSEL3
            | IA32_FIXED_CTR0..=IA32_FIXED_CTR2
            | IA32_FIXED_CTR_CTRL
            | IA32_PERF_GLOBAL_CTRL => {
                self.plain.insert(number, value);
            }
            _ => {}
        }
    }

    /// The address ranges that tracing is limited to, if to any.
    pub fn filters(&self) -> Vec<RangeInclusive<u64>> {
        let bound = |number| self.read(IA32_RTIT_ADDR0_A + number).unwrap_or(0);
        let used = (0..ADDRESS_RANGES).filter(|&range| self.ctl.filters_by(range));
        used.map(|range| bound(2 * range)..=bound(2 * range + 1)).collect()
    }

    /// The bytes since the last PSB. Zero asks for one, and is what the driver writes to begin a new trace.
    pub fn packet_byte_count(&self) -> u64 {
        self.status >> Self::PACKET_BYTE_CNT_SHIFT
    }

    /// It is never set to zero, which would be taken for the driver's request.
    pub fn set_packet_byte_count(&mut self, count: u64) {
        let flags = self.status & ((1 << Self::PACKET_BYTE_CNT_SHIFT) - 1);
        self.status = flags | count.clamp(1, Self::LARGEST_PACKET_BYTE_CNT) << Self::PACKET_BYTE_CNT_SHIFT;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_drivers_writes_set_up_a_filter_on_user_code() {
        let mut msrs = Msrs::default();
        msrs.write(0x582, 0x40_1000); // IA32_RTIT_ADDR1_A
        msrs.write(0x583, 0x40_1fff); // IA32_RTIT_ADDR1_B
        msrs.write(0x570, 0x10_0300_e709); // ADDR1_CFG, PSBFreq, MTCFreq, BranchEn, TSCEn, MTCEn, ToPA, User, TraceEn
        assert_eq!(msrs.filters(), [0x40_1000..=0x40_1fff]);
        let ctl = msrs.ctl;
        assert!(ctl.trace_en() && ctl.topa() && ctl.tsc_en() && ctl.compresses_returns());
        assert!(ctl.traces(0x40_1000) && !ctl.traces(0xffff_ffff_8100_0000));
        assert_eq!(
            (ctl.mtc_shift(), ctl.cycle_threshold(), ctl.bytes_between_psbs()),
            (Some(3), None, 16 << 10)
        );
    }
}
