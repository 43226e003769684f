//! Seeded random programs, under `soft` against `step`.
//!
//! `soft` logs few values, and works out the other addresses by following arithmetic. So these programs mix every form of
//! addressing with every kind of arithmetic. Each round begins with the same registers and memory, so that one stepped round
//! is the oracle for hundreds of translated ones: cold, as hot paths, and under a storm of signals.
//!
//! `ACCESS_SEEDS=N` tries N programs of each kind. A failed test keeps the program's source.

mod arithmetic;
mod control;
mod instructions;
mod operands;
mod source;

use super::*;
use source::{ARENA_BYTES, LOW_ARENA, Source};

/// The first hot paths appear about half way through.
const HOT_ROUNDS: usize = 140;
const STORMY_ROUNDS: usize = 12;

struct Program {
    scratch: Scratch,
    path: String,
    checked: Range<u64>,
    /// One round under `step`.
    expected: Vec<Retired>,
}

impl Program {
    fn new(seed: u64, flags: &[&str], write: impl FnOnce(fastrand::Rng) -> String) -> Self {
        println!("seed {seed}");
        let (scratch, mut random) = (Scratch::new(), fastrand::Rng::with_seed(seed));
        scratch.write("arena", Vec::from_iter((0..ARENA_BYTES).map(|_| random.u8(..))));
        scratch.write("program.S", write(random));
        let headers = format!("-I{}", support::project_file("tests/programs/memory").display());
        let arena = format!("-Wl,--defsym=arena={LOW_ARENA}");
        let path = scratch
            .compile(scratch.path("program.S").to_str().unwrap(), &[&[&headers, &arena[..]], flags].concat());
        let checked = checked_range(&scratch, &path);
        trace_accesses(&scratch, "step", &[&path, "1"]);
        let expected = retired_in(&scratch, "step", &checked);
        assert!(expected.iter().map(|retired| retired.accesses.len()).sum::<usize>() > 500);
        Self { scratch, path, checked, expected }
    }

    #[track_caller]
    fn check_soft(&self, rounds: usize) {
        assert_repeats(&self.scratch, "soft", &self.checked, &self.expected, rounds);
    }

    #[track_caller]
    fn check_in_storm(&self) {
        trace_in_storm(&self.scratch, "soft", &self.path, STORMY_ROUNDS);
        self.check_soft(STORMY_ROUNDS);
    }
}

fn seeds(usual_count: u64) -> Range<u64> {
    0..std::env::var("ACCESS_SEEDS").map_or(usual_count, |count| count.parse().unwrap())
}

#[test]
fn chains_of_arithmetic() {
    for seed in seeds(1) {
        let program = Program::new(seed, &[], |random| Source::new(random, false).program_of_arithmetic());
        trace_accesses(&program.scratch, "soft", &[&program.path, "1"]);
        program.check_soft(1);
    }
}

#[test]
fn programs_that_get_hot_paths() {
    for seed in seeds(2) {
        let program = Program::new(seed, &[], |random| Source::new(random, true).mixed_program());
        trace_hot(&program.scratch, &program.path, HOT_ROUNDS);
        program.check_soft(HOT_ROUNDS);
        program.check_in_storm();
    }
}

#[test]
fn programs_with_faults_and_stepped_instructions() {
    for seed in seeds(2) {
        // Writable code is translated differently, since it may change.
        let flags: &[&str] = if seed % 2 == 1 { &["-Wl,-N"] } else { &[] };
        Program::new(!seed, flags, |random| Source::new(random, false).mixed_program()).check_in_storm();
    }
}
