//! What each level of privilege gets, and what `--check` says.

use crate::support::Outcome;
use crate::support::guest::Guest;
use crate::{STATIC, convert_whole, syscall_row};

#[test]
fn an_ordinary_user_gets_what_the_paranoid_level_allows() {
    let Some(guest) = Guest::new() else { return };
    guest.compile("guest/three_syscalls.s", &[]);
    let [two, wants_kernel, three, wants_pt] = guest.shell([
        "echo 2 >/proc/sys/kernel/perf_event_paranoid; as_user ptrec -o two -- ./three_syscalls",
        "as_user ptrec --kernel -- ./three_syscalls",
        // Ubuntu's level 4 is Debian's 3.
        "(grep -qi ubuntu /proc/version && echo 4 || echo 3) >/proc/sys/kernel/perf_event_paranoid
         as_user ptrec -o three -- ./three_syscalls",
        "as_user ptrec --engine pt -- ./three_syscalls",
    ]);
    two.success().says("pt engine");
    convert_whole(&guest, "two");
    let summary = guest.json(&["summary", "two"]);
    assert_eq!([&summary["user_instructions"], &summary["kernel_instructions"]], [8, 0]);
    assert_eq!(syscall_row(&guest, "two", "close")["calls"], 1);
    let mix = guest.ptreport(&["syscall-mix", "two"]).success();
    assert!((mix.text() + &mix.stderr).contains("use sudo"));
    wants_kernel.exits_with(125).says("/proc/kcore");

    three.success().says("using the soft engine, because kernel.perf_event_paranoid is");
    convert_whole(&guest, "three");
    assert_eq!(guest.addresses(&["three"]), guest.addresses(&["two"]));
    wants_pt.exits_with(125).says("sysctl kernel.perf_event_paranoid=2");
}

#[track_caller]
fn assert_prints(outcome: Outcome, status: i32, texts: &[&str]) {
    let report = outcome.exits_with(status).text();
    texts.iter().for_each(|text| assert!(report.contains(text), "no {text:?} in:\n{report}"));
}

#[test]
fn check_names_each_obstacle() {
    let Some(guest) = Guest::new() else { return };
    guest.compile("guest/without_perf.c", &STATIC);
    guest.compile("guest/holds_pt.c", &STATIC);
    let [_, root, seccomp, busy, paranoid, locked, yama] = guest.shell([
        // Asking QEMU for its version is slow under QEMU.
        "printf '#!/bin/sh\\nexit 1' >bin/qemu-system-x86_64; chmod +x bin/qemu-system-x86_64",
        "ptrec --check --engine pt",
        "./without_perf ptrec --check --engine pt",
        "./holds_pt ptrec --check --engine pt",
        "echo 4 >/proc/sys/kernel/perf_event_paranoid; as_user ptrec --check --engine pt",
        "echo 2 >/proc/sys/kernel/perf_event_paranoid; echo 0 >/proc/sys/kernel/perf_event_mlock_kb
         ulimit -l 0; as_user ptrec --check --engine pt",
        "echo 2 >/proc/sys/kernel/yama/ptrace_scope; as_user ptrec --check",
    ]);
    assert_prints(root, 0, &["kernel code     yes", "syscall events  yes", "vm                no"]);
    assert_prints(seccomp, 125, &["seccomp"]);
    assert_prints(busy, 125, &["Intel PT is in use"]);
    assert_prints(paranoid, 125, &["perf_event_paranoid is 4", "/proc/kcore", "fix: use sudo"]);
    assert_prints(locked, 125, &["locked memory", "ulimit -l"]);
    assert_prints(yama, 125, &["ptrace_scope is 2"]);
}
