//! Traces that hold only parts of a run: snapshots, and chosen code.

use ptrec_trace::{Address, FatalSignal, MarkerKind, Registers};
use serde_json::json;

use crate::synthetic::{Sketch, USER};
use crate::{columns, items, row, words};

const WORK: u64 = USER + 0x100;
const LEAF: u64 = USER + 0x200;

/// The second snapshot follows on from the first. The third comes a second later, and ends in a crash.
fn with_snapshots() -> Sketch {
    let registers = Registers { rip: Address(LEAF + 1), ..Registers::default() };
    let fatal = FatalSignal { number: 11, code: 1, fault_address: None, registers, instruction: Vec::new() };
    Sketch::new()
        .code(USER, "call", Some(WORK))
        .code(WORK, "nop", None)
        .marker(MarkerKind::Snapshot(1))
        .code(WORK + 1, "cld cld cld", None)
        .marker(MarkerKind::Snapshot(2))
        .marker(MarkerKind::Filtered)
        .at(1_000_000)
        .next_chunk()
        .code(LEAF + 0x10, "rdtsc ret", Some(USER + 0x10))
        .code(USER + 0x10, "call", Some(LEAF))
        .code(LEAF, "nop", None)
        .marker(MarkerKind::FatalSignal(fatal.into()))
        .marker(MarkerKind::Snapshot(3))
        .thread("late")
        .code(USER, "rdtsc", None)
        .marker(MarkerKind::Snapshot(3))
}

#[test]
fn each_report_can_choose_a_snapshot() {
    let scratch = with_snapshots().saved();
    scratch.ptreport(&["check", "trace"]).success();
    let listed = scratch.json(&["summary", "trace"])["snapshots"].clone();
    assert_eq!(
        columns(items(&listed), "snapshot threads instructions"),
        json!([[1, 1, 2], [2, 1, 3], [3, 2, 5]])
    );
    for (snapshot, instructions) in [("1", 2), ("2", 3), ("3", 5)] {
        for report in ["summary", "opcode-mix", "profile", "isa"] {
            assert_eq!(
                scratch.json(&[report, "--snapshot", snapshot, "trace"])["instructions"],
                instructions
            );
        }
    }
    assert_eq!(scratch.addresses(&words("--snapshot 2 --last 2 trace")), [WORK + 2, WORK + 3]);
    assert_eq!(scratch.addresses(&words("--snapshot 3 --tid 7 --limit 1 trace")), [LEAF + 0x10]);
    assert_eq!(scratch.addresses(&words("--snapshot 1 --time 0..1s trace")), [USER, WORK]);
    assert_eq!(scratch.json(&["grep", "cld; rdtsc", "trace"])["matches"], 0);
    scratch.ptreport(&words("view --snapshot 4 trace")).exits_with(1).says("the last 3");
    Sketch::new().saved().ptreport(&words("view --snapshot 1 trace")).exits_with(1).says("ptrec --snapshot");
}

#[test]
fn neither_calls_nor_time_carry_over_between_snapshots() {
    let scratch = with_snapshots().saved();
    let profile = scratch.json(&words("profile --tid 7 trace"));
    let rows = words("main work leaf").into_iter().map(|name| row(&profile["rows"], "function", name));
    assert_eq!(columns(rows, "self total calls"), json!([[2, 9, 1], [4, 4, 1], [3, 3, 1]]));
    assert!(crate::number(&row(&profile["rows"], "function", "work")["nanoseconds"]) < 10_000);
    for selectors in ["", "--snapshot 3"] {
        let line = format!("crash --format json {selectors} trace");
        let crash = scratch.ptreport(&words(&line)).success().says("may lack outer callers").json();
        assert_eq!(crash["stack"], json!(["leaf", "main"]));
    }
    for selectors in ["--snapshot 2", "--comm late"] {
        scratch
            .ptreport(&words(&format!("crash {selectors} trace")))
            .exits_with(1)
            .says("no selected thread");
    }
}

#[test]
fn time_places_threads_in_snapshots_of_a_whole_cpu() {
    let scratch = Sketch::new()
        .at(10)
        .code(USER, "nop", None)
        .marker(MarkerKind::Filtered)
        .at(120)
        .code(WORK, "nop nop", None)
        .marker(MarkerKind::Snapshot(2))
        .thread("second")
        .at(20)
        .code(LEAF, "nop", None)
        .marker(MarkerKind::Snapshot(1))
        .marker(MarkerKind::Filtered)
        .at(110)
        .code(LEAF + 0x10, "nop", None)
        .saved();
    assert_eq!(scratch.addresses(&words("--snapshot 1 trace")), [USER, LEAF]);
    assert_eq!(scratch.addresses(&words("--snapshot 2 trace")), [WORK, WORK + 1, LEAF + 0x10]);
}

#[test]
fn calls_are_counted_where_only_some_code_was_recorded() {
    let skip = |it: Sketch| it.marker(MarkerKind::Filtered);
    // `work` calls something unrecorded, which calls `leaf` back.
    let round = |it: Sketch, _| {
        let it = skip(skip(it.code(WORK, "call", None)).code(LEAF, "nop ret", None));
        skip(it.code(WORK + 2, "ret", None))
    };
    let scratch = (0..3).fold(skip(Sketch::new()), round).saved();
    let calls = scratch.json_lines(&["calls", "trace"]);
    let one_round = [json!([0, "work", 4, true]), json!([1, "leaf", 2, true])];
    assert_eq!(columns(&calls, "depth function instructions whole"), json!([&one_round[..]; 3].concat()));
}
