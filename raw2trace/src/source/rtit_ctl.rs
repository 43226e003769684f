//! Bits of the PT event's `config`, which are those of the register `IA32_RTIT_CTL`, under the names of perf's terms.

/// Unless this is set, the driver ignores [`BRANCH`] and always traces branches.
pub const PT: u64 = 1 << 0;
pub const CYC: u64 = 1 << 1;
pub const MTC: u64 = 1 << 9;
pub const TSC: u64 = 1 << 10;
/// Turns return compression off.
pub const NORETCOMP: u64 = 1 << 11;
pub const BRANCH: u64 = 1 << 13;
pub const NOTNT: u64 = 1 << 55;

/// Bits 14 to 17. An MTC packet is written each time that the crystal clock has counted 2 to this power.
pub fn mtc_period(config: u64) -> u32 {
    (config >> 14 & 0xf) as u32
}
