//! Kernel segments, gaps and inconsistent traces.

use ptrec_trace::{MachineId, MarkerKind, Segment};
use serde_json::json;

use crate::support::Scratch;
use crate::synthetic::{KERNEL, READ, Sketch, USER, WRITE, with_kernel};
use crate::{items, row};

fn saved(sketch: Sketch) -> Scratch {
    sketch.saved()
}

#[test]
fn a_syscall_is_charged_neither_interrupts_nor_the_recorder() {
    let scratch = saved(with_kernel());
    scratch.ptreport(&["check", "trace"]).success();
    let mix = scratch.json(&["syscall-mix", "trace"]);
    let read = row(&mix["rows"], "name", "read");
    let keys = [
        "calls",
        "errors",
        "traced",
        "kernel_instructions",
        "mean_kernel_instructions",
        "largest_kernel_instructions",
    ];
    assert_eq!(keys.map(|key| &read[key]), [2, 1, 2, 8, 4, 5]);
    assert_eq!([&read["blocked_nanoseconds"], &read["preempted_nanoseconds"]], [1000, 0]);
    let summary = scratch.json(&["summary", "trace"]);
    assert_eq!(
        ["user_instructions", "kernel_instructions", "recorder_instructions"].map(|key| &summary[key]),
        [6, 20, 2]
    );
}

#[test]
fn selectors_choose_kernel_segments() {
    let scratch = saved(with_kernel());
    for (selectors, instructions) in [
        ("--space user", 6),
        ("--space kernel", 20),
        ("--syscall read", 8),
        ("--syscall read:2", 5),
        ("--syscall READ,write", 10),
        ("--segment interrupt", 8),
        ("--segment interrupt --syscall read", 4),
        ("--segment syscall --skip 8", 9),
        ("--function handler", 8),
    ] {
        let arguments: Vec<&str> = selectors.split(' ').chain(["trace"]).collect();
        assert_eq!(scratch.addresses(&arguments).len(), instructions, "{selectors}");
        assert_eq!(
            scratch.json(&[&["opcode-mix"], &arguments[..]].concat())["instructions"],
            instructions,
            "{selectors}"
        );
    }
    let second = scratch.json(&["syscall-mix", "--syscall", "read:2", "trace"]);
    assert_eq!([&second["calls"], &second["rows"][0]["kernel_instructions"]], [1, 5]);
    scratch.ptreport(&["view", "--syscall", "read:3", "trace"]).exits_with(1).says("2 calls");
    let listing = scratch.ptreport(&["view", "--syscall", "write", "trace"]).text();
    assert!(
        listing.contains("[kernel starts: syscall write (1)]")
            && listing.contains("[kernel ends: syscall write (1)]"),
        "{listing}"
    );
}

#[test]
fn calls_go_through_the_kernel() {
    let calls = saved(with_kernel()).json_lines(&["calls", "trace"]);
    let shape: Vec<_> =
        calls.iter().map(|call| json!([call["depth"], call["function"], call["instructions"]])).collect();
    let expected = json!([
        [0, "main", 26],
        [1, "handler", 4],
        [1, "entry", 7],
        [2, "handler", 4],
        [1, "entry", 7],
        [1, "entry", 2]
    ]);
    assert_eq!(shape, items(&expected));
}

#[test]
fn a_match_steps_over_interrupts_but_not_gaps() {
    let matches = |sketch, pattern| saved(sketch).json(&["grep", pattern, "trace"])["matches"].clone();
    assert_eq!(matches(with_kernel(), "rdtsc; clflush; syscall; nop; nop; iretq"), 1);
    assert_eq!(matches(with_kernel(), "rdtsc; cld"), 0);
    assert_eq!(matches(with_kernel(), "cld; cld; cld"), 2);
    assert_eq!(
        matches(
            Sketch::new().code(USER, "rdtsc", None).gap().code(USER + 2, "clflush", None),
            "rdtsc; ...; clflush"
        ),
        0
    );
}

