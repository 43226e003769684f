//! What this machine's PT unit can do, and a configuration that it accepts.
//!
//! The kernel answers any unsupported setting with a bare EINVAL, so only supported ones are asked for.

use std::fs;
use std::path::Path;

const FOLDER: &str = "/sys/bus/event_source/devices/intel_pt";

// The bits of `attr.config`, named as in the folder's `format/`. They are part of the kernel's interface, and all but
// the first equal the bits of IA32_RTIT_CTL.
/// Passes `BRANCH` through to the CPU. Without it the driver always traces branches, and refuses that bit.
const PT: u64 = 1 << 0;
const CYC: u64 = 1 << 1;
const MTC: u64 = 1 << 9;
const TSC: u64 = 1 << 10;
const NORETCOMP: u64 = 1 << 11;
const BRANCH: u64 = 1 << 13;
const MTC_PERIOD_SHIFT: u32 = 14;
const PSB_PERIOD_SHIFT: u32 = 24;
/// Both periods are fields of four bits.
const PERIOD_VALUES: u32 = 16;

/// perf's choice: an MTC packet every 2 to this power of crystal clocks.
const MTC_PERIOD: u32 = 3;
/// perf's choice: a PSB every 16 KiB, which is [`SHORTEST_PSB_DISTANCE`] times 2 to this power.
const PSB_PERIOD: u32 = 3;
const SHORTEST_PSB_DISTANCE: u64 = 2048;
/// After a loss, decoding resumes at a PSB, so even a small AUX area should hold this many.
const PSBS_PER_AUX_AREA: u64 = 8;

/// The `intel_pt` PMU, as sysfs describes it.
#[derive(Clone, Debug, Default)]
pub struct Pmu {
    /// The value of `attr.type`, which the kernel assigns at boot.
    pub event_type: u32,
    /// `max_nonturbo_ratio`, with which a decoder turns cycles into time.
    pub nominal_ratio: u8,
    /// `tsc_art_ratio`, as numerator and denominator, with which it turns MTC packets into time. Zero if unknown.
    pub tsc_per_crystal: (u32, u32),
    /// Whether it can write CYC packets.
    pub counts_cycles: bool,
    /// How many address filters it has.
    pub address_ranges: u32,
    /// In these two, bit n says whether the value n is legal.
    mtc_periods: u32,
    psb_periods: u32,
}

/// The config terms that the user can choose. One that the unit lacks is left out.
#[derive(Clone, Copy, Debug, Default)]
pub struct PtTerms {
    /// perf's `cyc`.
    pub cycles: bool,
    /// The opposite of perf's `noretcomp`.
    pub return_compression: bool,
}

impl Pmu {
    pub fn discover() -> Option<Self> {
        Self::read(Path::new(FOLDER))
    }

    fn read(folder: &Path) -> Option<Self> {
        let text = |name: &str| fs::read_to_string(folder.join(name)).unwrap_or_default().trim().to_owned();
        let capability = |name: &str| u32::from_str_radix(&text(&format!("caps/{name}")), 16).unwrap_or(0);
        let values = |feature, mask| if capability(feature) != 0 { capability(mask) } else { 0 };
        let ratio = text("tsc_art_ratio");
        let ratio = ratio.split_once(':').and_then(|(ticks, per)| ticks.parse().ok().zip(per.parse().ok()));
        Some(Self {
            event_type: text("type").parse().ok()?,
            nominal_ratio: text("max_nonturbo_ratio").parse().unwrap_or(0),
            tsc_per_crystal: ratio.unwrap_or_default(),
            counts_cycles: capability("psb_cyc") != 0,
            address_ranges: values("ip_filtering", "num_address_ranges"),
            mtc_periods: values("mtc", "mtc_periods"),
            psb_periods: values("psb_cyc", "psb_periods"),
        })
    }

    /// The value of `attr.config` for an AUX area of this size.
    pub fn config(&self, terms: PtTerms, aux_bytes: u64) -> u64 {
        let mut config = PT | BRANCH | TSC;
        if !terms.return_compression {
            config |= NORETCOMP;
        }
        if terms.cycles && self.counts_cycles {
            config |= CYC;
        }
        // Without the crystal's ratio, MTC packets cannot be turned into time.
        if self.tsc_per_crystal.0 != 0
            && let Some(period) = nearest(self.mtc_periods, MTC_PERIOD)
        {
            config |= MTC | u64::from(period) << MTC_PERIOD_SHIFT;
        }
        let fitting_period = (aux_bytes / PSBS_PER_AUX_AREA / SHORTEST_PSB_DISTANCE).max(1).ilog2();
        // The period 0 is always legal, since it leaves the field unset.
        let psb_period = nearest(self.psb_periods | 1, PSB_PERIOD.min(fitting_period)).unwrap_or(0);
        config | u64::from(psb_period) << PSB_PERIOD_SHIFT
    }
}

/// The greatest legal value up to the wanted one, or else the least.
fn nearest(legal: u32, wanted: u32) -> Option<u32> {
    (0..=wanted).rev().chain(wanted..PERIOD_VALUES).find(|value| legal >> value & 1 == 1)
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
        let terms = PtTerms { cycles: false, return_compression: true };
        assert_eq!(pmu.config(terms, 4 << 20), 0x300_e601);
        assert_eq!(pmu.config(PtTerms { cycles: true, ..terms }, 8 << 10), 0xe603);
    }

    #[test]
    fn broadwell_is_not_asked_for_what_it_lacks() {
        assert_eq!(
            pmu_with(&[]).config(PtTerms { cycles: true, return_compression: false }, 4 << 20),
            0x2c01
        );
    }
}
