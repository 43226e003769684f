//! What this machine's PT unit can do, and a configuration that it accepts.
//!
//! The kernel answers any unsupported setting with a bare EINVAL, so only supported ones are asked for.

use std::fs;
use std::path::{Path, PathBuf};

use ptrec_raw::CpuModel;

const FOLDER: &str = "/sys/bus/event_source/devices/intel_pt";

// These are part of the kernel's interface, and equal the bits of IA32_RTIT_CTL.
const PASS_THROUGH: u64 = 1 << 0;
const CYC: u64 = 1 << 1;
const MTC: u64 = 1 << 9;
const TSC: u64 = 1 << 10;
const NO_RETURN_COMPRESSION: u64 = 1 << 11;
const BRANCH: u64 = 1 << 13;
const MTC_PERIOD_SHIFT: u32 = 14;
const PSB_PERIOD_SHIFT: u32 = 24;

/// perf's choices: an MTC packet every 8 crystal clocks, and a PSB every 16 KiB.
const MTC_PERIOD: u32 = 3;
const PSB_PERIOD: u32 = 3;
const SHORTEST_PSB_DISTANCE: u64 = 2048;

#[derive(Clone, Debug, Default)]
pub struct Pmu {
    /// The value of `attr.type`, which the kernel assigns at boot.
    pub event_type: u32,
    pub nominal_ratio: u8,
    pub tsc_per_crystal: (u32, u32),
    pub counts_cycles: bool,
    pub address_ranges: u32,
    /// Bit n says whether the value n is legal.
    mtc_periods: u32,
    psb_periods: u32,
}

/// What is asked of the unit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wishes {
    pub cycles: bool,
    pub return_compression: bool,
}

impl Pmu {
    pub fn discover() -> Option<Self> {
        Self::read(Path::new(FOLDER))
    }

    fn read(folder: &Path) -> Option<Self> {
        let text =
            |name: PathBuf| fs::read_to_string(folder.join(name)).unwrap_or_default().trim().to_owned();
        let capability =
            |name: &str| u32::from_str_radix(&text(Path::new("caps").join(name)), 16).unwrap_or(0);
        let values = |feature, mask| if capability(feature) != 0 { capability(mask) } else { 0 };
        let ratio = text("tsc_art_ratio".into());
        let ratio = ratio.split_once(':').and_then(|(ticks, per)| ticks.parse().ok().zip(per.parse().ok()));
        Some(Self {
            event_type: text("type".into()).parse().ok()?,
            nominal_ratio: text("max_nonturbo_ratio".into()).parse().unwrap_or(0),
            tsc_per_crystal: ratio.unwrap_or_default(),
            counts_cycles: capability("psb_cyc") != 0,
            address_ranges: values("ip_filtering", "num_address_ranges"),
            mtc_periods: values("mtc", "mtc_periods"),
            psb_periods: values("psb_cyc", "psb_periods"),
        })
    }

    /// The value of `attr.config` for a ring of this size.
    pub fn config(&self, wishes: Wishes, ring_bytes: u64) -> u64 {
        let mut config = PASS_THROUGH | BRANCH | TSC;
        if !wishes.return_compression {
            config |= NO_RETURN_COMPRESSION;
        }
        if wishes.cycles && self.counts_cycles {
            config |= CYC;
        }
        // Without the crystal's ratio, MTC packets cannot be turned into time.
        if let Some(period) = nearest(self.mtc_periods, MTC_PERIOD).filter(|_| self.tsc_per_crystal.0 != 0) {
            config |= MTC | u64::from(period) << MTC_PERIOD_SHIFT;
        }
        // After a loss, decoding resumes at a PSB, so even a small ring must hold several.
        let fitting = (ring_bytes / 8 / SHORTEST_PSB_DISTANCE).max(1).ilog2();
        config
            | u64::from(nearest(self.psb_periods | 1, PSB_PERIOD.min(fitting)).unwrap_or(0))
                << PSB_PERIOD_SHIFT
    }
}

/// The greatest legal value up to the wanted one, or else the least.
fn nearest(legal: u32, wanted: u32) -> Option<u32> {
    (0..=wanted).rev().chain(wanted..16).find(|value| legal >> value & 1 == 1)
}

/// The CPU, for a decoder to know its errata.
pub fn cpu_model() -> CpuModel {
    let signature = super::obstacle::cpuid(1).eax;
    let field = |shift: u32, mask: u32| signature >> shift & mask;
    let family = field(8, 0xf) + if field(8, 0xf) == 0xf { field(20, 0xff) } else { 0 };
    CpuModel {
        family: family as u16,
        model: (field(16, 0xf) << 4 | field(4, 0xf)) as u8,
        stepping: field(0, 0xf) as u8,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pmu_with(files: &[(&str, &str)]) -> Pmu {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("caps")).unwrap();
        for (name, text) in [("type", "8")].iter().chain(files) {
            fs::write(folder.path().join(name), format!("{text}\n")).unwrap();
        }
        Pmu::read(folder.path()).unwrap()
    }

    #[test]
    fn skylake_gets_the_configuration_that_perf_uses() {
        let pmu = pmu_with(&[
            ("tsc_art_ratio", "168:2"),
            ("caps/mtc", "1"),
            ("caps/mtc_periods", "249"),
            ("caps/psb_cyc", "1"),
            ("caps/psb_periods", "3f"),
        ]);
        let wishes = Wishes { cycles: false, return_compression: true };
        assert_eq!(pmu.config(wishes, 4 << 20), 0x300_e601);
        assert_eq!(pmu.config(Wishes { cycles: true, ..wishes }, 8 << 10), 0xe603);
    }

    #[test]
    fn broadwell_is_not_asked_for_what_it_lacks() {
        assert_eq!(pmu_with(&[]).config(Wishes { cycles: true, return_compression: false }, 4 << 20), 0x2c01);
    }
}
