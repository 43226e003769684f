//! Guests, CPUs and threads' names.

use ptrec_trace::{Address, MarkerKind, Segment, Syscall};
use serde_json::json;

use crate::synthetic::{KERNEL, READ, Sketch, USER, WRITE};
use crate::{columns, items, row, words};

const IOCTL: Syscall = Syscall { number: Some(16), ..READ };

/// The host's one `ioctl` runs a guest. That is left once in `guest_work`, and once inside its `write`.
pub fn with_guest() -> Sketch {
    let (host, guest) = ([Segment::Syscall(IOCTL)], [Segment::Syscall(WRITE)]);
    let exit = |it: Sketch, resumed: &[Segment], to| {
        it.machine(0, &host).code(KERNEL + 0x102, "cld rdtsc vmresume", Some(to)).machine(1, resumed)
    };
    let run_guest = |it: Sketch| {
        let it = it
            .code(KERNEL, "call", Some(KERNEL + 0x100))
            .code(KERNEL + 0x100, "nop vmresume", Some(USER))
            .machine(1, &[])
            .code(USER, "call", Some(USER + 0x100))
            .code(USER + 0x100, "rdtsc", None)
            .next_chunk();
        let it = exit(it, &[], USER + 0x102)
            .code(USER + 0x102, "clflush rdtsc syscall", Some(KERNEL))
            .marker(MarkerKind::Syscall { call: WRITE, arguments: None, inferred: true })
            .segment(guest[0], |it| {
                exit(it.code(KERNEL, "nop", None), &guest, KERNEL + 1).code(
                    KERNEL + 1,
                    "nop iretq",
                    Some(USER + 0x109),
                )
            });
        it.code(USER + 0x109, "ret", Some(USER + 2))
            .code(USER + 2, "nop", None)
            .machine(0, &host)
            .code(KERNEL + 0x110, "ret", Some(KERNEL + 2))
            .code(KERNEL + 2, "iretq", Some(USER + 2))
    };
    Sketch::new().code(USER, "syscall", Some(KERNEL)).syscall(IOCTL, -4, run_guest).code(
        USER + 2,
        "nop",
        None,
    )
}

#[test]
fn summary_lists_machines_and_address_spaces() {
    let scratch = with_guest().saved();
    scratch.ptreport(&["check", "trace"]).success();
    let summary = scratch.json(&["summary", "trace"]);
    assert_eq!(
        columns(items(&summary["by_machine"]), "machine instructions"),
        json!([["host", 13], ["tenant", 10]])
    );
    assert_eq!(items(&summary["guest_cpus"]).len(), 2);
    let kernels = items(&summary["modules"]).iter().filter(|it| it["module"] == "[kernel]");
    assert_eq!(columns(kernels, "machine instructions"), json!([["host", 11], ["tenant", 3]]));
    let text = scratch.ptreport(&["summary", "trace"]).text();
    assert!(["CR3 0x5000", "CR3 0x6000", "Machines"].iter().all(|it| text.contains(it)), "{text}");
    for (machine, instructions) in [("host", 13), ("tenant", 10)] {
        for report in ["summary", "opcode-mix", "profile"] {
            assert_eq!(scratch.json(&[report, "--machine", machine, "trace"])["instructions"], instructions);
        }
        assert_eq!(scratch.addresses(&["--machine", machine, "trace"]).len(), instructions);
    }
    scratch.ptreport(&["summary", "--machine", "tennant", "trace"]).exits_with(1).says("are: tenant");
}

#[test]
fn each_machine_has_its_own_syscalls() {
    let scratch = with_guest().saved();
    let mix = |selectors: &str| {
        let mix = scratch.json(&words(&format!("syscall-mix {selectors} trace")));
        columns(items(&mix["rows"]), "machine name calls errors traced kernel_instructions")
    };
    let (host, guest) = (json!(["host", "ioctl", 1, 1, 1, 11]), json!(["tenant", "write", 1, null, 1, 3]));
    assert_eq!(mix(""), json!([host, guest]));
    let events = |selectors: &str| scratch.json_lines(&words(&format!("events {selectors} trace")));
    assert_eq!(columns(&events("--machine host"), "name ret"), json!([["ioctl", -4]]));
    assert_eq!(columns(&events("-e write"), "name ret"), json!([["write", null]]));
    assert_eq!([mix("--machine host"), mix("--syscall ioctl:1")], [json!([host]), json!([host])]);
    assert_eq!([mix("--machine tenant"), mix("--syscall write:1")], [json!([guest]), json!([guest])]);
}

#[test]
fn each_machine_has_its_own_stack() {
    let scratch = with_guest().saved();
    let profile = scratch.json(&["profile", "trace"]);
    let rows = words("main entry handler guest_main guest_work guest_entry");
    assert_eq!(
        columns(rows.iter().map(|name| row(&profile["rows"], "function", name)), "machine self total calls"),
        json!([
            ["host", 2, 13, 1],
            ["host", 2, 11, 1],
            ["host", 9, 9, 1],
            ["tenant", 2, 10, 1],
            ["tenant", 5, 8, 1],
            ["tenant", 3, 3, 1]
        ])
    );
    let calls = scratch.json_lines(&words("calls --machine tenant trace"));
    assert_eq!(
        columns(&calls, "depth function instructions whole"),
        json!([[0, "guest_main", 10, false], [1, "guest_work", 8, true], [2, "guest_entry", 3, true]])
    );
    let latency = scratch.json(&words("latency handler --machine host trace"));
    assert_eq!(latency["slowest"][0]["instructions"], 9);
    assert_eq!(scratch.addresses(&words("--function guest_work --callees trace")).len(), 8);
}

