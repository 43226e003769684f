//! What `cpuid` answers under `--cpuid` and `--repeatable`.
//!
//! Libraries pick their routines by the CPU's features, and glibc tunes them by its vendor, model and caches. `--cpuid`
//! hides the features above a level. `--repeatable` also replaces the rest with the answers of an imaginary CPU.

use std::arch::x86_64::{__cpuid_count, CpuidResult};

use anyhow::{Result, ensure};
use ptrec_x86::Level::{self, V1, V2, V3, V4};

const EAX: usize = 0;
const EBX: usize = 1;
const ECX: usize = 2;
const EDX: usize = 3;
/// The first of the extended leaves.
const EXTENDED: u32 = 0x8000_0000;

/// The feature bits that a level needs in one register of one leaf.
struct Features {
    level: Level,
    leaf: u32,
    register: usize,
    bits: &'static [u32],
}

/// All other bits of these registers are hidden.
const FEATURES: [Features; 8] = [
    // fpu tsc cx8 cmov clflush mmx fxsr sse sse2
    Features { level: V1, leaf: 1, register: EDX, bits: &[0, 4, 8, 15, 19, 23, 24, 25, 26] },
    // syscall nx lm
    Features { level: V1, leaf: EXTENDED + 1, register: EDX, bits: &[11, 20, 29] },
    // sse3 ssse3 cx16 sse4.1 sse4.2 popcnt
    Features { level: V2, leaf: 1, register: ECX, bits: &[0, 9, 13, 19, 20, 23] },
    // lahf
    Features { level: V2, leaf: EXTENDED + 1, register: ECX, bits: &[0] },
    // fma movbe xsave osxsave avx f16c
    Features { level: V3, leaf: 1, register: ECX, bits: &[12, 22, 26, 27, 28, 29] },
    // bmi1 avx2 bmi2
    Features { level: V3, leaf: 7, register: EBX, bits: &[3, 5, 8] },
    // lzcnt
    Features { level: V3, leaf: EXTENDED + 1, register: ECX, bits: &[5] },
    // avx512 f dq cd bw vl
    Features { level: V4, leaf: 7, register: EBX, bits: &[16, 17, 28, 30, 31] },
];

#[derive(Clone, Copy)]
pub struct Cpuid {
    pub level: Level,
    /// Whether the vendor, model and caches are those of the imaginary CPU.
    is_imaginary: bool,
}

impl Cpuid {
    /// This CPU, without the features above a level.
    pub fn limited(level: Level) -> Result<Self> {
        Self { level, is_imaginary: false }.checked()
    }

    /// The same answers on every machine that has the level.
    pub fn repeatable(level: Level) -> Result<Self> {
        Self { level, is_imaginary: true }.checked()
    }

    fn checked(self) -> Result<Self> {
        let is_present =
            |row: &Features| self.features(row.leaf, row.register) & !real(row.leaf, 0)[row.register] == 0;
        ensure!(
            FEATURES.iter().all(is_present),
            "this CPU lacks features of {}; --cpuid can only hide features",
            self.level
        );
        Ok(self)
    }

    /// EAX, EBX, ECX and EDX.
    pub fn answer(&self, leaf: u32, subleaf: u32) -> [u32; 4] {
        let mut answer = if self.is_imaginary { imaginary(leaf, subleaf) } else { real(leaf, subleaf) };
        let feature_registers: &[usize] = match (leaf, subleaf) {
            (1 | 0x8000_0001, _) => &[ECX, EDX],
            (7, 0) => &[EAX, EBX, ECX, EDX],
            (0xd, 1) => &[EAX],
            (0x8000_0008, _) => &[EBX],
            // These only describe features that no level has: SGX, PT, Key Locker, AMX, AVX10, APX and the like.
            (7 | 0x12 | 0x14 | 0x19 | 0x1d | 0x1e | 0x24 | 0x29 | 0x8000_0021, _) => return [0; 4],
            _ => &[],
        };
        for &register in feature_registers {
            answer[register] = self.features(leaf, register);
        }
        answer
    }

    fn features(&self, leaf: u32, register: usize) -> u32 {
        let applies =
            |row: &&Features| row.leaf == leaf && row.register == register && row.level <= self.level;
        FEATURES.iter().filter(applies).flat_map(|row| row.bits).map(|bit| 1 << bit).sum()
    }
}

fn real(leaf: u32, subleaf: u32) -> [u32; 4] {
    #[allow(unused_unsafe, reason = "newer compilers know that it is safe")]
    // SAFETY: every x86-64 CPU has `cpuid`.
    let CpuidResult { eax, ebx, ecx, edx } = unsafe { __cpuid_count(leaf, subleaf) };
    [eax, ebx, ecx, edx]
}

/// An Intel CPU of a model that libraries do not tune for, with 32 KiB, 1 MiB and 8 MiB of cache.
fn imaginary(leaf: u32, subleaf: u32) -> [u32; 4] {
    // Eight ways of 64-byte lines, so there are two sets for each KiB. Each field holds its number less one.
    let cache = |kind: u32, level: u32, kib: u32| [kind | level << 5 | 1 << 8, 7 << 22 | 63, kib * 2 - 1, 0];
    match (leaf, subleaf) {
        (0, _) => {
            [0xd, u32::from_le_bytes(*b"Genu"), u32::from_le_bytes(*b"ntel"), u32::from_le_bytes(*b"ineI")]
        }
        // Family 6, model 15, with one logical processor.
        (1, _) => [0x6f0, 0x0001_0800, 0, 0],
        // "See leaf 4."
        (2, _) => [0xff01, 0, 0, 0],
        // The kinds are data (1), instructions (2) and both (3).
        (4, 0) => cache(1, 1, 32),
        (4, 1) => cache(2, 1, 32),
        (4, 2) => cache(3, 2, 1024),
        (4, 3) => cache(3, 3, 8192),
        // One thread on one core.
        (0xb, 0 | 1) => [0, 1, (subleaf + 1) << 8 | subleaf, 0],
        // `xsave` writes as much as the real CPU has.
        (0xd, _) => real(leaf, subleaf),
        (EXTENDED, _) => [EXTENDED + 8, 0, 0, 0],
        // The second-level cache again.
        (0x8000_0006, _) => [0, 0, 1024 << 16 | 6 << 12 | 64, 0],
        // The bits of a linear and of a physical address.
        (0x8000_0008, _) => [48 << 8 | 46, 0, 0, 0],
        _ => [0; 4],
    }
}
