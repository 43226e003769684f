//! Tests that cannot run here.
//!
//! A skipped test passes, so a skip must never hide a broken setup. Under `CI` the only excuse is the machine itself.
//! A test that needs something which `make test` does not install is marked `#[ignore]` instead, and says which
//! target runs it.

use std::io::Write;
use std::thread;

/// Skips for something that no package can supply: a feature of the CPU or the kernel, or a privilege.
///
/// The caller must have found that out without ptrec, or a fault of ours could pass for the machine's.
pub fn machine_lacks(what: &str) {
    announce(&format!("this machine lacks {what}"));
}

/// Skips for something that `make test` installs. Under `CI` it fails.
#[track_caller]
pub fn not_installed(what: &str) {
    assert!(std::env::var_os("CI").is_none(), "CI may not skip a test for lack of {what}");
    announce(&format!("it needs {what}, which `make test` installs"));
}

fn announce(reason: &str) {
    let line = format!("SKIPPED {}: {reason}\n", thread::current().name().unwrap_or("a test"));
    // The test runner captures `eprintln!`, but not this.
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}
