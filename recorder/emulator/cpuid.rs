//! What CPUID says about the PT unit.

use crate::msr::ADDRESS_RANGES;

/// The ratio of the TSC to the crystal clock, which MTC packets count.
pub const TICKS_PER_CRYSTAL: u64 = 256;

const LEAF_EXTENDED_FEATURES: u32 = 0x7;
const LEAF_PERFORMANCE_MONITORING: u32 = 0xa;
const LEAF_PROCESSOR_TRACE: u32 = 0x14;
const LEAF_TSC_RATIO: u32 = 0x15;
const LEAF_POWER_MANAGEMENT: u32 = 0x8000_0007;

/// In EBX of the extended features.
const INTEL_PT: u32 = 1 << 25;
/// In EDX of the power management's leaf.
const INVARIANT_TSC: u32 = 1 << 8;

/// EAX: version 2, with 4 general counters of 48 bits, and 7 events listed in EBX. EBX: all of those are missing,
/// because QEMU cannot run RDPMC. EDX: 3 fixed counters of 48 bits.
const PERFORMANCE_MONITORING: [u32; 4] = [0x0730_0402, 0x7f, 0, 0x603];

// EBX of PT's first subleaf.
const PSB_AND_CYC: u32 = 1 << 1;
const IP_FILTERING: u32 = 1 << 2;
const MTC: u32 = 1 << 3;
// Its ECX.
const TOPA: u32 = 1 << 0;
const TOPA_MANY_ENTRIES: u32 = 1 << 1;
const SINGLE_RANGE: u32 = 1 << 2;
// The second subleaf has a bit for each legal value of these fields of `IA32_RTIT_CTL`.
/// Emulated code is slow, so the shorter periods of real CPUs would fill the trace with time.
const MTC_PERIODS: u32 = 1 << 6 | 1 << 9;
const CYCLE_THRESHOLDS: u32 = 0x3fff;
const PSB_PERIODS: u32 = 0x3f;

/// Amends QEMU's answer.
pub fn amend(leaf: u32, subleaf: u32, [eax, ebx, ecx, edx]: [u32; 4]) -> [u32; 4] {
    const HIGHEST_PT_SUBLEAF: u32 = 1;
    match (leaf, subleaf) {
        (LEAF_EXTENDED_FEATURES, 0) => [eax, ebx | INTEL_PT, ecx, edx],
        // Linux dispatches the PT interrupt from the core PMU's handler, so it has to find a PMU.
        (LEAF_PERFORMANCE_MONITORING, _) => PERFORMANCE_MONITORING,
        (LEAF_PROCESSOR_TRACE, 0) => {
            [HIGHEST_PT_SUBLEAF, PSB_AND_CYC | IP_FILTERING | MTC, TOPA | TOPA_MANY_ENTRIES | SINGLE_RANGE, 0]
        }
        (LEAF_PROCESSOR_TRACE, 1) => {
            [MTC_PERIODS << 16 | ADDRESS_RANGES, PSB_PERIODS << 16 | CYCLE_THRESHOLDS, 0, 0]
        }
        (LEAF_PROCESSOR_TRACE, _) => [0; 4],
        (LEAF_TSC_RATIO, _) => [1, TICKS_PER_CRYSTAL as u32, 0, 0],
        (LEAF_POWER_MANAGEMENT, _) => [eax, ebx, ecx, edx | INVARIANT_TSC],
        _ => [eax, ebx, ecx, edx],
    }
}
