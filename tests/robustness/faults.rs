//! Commands that are killed, cannot write, or meet in one folder.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};

use crate::execution::Execution;
use crate::support::{Scratch, assert_same_addresses, binary, run, send_signal, skip, wait_until};
use crate::{SOFT, limited, names_in, read, sampled};

/// A folder with the program `wanderer`, and the addresses of its whole run.
fn wandered() -> (Scratch, Vec<u64>) {
    let scratch = Scratch::new();
    scratch.trace("whole", SOFT, &[&scratch.compile("converter/wanderer.S", &[])]).success();
    let addresses = scratch.addresses(&["whole"]);
    (scratch, addresses)
}

/// Asserts that a recording converts to the start of the whole run and then a gap. Gives its length.
#[track_caller]
fn assert_true_prefix(scratch: &Scratch, folder: &str, whole: &[u64]) -> usize {
    scratch.raw2trace(&[folder]).success().says("recording cut short");
    scratch.ptreport(&["check", folder]).success();
    let addresses = scratch.addresses(&[folder]);
    assert_same_addresses(&addresses, &whole[..addresses.len()]);
    let trace = ptrec_trace::Trace::open(scratch.path(folder)).unwrap();
    let mut markers = trace.chunks().iter().flat_map(|chunk| trace.markers(chunk).unwrap());
    let gap = markers.find(|marker| matches!(marker.kind, ptrec_trace::MarkerKind::Gap(_)));
    assert_eq!(gap.unwrap().position, addresses.len() as u64);
    addresses.len()
}

