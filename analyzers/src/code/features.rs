//! The CPU features that an encoding needs, and the x86-64 levels of the System V ABI.

use iced_x86::{CpuidFeature, Mnemonic};
use ptrec_trace::{Encoding, Mode};
use ptrec_x86::Level;

use super::decode::{UNKNOWN, decode};

const BASE: &str = "x86-64";
const LAHF: &str = "lahf_lm";

/// The features that each level adds. The later forms of `xsave` are counted with it.
const LEVELS: [(Level, &str); 4] = [
    (Level::V1, "x86-64 cmov cx8 fpu fxsr mmx syscall sse sse2 cpuid tsc clfsh msr rdpmc sep"),
    (Level::V2, "cmpxchg16b lahf_lm popcnt sse3 sse4_1 sse4_2 ssse3"),
    (Level::V3, "avx avx2 bmi1 bmi2 f16c fma lzcnt movbe xsave xsavec xsaveopt"),
    (Level::V4, "avx512f avx512bw avx512cd avx512dq avx512vl"),
];

/// The level that promises a feature, if any does.
pub(crate) fn level_of(feature: &str) -> Option<Level> {
    let (level, _) = LEVELS.iter().find(|(_, features)| features.split(' ').any(|known| known == feature))?;
    Some(*level)
}

/// What an encoding asks of the CPU.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Demand {
    pub features: Vec<String>,
    /// Whether a CPU without those features runs it all the same.
    pub is_optional: bool,
}

pub(crate) fn demand(encoding: &Encoding) -> Demand {
    use Mnemonic::{
        Cldemote, Endbr32, Endbr64, Lahf, Prefetchit0, Prefetchit1, Prefetchw, Rdsspd, Rdsspq, Sahf, Tzcnt,
    };
    let Some(instruction) = decode(encoding) else {
        return Demand { features: vec![UNKNOWN.to_owned()], is_optional: false };
    };
    let mut features: Vec<String> = instruction.cpuid_features().iter().copied().map(name).collect();
    // The first 64-bit CPUs lacked these two in 64-bit mode only.
    if matches!(instruction.mnemonic(), Lahf | Sahf) && encoding.mode == Mode::Bits64 {
        features = vec![LAHF.to_owned()];
    }
    if features.iter().any(|feature| feature.starts_with("avx512")) {
        features.push("avx512f".to_owned());
    }
    features.sort();
    features.dedup();
    // Older CPUs run these as `nop`, and `tzcnt` as `bsf`.
    let optional = [Endbr32, Endbr64, Rdsspd, Rdsspq, Tzcnt, Prefetchw, Prefetchit0, Prefetchit1, Cldemote];
    Demand { features, is_optional: optional.contains(&instruction.mnemonic()) }
}

fn name(feature: CpuidFeature) -> String {
    match format!("{feature:?}").to_lowercase() {
        name if name.starts_with("intel") || ["x64", "multibytenop", "pause"].contains(&&*name) => {
            BASE.to_owned()
        }
        name if name.starts_with("fpu") => "fpu".to_owned(),
        name => name,
    }
}

/// Every feature's name.
pub(crate) fn names() -> Vec<String> {
    CpuidFeature::values().map(name).chain([LAHF.to_owned()]).collect()
}

/// A name without its case and separators, so that `SSE4.1` and `AVX-512F` match.
pub(crate) fn normalized(name: &str) -> String {
    name.to_lowercase().replace(['-', '_', '.', ' '], "")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::code::decode::tests::encoding;

    #[test]
    fn every_feature_of_a_level_is_one_that_an_encoding_can_need() {
        let known = names();
        for feature in LEVELS.iter().flat_map(|(_, features)| features.split(' ')) {
            assert!(known.iter().any(|name| name == feature), "{feature}");
        }
    }

    #[test]
    fn older_cpus_accept_tzcnt_but_not_lzcnt() {
        assert_eq!(
            demand(&encoding("f30fbcc0")),
            Demand { features: vec!["bmi1".into()], is_optional: true }
        );
        assert_eq!(
            demand(&encoding("f30fbdc0")),
            Demand { features: vec!["lzcnt".into()], is_optional: false }
        );
        assert_eq!(demand(&encoding("62f17d28fcc1")).features, ["avx512bw", "avx512f", "avx512vl"]);
    }
}
