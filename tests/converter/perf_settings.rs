//! What the way in which perf was set up means for a trace: which threads it has, and whether there can be one.

use ptrec_raw::packet::PSB;
use ptrec_trace::Trace;

use crate::perf_file::{DEFAULT_CONFIG, EXCLUDE_USER, INHERIT, KERNEL_RELEASE, PerfFile};
use crate::support::{Outcome, Scratch};

const CODE: u64 = 0x7f00_0000_0000;
const TRACED: i32 = 7;
const CHILD: i32 = 8;
const EARLY_BYSTANDER: i32 = 50;
const LATE_BYSTANDER: i32 = 51;
const ATTACHED_TOO: i32 = 60;
const EVERY_THREAD: i32 = -1;

/// A PSB+ with a time stamp, while tracing is off.
fn header_at(time: u64) -> Vec<u8> {
    [PSB.as_slice(), &(time << 8 | 0x19).to_le_bytes(), &[0x02, 0x23]].concat()
}

/// Tracing begins at `CODE`, and an interrupt ends it two bytes on.
fn two_instructions_at(time: u64) -> Vec<u8> {
    let (mode_64_bit, enable, interrupted, disable) = ([0x99, 0x01], [0xd1], [0xdd], [0x01]);
    let (start, end) = (CODE.to_le_bytes(), (CODE + 2).to_le_bytes());
    [header_at(time).as_slice(), &mode_64_bit, &enable, &start, &interrupted, &end, &disable].concat()
}

/// Has `TRACED` begin a program of `nop`s.
fn start_program(scratch: &Scratch, file: &mut PerfFile) {
    let program = scratch.path("program");
    if !program.exists() {
        scratch.write("nops.s", ".fill 16, 1, 0x90\n");
        scratch.run("gcc", &["-c", "nops.s", "-o", "program"]).success();
    }
    file.switch_to(TRACED);
    // The code follows the ELF header.
    file.exec(program.to_str().unwrap(), CODE - 64);
}

fn convert(scratch: &Scratch, file: &PerfFile, options: &[&str]) -> Outcome {
    scratch.write("perf.data", &file.bytes);
    scratch.raw2trace(&[&["perf.data", "-o", "trace"], options].concat())
}

/// The buffer fills while `TRACED` runs, and then others get the CPU. Gives the threads of the trace, each of which
/// must have a gap.
fn threads_after_a_loss(flags: u64, attached: &[i32], loses_records: bool) -> Vec<i32> {
    let (scratch, mut file) = (Scratch::new(), PerfFile::new(DEFAULT_CONFIG, flags, ""));
    file.attached_to(attached);
    file.switch_to(EARLY_BYSTANDER);
    start_program(&scratch, &mut file);
    file.packets(*attached.first().unwrap_or(&TRACED), &two_instructions_at(file.time + 1), true);
    if loses_records {
        file.switch_to(EARLY_BYSTANDER);
        file.lose_records();
    } else {
        file.fork(CHILD);
    }
    for tid in [CHILD, EARLY_BYSTANDER, LATE_BYSTANDER, ATTACHED_TOO, TRACED] {
        file.switch_to(tid);
    }
    convert(&scratch, &file, &[]).success();
    assert_eq!(scratch.addresses(&["trace"]), [CODE, CODE + 1]);

    let trace = Trace::open(scratch.path("trace")).unwrap();
    let chunks_with_gaps = trace.chunks().iter().filter(|chunk| chunk.gaps > 0);
    let mut with_gaps = Vec::from_iter(chunks_with_gaps.map(|it| trace.threads()[it.thread.index()].tid.0));
    with_gaps.sort_unstable();
    with_gaps.dedup();
    assert_eq!(with_gaps.len(), trace.threads().len(), "only {with_gaps:?} have gaps");
    with_gaps
}

#[test]
fn only_traced_threads_get_a_gap_when_packets_are_lost() {
    assert_eq!(threads_after_a_loss(INHERIT, &[TRACED], false), [TRACED, CHILD]);
    assert_eq!(threads_after_a_loss(0, &[TRACED], false), [TRACED]);
    assert_eq!(threads_after_a_loss(INHERIT, &[], false), [TRACED, CHILD], "without perf's index of events");
}

#[test]
fn a_traced_thread_gets_its_gap_although_none_of_its_packets_were_kept() {
    assert_eq!(threads_after_a_loss(0, &[TRACED, ATTACHED_TOO], false), [TRACED, ATTACHED_TOO]);
    let everyone = [TRACED, CHILD, EARLY_BYSTANDER, LATE_BYSTANDER, ATTACHED_TOO];
    assert_eq!(threads_after_a_loss(0, &[EVERY_THREAD], false), everyone);
}

#[test]
fn a_thread_that_first_appears_after_lost_records_may_be_a_child() {
    let threads = threads_after_a_loss(INHERIT, &[TRACED], true);
    assert!(threads.contains(&CHILD) && !threads.contains(&EARLY_BYSTANDER), "{threads:?}");
}

#[test]
fn a_file_without_control_flow_is_an_error_that_names_the_setting() {
    let scratch = Scratch::new();
    let (branch, notnt) = (1 << 13, 1 << 55);
    let cases = [
        (DEFAULT_CONFIG & !branch, 0, "", "branch=0"),
        (DEFAULT_CONFIG | notnt, 0, "", "notnt=1"),
        (DEFAULT_CONFIG, EXCLUDE_USER, "", "exclude_user"),
        (DEFAULT_CONFIG, 0, "filter 0x1000/0x10@/program", "--filter"),
        (DEFAULT_CONFIG, 0, "", "nothing ran while tracing was on"),
    ];
    for (config, flags, filter, cause) in cases {
        let mut file = PerfFile::new(config, flags, filter);
        start_program(&scratch, &mut file);
        file.packets(TRACED, &header_at(file.time + 1), false);
        for options in [&[][..], &["--ignore-decode-failures"]] {
            convert(&scratch, &file, options).exits_with(1).says(cause);
            assert!(!scratch.path("trace").exists());
        }
        let listed = scratch.raw2trace(&["perf.data", "--packets"]).success().text();
        assert!(listed.contains("psb"), "{listed}");
    }

    // Without `pt`, the driver traces branches whatever `branch` says.
    let mut file = PerfFile::new(DEFAULT_CONFIG & !branch & !1, 0, "");
    start_program(&scratch, &mut file);
    file.packets(TRACED, &two_instructions_at(file.time + 1), false);
    convert(&scratch, &file, &[]).success().says("2 instructions");
}

#[test]
fn our_vdso_never_stands_in_for_another_kernels() {
    let (scratch, mut file) = (Scratch::new(), PerfFile::new(DEFAULT_CONFIG, 0, ""));
    file.feature(KERNEL_RELEASE, "4.4.4-other");
    file.switch_to(TRACED);
    file.exec("[vdso]", CODE);
    file.packets(TRACED, &two_instructions_at(file.time + 1), false);
    convert(&scratch, &file, &[])
        .exits_with(1)
        .says("[vdso]")
        .says("Linux 4.4.4-other")
        .says("--no-buildid-mmap");
}