#[test]
fn callers_that_were_running_before_the_trace_or_a_gap_get_their_totals() {
    let sketch = Sketch::new()
        .code(USER + 0x210, "nop ret", Some(USER + 0x110))
        .code(USER + 0x110, "nop nop ret", Some(USER + 0x10))
        .code(USER + 0x10, "call", Some(USER + 0x100))
        .code(USER + 0x100, "nop", None)
        .gap()
        .code(USER + 0x220, "ret", Some(USER + 0x20))
        .code(USER + 0x20, "nop", None);
    let profile = saved(sketch).json(&["profile", "trace"]);
    let counts = |name| {
        ["self", "total", "calls"].map(|key| crate::number(&row(&profile["rows"], "function", name)[key]))
    };
    assert_eq!(["main", "work", "leaf"].map(counts), [[2, 9, 0], [4, 6, 1], [3, 3, 0]]);
}

#[test]
fn gaps_and_unknown_instructions_fail_a_gate_unless_allowed() {
    let with_gap = saved(Sketch::new().code(USER, "nop", None).gap());
    let with_unknown = saved(Sketch::new().code(USER, "nop apx", None));
    let (isa, diff) =
        (["isa", "--max", "x86-64-v4", "trace"], ["diff", "--max-increase=1%", "trace", "trace"]);
    for (scratch, gate) in [(&with_gap, isa), (&with_gap, diff), (&with_unknown, isa)] {
        scratch.ptreport(&gate).exits_with(3).says("--allow-gaps");
        scratch.ptreport(&[&gate[..], &["--allow-gaps"]].concat()).success();
    }
    assert_eq!(row(&with_unknown.json(&["opcode-mix", "trace"])["rows"], "opcode", "<unknown>")["count"], 1);
}

#[test]
fn check_finds_each_kind_of_inconsistency() {
    let start = || Sketch::new().code(USER, "nop", None);
    let in_kernel = |it: Sketch| it.code(KERNEL, "iretq", Some(USER + 1));
    for (sketch, problem) in [
        (start().code(USER + 2, "nop", None), "control goes to 0x1002 in place of 0x1001"),
        (
            start().segment(Segment::Interrupt, in_kernel).code(USER + 5, "nop", None),
            "0x1005 in place of 0x1001",
        ),
        (start().marker(MarkerKind::SegmentStart(Segment::Fault)), "never ends"),
        (start().marker(MarkerKind::SegmentEnd(Segment::Fault)), "not the innermost"),
        (start().syscall(READ, 0, in_kernel), "follows no syscall"),
        (
            with_kernel().marker(MarkerKind::SyscallResult { call: WRITE, value: 0 }),
            "a result has no syscall",
        ),
        (in_kernel(Sketch::new()), "outside every kernel segment"),
        (start().machine(0, &[]).marker(MarkerKind::Machine(MachineId(2))).machine(0, &[]), "does not list"),
        (
            start()
                .machine(1, &[])
                .segment(Segment::Fault, |it| it.marker(MarkerKind::Machine(MachineId(0)))),
            "open when another machine takes over",
        ),
    ] {
        let report = saved(sketch).ptreport(&["check", "--format", "json", "trace"]).exits_with(1).json();
        assert_eq!(report["ok"], false);
        assert!(report["problems"].to_string().contains(problem), "{problem}: {report}");
    }
}

#[test]
fn a_damaged_trace_never_passes_check() {
    let (scratch, whole) = (Scratch::new(), with_kernel().finish());
    for at in (0..whole.len()).step_by(13) {
        let mut bytes = whole.clone();
        bytes[at] ^= 4;
        scratch.write("trace", bytes);
        scratch.ptreport(&["check", "trace"]).exits_with(1);
    }
}

#[test]
fn a_mistyped_name_is_an_error_with_the_nearest_names() {
    let scratch = saved(with_kernel());
    for (line, nearest) in [
        ("profile --function mian", "main"),
        ("profile --module skecth", "sketch"),
        ("latency handlr", "handler"),
        ("view --from entyr", "entry"),
        ("isa --deny avx521f", "avx512f"),
        ("opcode-mix --syscall raed", "read"),
        ("events -e opnat", "openat"),
        ("events --filter ret==ENOEN", "ENOENT"),
        ("grep clflsh", "clflush"),
        ("summary --comm skech", "sketch"),
    ] {
        let outcome = scratch.ptreport(&line.split(' ').chain(["trace"]).collect::<Vec<_>>()).exits_with(1);
        let suggestions = outcome.stderr.split_once("the nearest names are: ").expect(line).1;
        assert!(suggestions.trim().split(", ").any(|name| name == nearest), "{line}: {}", outcome.stderr);
        assert!(outcome.stdout.is_empty(), "{line}");
    }
}
