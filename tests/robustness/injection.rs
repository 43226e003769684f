//! The supervisor's operations fail in turn, or it panics. The program must end as it does natively or not start at
//! all, and the trace must be whole or have a gap.
//!
//! `ALL_FAULTS=1` tries every operation in the tests that otherwise take a sample.

use std::collections::BTreeMap;
use std::time::Duration;

use ptrec_trace::Trace;

use crate::support::{Outcome, Scratch, binary, run, run_within};

const NATIVE_OUTPUT: &str = "thread\nhandler\nchild\nparent\n";
const NATIVE_STATUS: i32 = 7;
const PTREC_FAILED: i32 = 125;

/// What a trace holds, as far as a failure could change it.
#[derive(Debug, PartialEq, Eq)]
struct Contents {
    instructions_by_thread: Vec<u64>,
    modules: Vec<Vec<u8>>,
}

/// The contents of the recording `out`, or `None` if it has a gap.
fn contents_if_whole(scratch: &Scratch) -> Option<Contents> {
    scratch.raw2trace(&["-j1", "out"]).success();
    let trace = Trace::open(scratch.path("out")).unwrap();
    let mut instructions_by_thread = vec![0; trace.threads().len()];
    for chunk in trace.chunks() {
        instructions_by_thread[chunk.thread.0 as usize] += chunk.instructions;
    }
    let modules = trace.modules().iter().map(|module| module.path.clone()).collect();
    let is_whole = trace.chunks().iter().all(|chunk| chunk.gaps == 0);
    is_whole.then_some(Contents { instructions_by_thread, modules })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Ending {
    Refused,
    Whole,
    Marked,
}

#[track_caller]
fn judge(scratch: &Scratch, outcome: &Outcome, whole: &Contents) -> Ending {
    let has_recording = ptrec_raw::is_recording(&scratch.path("out"));
    let contents = if has_recording { contents_if_whole(scratch) } else { None };
    if outcome.stdout.is_empty() {
        assert!(outcome.status >= PTREC_FAILED && outcome.stderr.contains("error: "), "{outcome:?}");
        assert_eq!(contents, None, "{outcome:?}");
        return Ending::Refused;
    }
    assert_eq!(outcome.text(), NATIVE_OUTPUT, "{outcome:?}");
    match contents {
        Some(contents) => {
            assert_eq!(contents, *whole, "{outcome:?}");
            assert!([NATIVE_STATUS, PTREC_FAILED].contains(&outcome.status), "{outcome:?}");
            Ending::Whole
        }
        None => {
            assert!(!outcome.stderr.contains("nothing lost"), "{outcome:?}");
            assert!([NATIVE_STATUS, PTREC_FAILED].contains(&outcome.status), "{outcome:?}");
            Ending::Marked
        }
    }
}

/// A folder with the program `family`, and what its whole trace holds with these options.
fn family(options: &[&str]) -> (Scratch, Contents) {
    let scratch = Scratch::new();
    let program = scratch.compile("robustness/family.S", &[]);
    assert_eq!(scratch.run(&program, &[]).exits_with(NATIVE_STATUS).text(), NATIVE_OUTPUT);
    scratch.record("out", options, &["./family"]).exits_with(NATIVE_STATUS);
    let whole = contents_if_whole(&scratch).unwrap();
    assert_eq!(whole.instructions_by_thread.len(), 3);
    (scratch, whole)
}

/// Fails one in `stride` of the supervisor's calls of each syscall, each in a run of its own.
fn fail_in_turn(options: &[&str], how_often: &str, stride: usize) {
    let (scratch, whole) = family(options);
    let (injector, ptrec) = (scratch.compile("robustness/fail_nth.c", &["-O1"]), binary("ptrec"));
    let stride = if std::env::var_os("ALL_FAULTS").is_some() { 1 } else { stride };
    let mut endings = BTreeMap::<(String, Ending), u32>::new();
    for operation in scratch.run(&injector, &[]).success().text().lines() {
        for nth in (1..).step_by(stride) {
            if scratch.path("out").exists() {
                std::fs::remove_dir_all(scratch.path("out")).unwrap();
            }
            let mut command = scratch.command(&injector, &[operation, &nth.to_string(), how_often]);
            let outcome =
                run_within(command.arg(&ptrec).args(options).arg("./family"), Duration::from_secs(60));
            if outcome.stderr.ends_with("failed: nothing\n") {
                break;
            }
            *endings.entry((operation.to_owned(), judge(&scratch, &outcome, &whole))).or_default() += 1;
        }
    }
    println!("{endings:?}");
    for ending in [Ending::Refused, Ending::Whole, Ending::Marked] {
        assert!(endings.keys().any(|(_, seen)| *seen == ending), "no run was {ending:?}: {endings:?}");
    }
    for operation in ["ptrace", "openat", "pread64", "write", "shmget", "shmat"] {
        assert!(endings.keys().any(|(seen, _)| seen == operation), "{operation} never failed: {endings:?}");
    }
}

#[test]
fn each_operation_of_the_soft_engine_fails_once() {
    fail_in_turn(&["--engine", "soft"], "once", 1);
}

#[test]
fn operations_of_the_soft_engine_fail_for_good() {
    fail_in_turn(&["--engine", "soft"], "always", 7);
}

#[test]
fn operations_fail_for_good_while_breakpoints_are_set() {
    fail_in_turn(&["--engine", "soft", "--start-at", "work"], "always", 11);
}

#[test]
fn operations_of_the_step_engine_fail_once() {
    fail_in_turn(&["--engine", "step"], "once", 17);
}

#[test]
#[cfg_attr(not(debug_assertions), ignore = "only a debug build can be told to panic")]
fn a_panic_lets_the_program_go() {
    for (engine, place, visits) in
        [("soft", "translate", 12), ("soft", "pack", 12), ("soft", "spawn", 2), ("step", "step", 40)]
    {
        let (scratch, whole) = family(&["--engine", engine]);
        for visit in (1..=visits).step_by(1 + visits / 13) {
            let mut ptrec = scratch.command(binary("ptrec"), &["--engine", engine, "./family"]);
            let outcome = run(ptrec.env("PTREC_TEST_PANIC", format!("{place}:{visit}")));
            let outcome = outcome.exits_with(PTREC_FAILED).says("ptrec has a bug");
            assert_eq!(judge(&scratch, &outcome, &whole), Ending::Marked, "{place}:{visit}");
        }
    }
}
