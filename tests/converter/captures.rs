//! Other people's recordings from real hardware, in the folder that `PTREC_CAPTURES` names.
//!
//! | File | Source |
//! |---|---|
//! | `echo.perf.data` | `src/quipper/testdata/perf.data.intel_pt-4.14` of google/perf_data_converter, at e2c2da7 |
//! | `echo-piped.perf.data` | its piped counterpart in the same folder |
//! | `kvm-host.pt` | `snapshot.pt` of tuxology/vmpt, at ed573f9 |

use std::path::PathBuf;

use ptrec_trace::Trace;
use serde_json::{Value, json};

use crate::support::Scratch;

fn capture(name: &str) -> String {
    let folder = PathBuf::from(std::env::var_os("PTREC_CAPTURES").expect("PTREC_CAPTURES names a folder"));
    folder.join(name).canonicalize().expect("the folder has the capture").display().to_string()
}

#[track_caller]
fn assert_counts(input: &[&str], expected: Value) {
    let counts =
        Scratch::new().raw2trace(&[input, &["--packets", "--format", "json"]].concat()).success().json();
    for (kind, count) in expected.as_object().unwrap() {
        assert_eq!(&counts["packets"][kind], count, "{kind} in {counts}");
    }
}

#[track_caller]
fn assert_names_missing_binaries(file: &str, traced_tid: i32) {
    let scratch = Scratch::new();
    let refused = scratch.raw2trace(&[file, "-o", "trace"]).exits_with(1);
    refused
        .says("missing code")
        .says("/usr/bin/coreutils")
        .says("/ld-2.")
        .says("--symfs")
        .says("--ignore-decode-failures");
    assert!(!scratch.path("trace").exists());
    scratch.raw2trace(&[file, "-o", "trace", "--ignore-decode-failures"]).success().says("/ld-2.");
    assert!(scratch.json(&["check", "trace"])["gaps"].as_u64().unwrap() > 0);
    // The file also has the context switches of every other thread on the machine.
    let trace = Trace::open(scratch.path("trace")).unwrap();
    assert_eq!(Vec::from_iter(trace.threads().iter().map(|thread| thread.tid.0)), [traced_tid]);
}

#[test]
#[ignore = "needs other people's captures; `make test-ecosystem` runs it if PTREC_CAPTURES is set"]
fn a_bare_snapshot_of_a_kvm_host() {
    let file = capture("kvm-host.pt");
    let counts = json!({"psb": 1017, "tnt": 574_323, "tip": 262_353, "fup": 1096, "pip": 1148, "tsc": 1077, "vmcs": 1025});
    assert_counts(&["--pt", &file], counts);
}

#[test]
#[ignore = "needs other people's captures; `make test-ecosystem` runs it if PTREC_CAPTURES is set"]
fn its_virtual_cpus_and_address_spaces_are_listed() {
    let file = capture("kvm-host.pt");
    let scratch = Scratch::new();
    scratch.raw2trace(&["--pt", &file, "-o", "trace", "--ignore-decode-failures"]).success();
    let facts = scratch.json(&["summary", "trace"])["facts"].take();
    let listed: Vec<_> = facts.as_object().unwrap().values().map(|text| text.as_str().unwrap()).collect();

    let (mut vmcs, mut seen) = ("", std::collections::BTreeSet::new());
    let packets = scratch.raw2trace(&["--pt", &file, "--packets"]).success().text();
    for line in packets.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, "vmcs", address] => vmcs = address,
            [_, "pip", table, "non-root"] => {
                _ = seen.insert(format!("VMCS {vmcs}; address spaces: 1 (CR3 {table})"))
            }
            _ => {}
        }
    }
    assert_eq!((listed.len(), seen.len()), (4, 4));
    assert!(listed.iter().all(|text| seen.contains(*text)), "{listed:?}");
}

#[test]
#[ignore = "needs other people's captures; `make test-ecosystem` runs it if PTREC_CAPTURES is set"]
fn perf_data_from_a_file() {
    let file = capture("echo.perf.data");
    let counts = json!({"psb": 10, "tnt": 69516, "tip": 12039, "fup": 149, "pip": 441, "tsc": 24, "pge": 10, "pgd": 10, "mtc": 2802});
    assert_counts(&[&file], counts);
    assert_names_missing_binaries(&file, 3174);
}

#[test]
#[ignore = "needs other people's captures; `make test-ecosystem` runs it if PTREC_CAPTURES is set"]
fn perf_data_from_a_pipe() {
    let file = capture("echo-piped.perf.data");
    let counts = json!({"psb": 10, "tnt": 69470, "tip": 11878, "fup": 144, "pip": 428, "tsc": 21, "pge": 8, "pgd": 8, "mtc": 3050});
    assert_counts(&[&file], counts);
    assert_names_missing_binaries(&file, 3587);
}
