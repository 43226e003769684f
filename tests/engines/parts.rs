use crate::support::parts::*;
use crate::*;

#[track_caller]
fn record(scratch: &Scratch, folder: &str, options: &[&str], command: &[&str]) -> Outcome {
    let ptrec = binary("ptrec");
    let engine = if options.contains(&"--engine") { &[][..] } else { &SOFT };
    scratch.run(
        "setarch",
        &[&["-R", ptrec.to_str().unwrap(), "-o", folder], engine, options, &["--"], command].concat(),
    )
}

#[test]
fn a_snapshot_before_a_crash_is_the_tail_of_the_whole_trace() {
    let scratch = Scratch::new();
    let command = [&scratch.compile(PROGRAM, &STATIC), "600000", "crash"];
    record(&scratch, "whole", &[], &command).exits_with(139);
    record(&scratch, "last", &["--snapshot", "1MiB"], &command).exits_with(139);
    assert_snapshot_is_the_tail(&scratch, "last", "whole");
}

#[test]
fn each_sigusr2_adds_a_snapshot_and_overlaps_are_removed() {
    let scratch = Scratch::new();
    let (program, ptrec) = (scratch.compile(PROGRAM, &STATIC), binary("ptrec"));
    let requests = ["64M", "16K"].map(|size| {
        let script =
            format!("exec \"$0\" --engine soft --snapshot {size} -- \"$1\" 90000 signal $$ announced");
        scratch
            .run("sh", &["-c", &script, ptrec.to_str().unwrap(), &program])
            .success()
            .says("snapshot 3: SIGUSR2");
        convert_whole(&scratch, "out");
        let entry = address_of(&scratch, &program, "request");
        scratch.addresses(&["out"]).into_iter().filter(|address| *address == entry).count()
    });
    assert_eq!(requests[0], 90_000);
    // Three snapshots hold at least 8K each, and a request takes under 32 bytes.
    assert!((750..45_000).contains(&requests[1]), "{requests:?}");
}

#[test]
fn a_trigger_catches_the_one_slow_call_among_ten_thousand() {
    let scratch = Scratch::new();
    let options = ["--snapshot", "16K", "--trigger", "request", "--slower-than", "350ms"];
    let recorded = record(&scratch, "out", &options, &[&scratch.compile(PROGRAM, &["-O1"]), "10000", "slow"]);
    assert_holds_the_slow_call(&scratch, "out", recorded);
}

#[test]
fn a_trigger_stops_after_its_most_snapshots() {
    let scratch = Scratch::new();
    let options = ["--snapshot", "16K", "--trigger", "request", "--max-snapshots", "2"];
    let said =
        record(&scratch, "out", &options, &[&scratch.compile(PROGRAM, &["-O1"]), "50"]).success().stderr;
    assert_eq!(said.matches("a call in thread").count(), 2);
    convert_whole(&scratch, "out");
}

#[test]
fn only_gives_what_filtering_the_whole_trace_gives() {
    let scratch = Scratch::new();
    let command = [&scratch.compile(PROGRAM, &["-O1"]), "50000"];
    record(&scratch, "whole", &[], &command).success();
    for selector @ [_, name] in [["--function", "request"], ["--module", "libc"], ["--module", "long_run"]] {
        record(&scratch, "only", &["--only", name], &command).success();
        assert_only_equals_filtering(&scratch, "only", "whole", selector);
        convert_whole(&scratch, "only");
    }
    record(&scratch, "only", &["--only", "reqest"], &command).exits_with(125).says("nearest are request");
}