/// A ptrec whose `wanderer` waits halfway, with some packets on disk.
fn record_half(scratch: &Scratch) -> Child {
    let mut ptrec = scratch.command(binary("ptrec"), &[SOFT, &["--", "./wanderer"]].concat());
    let mut ptrec =
        ptrec.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    assert_eq!(BufReader::new(ptrec.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap(), "half");
    wait_until("a whole frame is written", || {
        let items = ptrec_raw::Recording::open(&scratch.path("out")).unwrap().stream(Default::default());
        matches!(items.unwrap().next(), Some(Ok(ptrec_raw::StreamItem::Slice(_))))
    });
    ptrec
}

#[test]
fn a_killed_supervisor_leaves_a_true_prefix() {
    let (scratch, whole) = wandered();
    let mut ptrec = record_half(&scratch);
    let _input = ptrec.stdin.take();
    let supervisor = fs::read_to_string(format!("/proc/{0}/task/{0}/children", ptrec.id())).unwrap();
    send_signal(supervisor.trim().parse().unwrap(), libc::SIGKILL);
    let outcome = ptrec.wait_with_output().unwrap();
    assert_eq!(outcome.status.code(), Some(125));
    assert!(String::from_utf8_lossy(&outcome.stderr).contains("what it wrote can be converted"));
    assert!(assert_true_prefix(&scratch, "out", &whole) > 0);
}

#[test]
fn a_killed_ptrec_leaves_a_true_prefix_and_the_program_runs_on() {
    let (scratch, whole) = wandered();
    let mut ptrec = record_half(&scratch);
    let input = ptrec.stdin.take();
    ptrec.kill().unwrap();
    wait_until("the supervisor has ended", || {
        File::open(scratch.path("out/recording")).unwrap().try_lock().is_ok()
    });
    drop(input);
    assert_eq!(ptrec.wait_with_output().unwrap().stdout, b"done\n");
    assert!(assert_true_prefix(&scratch, "out", &whole) > whole.len() / 3);
}

#[test]
fn a_file_size_limit_leaves_a_true_prefix_wherever_it_strikes() {
    let (scratch, whole) = wandered();
    let (program, stream) = (read(&scratch, "wanderer").len(), read(&scratch, "whole/threads/0.raw").len());
    let lengths = [program / 2, stream / 2, stream * 9 / 10].map(|limit| {
        let line = ["ptrec", "--engine", "soft", "--", "./wanderer"];
        let outcome = run(&mut limited(&scratch, &[&format!("--fsize={limit}")], &line));
        assert_eq!(outcome.exits_with(125).says("File too large").text(), "half\ndone\n");
        assert_true_prefix(&scratch, "out", &whole)
    });
    assert!(lengths[0] < lengths[2], "{lengths:?}");
}

#[test]
fn a_full_disk_leaves_a_true_prefix_and_the_earlier_trace() {
    let (scratch, whole) = wandered();
    fs::create_dir(scratch.path("disk")).unwrap();
    let on_small_disk = |script: &str| {
        let script = format!("mount -t tmpfs -o size=256k tmpfs disk && {script}");
        run(scratch
            .command("unshare", &["-rm", "sh", "-c", &script])
            .args(["ptrec", "raw2trace"].map(binary)))
    };
    if on_small_disk("true").status != 0 {
        return skip::machine_lacks("the right to make a mount namespace, for a small disk");
    }
    let recorded = on_small_disk("$0 --engine soft -o disk/out -- ./wanderer; echo $?; cp -r disk/out .");
    assert_eq!(recorded.says("No space left").text(), "half\ndone\n125\n");
    assert!(assert_true_prefix(&scratch, "out", &whole) > 0);

    let converted =
        on_small_disk("echo PTRECITR >disk/trace; $1 whole -o disk/trace; echo $?; ls -A disk; cat disk/*");
    assert_eq!(converted.says("No space left").text(), "1\ntrace\nPTRECITR\n");
}

#[test]
fn a_recorder_that_cannot_begin_leaves_its_folder_usable() {
    let scratch = sampled();
    let mut ptrec = limited(&scratch, &["--fsize=5"], &["ptrec", "-o", "new", "--", "./sampler"]);
    assert_eq!(ptrec.output().unwrap().status.code(), Some(125));
    scratch.trace("new", SOFT, &["./sampler"]).success();
}

#[test]
fn a_failed_extraction_leaves_no_file_and_can_be_tried_again() {
    let scratch = sampled();
    let line = ["raw2trace", "out", "--extract", "to"];
    assert!(!limited(&scratch, &["--fsize=5"], &line).output().unwrap().status.success());
    assert!(names_in(&scratch, "to").is_empty());
    scratch.raw2trace(&line[1..]).success();
}

#[test]
fn a_killed_conversion_leaves_the_earlier_trace_and_the_next_one_tidies_up() {
    let scratch = sampled();
    let (earlier, files) = (read(&scratch, "out/trace.itr"), names_in(&scratch, "out"));
    scratch.run("mkfifo", &["packets"]).success();
    let line = ["--ignore-decode-failures", "--pt", "packets", "-o", "out/trace.itr"];
    let mut conversion = scratch.command(binary("raw2trace"), &line).spawn().unwrap();
    let mut packets = File::options().write(true).open(scratch.path("packets")).unwrap();
    packets.write_all(&Execution::new(1, 40, 100_000).encoder.bytes).unwrap();

    scratch.raw2trace(&["out"]).success();
    assert_eq!(names_in(&scratch, "out").len(), files.len() + 1, "a running conversion lost its file");
    conversion.kill().and_then(|()| conversion.wait()).unwrap();
    assert!(read(&scratch, "out/trace.itr") == earlier);
    scratch.raw2trace(&["out"]).success();
    assert_eq!(names_in(&scratch, "out"), files);
}

#[test]
fn conversions_at_once_give_one_whole_trace() {
    let (scratch, _) = wandered();
    let (alone, files) = (read(&scratch, "whole/trace.itr"), names_in(&scratch, "whole"));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                scratch.raw2trace(&["whole"]).success();
                scratch.ptreport(&["check", "whole"]).success();
            });
        }
    });
    assert!(read(&scratch, "whole/trace.itr") == alone);
    assert_eq!(names_in(&scratch, "whole"), files);
}

#[test]
fn a_recording_under_way_is_not_replaced_and_converts_as_far_as_it_goes() {
    let (scratch, whole) = wandered();
    let ptrec = record_half(&scratch);
    scratch.record("out", SOFT, &["touch", "ran"]).exits_with(125).says("another ptrec is recording");
    assert!(!scratch.path("ran").exists() && !scratch.path("out.old").exists());
    assert!(assert_true_prefix(&scratch, "out", &whole) > 0);

    assert!(ptrec.wait_with_output().unwrap().status.success());
    scratch.raw2trace(&["out"]).success();
    assert_same_addresses(&scratch.addresses(&["out"]), &whole);
}
