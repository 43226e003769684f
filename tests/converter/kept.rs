//! Files of format version 1, made from `programs/converter/sampler.S`. Every later version must read them.

use std::fs;
use std::sync::Once;

use serde_json::Value;

use crate::support::{Scratch, project_file, regenerates};

const REPORTS: [&str; 7] = ["summary", "opcode-mix", "syscall-mix", "isa", "profile", "branches", "check"];
const LISTING: [&str; 5] = ["view", "--fields", "n,ip,bytes,symbol", "--format", "csv"];

fn kept(name: &str) -> String {
    project_file("tests/kept").join(name).display().to_string()
}

fn make_anew() {
    assert_eq!([ptrec_raw::FORMAT_VERSION, ptrec_trace::FORMAT_VERSION], [1, 1], "version 1 is final");
    let scratch = Scratch::new();
    scratch.compile("converter/sampler.S", &["-Wl,-N"]);
    scratch.trace("out", &["--engine", "soft"], &["./sampler"]).success();
    let reports = REPORTS.map(|report| format!("  {report:?}: {}", scratch.json(&[report, "out"])));
    fs::write(kept("reports.json"), format!("{{\n{}\n}}\n", reports.join(",\n"))).unwrap();
    let listing = scratch.ptreport(&[&LISTING[..], &["out"]].concat()).success();
    fs::write(kept("listing.csv"), listing.stdout).unwrap();
    fs::remove_dir_all(kept("recording")).unwrap();
    scratch.run("mv", &["out/trace.itr", &kept("trace.itr")]).success();
    scratch.run("mv", &["out", &kept("recording")]).success();
}

fn make_anew_if_asked() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| regenerates().then(make_anew).unwrap_or_default());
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
    let reports: Value = serde_json::from_slice(&fs::read(kept("reports.json")).unwrap()).unwrap();
    for (report, then) in reports.as_object().unwrap() {
        let now = scratch.json(&[report, trace]);
        assert!(includes(&now, then), "{report} was {then}, and is {now}");
    }
    let listing = scratch.ptreport(&[&LISTING[..], &[trace]].concat());
    assert_eq!(listing.success().text(), fs::read_to_string(kept("listing.csv")).unwrap());
}

#[test]
fn the_trace_of_version_1_gives_the_same_reports() {
    make_anew_if_asked();
    assert_same_reports(&Scratch::new(), &kept("trace.itr"));
}

#[test]
fn the_recording_of_version_1_gives_the_same_reports() {
    make_anew_if_asked();
    let scratch = Scratch::new();
    scratch.raw2trace(&[&kept("recording"), "-o", "trace"]).success();
    assert_same_reports(&scratch, "trace");
}
