//! The counters that `--stats` prints for the `pt` engine and for whole machines.

use crate::support::guest::Guest;

/// The value on the line `ptrec: stats: NAME VALUE`.
#[track_caller]
fn count(messages: &str, name: &str) -> u64 {
    let value = messages.lines().find_map(|line| line.strip_prefix(&format!("ptrec: stats: {name} ")));
    value.unwrap_or_else(|| panic!("no {name} in {messages}")).parse().unwrap()
}

#[test]
fn packets_records_and_code_are_counted() {
    let Some(guest) = Guest::new() else { return };
    let [thread, machine] = guest.shell([
        "ptrec -o thread --engine pt --stats --no-kernel -- true",
        "ptrec -o machine -a --stats --no-kernel -e sched_process_exec -- true",
    ]);
    for messages in [&thread.stderr, &machine.stderr] {
        for name in ["aux-drains", "aux-bytes", "perf-records", "executable-mappings"] {
            assert!(count(messages, name) > 0, "{name} in {messages}");
        }
        assert_eq!(count(messages, "aux-truncations"), 0);
    }
    assert!(count(&machine.stderr, "tracepoint-hits") > 0);
}
