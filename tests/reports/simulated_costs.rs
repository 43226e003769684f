//! The model's counts in `diff` and in the callgrind export.

use serde_json::json;

use crate::simulate::{DATA, WORK, simulate, summary_of};
use crate::support::Scratch;
use crate::synthetic::{Sketch, USER};
use crate::{columns, number, row, words};

/// `work` makes 100 loads, this many bytes apart.
fn strided(stride: u64) -> Sketch {
    let start = Sketch::new().with_memory().code(USER, "nop", None);
    (0..100).fold(start, |it, index| it.code(WORK, "load", None).words(&[DATA + index * stride]))
}

/// `near`, `far`, `lost` and `plain`, which all run the same instructions.
fn runs() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("near", strided(8).finish());
    scratch.write("far", strided(64).finish());
    let without =
        |start: Sketch| (0..100).fold(start.code(USER, "nop", None), |it, _| it.code(WORK, "load", None));
    scratch.write("lost", without(Sketch::new().with_memory().lose_addresses()).finish());
    scratch.write("plain", without(Sketch::new()).finish());
    scratch
}

fn save(scratch: &Scratch, name: &str, report: &str) {
    scratch.write(name, scratch.json(&words(report)).to_string());
}

#[test]
fn diff_compares_and_gates_on_any_column() {
    let scratch = runs();
    save(&scratch, "near.json", "simulate near");
    save(&scratch, "lines.json", "simulate --by line near");
    let (near, far) = (simulate(&scratch, "near"), simulate(&scratch, "far"));
    for before in ["near", "near.json", "lines.json"] {
        for key in words("instructions reads writes i1_misses d1_misses ll_misses mispredicts cycles") {
            let diff = scratch.json(&["diff", "--column", key, before, "far"]);
            assert_eq!(columns([&diff], "before after column"), json!([[near[key], far[key], key]]));
        }
        let gate = |rest: &str| scratch.ptreport(&words(&format!("diff --max-increase 5% {before} {rest}")));
        gate("far").success();
        gate("near --column d1_misses").success();
        gate("far --column writes").success();
        gate("far --column D1-Misses").exits_with(3).says("user D1 misses grew from 13 to 100");
        gate("far --column cycles --per-function").exits_with(3).says("the cycles of work grew");
        gate("far --column d1_misses --min-increase 88").success();
        gate("far --column d1_misses --function main").success();
    }
    scratch.ptreport(&words("diff --max-increase 0 --column d1_misses far near")).success();
}

#[test]
fn a_gate_on_the_model_passes_only_on_evidence() {
    let scratch = runs();
    save(&scratch, "long.json", "simulate --D1 32K,8,128 far");
    save(&scratch, "profile.json", "profile far");
    save(&scratch, "plain.json", "simulate plain");
    save(&scratch, "lost.json", "simulate lost");
    save(&scratch, "cut.json", "simulate --top 1 far");
    let mut older = simulate(&scratch, "far");
    older["model"]["version"] = 0.into();
    scratch.write("older.json", older.to_string());

    // A baseline brings its caches along.
    let diff = scratch.json(&words("diff --column d1_misses long.json far"));
    assert_eq!(columns([&diff], "before after"), json!([[50, 50]]));
    let gate = |rest: &str| scratch.ptreport(&words(&format!("diff --max-increase 5% {rest}")));
    for (arguments, status, reason) in [
        ("--column d1_misses --D1 32K,8,64 long.json far", 1, "saved with other caches"),
        ("--column d1_misses older.json far", 1, "another model"),
        ("--column mispredicts profile.json far", 1, "is a profile"),
        ("--column d1_misses cut.json far", 1, "without --top"),
        ("--column d1_misses far plain", 1, "in the later run: d1_misses needs data addresses"),
        ("--column ll_misses plain.json far", 1, "in the earlier run"),
        ("--column cycles far plain", 1, "only one run has data addresses"),
        ("--D1 32K,8,64 far far", 1, "choose a column"),
        ("--column instructions --D1 32K,8,64 far far", 1, "no count of instructions"),
        ("--column reads --LL 1M,8,64 far far", 1, "no count of reads"),
        ("--column cycles plain.json plain", 3, "lack all data misses"),
        ("--column d1_misses far lost", 3, "--allow-gaps"),
        ("--column i1_misses lost.json far", 3, "--allow-gaps"),
        ("--column d1_misses --space kernel far far", 3, "--allow-empty"),
    ] {
        gate(arguments).exits_with(status).says(reason);
    }
    gate("--column cycles --allow-gaps plain.json plain").success().says("lack all data misses");
    gate("--column mispredicts plain.json far").success();
    gate("older.json far").success();
}

#[test]
fn callgrind_annotate_has_the_models_counts_with_and_without_callees() {
    let scratch = Scratch::new();
    let program = scratch.compile("reports/calls.c", &["-g"]);
    scratch.trace("out", &["--engine", "soft", "--memory"], &[&program]).success();
    scratch.ptreport(&words("export --to callgrind -o costs out")).success();
    for (inclusive, selector) in [("--inclusive=no", ""), ("--inclusive=yes", "--callees")] {
        let listing =
            scratch.run("callgrind_annotate", &["--threshold=100", "--auto=no", inclusive, "costs"]);
        assert_eq!(listing.stderr, "");
        let listing = listing.success().text();
        assert!(listing.contains("D1 cache: 32768 B, 64 B, 8-way associative"), "{listing}");
        for name in ["main", "repeat", "leaf"] {
            let line = listing.lines().find(|line| line.contains(&format!("calls.c:{name} "))).unwrap();
            let counts = line.split_whitespace().map(|word| if word == "." { "0" } else { word });
            let counts: Vec<u64> = counts.filter_map(|word| word.replace(',', "").parse().ok()).collect();
            let sum = |events: &[usize]| events.iter().map(|&event| counts[event]).sum::<u64>();
            let sums = [&[0][..], &[1], &[2], &[3], &[4, 5], &[6, 7, 8], &[10, 12]].map(sum);
            let report = simulate(&scratch, &format!("--function {name} --module calls {selector} out"));
            assert_eq!(
                columns([&report], "instructions reads writes i1_misses d1_misses ll_misses mispredicts"),
                json!([sums]),
                "{name} {inclusive}"
            );
        }
    }
    let branches = scratch.json(&["branches", "out"]);
    let conditionals = crate::items(&branches["rows"]).iter().filter(|it| it["kind"] == "conditional");
    assert_eq!(summary_of(&scratch, "costs")["Bc"], conditionals.map(|it| number(&it["count"])).sum::<u64>());
}

#[test]
fn without_addresses_the_export_simulates_only_if_asked() {
    let scratch = runs();
    let events = |options: &str| {
        scratch.ptreport(&words(&format!("export --to callgrind -o costs {options} plain"))).success();
        let mut events: Vec<_> = summary_of(&scratch, "costs").into_iter().collect();
        events.sort();
        json!(events)
    };
    assert_eq!(events(""), json!([["Ir", 101]]));
    assert_eq!(
        events("--simulate"),
        json!([["Bc", 0], ["Bcm", 0], ["Bi", 0], ["Bim", 0], ["I1mr", 2], ["Ir", 101]])
    );
    assert_eq!(row(&simulate(&scratch, "plain")["rows"], "function", "work")["i1_misses"], 1);
}
