//! Killed commands, full disks, and damaged or hostile input.

#[path = "../support/mod.rs"]
mod support;

#[path = "../converter/encoder.rs"]
mod encoder;
#[path = "../converter/execution.rs"]
mod execution;
#[path = "../converter/graph.rs"]
mod graph;
#[allow(dead_code, reason = "the converter's tests use the rest")]
#[path = "../converter/scripted.rs"]
mod scripted;

mod addresses;
mod damage;
mod faults;
mod foreign;
mod growth;
mod injection;
mod limits;
mod mutation;
mod ownership;
mod partial_copies;
mod paths;
mod perf_file;
mod scarcity;
mod seeds;
mod targets;

use std::process::Command;

use support::{Outcome, Scratch, binary};

/// One of our commands under `prlimit`, with this limit.
fn limited(scratch: &Scratch, limits: &[&str], line: &[&str]) -> Command {
    let mut command = scratch.command("prlimit", limits);
    command.arg("--core=0").arg(binary(line[0])).args(&line[1..]);
    command
}

/// Runs one of our commands with 512 MiB of memory and 20 seconds of CPU time. Past those a signal ends it.
#[track_caller]
fn capped(scratch: &Scratch, line: &[&str]) -> Outcome {
    support::run(limited(scratch, &["--data=536870912", "--cpu=20"], line).env("RAYON_NUM_THREADS", "2"))
}

const SOFT: &[&str] = &["--engine", "soft"];

/// A folder with the program `sampler`, and its converted recording `out`.
fn sampled() -> Scratch {
    let scratch = Scratch::new();
    scratch.trace("out", SOFT, &[&scratch.compile("converter/sampler.S", &[])]).success();
    scratch
}

#[track_caller]
fn read(scratch: &Scratch, name: &str) -> Vec<u8> {
    std::fs::read(scratch.path(name)).unwrap()
}

/// The names in a folder, sorted.
#[track_caller]
fn names_in(scratch: &Scratch, folder: &str) -> Vec<String> {
    let entries = std::fs::read_dir(scratch.path(folder)).unwrap();
    let mut names: Vec<_> =
        entries.map(|it| it.unwrap().file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}
