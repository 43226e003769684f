//! `coverage`, `grep` and `events`.

use std::collections::BTreeMap;

use crate::support::{Scratch, project_file};
use crate::{items, number, row, traced};

#[test]
fn coverage_agrees_with_gcov() {
    let (scratch, _) = traced("calls.c", &["-g", "-O0"]);
    let coverage = scratch.json(&["coverage", "out"]);
    let source = project_file("tests/programs/reports/calls.c");
    assert!(
        items(&coverage["rows"]).iter().all(|row| row["file"] == source.to_str().unwrap()),
        "only the program's own lines"
    );
    let own: BTreeMap<u64, u64> =
        items(&coverage["rows"]).iter().map(|row| (number(&row["line"]), number(&row["count"]))).collect();

    let counted = scratch.compile_as("counted", "reports/calls.c", &["-O0", "--coverage"]);
    scratch.run(counted, &[]).success();
    let gcov = scratch.run("gcov", &["--json-format", "--stdout", "counted-calls.gcda"]).success().json();
    let reference: BTreeMap<u64, u64> = items(&gcov["files"][0]["lines"])
        .iter()
        .map(|line| (number(&line["line_number"]), number(&line["count"])))
        .collect();
    // gcov has no line for a closing brace, where the compiler puts the return.
    let text = std::fs::read_to_string(source).unwrap();
    let is_brace = |line: u64| text.lines().nth(line as usize - 1) == Some("}");
    let without_braces = |lines: BTreeMap<u64, u64>| {
        lines.into_iter().filter(|(line, _)| !is_brace(*line)).collect::<Vec<_>>()
    };
    assert!(reference.values().any(|count| *count == 0));
    assert_eq!(without_braces(own), without_braces(reference));

    assert_eq!(items(&coverage["functions_never_run"]).len(), 1);
    assert_eq!(row(&coverage["functions"], "function", "never_called")["ran"], false);
    assert_eq!(["branch_outcomes", "branch_outcomes_seen"].map(|key| &coverage["files"][0][key]), [8, 7]);
}

#[test]
fn grep_finds_a_probe_and_not_its_look_alike() {
    let (scratch, _) = traced("probe.s", &[]);
    let pattern = "RDTSC*; ...; clflush*; ...; rdtsc*";
    let found = scratch.json(&["grep", pattern, "out"]);
    assert_eq!((&found["matches"], items(&found["rows"]).len()), (&1000.into(), 1));
    assert_eq!(["function", "comm", "machine"].map(|key| &found["rows"][0][key]), ["probe", "probe", "host"]);
    assert_eq!(found["searched"], scratch.json(&["summary", "out"])["instructions"]);
    assert_eq!(scratch.json(&["grep", pattern, "--within", "2", "out"])["matches"], 1000);
    assert_eq!(scratch.json(&["grep", "ret; dec; jnz", "out"])["matches"], 2_000_000, "across chunks");
    assert!(
        scratch
            .ptreport(&["grep", pattern, "--context", "1", "out"])
            .text()
            .contains("clflush byte ptr [rsp]")
    );
    let nothing = scratch.ptreport(&["grep", pattern, "--within", "1", "out"]).success().text();
    assert!(nothing.starts_with("No match in ") && nothing.contains("0 gaps"), "{nothing}");
}

#[test]
fn events_agree_with_strace() {
    let scratch = Scratch::new();
    let command = ["cat", "missing", "/dev/null"];
    scratch.trace("out", &["--engine", "soft"], &command).exits_with(1);
    scratch.run("strace", &[&["-o", "log", "-e", "trace=openat,close"], &command[..]].concat());
    let log = std::fs::read_to_string(scratch.path("log")).unwrap();
    let call = |line: &str| {
        let mut result = line.rsplit_once(" = ")?.1.split(' ');
        Some(format!("{} {}", line.split_once('(')?.0, result.clone().nth(1).or(result.next())?))
    };
    let events = scratch.json_lines(&["events", "-e", "open*, close", "out"]);
    let result = |event: &serde_json::Value| {
        event["errno"].as_str().map_or_else(|| event["ret"].to_string(), str::to_owned)
    };
    let own: Vec<String> =
        events.iter().map(|event| format!("{} {}", event["name"].as_str().unwrap(), result(event))).collect();
    assert_eq!(own, log.lines().filter_map(call).collect::<Vec<_>>());

    let failed = scratch.json_lines(&[
        "events",
        "--filter",
        "ret == ENOENT && arg0 == AT_FDCWD && name == openat",
        "out",
    ]);
    assert!(!failed.is_empty());
    assert_eq!(failed, events.into_iter().filter(|event| event["errno"] == "ENOENT").collect::<Vec<_>>());
    assert!(
        scratch.ptreport(&["syscall-mix", "out"]).success().text().contains("ptrec --engine vm --kernel")
    );
}
