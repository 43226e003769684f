//! What CPUID says about the PT unit.

use crate::timing::TICKS_PER_CRYSTAL;

const HAS_PT: u32 = 1 << 25;
const INVARIANT_TSC: u32 = 1 << 8;

const PSB_AND_CYC: u32 = 1 << 1;
const ADDRESS_FILTERS: u32 = 1 << 2;
const MTC: u32 = 1 << 3;
const TOPA: u32 = 1 << 0;
const TOPA_MANY_ENTRIES: u32 = 1 << 1;
const SINGLE_RANGE: u32 = 1 << 2;
/// Emulated code is slow, so the shorter periods of real CPUs would fill the trace with time.
const MTC_PERIODS: u32 = 1 << 6 | 1 << 9;
const CYCLE_THRESHOLDS: u32 = 0x3fff;
const PSB_PERIODS: u32 = 0x3f;
const ADDRESS_RANGES: u32 = 2;

/// Amends QEMU's answer: EAX, EBX, ECX and EDX.
pub fn amend(leaf: u32, subleaf: u32, [a, b, c, d]: [u32; 4]) -> [u32; 4] {
    match (leaf, subleaf) {
        (0x7, 0) => [a, b | HAS_PT, c, d],
        // The core PMU's handler dispatches the PT interrupt, so one has to probe: version 2, with four counters.
        // It offers no events, because QEMU cannot run RDPMC.
        (0xa, _) => [0x0730_0402, 0x7f, 0, 0x603],
        (0x14, 0) => [1, PSB_AND_CYC | ADDRESS_FILTERS | MTC, TOPA | TOPA_MANY_ENTRIES | SINGLE_RANGE, 0],
        (0x14, 1) => [MTC_PERIODS << 16 | ADDRESS_RANGES, PSB_PERIODS << 16 | CYCLE_THRESHOLDS, 0, 0],
        (0x14, _) => [0; 4],
        (0x15, _) => [1, TICKS_PER_CRYSTAL as u32, 0, 0],
        (0x8000_0007, _) => [a, b, c, d | INVARIANT_TSC],
        _ => [a, b, c, d],
    }
}
