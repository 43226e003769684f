//! What `cpuid` answers under `--cpuid` and `--repeatable`.

use std::arch::x86_64::{__cpuid_count, CpuidResult};
use std::fmt;
use std::str::FromStr;

use anyhow::{Result, ensure};

const EAX: usize = 0;
const EBX: usize = 1;
const ECX: usize = 2;
const EDX: usize = 3;
const EXTENDED: u32 = 0x8000_0000;

/// Leaf, register, the level that needs them, and feature bits. All others in these leaves are hidden.
const FEATURES: [(u32, usize, u8, &[u32]); 8] = [
    (1, EDX, 1, &[0, 4, 8, 15, 19, 23, 24, 25, 26]), // fpu tsc cx8 cmov clflush mmx fxsr sse sse2
    (EXTENDED + 1, EDX, 1, &[11, 20, 29]),           // syscall nx lm
    (1, ECX, 2, &[0, 9, 13, 19, 20, 23]),            // sse3 ssse3 cx16 sse4.1 sse4.2 popcnt
    (EXTENDED + 1, ECX, 2, &[0]),                    // lahf
    (1, ECX, 3, &[12, 22, 26, 27, 28, 29]),          // fma movbe xsave osxsave avx f16c
    (7, EBX, 3, &[3, 5, 8]),                         // bmi1 avx2 bmi2
    (EXTENDED + 1, ECX, 3, &[5]),                    // lzcnt
    (7, EBX, 4, &[16, 17, 28, 30, 31]),              // avx512 f dq cd bw vl
];

/// A level of the x86-64 psABI, from 1 to 4.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Level(u8);

impl FromStr for Level {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.to_ascii_lowercase().replace(['-', '_', ' '], "");
        match text.strip_prefix("x8664").unwrap_or(&text).trim_start_matches('v') {
            "" if text == "x8664" => Ok(Self(1)),
            digit @ ("1" | "2" | "3" | "4") => Ok(Self(digit.as_bytes()[0] - b'0')),
            _ => Err("expected x86-64, x86-64-v2, x86-64-v3 or x86-64-v4"),
        }
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "x86-64-v{}", self.0)
    }
}

#[derive(Clone, Copy)]
pub struct Cpuid {
    pub level: Level,
    /// Whether the vendor, model and caches are fixed too. glibc tunes its routines by them.
    fixed: bool,
}

impl Cpuid {
    pub fn new(level: Option<Level>, fixed: bool) -> Result<Option<Self>> {
        let Some(level) = level.or(fixed.then_some(Level(2))) else { return Ok(None) };
        let cpuid = Self { level, fixed };
        let is_present = |&(leaf, register, ..): &(u32, usize, u8, &[u32])| {
            cpuid.features(leaf, register) & !real(leaf, 0)[register] == 0
        };
        ensure!(
            FEATURES.iter().all(is_present),
            "this CPU lacks features of {level}; --cpuid can only hide features"
        );
        Ok(Some(cpuid))
    }

    /// EAX, EBX, ECX and EDX.
    pub fn answer(&self, leaf: u32, subleaf: u32) -> [u32; 4] {
        let mut answer = if self.fixed { fixed(leaf, subleaf) } else { real(leaf, subleaf) };
        let feature_registers: &[usize] = match (leaf, subleaf) {
            (1 | 0x8000_0001, _) => &[ECX, EDX],
            (7, 0) => &[EAX, EBX, ECX, EDX],
            (0xd, 1) => &[EAX],
            (0x8000_0008, _) => &[EBX],
            (7 | 0x12 | 0x14 | 0x19 | 0x1d | 0x1e | 0x24 | 0x29 | 0x8000_0021, _) => return [0; 4],
            _ => &[],
        };
        for &register in feature_registers {
            answer[register] = self.features(leaf, register);
        }
        answer
    }

    fn features(&self, leaf: u32, register: usize) -> u32 {
        let rows = FEATURES.iter().filter(|row| (row.0, row.1) == (leaf, register) && row.2 <= self.level.0);
        rows.flat_map(|row| row.3).map(|bit| 1 << bit).sum()
    }
}

fn real(leaf: u32, subleaf: u32) -> [u32; 4] {
    #[allow(unused_unsafe, reason = "newer compilers know that it is safe")]
    // SAFETY: every x86-64 CPU has `cpuid`.
    let CpuidResult { eax, ebx, ecx, edx } = unsafe { __cpuid_count(leaf, subleaf) };
    [eax, ebx, ecx, edx]
}

/// An Intel CPU of a model that libraries do not tune for, with 32 KiB, 1 MiB and 8 MiB of cache.
fn fixed(leaf: u32, subleaf: u32) -> [u32; 4] {
    let cache = |kind: u32, level: u32, kib: u32| [kind | level << 5 | 1 << 8, 7 << 22 | 63, kib * 2 - 1, 0];
    match (leaf, subleaf) {
        (0, _) => {
            [0xd, u32::from_le_bytes(*b"Genu"), u32::from_le_bytes(*b"ntel"), u32::from_le_bytes(*b"ineI")]
        }
        (1, _) => [0x6f0, 0x0001_0800, 0, 0],
        // "See leaf 4."
        (2, _) => [0xff01, 0, 0, 0],
        (4, 0) => cache(1, 1, 32),
        (4, 1) => cache(2, 1, 32),
        (4, 2) => cache(3, 2, 1024),
        (4, 3) => cache(3, 3, 8192),
        // One thread on one core.
        (0xb, 0 | 1) => [0, 1, (subleaf + 1) << 8 | subleaf, 0],
        // `xsave` writes as much as the real CPU has.
        (0xd, _) => real(leaf, subleaf),
        (EXTENDED, _) => [EXTENDED + 8, 0, 0, 0],
        (0x8000_0006, _) => [0, 0, 1024 << 16 | 6 << 12 | 64, 0],
        (0x8000_0008, _) => [48 << 8 | 46, 0, 0, 0],
        _ => [0; 4],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn levels_read_the_same_however_they_are_typed() {
        for text in ["x86-64-v2", "X86_64_V2", "x86-64 v2", "v2", "2"] {
            assert_eq!(text.parse(), Ok(Level(2)), "{text}");
        }
        assert_eq!("x86-64".parse(), Ok(Level(1)));
        assert!("".parse::<Level>().is_err() && "x86-64-v5".parse::<Level>().is_err());
    }
}
