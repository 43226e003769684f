//! Checks of `--snapshot`, `--trigger` and `--only` that hold for every engine.

use super::{Outcome, Scratch, assert_same_addresses};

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

/// `recorded` is a run of [`PROGRAM`] in its mode `slow`, which prints how many of its calls were slow.
#[track_caller]
pub fn assert_holds_the_slow_call(scratch: &Scratch, folder: &str, recorded: Outcome) {
    let slow_calls: usize = recorded.success().text().trim().parse().unwrap();
    convert(scratch, folder);
    let listing = scratch.ptreport(&["view", "--fields", "symbol,marker", folder]).success().text();
    let snapshots: Vec<&str> = listing.split("[snapshot ").collect();
    // One more snapshot is taken at the end, and the listing goes on after its marker.
    assert!((1..=slow_calls).contains(&(snapshots.len() - 2)), "{} parts", snapshots.len());

    let caught = snapshots.iter().find(|snapshot| snapshot.contains("slow_path")).unwrap();
    let last_call = &caught[caught.rfind("request\n").or(caught.rfind("request ")).unwrap()..];
    let last_instruction = last_call.lines().rfind(|line| !line.contains('[')).unwrap();
    assert!(last_call.contains("slow_path") && last_instruction.contains("request+"), "{last_call}");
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
