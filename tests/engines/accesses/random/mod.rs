//! Seeded random programs, under `soft` against `step`.
//!
//! `soft` logs few values, and works out the other addresses by following arithmetic. So these programs mix every form of
//! addressing with every kind of arithmetic. Each round begins with the same registers and memory, so that one stepped round
//! is the oracle for hundreds of translated ones: cold, as hot paths, and under a storm of signals.
//!
//! `ACCESS_SEEDS=N` tries N programs. A failed test keeps the program's source.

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

fn soft_equals_step(seed: u64) {
    println!("seed {seed}");
    let (scratch, gets_hot) = (Scratch::new(), seed.is_multiple_of(2));
    let mut random = fastrand::Rng::with_seed(seed);
    scratch.write("arena", Vec::from_iter((0..ARENA_BYTES).map(|_| random.u8(..))));
    scratch.write("program.S", Source::new(random, gets_hot).whole_program());
    let headers = format!("-I{}", support::project_file("tests/programs/memory").display());
    let arena = format!("-Wl,--defsym=arena={LOW_ARENA}");
    // Writable code is translated differently, since it may change.
    let writable: &[&str] = if seed % 4 == 3 { &["-Wl,-N"] } else { &[] };
    let program = scratch
        .compile(scratch.path("program.S").to_str().unwrap(), &[&[&headers, &arena[..]], writable].concat());
    let checked = checked_range(&scratch, &program);

    trace_accesses(&scratch, "step", &[&program, "1"]);
    let round = retired_in(&scratch, "step", &checked);
    assert!(round.iter().map(|retired| retired.accesses.len()).sum::<usize>() > 1000);
    if gets_hot {
        trace_hot(&scratch, &program, HOT_ROUNDS);
        assert_repeats(&scratch, "soft", &checked, &round, HOT_ROUNDS);
    }
    trace_in_storm(&scratch, "soft", &program, STORMY_ROUNDS);
    assert_repeats(&scratch, "soft", &checked, &round, STORMY_ROUNDS);
}

fn seeds() -> Range<u64> {
    0..std::env::var("ACCESS_SEEDS").map_or(4, |count| count.parse().unwrap())
}

#[test]
fn programs_that_get_hot_paths() {
    seeds().step_by(2).for_each(soft_equals_step);
}

#[test]
fn programs_with_faults_and_stepped_instructions() {
    seeds().skip(1).step_by(2).for_each(soft_equals_step);
}
