//! raw2trace with too few threads, descriptors, memory or rights: it does its job, or says why it cannot.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;

use crate::support::{Outcome, Scratch, binary, run};
use crate::{SOFT, limited, read, sampled};

const NOBODY: u32 = 65534;

/// A recording `out` with several threads and modules, and its trace.
fn recorded() -> (Scratch, Vec<u8>) {
    let scratch = Scratch::new();
    scratch.trace("out", SOFT, &["sh", "-c", "/bin/true; :"]).success();
    let trace = read(&scratch, "out/trace.itr");
    (scratch, trace)
}

/// Converts under each of these values of a limit, and gives how many conversions worked.
#[track_caller]
fn convert_under(limit: &str, values: impl IntoIterator<Item = u64>, causes: &[&str]) -> usize {
    let (scratch, whole) = recorded();
    let mut worked = 0;
    for value in values {
        let outcome =
            run(&mut limited(&scratch, &[&format!("--{limit}={value}")], &["raw2trace", "out", "-j4"]));
        assert!(read(&scratch, "out/trace.itr") == whole, "{outcome:?}");
        let is_explained = outcome.status == 1 && causes.iter().any(|cause| outcome.stderr.contains(cause));
        assert!(outcome.status == 0 || is_explained, "{outcome:?}");
        assert!(!outcome.stderr.contains("panicked"), "{outcome:?}");
        worked += usize::from(outcome.status == 0);
    }
    worked
}

#[test]
fn with_few_descriptors() {
    let worked = convert_under("nofile", 4..12, &["Too many open files"]);
    assert!((1..8).contains(&worked), "{worked}");
}

#[test]
fn with_little_memory() {
    let sizes = [2, 3, 4, 6, 8, 11, 14, 18, 24, 32, 48, 256].map(|mebibytes| mebibytes << 20);
    let worked = convert_under("data", sizes, &["out of memory", "not enough memory"]);
    assert!((1..sizes.len()).contains(&worked), "{worked}");
    assert_eq!(convert_under("as", [200 << 20, 600 << 20], &[]), 2);
}

/// Root is not bound by permissions or by the limit on processes, so it runs a copy of the command as nobody.
fn run_without_privilege(scratch: &Scratch, limits: &[&str], line: &[&str]) -> Outcome {
    let copy = scratch.path(line[0]);
    if !copy.exists() {
        scratch.run("cp", &[binary(line[0]).to_str().unwrap(), "."]).success();
    }
    let mut command = scratch.command("prlimit", limits);
    if scratch.path("").metadata().unwrap().uid() == 0 {
        fs::set_permissions(scratch.path(""), Permissions::from_mode(0o777)).unwrap();
        command.uid(NOBODY).gid(NOBODY);
    }
    run(command.arg(copy).args(&line[1..]))
}

#[test]
fn with_no_second_thread() {
    let (scratch, whole) = recorded();
    scratch.run("chmod", &["-R", "a+rX", "out"]).success();
    run_without_privilege(&scratch, &["--nproc=1"], &["raw2trace", "out", "-j4", "-o", "trace"]).success();
    assert!(read(&scratch, "trace") == whole);
}

#[test]
fn without_the_right_to_read_a_recording() {
    let scratch = sampled();
    fs::remove_file(scratch.path("out/trace.itr")).unwrap();
    for (closed, reopened) in [("out", 0o755), ("out/recording", 0o644)] {
        fs::set_permissions(scratch.path(closed), Permissions::from_mode(0o000)).unwrap();
        for line in [&["raw2trace", "out", "-o", "trace"][..], &["ptreport", "summary", "out"]] {
            run_without_privilege(&scratch, &["--core=0"], line).exits_with(1).says("Permission denied");
        }
        fs::set_permissions(scratch.path(closed), Permissions::from_mode(reopened)).unwrap();
    }
}
