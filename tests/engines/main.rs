//! The `soft` and `step` engines, on small programs named for one behaviour each and on real ones.

mod accesses;
mod control_flow;
mod generated_code;
mod hidden_code;
mod launching;
mod linux;
mod modules;
mod no_harm;
mod parts;
mod real_programs;
mod signals;
mod statistics;
#[path = "../support/mod.rs"]
mod support;
mod threads;
mod windows;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use serde_json::Value;
use support::{Outcome, Scratch, assert_same_addresses, binary, send_signal, tracer_of, wait_until};

const SOFT: [&str; 2] = ["--engine", "soft"];
const STATIC: [&str; 2] = ["-O1", "-static"];

/// Converts a recording with both decoders, checks the trace, and returns its summary.
#[track_caller]
fn convert(scratch: &Scratch, folder: &str) -> Value {
    let verify: &[&str] = if cfg!(feature = "libipt") { &["--verify"] } else { &[] };
    scratch.raw2trace(&[verify, &[folder]].concat()).success();
    scratch.ptreport(&["check", folder]).success();
    scratch.json(&["summary", folder])
}

/// As [`convert`], for a recording that must have no gaps.
#[track_caller]
fn convert_whole(scratch: &Scratch, folder: &str) -> Value {
    let summary = convert(scratch, folder);
    assert_eq!(summary["gaps"], 0, "gaps in {folder}");
    summary
}

/// As [`convert_whole`], without libipt, which takes many times as long as our own decoder.
#[track_caller]
fn convert_whole_quickly(scratch: &Scratch, folder: &str) -> Value {
    scratch.raw2trace(&[folder]).success();
    scratch.ptreport(&["check", folder]).success();
    let summary = scratch.json(&["summary", folder]);
    assert_eq!(summary["gaps"], 0, "gaps in {folder}");
    summary
}

/// Records at fixed addresses into a folder named for the engine.
#[track_caller]
fn record_with(scratch: &Scratch, engine: &str, command: &[&str]) -> Outcome {
    record_at_fixed_addresses(scratch, &["-o", engine, "--engine", engine], command)
}

#[track_caller]
fn record_at_fixed_addresses(scratch: &Scratch, options: &[&str], command: &[&str]) -> Outcome {
    let ptrec = binary("ptrec");
    scratch.run("setarch", &[&["-R", ptrec.to_str().unwrap()], options, &["--"], command].concat())
}

/// Records into `soft`, with `--stats`. The arguments are more options and the command.
///
/// On one CPU there is no packer thread, which could take a short program's few chunks before they are sampled.
#[track_caller]
fn record_on_one_cpu(scratch: &Scratch, arguments: &[&str]) -> Outcome {
    // SAFETY: the call touches no memory.
    let cpu = unsafe { libc::sched_getcpu() }.to_string();
    let ptrec = binary("ptrec");
    let line = ["-c", &cpu, ptrec.to_str().unwrap(), "-o", "soft", "--engine", "soft", "--stats"];
    scratch.run("taskset", &[&line, arguments].concat())
}

/// One of the counts that `ptrec --stats` has printed.
#[track_caller]
fn statistic(outcome: &Outcome, name: &str) -> u64 {
    let prefix = format!("ptrec: stats: {name} ");
    let value = outcome.stderr.lines().find_map(|line| line.strip_prefix(&prefix));
    value.unwrap_or_else(|| panic!("no {name} in {}", outcome.stderr)).parse().unwrap()
}

/// Asserts that a command succeeds under an engine, with the output that it has alone.
#[track_caller]
fn record_unchanged(scratch: &Scratch, engine: &str, command: &[&str]) {
    record_unchanged_with(scratch, &["-o", engine, "--engine", engine], command);
}

#[track_caller]
fn record_unchanged_with(scratch: &Scratch, options: &[&str], command: &[&str]) {
    let native = scratch.run(command[0], &command[1..]).success();
    let recorded = record_at_fixed_addresses(scratch, options, command).success();
    assert!(
        recorded.stdout == native.stdout,
        "{command:?} printed {:.200}, not {:.200}",
        recorded.text(),
        native.text()
    );
}

/// As [`record_unchanged`], and the trace must be whole. Returns its summary.
#[track_caller]
fn runs_unchanged(scratch: &Scratch, engine: &str, command: &[&str]) -> Value {
    record_unchanged(scratch, engine, command);
    convert_whole(scratch, engine)
}

