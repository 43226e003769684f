//! `diverge`, on programs whose leaks and differences are known by construction.

mod calls;
mod evidence;
mod runs;

use serde_json::Value;

use crate::support::{Outcome, Scratch, project_file};
use crate::words;

/// The outcome must have this status, and its JSON must agree.
#[track_caller]
fn diverge(scratch: &Scratch, arguments: &str, status: i32) -> (Value, Outcome) {
    let outcome = scratch.ptreport(&words(&format!("diverge --format json {arguments}")));
    assert_eq!(outcome.status, status, "{arguments}: {}{}", outcome.text(), outcome.stderr);
    let json = outcome.json();
    assert_eq!(json["same"], status == 0, "{arguments}: {json:#}");
    (json, outcome)
}

#[track_caller]
fn same(scratch: &Scratch, arguments: &str) -> Value {
    diverge(scratch, arguments, 0).0
}

/// The member `first`, which must be of this kind and in this function.
#[track_caller]
fn parting(scratch: &Scratch, arguments: &str, kind: &str, function: &str) -> Value {
    let first = diverge(scratch, arguments, 3).0["first"].take();
    assert_eq!([&first["kind"], &first["function"]], [kind, function], "{arguments}: {first:#}");
    first
}

/// The gate must fail with this message, although it found no difference.
#[track_caller]
fn undecided(scratch: &Scratch, arguments: &str, message: &str) {
    let (json, outcome) = diverge(scratch, arguments, 3);
    assert_eq!(json["first"], Value::Null, "{arguments}");
    outcome.says(message);
}

/// Asserts that a place is on the line of a test program that has this comment.
#[track_caller]
fn assert_line(place: &Value, program: &str, comment: &str) {
    let text = std::fs::read_to_string(project_file("tests/programs/reports").join(program)).unwrap();
    let line = 1 + text.lines().position(|line| line.ends_with(comment)).unwrap();
    assert!(place["source"].as_str().unwrap().ends_with(&format!("{program}:{line}")), "{place:#}");
}
