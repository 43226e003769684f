//! Loss that no recorder marked: the converter must add its gap, and `check` must demand one.

use std::fs;

use ptrec_raw::{Abi, Address, Event, EventKind, GapCause, Header, Pid, Record, RecordingWriter};
use ptrec_raw::{StreamId, StreamOffset, Ticks, Tid};
use ptrec_trace::Trace;
use serde_json::{Value, json};

use crate::kept::kept;
use crate::read;
use crate::support::{Scratch, skip};

const SOFT: &[&str] = &["--engine", "soft"];

/// Each gap's tid and cause, in a trace that must pass `check`.
#[track_caller]
fn gaps(scratch: &Scratch, trace: &str) -> Value {
    scratch.ptreport(&["check", trace]).success();
    let summary = scratch.json(&["summary", trace]);
    summary["gap_list"].as_array().unwrap().iter().map(|gap| json!([gap["tid"], gap["cause"]])).collect()
}

#[test]
fn what_the_first_release_lost_in_silence_fails_check_and_converts_to_a_gap() {
    let scratch = Scratch::new();
    for (set, tid, cause) in [
        ("lost-child", 7904, "new thread was not recorded"),
        ("lost-end", 7907, "thread ended without an exit or a fatal signal"),
        ("no-thread", -1, "no thread was recorded"),
    ] {
        let old = kept(&format!("{set}/trace.itr"));
        assert_eq!(Trace::open(&old).unwrap().unmarked_loss().unwrap().len(), 1, "{set}");
        let checked = scratch.ptreport(&["check", &old]).exits_with(1).text();
        assert!(checked.contains("no gap says so"), "{checked}");

        scratch.raw2trace(&[&kept(&format!("{set}/recording")), "-o", set]).success().says("1 gap");
        assert_eq!(gaps(&scratch, set), json!([[tid, cause]]));
        assert_eq!(scratch.addresses(&[set]), scratch.addresses(&[&old]));
    }
}

/// Converts a recording of threads that have these events and no instructions. Their tids count from 10.
fn convert_events(threads: &[(i32, &[(u64, EventKind)])]) -> Scratch {
    let scratch = Scratch::new();
    let header = Header { engine: "soft".into(), ..Header::default() };
    let writer = RecordingWriter::create(&scratch.path("out"), &header).unwrap();
    for ((pid, events), index) in threads.iter().zip(0..) {
        let (id, tid) = (StreamId(index), Tid(10 + index.cast_signed()));
        writer
            .append(&[Record::Stream { id, pid: Pid(*pid), tid, name: Vec::new(), time: Ticks(1) }])
            .unwrap();
        let event = |(time, kind): &(u64, EventKind)| Event {
            anchor: Some(StreamOffset(0)),
            time: Ticks(*time),
            kind: kind.clone(),
        };
        writer.stream(id).append(&[], &Vec::from_iter(events.iter().map(event))).unwrap();
    }
    writer.append(&[Record::End { status: Some(0) }]).unwrap();
    drop(writer);
    scratch.raw2trace(&["out"]).success();
    scratch
}

fn syscall(number: u32) -> EventKind {
    EventKind::Syscall { abi: Abi::X86_64, number, arguments: [0; 6], next: Address(0) }
}

#[test]
fn a_later_thread_explains_only_the_deaths_after_its_exit_group() {
    let scratch = convert_events(&[
        (10, &[(1, syscall(0)), (30, EventKind::Exit)]),
        (10, &[(2, syscall(0)), (10, EventKind::Exit)]),
        (10, &[(20, syscall(231)), (21, EventKind::Exit)]),
    ]);
    assert_eq!(gaps(&scratch, "out"), json!([[11, "thread ended without an exit or a fatal signal"]]));
}

#[test]
fn a_child_that_has_only_a_gap_or_a_closed_window_is_not_missing() {
    let (fork, result) = (syscall(57), EventKind::SyscallResult);
    let parent = [
        (1, fork.clone()),
        (3, result(11)),
        (4, fork),
        (6, result(12)),
        (7, syscall(60)),
        (8, EventKind::Exit),
    ];
    let gap = EventKind::Gap { cause: GapCause::Killed, address: None };
    let scratch = convert_events(&[
        (10, &parent),
        (11, &[(2, gap), (2, EventKind::Detach)]),
        (12, &[(5, EventKind::Detach)]),
    ]);
    assert_eq!(gaps(&scratch, "out"), json!([[11, "thread killed"]]));
}

#[test]
fn children_in_a_pid_namespace_are_found_and_a_missing_one_is_a_gap() {
    let scratch = Scratch::new();
    let unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork"];
    if scratch.run(unshare[0], &[&unshare[1..], &["true"]].concat()).status != 0 {
        return skip::machine_lacks("the right to make pid namespaces");
    }
    let command = [&unshare[..], &["sh", "-c", "/bin/true; /bin/true; :"]].concat();
    scratch.trace("out", SOFT, &command).success().says("4 threads").says("nothing lost");
    assert_eq!(gaps(&scratch, "out"), json!([]));

    // The same recording, with a log that does not mention the last thread.
    let recording = ptrec_raw::Recording::open(&scratch.path("out")).unwrap();
    let mut records = recording.records.clone();
    records.retain(|record| !matches!(record, Record::Stream { id: StreamId(3), .. }));
    RecordingWriter::create(&scratch.path("less"), &recording.header).unwrap().append(&records).unwrap();
    for name in ["code", "threads"] {
        fs::rename(scratch.path("out").join(name), scratch.path("less").join(name)).unwrap();
    }
    scratch.raw2trace(&["less"]).success();
    assert_eq!(gaps(&scratch, "less"), json!([[3, "new thread was not recorded"]]));
}

#[test]
fn a_recording_that_has_only_begun_is_cut_short() {
    let scratch = Scratch::new();
    scratch.record("out", SOFT, &[&scratch.compile("converter/sampler.S", &[])]).success();
    let log = read(&scratch, "out/recording");
    let header_frame = 20 + u32::from_le_bytes(*log[16..].first_chunk().unwrap()) as usize;
    scratch.write("out/recording", &log[..12 + header_frame]);
    let converted = scratch.raw2trace(&["out"]).success();
    assert!(!converted.stderr.contains("kernel"), "{}", converted.stderr);
    assert_eq!(gaps(&scratch, "out"), json!([[-1, "recording cut short"]]));
}
