//! Several threads on two CPUs, rings that fill up, and generated code.

use std::collections::BTreeSet;

use ptrec_trace::{Entry, GapCause, MarkerKind};

use crate::support::guest::Guest;
use crate::{STATIC, address_of, convert, convert_whole, gaps, markers, walk};

#[test]
fn threads_a_fork_and_an_exec_are_traced_whole() {
    let Some(guest) = Guest::new() else { return };
    let program = guest.compile("guest/family.c", &STATIC);
    guest.vm(&["--vm-cpus", "2", "--kernel", "--", &program]).success().says("5 threads");
    let trace = convert_whole(&guest, "out");

    let start = address_of(&guest, &program, "work");
    let (mut in_work, mut cpu, mut cpus_at_work) = ([0; 5], 0, BTreeSet::new());
    walk(&trace, |thread, entry| match entry {
        Entry::Instruction(executed) if (start..start + 10).contains(&executed.instruction.address.0) => {
            in_work[thread] += 1;
            cpus_at_work.insert(cpu);
        }
        Entry::Marker(ptrec_trace::Marker { kind: MarkerKind::Cpu(number), .. }) => cpu = *number,
        _ => {}
    });
    assert_eq!(in_work, [20_002; 5]);
    assert_eq!(cpus_at_work, [0, 1].into());
    assert_eq!(trace.threads().iter().map(|thread| thread.pid).collect::<BTreeSet<_>>().len(), 3);
    let markers = markers(&trace);
    assert_eq!(markers.iter().filter(|kind| matches!(kind, MarkerKind::Exec { .. })).count(), 1);
    assert_eq!(markers.iter().filter(|kind| **kind == MarkerKind::ThreadEnd { exited: true }).count(), 5);
}

#[test]
fn a_small_ring_leaves_gaps_and_tracing_resumes_on_both_cpus() {
    let Some(guest) = Guest::new() else { return };
    let program = guest.compile("guest/flood.c", &STATIC);
    guest.compile("guest/ticks.c", &STATIC);
    let [small, limited] = guest.shell([
        "ptrec --no-kernel --buffer-size 8K -- ./flood",
        "ptrec -o limited --no-kernel --max-size 1K -- ./ticks traced",
    ]);
    small.success().says("raise --buffer-size");
    let trace = convert(&guest, "out");
    assert!(gaps(&trace).iter().all(|cause| *cause == GapCause::BufferFull));

    let afterwards = address_of(&guest, &program, "afterwards");
    let (mut has_gap, mut cpu, mut resumed_on) = ([false; 3], 0, BTreeSet::new());
    walk(&trace, |thread, entry| match entry {
        Entry::Instruction(executed) if executed.instruction.address.0 == afterwards && has_gap[thread] => {
            resumed_on.insert(cpu);
        }
        Entry::Marker(marker) => match marker.kind {
            MarkerKind::Gap(_) => has_gap[thread] = true,
            MarkerKind::Cpu(number) => cpu = number,
            _ => {}
        },
        Entry::Instruction(_) => {}
    });
    assert_eq!(resumed_on, [0, 1].into());

    assert!(limited.success().says("--max-size").text().ends_with("untraced\n"));
    assert!(gaps(&convert(&guest, "limited")).contains(&GapCause::SizeLimit));
}

#[test]
fn generated_code_is_exact_or_a_gap() {
    const CODE: u64 = 0x1000_0000;
    let Some(guest) = Guest::new() else { return };
    guest.compile("guest/generated_code.c", &STATIC);
    let [flip, jitdump, rwx] = guest.shell([
        "ptrec -o flip --no-kernel -- ./generated_code flip",
        "ptrec -o jitdump --no-kernel -- ./generated_code jitdump",
        "ptrec -o rwx --no-kernel -- ./generated_code rwx",
    ]);
    let generated = |trace| {
        guest
            .addresses(&[trace])
            .into_iter()
            .filter(|address| address >> 12 == CODE >> 12)
            .collect::<Vec<_>>()
    };
    for (recorded, name) in [(flip, "flip"), (jitdump, "jitdump")] {
        recorded.success();
        convert_whole(&guest, name);
        assert_eq!(generated(name), (CODE..=CODE + 10).chain(CODE..=CODE + 20).collect::<Vec<_>>(), "{name}");
    }
    rwx.success().says("jitdump");
    assert!(!gaps(&convert(&guest, "rwx")).is_empty());
    assert_eq!(generated("rwx"), [0; 0]);
}

#[test]
fn each_name_holds_from_the_moment_that_it_is_set() {
    let Some(guest) = Guest::new() else { return };
    let program = guest.compile("guest/renames.c", &STATIC);
    std::fs::copy(program, guest.path("executed")).unwrap();
    let recordings = ["events", "inferred", "machine"];
    let outcomes = guest.shell([
        "ptrec -o events --no-kernel -- ./renames ./executed",
        "LINGER=1 ptrec -o inferred --no-kernel --no-syscall-events -- ./renames ./executed",
        "ptrec -o machine --no-kernel -a -- ./renames ./executed",
    ]);
    for (recording, outcome) in recordings.into_iter().zip(outcomes) {
        outcome.success();
        convert(&guest, recording);
        let listing = guest.json_lines(&["view", "--fields", "comm,symbol", "--function", "as_*", recording]);
        let stages: BTreeSet<String> = listing
            .iter()
            .filter_map(|line| Some((line["symbol"].as_str()?.split('+').next()?, line["comm"].as_str()?)))
            .map(|(function, name)| format!("{function}={name}"))
            .collect();
        assert_eq!(
            Vec::from_iter(stages).join(" "),
            "as_executed=executed as_first=first as_given=given as_inherited=second as_second=second \
             as_started=renames",
            "{recording}"
        );
    }
}