/// As [`runs_unchanged`], with `--memory` and into any folder.
#[track_caller]
fn runs_unchanged_with_memory(scratch: &Scratch, folder: &str, engine: &str, command: &[&str]) -> Value {
    record_unchanged_with(scratch, &["-o", folder, "--engine", engine, "--memory"], command);
    convert_whole(scratch, folder)
}

/// As [`runs_unchanged`] under both engines, which must give the same instructions and accesses. Returns the instructions'
/// addresses. Stepping is slow, so one run with `--memory` is the oracle for `soft` with and without it.
#[track_caller]
fn engines_agree(scratch: &Scratch, command: &[&str]) -> Vec<u64> {
    runs_unchanged_with_memory(scratch, "step", "step", command);
    runs_unchanged(scratch, "soft", command);
    let [soft, step] = ["soft", "step"].map(|engine| scratch.addresses(&[engine]));
    assert_same_addresses(&soft, &step);
    runs_unchanged_with_memory(scratch, "memory", "soft", command);
    accesses::assert_same_accesses(scratch, "memory", "step");
    soft
}

/// Tests for which [`engines_agree`] on a static program of the same name says it all.
macro_rules! compared_with_step {
    ($folder:literal: $($name:ident),+ $(,)?) => {$(
        #[test]
        fn $name() {
            let scratch = Scratch::new();
            let program = scratch.compile(concat!($folder, "/", stringify!($name), ".c"), &STATIC);
            engines_agree(&scratch, &[&program]);
        }
    )+};
}
use compared_with_step;

/// Tests for which [`runs_unchanged`] on a program of the same name says it all. Its path depends on timing.
/// For `step` and for `--memory` it is built with `STEPPED`, for the sake of `LET_OTHERS_STEP` in `common.h`.
macro_rules! run_under_both {
    ($folder:literal: $($name:ident),+ $(,)?) => {$(
        #[test]
        fn $name() {
            let scratch = Scratch::new();
            let source = concat!($folder, "/", stringify!($name), ".c");
            runs_unchanged(&scratch, "soft", &[&scratch.compile(source, &["-O1"])]);
            let pausing = scratch.compile(source, &[&STATIC[..], &["-DSTEPPED"]].concat());
            runs_unchanged(&scratch, "step", &[&pausing]);
            runs_unchanged_with_memory(&scratch, "memory", "soft", &[&pausing]);
            accesses::assert_returns_read_what_calls_wrote(&scratch, "memory");
        }
    )+};
}
use run_under_both;

/// How often a trace has this syscall.
#[track_caller]
fn calls_of(scratch: &Scratch, folder: &str, name: &str) -> u64 {
    let mix = scratch.json(&["syscall-mix", folder]);
    mix["rows"]
        .as_array()
        .unwrap()
        .iter()
        .find(|row| row["name"] == name)
        .map_or(0, |row| row["calls"].as_u64().unwrap())
}

/// A folder and a launcher for a user without privilege, with a copy of ptrec that this user can run.
fn for_ordinary_user() -> (Scratch, String) {
    let scratch = Scratch::new();
    fs::set_permissions(scratch.path(""), fs::Permissions::from_mode(0o777)).unwrap();
    scratch.run("cp", &[binary("ptrec").to_str().unwrap(), "."]).success();
    let launcher = scratch.compile("linux/as_ordinary_user.c", &[]);
    (scratch, launcher)
}

/// How often a function was called. The arguments are the trace and any selectors.
#[track_caller]
fn calls_of_function(scratch: &Scratch, arguments: &[&str], function: &str) -> u64 {
    let profile = scratch.json(&[&["profile"], arguments].concat());
    let rows = profile["rows"].as_array().unwrap();
    rows.iter().filter(|row| row["function"] == function).map(|row| row["calls"].as_u64().unwrap()).sum()
}

/// A symbol's address in a program that is not position-independent.
#[track_caller]
fn address_of(scratch: &Scratch, program: &str, symbol: &str) -> u64 {
    let symbols = scratch.run("nm", &[program]).success().text();
    let line = symbols.lines().find(|line| line.ends_with(&format!(" {symbol}"))).unwrap();
    u64::from_str_radix(&line[..16], 16).unwrap()
}
