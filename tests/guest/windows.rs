//! Parts of a run under `pt`, and attaching under Yama.

use crate::support::binary;
use crate::support::guest::Guest;
use crate::{convert_whole, syscall_row};

#[test]
fn windows_hold_what_ran_in_them() {
    let Some(guest) = Guest::new() else { return };
    guest.compile("windows/phases.cc", &["-O1", "-static"]);
    guest.compile("windows/marked.c", &["-O1", "-static"]);
    guest.compile("guest/ticks.c", &["-O1", "-static"]);
    let [between, marked, timed, attached] = guest.shell([
        "ptrec -o between --engine pt --no-kernel --start-at app::during --stop-at app::after -- ./phases",
        "ptrec -o marks --engine pt --no-kernel -- ./marked",
        "ptrec -o timed --engine pt --no-kernel --start-at getppid --duration 1s -- ./ticks 150",
        "./ticks 100000 & ptrec -o attached --engine pt --kernel --duration 4s -p $! &&
         grep -E 'State|TracerPid' /proc/$!/status; kill $!",
    ]);
    assert_eq!(between.exits_with(9).text(), "TracerPid:\t0\n");
    convert_whole(&guest, "between");
    assert_eq!(guest.json(&["summary", "between"])["syscalls"], 1);
    assert_eq!(syscall_row(&guest, "between", "getppid")["calls"], 1);
    let symbols = guest.ptreport(&["view", "--fields", "symbol", "between"]).success().text();
    assert!(
        symbols.lines().next().unwrap().contains("app::during") && !symbols.contains("app::after"),
        "{symbols}"
    );

    marked.success();
    convert_whole(&guest, "marks");
    assert_eq!(guest.json(&["summary", "marks"])["syscalls"], 3);

    assert_eq!(timed.success().text(), "150 ticks\n");
    convert_whole(&guest, "timed");
    assert!((1..150).contains(&syscall_row(&guest, "timed", "getppid")["calls"].as_u64().unwrap()));

    let status = attached.success().text();
    assert!(status.contains("TracerPid:\t0") && !status.contains("stop"), "{status}");
    convert_whole(&guest, "attached");
    assert!(syscall_row(&guest, "attached", "getppid")["traced"].as_u64().unwrap() > 1);
}

#[test]
fn under_yama_a_process_must_consent_to_being_attached() {
    let Some(guest) = Guest::new() else { return };
    guest.compile("guest/ticks.c", &["-O1", "-static"]);
    let attach = |engine, consent| {
        format!(
            "as_user bash -c './ticks 100000 {consent} & sleep 1
             ptrec -o {engine} --engine {engine} --duration 3s -p $!; status=$?; kill $! && exit $status'"
        )
    };
    std::fs::copy(binary("examples").join("region"), guest.path("bin/region")).unwrap();
    let [_, refused, pt, soft, region, forbidden @ ..] = guest.shell([
        "echo 1 >/proc/sys/kernel/yama/ptrace_scope; echo 2 >/proc/sys/kernel/perf_event_paranoid",
        &attach("soft", ""),
        &attach("pt", "consent"),
        &attach("soft", "consent"),
        "echo 3 >/proc/sys/kernel/perf_event_paranoid; as_user region region",
        "echo 2 >/proc/sys/kernel/yama/ptrace_scope; as_user region forbidden",
        "as_user ptrec --check >&2",
    ]);
    refused.exits_with(125).says("ptrace_scope is 1");
    assert!(region.success().text().contains("soft engine"));
    convert_whole(&guest, "region");
    forbidden.into_iter().for_each(|outcome| drop(outcome.says("ptrace_scope is 2")));
    for (outcome, recording) in [(pt, "pt"), (soft, "soft")] {
        outcome.success();
        convert_whole(&guest, recording);
        assert!(syscall_row(&guest, recording, "getppid")["calls"].as_u64().unwrap() > 0);
    }
}
