//! Instructions and time are charged to what caused them.

use ptrec_trace::{Abi, Address, MarkerKind, Segment, Syscall};
use serde_json::json;

use crate::support::Scratch;
use crate::synthetic::{KERNEL, READ, Sketch, USER, with_kernel};
use crate::{items, number, row, words};

const WORK: u64 = USER + 0x100;
const LEAF: u64 = USER + 0x200;

/// `work` makes a syscall of 12 instructions. 6 are the recorder's, which an interrupt of 2 and a new chunk cut apart.
fn with_recorder() -> Scratch {
    let recorder = |it: Sketch| {
        it.code(KERNEL + 0x100, "cld cld", None)
            .segment(Segment::Interrupt, |it| it.code(KERNEL + 0x80, "nop iretq", Some(KERNEL + 0x102)))
            .code(KERNEL + 0x102, "cld", None)
            .next_chunk()
            .code(KERNEL + 0x103, "cld cld ret", Some(KERNEL + 3))
    };
    let syscall = |it: Sketch| {
        it.code(KERNEL, "nop call", Some(KERNEL + 0x100)).segment(Segment::Recorder, recorder).code(
            KERNEL + 3,
            "nop iretq",
            Some(WORK + 2),
        )
    };
    Sketch::new()
        .code(USER, "call", Some(WORK))
        .code(WORK, "syscall", Some(KERNEL))
        .syscall(READ, 0, syscall)
        .code(WORK + 2, "ret", Some(USER + 2))
        .code(USER + 2, "nop", None)
        .saved()
}

#[test]
fn every_report_that_counts_the_recorders_instructions_gives_their_share() {
    let scratch = with_recorder();
    for report in [
        "summary",
        "opcode-mix",
        "isa",
        "profile",
        "branches",
        "grep nop",
        "coverage",
        "diff trace",
        "latency work",
    ] {
        let json = scratch.json(&words(&format!("{report} trace")));
        let total = if report == "latency work" { 14.0 } else { 16.0 };
        assert_eq!(json["recorder_instructions"], 6, "{report}");
        assert!((json["recorder_share"].as_f64().unwrap() - 6.0 / total).abs() < 1e-9, "{report}");
        let text = scratch.ptreport(&words(&format!("{report} trace"))).success().text();
        assert!(text.contains(&format!("6 of the instructions ({:.1}%) ran only", 600.0 / total)), "{text}");
        assert_eq!(
            scratch.json(&words(&format!("{report} --no-recorder trace")))["recorder_instructions"],
            0
        );
    }
    for report in ["view", "calls", "profile --format csv", "export --to folded -o -", "html -o page"] {
        scratch
            .ptreport(&words(&format!("{report} trace")))
            .success()
            .says("(37.5%) ran only for the recorder");
        assert_eq!(scratch.ptreport(&words(&format!("{report} --no-recorder trace"))).success().stderr, "");
    }
    let work = scratch.json(&words("profile --function work trace"))["rows"][0].clone();
    assert_eq!([&work["total"], &work["total_recorder_instructions"]], [14, 6]);
    assert_eq!(scratch.json_lines(&words("calls --function work trace"))[0]["recorder_instructions"], 6);
}

#[test]
fn the_recorders_share_is_of_the_selection_and_no_recorder_leaves_just_that_out() {
    let scratch = with_recorder();
    for (selectors, expected) in [
        ("", 6),
        ("--space user", 0),
        ("--skip 5", 5),
        ("--limit 10", 4),
        ("--function entry", 0),
        ("--function handler --last 5", 1),
        ("--function work --callees", 6),
        ("--syscall read", 0),
    ] {
        let summary = scratch.json(&words(&format!("summary {selectors} trace")));
        assert_eq!(summary["recorder_instructions"], expected, "{selectors}");
        let rest = scratch.addresses(&words(&format!("{selectors} --no-recorder trace")));
        assert_eq!(summary["instructions"], rest.len() + expected, "{selectors}");
        let mix = scratch.json(&words(&format!("opcode-mix {selectors} --no-recorder trace")));
        assert_eq!(mix["instructions"], rest.len(), "{selectors}");
    }
    scratch.ptreport(&words("view --no-recorder --segment recorder trace")).exits_with(1).says("only one");
    // Each marker takes a microsecond, and two of the syscall's seven come while the recorder's code runs.
    let time = |selector: &str| {
        scratch.json(&words(&format!("syscall-mix {selector} trace")))["rows"][0]["nanoseconds"].clone()
    };
    assert_eq!([time(""), time("--no-recorder")], [7000, 5000]);
}

