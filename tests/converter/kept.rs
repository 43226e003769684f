//! Files of format version 1, made once from `programs/converter/sampler.S`. Every later version must read them,
//! so they are never made again.

use serde_json::Value;

use crate::support::{Scratch, project_file};

fn kept(name: &str) -> String {
    project_file("tests/kept").join(name).display().to_string()
}

/// Whether a report still says all that it said. It may have gained fields.
fn includes(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(_), Value::Object(then)) => then.iter().all(|(key, then)| includes(&now[key], then)),
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len() && now.iter().zip(then).all(|(now, then)| includes(now, then))
        }
        _ => now == then,
    }
}

#[track_caller]
fn assert_same_reports(scratch: &Scratch, trace: &str) {
    let reports: Value = serde_json::from_slice(&std::fs::read(kept("reports.json")).unwrap()).unwrap();
    for (report, then) in reports.as_object().unwrap() {
        let now = scratch.json(&[report, trace]);
        assert!(includes(&now, then), "{report} was {then}, and is {now}");
    }
    let listing = scratch.ptreport(&["view", "--fields", "n,ip,bytes,symbol", "--format", "csv", trace]);
    assert_eq!(listing.success().text(), std::fs::read_to_string(kept("listing.csv")).unwrap());
}

#[test]
fn the_trace_of_version_1_gives_the_same_reports() {
    assert_same_reports(&Scratch::new(), &kept("trace.itr"));
}

#[test]
fn the_recording_of_version_1_gives_the_same_reports() {
    let scratch = Scratch::new();
    scratch.raw2trace(&[&kept("recording"), "-o", "trace"]).success();
    assert_same_reports(&scratch, "trace");
}
