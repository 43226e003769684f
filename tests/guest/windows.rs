//! Parts of a run under `pt`, and attaching under Yama.

use crate::support::binary;
use crate::support::guest::Guest;
use crate::{convert_whole, syscall_row};

/// A script that starts `ticks` with its first argument, and attaches ptrec with the others, which begin with `-o`.
/// It detaches three whole ticks after the recording has a thread. It prints the state in which the process is left,
/// and ends with ptrec's status.
const ATTACH: &str = r#"
    ticks=$(mktemp -p /dev/shm)
    ./ticks "$1" >$ticks & target=$!
    until [ -s $ticks ]; do sleep 0.05; done
    ptrec "${@:2}" -p $target & ptrec=$!
    is_alive() { kill -0 $ptrec 2>/dev/null; }
    while is_alive && ! compgen -G "$3/threads/*" >/dev/null; do sleep 0.05; done
    enough=$(($(wc -l <$ticks) + 4))
    while is_alive && (($(wc -l <$ticks) < enough)); do sleep 0.05; done
    is_alive && kill $ptrec
    wait $ptrec; status=$?
    grep -E 'State|TracerPid' /proc/$target/status
    kill $target && exit $status"#;

#[test]
fn windows_hold_what_ran_in_them() {
    let Some(guest) = Guest::new() else { return };
    guest.compile("windows/phases.cc", &["-O1", "-static"]);
    guest.compile("windows/marked.c", &["-O1", "-static"]);
    guest.compile("guest/ticks.c", &["-O1", "-static"]);
    guest.write("attach", ATTACH);
    let [between, marked, timed, attached] = guest.shell([
        "ptrec -o between --engine pt --no-kernel --start-at app::during --stop-at app::after -- ./phases",
        "ptrec -o marks --engine pt --no-kernel -- ./marked",
        "ptrec -o timed --engine pt --no-kernel --start-at getppid --duration 1s -- ./ticks traced",
        "bash attach plain -o attached --engine pt --kernel",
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

    assert!(timed.success().text().ends_with("untraced\n"));
    convert_whole(&guest, "timed");
    assert!(syscall_row(&guest, "timed", "getppid")["calls"].as_u64().unwrap() > 0);

    let status = attached.success().text();
    assert!(status.contains("TracerPid:\t0") && !status.contains("stop"), "{status}");
    convert_whole(&guest, "attached");
    assert!(syscall_row(&guest, "attached", "getppid")["traced"].as_u64().unwrap() > 1);
}

#[test]
fn under_yama_a_process_must_consent_to_being_attached() {
    let Some(guest) = Guest::new() else { return };
    guest.compile("guest/ticks.c", &["-O1", "-static"]);
    guest.write("attach", ATTACH);
    let attach = |engine, mode| format!("as_user bash attach {mode} -o {engine} --engine {engine}");
    std::fs::copy(binary("examples").join("region"), guest.path("bin/region")).unwrap();
    let [_, refused, pt, soft, region, forbidden @ ..] = guest.shell([
        "echo 1 >/proc/sys/kernel/yama/ptrace_scope; echo 2 >/proc/sys/kernel/perf_event_paranoid",
        &attach("soft", "plain"),
        &attach("pt", "consent"),
        &attach("soft", "consent"),
        "echo 3 >/proc/sys/kernel/perf_event_paranoid; as_user region region",
        "echo 2 >/proc/sys/kernel/yama/ptrace_scope; as_user region forbidden",
        "as_user ptrec --check >&2",
    ]);
    refused.exits_with(125).says("ptrace_scope is 1");
    assert!(region.success().text().contains("soft engine"));
    convert_whole(&guest, "region");
    for outcome in forbidden {
        outcome.says("ptrace_scope is 2");
    }
    for (outcome, recording) in [(pt, "pt"), (soft, "soft")] {
        outcome.success();
        convert_whole(&guest, recording);
        assert!(syscall_row(&guest, recording, "getppid")["calls"].as_u64().unwrap() > 0);
    }
}