#[test]
fn a_match_ends_where_a_guest_switches_to_other_code() {
    let matches = |between: MarkerKind| {
        let guest = Sketch::new().code(KERNEL, "vmresume", Some(USER)).machine(1, &[]);
        let guest = guest.code(USER, "rdtsc", None).marker(between).code(USER + 2, "clflush", None);
        items(&guest.saved().json(&["grep", "rdtsc; clflush", "trace"])["rows"]).len()
    };
    assert_eq!([matches(MarkerKind::Time), matches(MarkerKind::GuestSwitch)], [1, 0]);
}

#[test]
fn a_match_steps_over_vm_exits() {
    let scratch = with_guest().saved();
    let found = |pattern: &str, selectors: &str| {
        let found = scratch.json(&[&["grep", pattern, "trace"], &words(selectors)[..]].concat());
        columns(items(&found["rows"]), "machine function count")
    };
    let in_guest = json!([["tenant", "guest_work", 1]]);
    assert_eq!(found("rdtsc; clflush; rdtsc; syscall; nop; nop; iretq", ""), in_guest);
    assert_eq!(found("rdtsc; clflush", "--machine tenant"), in_guest);
    assert_eq!(found("rdtsc; clflush", "--machine host"), json!([]));
    assert_eq!(found("vmresume; cld; rdtsc; vmresume; ret", ""), json!([["host", "handler", 1]]));
    assert_eq!(found("rdtsc; cld", ""), json!([]));
    assert_eq!(found("nop; cld", "--skip 12"), json!([]), "a walk that begins in the guest");

    let interrupted =
        Sketch::new().machine(1, &[]).code(USER, "nop", None).segment(Segment::Interrupt, |it| {
            it.code(KERNEL + 0x100, "rdtsc", None)
                .machine(0, &[Segment::Unknown])
                .code(KERNEL, "vmresume", Some(KERNEL + 0x102))
                .machine(1, &[Segment::Interrupt])
                .code(KERNEL + 0x102, "clflush iretq", Some(USER + 1))
        });
    let scratch = interrupted.code(USER + 1, "cld", None).saved();
    for pattern in ["rdtsc; clflush", "nop; cld"] {
        assert_eq!(scratch.json(&["grep", pattern, "trace"])["matches"], 1, "{pattern}");
    }
}

#[test]
fn threads_are_chosen_while_they_have_a_name_or_a_cpu() {
    let scratch = Sketch::new()
        .marker(MarkerKind::Cpu(0))
        .code(USER, "nop syscall", Some(KERNEL))
        .syscall(READ, -9, |it| {
            it.code(KERNEL, "nop", None)
                .marker(MarkerKind::Cpu(2))
                .marker(MarkerKind::Name(b"renamed".into()))
                .next_chunk()
                .code(KERNEL + 1, "nop iretq", Some(USER + 3))
        })
        .code(USER + 3, "cld cld cld cld", None)
        .thread("other")
        .marker(MarkerKind::Cpu(2))
        .code(USER + 0x100, "rdtsc", None)
        .saved();
    for (selectors, threads) in [
        ("--cpu 0", json!([[7, 3]])),
        ("--cpu 1-2", json!([[7, 6], [8, 1]])),
        ("--comm sketch", json!([[7, 3]])),
        ("--comm ren* --comm other", json!([[7, 6], [8, 1]])),
        ("--comm other --cpu 2", json!([[8, 1]])),
    ] {
        let report = |name: &str| scratch.json(&words(&format!("{name} {selectors} trace")));
        let summary = report("summary");
        assert_eq!(columns(items(&summary["threads"]), "tid instructions"), threads, "{selectors}");
        assert_eq!(report("profile")["instructions"], summary["instructions"], "{selectors}");
        assert_eq!(report("grep nop")["searched"], summary["instructions"], "{selectors}");
    }
    // A syscall belongs where it was made.
    let mix = scratch.json(&words("syscall-mix --cpu 0 trace"));
    assert_eq!(columns(items(&mix["rows"]), "calls errors kernel_instructions"), json!([[1, 1, 3]]));
    assert_eq!(scratch.json(&words("syscall-mix --cpu 2 trace"))["calls"], 0);
    scratch.ptreport(&words("export --to champsim -o - --comm other trace")).success();
    scratch.ptreport(&words("profile --cpu 1 trace")).exits_with(1).says("it has 0, 2");
    scratch.ptreport(&words("profile --cpu 2-0 trace")).exits_with(2).says("such as 0,2-3");
}

#[test]
fn a_signal_without_a_number_is_called_unknown() {
    let signal = MarkerKind::Signal { number: 0, interrupted: Address(USER + 1) };
    let scratch =
        Sketch::new().code(USER, "nop", None).marker(signal).code(USER + 0x100, "nop", None).saved();
    for report in ["view", "calls", "events"] {
        let text = scratch.ptreport(&[report, "trace"]).success().text();
        assert!(text.contains("unknown signal") && !text.contains("SIG0"), "{text}");
    }
    let listing = scratch.json_lines(&["view", "trace"]).into();
    assert_eq!(row(&listing, "marker", "signal").get("signal"), Some(&serde_json::Value::Null));
}
