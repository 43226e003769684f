//! Killed commands, full disks, and damaged or hostile input.

#[path = "../support/mod.rs"]
mod support;

#[path = "../converter/encoder.rs"]
mod encoder;
#[path = "../converter/execution.rs"]
mod execution;
#[path = "../converter/graph.rs"]
mod graph;

mod mutation;
mod perf_file;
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
