//! Checks of `--snapshot`, `--trigger` and `--only` that hold for every engine.

use super::{Scratch, assert_same_addresses};

pub const PROGRAM: &str = "windows/long_run.c";

#[track_caller]
fn convert(scratch: &Scratch, folder: &str) -> u64 {
    scratch.raw2trace(&[folder]).success();
    scratch.ptreport(&["check", folder]).success();
    let summary = scratch.json(&["summary", folder]);
    assert_eq!(summary["gaps"], 0, "{folder}");
    summary["instructions"].as_u64().unwrap()
}

#[track_caller]
pub fn assert_snapshot_is_the_tail(scratch: &Scratch, snapshot: &str, whole: &str) {
    let (kept, all) = (convert(scratch, snapshot), convert(scratch, whole));
    assert!(kept > 100_000 && 3 * kept < 2 * all, "{kept} of {all}");
    assert_same_addresses(
        &scratch.addresses(&[snapshot]),
        &scratch.addresses(&[whole, "--last", &kept.to_string()]),
    );
    let crash = scratch.json(&["crash", snapshot]);
    assert_eq!([&crash["fault_address"], &crash["stack"][0]], ["0x8", "main"]);
}

#[track_caller]
pub fn assert_holds_the_slow_call(scratch: &Scratch, folder: &str) {
    convert(scratch, folder);
    let listing = scratch.ptreport(&["view", "--fields", "symbol,marker", folder]).success().text();
    let (first, _) = listing.split_once("snapshot 1 ends").unwrap();
    let last_call = &first[first.rfind("request\n").or(first.rfind("request ")).unwrap()..];
    let last_instruction = last_call.lines().rfind(|line| !line.contains('[')).unwrap();
    assert!(last_call.contains("slow_path") && last_instruction.contains("request+"), "{last_call}");
    assert_eq!(
        listing.matches(" ends]").count() - listing.matches("recording ends]").count(),
        2,
        "one for the call and one at the end"
    );
}

#[track_caller]
pub fn assert_only_equals_filtering(scratch: &Scratch, only: &str, whole: &str, selector: [&str; 2]) {
    convert(scratch, whole);
    assert!(convert(scratch, only) > 100);
    assert_same_addresses(
        &scratch.addresses(&[only]),
        &scratch.addresses(&[whole, selector[0], selector[1]]),
    );
}
