//! The microarchitecture levels of the x86-64 psABI, as in `-march=x86-64-v3`.

use std::fmt;
use std::str::FromStr;

/// A set of CPU features. Each level includes those below it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// The baseline, up to SSE2.
    V1 = 1,
    /// Up to SSE4.2, with `popcnt` and `cmpxchg16b`.
    V2,
    /// Up to AVX2, with BMI and FMA.
    V3,
    /// AVX-512.
    V4,
}

impl FromStr for Level {
    type Err = &'static str;

    /// Accepts `x86-64-v3`, `v3` and `3`, in any letter case and with any separators. Plain `x86-64` is the baseline.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.to_ascii_lowercase().replace(['-', '_', '.', ' '], "");
        if text == "x8664" {
            return Ok(Self::V1);
        }
        match text.strip_prefix("x8664").unwrap_or(&text).trim_start_matches('v') {
            "1" => Ok(Self::V1),
            "2" => Ok(Self::V2),
            "3" => Ok(Self::V3),
            "4" => Ok(Self::V4),
            _ => Err("expected x86-64-v1, x86-64-v2, x86-64-v3 or x86-64-v4"),
        }
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "x86-64-v{}", *self as u8)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_level_is_read_as_people_type_it() {
        for text in ["x86-64-v3", "X86_64_V3", "x86-64 v3", "v3", "3"] {
            assert_eq!(text.parse(), Ok(Level::V3), "{text}");
        }
        assert_eq!("x86-64".parse(), Ok(Level::V1));
        for text in ["", "v", "v5", "x86"] {
            assert!(text.parse::<Level>().is_err(), "{text}");
        }
        assert_eq!(Level::V2.to_string(), "x86-64-v2");
    }
}
