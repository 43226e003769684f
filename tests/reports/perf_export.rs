//! Our recordings, decoded by perf.

use std::collections::BTreeMap;

use crate::support::{Scratch, assert_same_addresses, skip};
use crate::{items, number, traced};

fn has_perf() -> bool {
    let runs = Scratch::new().command("perf", &["--version"]).output().is_ok_and(|it| it.status.success());
    if !runs {
        skip::not_installed("perf");
    }
    runs
}

/// Asserts that perf prints each thread's instructions as `view` does. Returns the number of threads.
fn assert_perf_agrees(scratch: &Scratch, selectors: &[&str]) -> usize {
    scratch.ptreport(&[&["export", "--to", "perf", "-o", "perf.data", "out"], selectors].concat()).success();
    let threads = scratch.json(&[&["summary", "out"], selectors].concat())["threads"].clone();
    let script =
        scratch.run("perf", &["script", "-i", "perf.data", "--itrace=i1ie", "-F", "tid,ip"]).success();
    let mut theirs = BTreeMap::<u64, Vec<u64>>::new();
    for line in script.text().lines() {
        let [tid, address] = line.split_whitespace().collect::<Vec<_>>()[..] else { panic!("{line}") };
        theirs.entry(tid.parse().unwrap()).or_default().push(u64::from_str_radix(address, 16).unwrap());
    }
    for thread in items(&threads) {
        let ours = scratch.addresses(&["--tid", &thread["tid"].to_string(), "out"]);
        assert_same_addresses(&ours, &theirs.remove(&number(&thread["tid"])).unwrap_or_default());
    }
    assert!(theirs.is_empty(), "perf has other threads: {:?}", theirs.keys());
    items(&threads).len()
}

#[test]
fn perf_follows_threads_and_an_exec() {
    if !has_perf() {
        return;
    }
    let scratch = Scratch::new();
    let program = scratch.compile("reports/threads.c", &["-pthread", "-static"]);
    scratch.trace("out", &["--engine", "soft"], &["sh", "-c", &format!("{program}; exec true")]).success();
    assert_eq!(assert_perf_agrees(&scratch, &[]), 3);
    let last = scratch.json(&["summary", "out"])["threads"][2]["tid"].to_string();
    assert_eq!(assert_perf_agrees(&scratch, &["--tid", &last]), 1);
}

#[test]
fn perf_follows_generated_code() {
    if !has_perf() {
        return;
    }
    for source in [
        "generated/protection_flips.c",
        "generated/writable_and_executable.c",
        "generated/changes_its_next_instruction.c",
    ] {
        let scratch = Scratch::new();
        let program = scratch.compile(source, &["-static"]);
        scratch.trace("out", &["--engine", "soft"], &[&program]).success();
        assert_perf_agrees(&scratch, &[]);
        assert!(scratch.path("perf.data.code").exists());
    }
}

#[test]
fn what_packets_cannot_give_is_refused() {
    let (scratch, _) = traced("calls.c", &["-static"]);
    let export =
        |more: &[&str]| scratch.ptreport(&[&["export", "--to", "perf", "-o", "perf.data"], more].concat());
    for selector in ["--limit=5", "--from=main", "--function=main", "--space=kernel"] {
        export(&[selector, "out"]).exits_with(1).says("whole threads");
    }
    std::fs::create_dir(scratch.path("alone")).unwrap();
    for copy in ["copy.itr", "alone/trace.itr"] {
        std::fs::copy(scratch.path("out/trace.itr"), scratch.path(copy)).unwrap();
        export(&[copy]).exits_with(1).says("needs the recording");
    }
    assert!(!scratch.path("perf.data").exists());
}
