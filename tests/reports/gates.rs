//! `isa` and `diff`, as CI uses them.

use crate::support::{Scratch, skip};
use crate::{items, number, row, traced};

#[test]
fn only_features_that_ran_count() {
    if !std::is_x86_feature_detected!("avx2") {
        return skip::machine_lacks("AVX2");
    }
    let (scratch, _) = traced("features.s", &[]);
    let isa = scratch.json(&["isa", "out"]);
    let mut features: Vec<_> =
        items(&isa["rows"]).iter().map(|row| row["feature"].as_str().unwrap()).collect();
    features.sort_unstable();
    assert_eq!(
        (features, &isa["level"]),
        (vec!["avx2", "bmi1", "cet_ibt", "syscall", "x86-64"], &"x86-64-v3".into())
    );
    assert_eq!(row(&isa["rows"], "feature", "avx2")["first_n"], 3);
    assert_eq!(row(&isa["functions"], "feature", "avx2")["function"], "with_avx2");
    assert_eq!(
        ["avx2", "bmi1"].map(|name| &row(&isa["functions"], "feature", name)["required"]),
        [true, false]
    );
    let text = scratch.ptreport(&["isa", "out"]).success().text();
    let beyond = text.split_once("go beyond x86-64-v1").unwrap().1;
    assert!(beyond.contains("with_avx2") && !beyond.contains("bmi1"), "{text}");

    assert_eq!(
        scratch.json(&["isa", "--function", "_start", "out"])["level"],
        "x86-64-v1",
        "older CPUs accept endbr64 and tzcnt"
    );
    scratch.ptreport(&["isa", "--max", "x86-64-v3", "--deny", "AVX-512F", "out"]).success();
    let failure = scratch
        .ptreport(&["isa", "--max", "x86-64-v2", "out"])
        .exits_with(3)
        .says("`vpaddd ymm2, ymm1, ymm0` at with_avx2 in features");
    assert!(!failure.stderr.contains("--cpuid"), "the program never read CPUID");
    scratch.ptreport(&["isa", "--deny", "avx*", "out"]).exits_with(3).says("avx2 is denied");
}

#[test]
fn stock_ls_passes_the_level_that_its_cpuid_shows() {
    let scratch = Scratch::new();
    scratch.trace("old", &["--engine", "soft", "--cpuid", "x86-64-v2"], &["ls", "-l", "/"]).success();
    scratch.ptreport(&["isa", "--max", "x86-64-v2", "old"]).success();
    if !std::is_x86_feature_detected!("avx2") {
        return skip::machine_lacks("AVX2, so glibc never chooses it");
    }
    scratch.trace("native", &["--engine", "soft"], &["ls", "-l", "/"]).success();
    scratch.ptreport(&["isa", "--max", "x86-64-v2", "native"]).exits_with(3).says("ptrec --cpuid x86-64-v2");
}

#[test]
fn diff_matches_functions_across_rebuilds_and_gates_on_growth() {
    let scratch = Scratch::new();
    for (folder, flags) in [
        ("old", &["-DROUNDS=100000"][..]),
        ("same", &["-DROUNDS=100000"]),
        ("new", &["-DROUNDS=110000", "-falign-functions=64"]),
    ] {
        let program = scratch.compile("reports/calls.c", flags);
        scratch.trace(folder, &["--engine", "soft", "--repeatable"], &[&program]).success();
    }
    scratch.write("old.json", scratch.ptreport(&["profile", "--format", "json", "old"]).success().stdout);
    for before in ["old", "old.json"] {
        let diff = scratch.json(&["diff", before, "new"]);
        let (leaf, fibonacci) =
            (row(&diff["rows"], "function", "leaf"), row(&diff["rows"], "function", "fibonacci"));
        assert_eq!(
            (11 * number(&leaf["before"]), &fibonacci["before"]),
            (10 * number(&leaf["after"]), &fibonacci["after"])
        );
        assert_eq!(&diff["rows"][0], leaf);

        let unchanged =
            scratch.ptreport(&["diff", "--max-increase", "0%", "--per-function", before, "same"]).success();
        assert_eq!(unchanged.stderr, "");
        scratch
            .ptreport(&["diff", "--max-increase", "2%", before, "new"])
            .exits_with(3)
            .says("user instructions grew");
        scratch.ptreport(&["diff", "--max-increase", "10%", before, "new"]).success();
        scratch
            .ptreport(&["diff", "--max-increase", "9.9%", "--per-function", before, "new"])
            .exits_with(3)
            .says("leaf grew");
    }
    scratch.write("cut.json", scratch.ptreport(&["profile", "--format", "json", "--top", "3", "old"]).stdout);
    scratch.ptreport(&["diff", "cut.json", "new"]).exits_with(1).says("without --top");

    let program = scratch.compile("reports/calls.c", &["-static"]);
    scratch.trace("other", &["--engine", "step", "--cpuid", "x86-64-v1"], &[&program]).success();
    scratch
        .ptreport(&["diff", "old", "other"])
        .success()
        .says("different engines")
        .says("different --cpuid")
        .says("different builds of libc");
}
