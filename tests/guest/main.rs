//! The `pt` engine on Linux's own driver, in the emulated guest, and the `vm` engine around it.
//!
//! Starting a guest and copying its kernel take seconds, so each test makes several checks.

mod disk;
mod exactness;
mod kernel_code;
mod kvm;
mod launching;
mod machine;
mod modules;
mod packet_variants;
mod parts;
mod perf_import;
mod permissions;
mod protected_memory;
mod requirements;
mod splice;
mod statistics;
#[path = "../support/mod.rs"]
mod support;
mod threads;
mod tracepoints;
mod windows;

use ptrec_trace::{Entry, GapCause, MarkerKind, Trace};
use serde_json::Value;
use support::guest::Guest;

const STATIC: [&str; 3] = ["-O1", "-static", "-pthread"];

/// Converts a recording, which must have no decode failures and be consistent.
#[track_caller]
fn convert(guest: &Guest, recording: &str) -> Trace {
    guest.raw2trace(&[recording]).success();
    guest.ptreport(&["check", recording]).success();
    Trace::open(guest.path(recording)).unwrap()
}

/// As [`convert`], and the trace must have no gaps.
#[track_caller]
fn convert_whole(guest: &Guest, recording: &str) -> Trace {
    let trace = convert(guest, recording);
    assert_eq!(gaps(&trace), [], "gaps in {recording}");
    trace
}

/// Visits every instruction and marker, with the number of its thread.
fn walk(trace: &Trace, mut visit: impl FnMut(usize, Entry)) {
    for chunk in trace.chunks() {
        trace.read(chunk).unwrap().entries().for_each(|entry| visit(chunk.thread.0 as usize, entry));
    }
}

fn markers(trace: &Trace) -> Vec<MarkerKind> {
    trace.chunks().iter().flat_map(|chunk| trace.markers(chunk).unwrap()).map(|marker| marker.kind).collect()
}

fn gaps(trace: &Trace) -> Vec<GapCause> {
    let cause = |kind| if let MarkerKind::Gap(gap) = kind { Some(gap.cause) } else { None };
    markers(trace).into_iter().filter_map(cause).collect()
}

/// A syscall's row of `syscall-mix`, or null.
#[track_caller]
fn syscall_row(guest: &Guest, recording: &str, name: &str) -> Value {
    let mix = guest.json(&["syscall-mix", recording]);
    mix["rows"].as_array().unwrap().iter().find(|row| row["name"] == name).cloned().unwrap_or_default()
}

/// The address of a symbol in a program that is not position-independent.
#[track_caller]
fn address_of(guest: &Guest, program: &str, symbol: &str) -> u64 {
    let table = guest.run("nm", &[program]).success().text();
    let line =
        table.lines().find(|line| line.ends_with(&format!(" {symbol}"))).expect("the program has the symbol");
    u64::from_str_radix(&line[..16], 16).unwrap()
}

/// How many signal handlers `kernel_entries.c` has run in this guest.
fn handlers_of_kernel_entries(guest: &Guest) -> u64 {
    4 + guest.path("early-alarms").metadata().map_or(0, |file| file.len())
}
