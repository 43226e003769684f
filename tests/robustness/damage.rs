//! Changed, missing and added bytes.

use std::fs;

use ptrec_trace::Trace;

use crate::seeds::frames;
use crate::support::{Scratch, assert_same_addresses};
use crate::{SOFT, names_in, read, sampled};

const FLAG: &str = "--ignore-decode-failures";

/// The file with a byte flipped, missing, and added at this place.
pub fn damaged(file: &[u8], at: usize) -> [Vec<u8>; 3] {
    let (before, after) = file.split_at(at);
    [&[after[0] ^ 1 << (at % 8)][..], &[], &[after[0], 0]].map(|new| [before, new, &after[1..]].concat())
}

#[test]
fn every_byte_of_a_trace_is_under_a_check() {
    let scratch = sampled();
    let whole = read(&scratch, "out/trace.itr");
    for (at, file) in (0..whole.len()).flat_map(|at| damaged(&whole, at).map(|file| (at, file))) {
        scratch.write("trace", file);
        let checked = Trace::open(scratch.path("trace")).and_then(|trace| trace.verify_checksums());
        assert!(checked.is_err(), "damage at {at} went unnoticed");
    }
}

#[test]
fn a_damaged_trace_fails_check_and_gives_no_wrong_report() {
    let scratch = sampled();
    let whole = read(&scratch, "out/trace.itr");
    let reports = ["summary", "view", "profile", "syscall-mix"]
        .map(|it| (it, scratch.ptreport(&[it, "out"]).success()));
    for at in (0..whole.len()).step_by(17) {
        scratch.write("out/trace.itr", &damaged(&whole, at)[if at % 2 == 0 { 0 } else { at % 3 }]);
        scratch.ptreport(&["check", "out"]).exits_with(1);
        for (report, right) in &reports {
            let outcome = scratch.ptreport(&[report, "out"]);
            let is_right = outcome.status == 0 && outcome.stdout == right.stdout;
            assert!(is_right || outcome.status == 1, "{report} after damage at {at}: {outcome:?}");
        }
    }
}

#[test]
fn damage_to_a_stream_costs_only_its_frame() {
    let scratch = Scratch::new();
    scratch.trace("out", SOFT, &[&scratch.compile("converter/wanderer.S", &[])]).success();
    let (whole, stream) = (scratch.addresses(&["out"]), read(&scratch, "out/threads/0.raw"));
    let starts: Vec<usize> = frames(&stream).iter().map(|frame| frame.0).collect();
    let middle = starts[starts.len() / 2];
    let (in_header, in_body) = (damaged(&stream, middle + 5), damaged(&stream, middle + 99));
    for file in in_body.iter().chain(&in_header[..1]) {
        scratch.write("out/threads/0.raw", file);
        scratch.raw2trace(&["out"]).success().says("1 gap: damaged recording");
        scratch.ptreport(&["check", "out"]).success();
        let left = scratch.addresses(&["out"]);
        let (before, after) = left.split_at(left.iter().zip(&whole).take_while(|(a, b)| a == b).count());
        assert_same_addresses(after, &whole[whole.len() - after.len()..]);
        assert!(!before.is_empty() && !after.is_empty());
        assert!(
            whole.len() - left.len() < 2 * whole.len() / starts.len(),
            "{} of {}",
            left.len(),
            whole.len()
        );
    }
}

#[test]
fn a_lost_stream_or_a_damaged_copy_of_code_costs_only_its_own_process() {
    let scratch = sampled();
    scratch.trace("out", SOFT, &["sh", "-c", "./sampler; true"]).success();
    let shell = scratch.json(&["summary", "out"])["threads"][0]["tid"].to_string();
    let whole = scratch.addresses(&["out", "--tid", &shell]);
    let program = read(&scratch, "sampler");
    let copy = format!("out/code/{}", ptrec_raw::ImageId::of(&program));
    scratch.write(&copy, &damaged(&program, 0x1000)[0]);
    scratch.raw2trace(&["out"]).exits_with(1).says("is damaged").says(FLAG);
    scratch.raw2trace(&["out", FLAG]).success().says("missing code");
    assert_same_addresses(&scratch.addresses(&["out", "--tid", &shell]), &whole);

    assert_eq!(names_in(&scratch, "out/threads"), ["0.raw", "1.raw"]);
    fs::remove_file(scratch.path("out/threads/1.raw")).unwrap();
    scratch.raw2trace(&["out"]).success().says("1 gap");
    assert_same_addresses(&scratch.addresses(&["out"]), &whole);
}

#[test]
fn damage_to_the_log_never_shows_code_that_had_been_replaced() {
    let scratch = Scratch::new();
    scratch.trace("out", SOFT, &[&scratch.compile("converter/rewriter.S", &["-Wl,-N"])]).success();
    let ran: Vec<String> = (1..=2500u32).rev().map(|it| format!("b8{:08x}", it.swap_bytes())).collect();
    let versions = || {
        let listing = scratch.ptreport(&["view", "--fields", "bytes", "--function", "changing", "out"]);
        let text = listing.text();
        let (shown, mut to_come) = (text.lines().filter(|it| it.starts_with("b8")), ran.iter());
        shown.inspect(|it| assert!(to_come.any(|next| next == it), "{it} is out of turn")).count()
    };
    let (all, log) = (ran.len(), read(&scratch, "out/recording"));
    assert_eq!(versions(), all);
    let mut counts = Vec::new();
    for (start, _) in frames(&log).into_iter().skip(1) {
        for file in [&damaged(&log, start + 21)[0], &log[..start]] {
            scratch.write("out/recording", file);
            scratch.raw2trace(&["out", FLAG]).success();
            counts.push(versions());
            assert!(
                counts.last() == Some(&all) || scratch.json(&["check", "out"])["gaps"].as_u64() > Some(0)
            );
        }
    }
    assert!(counts.iter().any(|count| (1..all).contains(count)), "{counts:?} of {all}");
}
