//! `--memory`. The other modules' programs are also compared access by access, through [`crate::engines_agree`].

mod known;
mod lackey;
mod parts;
mod random;

use std::ops::Range;

use ptrec_trace::{Access, AccessKind, Flow, ThreadEntry, ThreadId, Trace};

use crate::*;

/// An instruction, and what it touched that time.
#[derive(Clone, Debug, Default, PartialEq)]
struct Retired {
    address: u64,
    end: u64,
    flow: Option<Flow>,
    accesses: Vec<Access>,
}

/// Visits each thread's instructions in turn.
#[track_caller]
fn for_each_retired(scratch: &Scratch, folder: &str, visit: impl FnMut(ThreadId, &Retired)) {
    for_first_retired(scratch, folder, u64::MAX, visit);
}

/// The same, for no more than the first `most` of each thread.
#[track_caller]
fn for_first_retired(scratch: &Scratch, folder: &str, most: u64, mut visit: impl FnMut(ThreadId, &Retired)) {
    let trace = Trace::open(scratch.path(folder)).unwrap();
    assert!(trace.has_accesses());
    for thread in trace.threads() {
        let mut latest = Retired::default();
        for entry in trace.entries(thread.id, 0).with_accesses() {
            match entry.unwrap() {
                ThreadEntry::Instruction(executed) if executed.number == most => break,
                ThreadEntry::Instruction(executed) => {
                    if latest.flow.is_some() {
                        visit(thread.id, &latest);
                    }
                    let instruction = executed.instruction;
                    (latest.address, latest.end) = (instruction.address.0, instruction.end().0);
                    latest.flow = Some(instruction.flow);
                    latest.accesses.clear();
                }
                ThreadEntry::Access(access) => latest.accesses.push(access),
                _ => {}
            }
        }
        if latest.flow.is_some() {
            visit(thread.id, &latest);
        }
    }
}

/// The instructions within a range of addresses.
#[track_caller]
fn retired_in(scratch: &Scratch, folder: &str, range: &Range<u64>) -> Vec<Retired> {
    let mut all = Vec::new();
    for_each_retired(scratch, folder, |_, retired| {
        if range.contains(&retired.address) {
            all.push(retired.clone());
        }
    });
    all
}

/// Asserts that a trace's instructions within a range are `expected`, so many times over.
#[track_caller]
fn assert_repeats(scratch: &Scratch, folder: &str, range: &Range<u64>, expected: &[Retired], times: usize) {
    let mut count = 0;
    for_each_retired(scratch, folder, |_, retired| {
        if range.contains(&retired.address) {
            let expected = &expected[count % expected.len()];
            assert!(
                retired == expected,
                "after {count} instructions, {folder} has\n{retired:x?}, and not\n{expected:x?}"
            );
            count += 1;
        }
    });
    assert_eq!(count, times * expected.len(), "instructions in {folder}");
}

/// Asserts that two traces have the same instructions with the same accesses.
#[track_caller]
pub fn assert_same_accesses(scratch: &Scratch, folder: &str, oracle: &str) {
    const EVERYWHERE: Range<u64> = 0..u64::MAX;
    assert_repeats(scratch, folder, &EVERYWHERE, &retired_in(scratch, oracle, &EVERYWHERE), 1);
}

/// For a program that never runs the same way twice: a return to the latest call must read what that has written.
#[track_caller]
pub fn assert_returns_read_what_calls_wrote(scratch: &Scratch, folder: &str) {
    let (mut thread, mut calls, mut returned_through, mut checked) = (None, Vec::new(), None, 0);
    // A thread may spin for as long as the machine keeps the others waiting.
    for_first_retired(scratch, folder, 100_000, |id, retired| {
        if thread.replace(id) != Some(id) {
            (calls, returned_through) = (Vec::new(), None);
        }
        if let Some(read) = returned_through.take()
            && let Some((_, written)) = calls.pop_if(|(end, _)| *end == retired.address)
        {
            assert_eq!(read, written, "the return to {:x} in {folder}", retired.address);
            checked += 1;
        }
        let last = |kind| retired.accesses.last().filter(|access| access.kind == kind).unwrap().range();
        match retired.flow {
            Some(Flow::Call | Flow::IndirectCall) => calls.push((retired.end, last(AccessKind::Write))),
            Some(Flow::Return) => returned_through = Some(last(AccessKind::Read)),
            _ => {}
        }
    });
    assert!(checked > 0);
}

/// Records with `--memory` into a folder named for the engine, and converts that.
#[track_caller]
fn trace_accesses(scratch: &Scratch, engine: &str, command: &[&str]) {
    scratch.trace(engine, &["--engine", engine, "--memory"], command).success();
    assert_eq!(scratch.json(&["summary", engine])["gaps"], 0);
}

/// The part of a program with `rounds.h` whose accesses are the same in every round.
#[track_caller]
fn checked_range(scratch: &Scratch, program: &str) -> Range<u64> {
    address_of(scratch, program, "checked_from")..address_of(scratch, program, "checked_to")
}

/// Records a program with `rounds.h` under `soft`, for so long that it gets hot paths.
#[track_caller]
fn trace_hot(scratch: &Scratch, program: &str, rounds: usize) {
    let recorded = record_on_one_cpu(scratch, &["--memory", program, &rounds.to_string()]).success();
    assert!(statistic(&recorded, "hot-paths-retranslated") > 0, "{}", recorded.stderr);
    scratch.raw2trace(&["soft"]).success();
}

/// Records a program with `rounds.h` under a storm of signals.
#[track_caller]
fn trace_in_storm(scratch: &Scratch, engine: &str, program: &str, rounds: usize) {
    trace_accesses(scratch, engine, &[program, &rounds.to_string(), "storm"]);
    assert!(calls_of(scratch, engine, "rt_sigreturn") > 0);
}

fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi2")
}

fn has_avx512() -> bool {
    is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}