#[test]
fn time_across_what_the_trace_lacks_is_nobodys() {
    let filtered = |it: Sketch| it.marker(MarkerKind::Filtered);
    for lacks in [filtered, Sketch::gap] {
        // `work` runs 4 instructions between two readings, and so shows its pace: 10 µs an instruction.
        let sketch = Sketch::new().at(100).code(WORK, "nop nop nop nop", None).at(140);
        // A break with a reading after it, one with none, and one before the thread's end. A second passes at each.
        let sketch = lacks(sketch.code(WORK + 4, "nop ret", None)).at(1_000_000);
        let sketch = lacks(sketch.code(WORK, "nop ret", None));
        let sketch = sketch.code(WORK, "nop", None).at(2_000_000).code(WORK + 1, "ret", None);
        let scratch = lacks(sketch).at(3_000_000).saved();

        let profile = scratch.json(&words("profile trace"));
        let time = number(&row(&profile["rows"], "function", "work")["self_nanoseconds"]);
        assert!((60_000..=100_000).contains(&time), "{time} ns");
        let calls = scratch.json_lines(&words("calls trace"));
        assert_eq!(calls.iter().filter_map(|call| call["nanoseconds"].as_u64()).sum::<u64>(), time);
        // The instructions still lie at their own times.
        assert_eq!(scratch.addresses(&words("--time 1.5s.. trace")), [WORK, WORK + 1]);
    }
}

#[test]
fn a_function_that_alone_was_recorded_has_only_its_own_time() {
    let scratch = Scratch::new();
    let program = scratch.compile("reports/naps.c", &["-O1"]);
    scratch.trace("out", &["--engine", "soft", "--only", "measured"], &[&program]).success();
    // However slow the machine is, the program's three naps lie outside the function.
    let awake = number(&scratch.json(&["summary", "out"])["nanoseconds"]) - 3 * 100_000_000;
    let own = number(&scratch.json(&["profile", "out"])["rows"][0]["nanoseconds"]);
    assert!(0 < own && own < awake, "{own} of {awake} ns");
    let latency = scratch.json(&["latency", "measured", "out"]);
    assert_eq!(latency["calls"], 2);
    assert_eq!(items(&latency["slowest"]).iter().map(|call| number(&call["nanoseconds"])).sum::<u64>(), own);
}

/// The value of each of a drmemtrace export's markers of one kind.
fn drmemtrace_markers(scratch: &Scratch, kind: u16) -> Vec<u64> {
    const MARKER: u16 = 28;
    scratch.ptreport(&words("export --to drmemtrace -o zips trace")).success();
    let unzip = "import glob, sys, zipfile; \
        sys.stdout.buffer.write(zipfile.ZipFile(glob.glob('zips/*')[0]).read('chunk.00000000'))";
    let bytes = scratch.run("python3", &["-c", unzip]).success().stdout;
    let header = [MARKER.to_le_bytes(), kind.to_le_bytes()];
    let records = bytes.as_chunks::<12>().0.iter().filter(|record| record[..4] == *header.as_flattened());
    records.map(|record| u64::from_le_bytes(*record.last_chunk().unwrap())).collect()
}

#[test]
fn a_drmemtrace_export_with_interrupts_has_the_file_type_that_allows_them() {
    const FILE_TYPE: u16 = 9;
    const HARDWARE_EVENT: u16 = 43;
    let scratch = with_kernel().saved();
    assert_eq!(drmemtrace_markers(&scratch, HARDWARE_EVENT).len(), 2);
    assert_eq!(drmemtrace_markers(&scratch, FILE_TYPE), [0x4_8644]);
    assert_eq!(drmemtrace_markers(&Sketch::new().code(USER, "nop", None).saved(), FILE_TYPE), [0x644]);
}

#[test]
fn a_syscalls_number_is_read_in_its_own_abi() {
    const CONTEXT_CHANGE: u16 = 1;
    let call = |it: Sketch, number| {
        let call = Syscall { abi: Abi::I386, number: Some(number) };
        it.marker(MarkerKind::Syscall { call, arguments: Some([0; 6]), inferred: false })
            .marker(MarkerKind::SyscallResult { call, value: 0 })
    };
    // On x86-64, 15 is `rt_sigreturn`. Here it is `chmod`, and 119 and 173 return from a handler.
    for sigreturn in [119, 173] {
        let sketch = Sketch::new().code(USER, "call", Some(WORK)).code(WORK, "nop", None);
        let sketch = sketch.marker(MarkerKind::Signal { number: 10, interrupted: Address(WORK + 1) });
        let sketch = call(sketch.code(LEAF, "syscall", None), 15);
        let sketch = call(sketch.code(LEAF + 2, "syscall", None), sigreturn);
        let scratch = sketch.code(WORK + 1, "ret", Some(USER + 2)).code(USER + 2, "nop", None).saved();

        let calls = scratch.json_lines(&words("calls trace"));
        let expected = json!([[0, "main", 6], [1, "work", 4], [2, "leaf", 2]]);
        assert_eq!(crate::columns(&calls, "depth function instructions"), expected);
        assert_eq!(drmemtrace_markers(&scratch, CONTEXT_CHANGE), [LEAF + 4]);
        row(&scratch.json(&words("latency work trace"))["comparison"], "callee", "chmod");
        let named =
            |name: &str| scratch.json_lines(&["events", "--filter", &format!("name == {name}"), "trace"]);
        assert_eq!(crate::columns(&named("chmod"), "number"), json!([[15]]));
        assert!(named("rt_sigreturn").iter().all(|event| event["number"] == 173));
    }
}
