//! Unusual names of files and folders.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;

use crate::support::guest::Guest;
use crate::support::{Outcome, Scratch, binary, run};
use crate::{SOFT, names_in, read, sampled};

const ODD: &[u8] = b"a b,c:d\n\xff'e";

/// Runs one of our commands with an empty `PATH`. Each `%` in the line stands for the odd name.
#[track_caller]
fn run_odd(scratch: &Scratch, line: &str) -> Outcome {
    let mut words = line.split(' ');
    let mut command = scratch.command(binary(words.next().unwrap()), &[]);
    for word in words {
        command.arg(OsStr::from_bytes(&Vec::from_iter(word.split('%').map(str::as_bytes)).join(ODD)));
    }
    run(command.env("PATH", "")).success()
}

fn odd_program(scratch: &Scratch) {
    let program = scratch.compile("converter/sampler.S", &[]);
    fs::copy(program, scratch.path("").join(OsStr::from_bytes(ODD))).unwrap();
}

#[test]
fn any_bytes_may_name_a_program_a_recording_or_a_trace() {
    let scratch = sampled();
    odd_program(&scratch);
    let addresses = scratch.ptreport(&["view", "--fields", "ip", "out"]).success().stdout;
    for line in [
        "ptrec -o %.out/ -- ./% %",
        "ptrec -o %.out/ -- ./% %",
        "raw2trace %.out.old/",
        "raw2trace %.out -o %.itr",
    ] {
        run_odd(&scratch, line);
    }
    run_odd(&scratch, "raw2trace %.out --extract %.to");
    let extracted = scratch.path("").join(OsStr::from_bytes(&[ODD, b".to"].concat()));
    let stream = fs::read_dir(extracted).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    let stream = stream.filter(|name| name.ends_with(".pt")).last().unwrap();
    run_odd(&scratch, &format!("raw2trace --pt %.to/{stream} --elf % -o %.elf"));
    run_odd(&scratch, &format!("raw2trace --pt %.to/{stream} --raw %:4096-8192:401000 -o %.raw"));
    for trace in ["%.out.old/", "%.itr", "%.elf", "%.raw"] {
        assert!(
            run_odd(&scratch, &format!("ptreport view --fields ip {trace}")).stdout == addresses,
            "{trace}"
        );
    }
}

#[test]
fn any_bytes_may_name_the_guests_program_and_recording() {
    let Some(guest) = Guest::new() else { return };
    odd_program(&guest);
    run_odd(&guest, "ptrec --engine vm --no-kernel -o %.out/ -- ./%");
    run_odd(&guest, "raw2trace %.out").says("0 gaps");
}

#[test]
fn a_link_to_a_folder_or_a_trace_stays_a_link() {
    let scratch = sampled();
    let earlier = read(&scratch, "out/trace.itr");
    symlink("out", scratch.path("link")).unwrap();
    scratch.trace("link", SOFT, &["./sampler"]).success();
    assert!(read(&scratch, "out.old/trace.itr") == earlier);
    symlink("out.old/trace.itr", scratch.path("trace")).unwrap();
    scratch.raw2trace(&["link/", "-o", "trace"]).success();
    assert!(read(&scratch, "out.old/trace.itr") == read(&scratch, "out/trace.itr"));
    assert!(scratch.path("link").is_symlink() && scratch.path("trace").is_symlink());
    assert_eq!(names_in(&scratch, ""), ["link", "out", "out.old", "sampler", "trace"]);
    scratch.ptreport(&["check", "link"]).success();
}
