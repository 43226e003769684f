//! The calls of one function.

use serde_json::{Value, json};

use super::{assert_line, diverge, parting, same, undecided};
use crate::support::{Scratch, skip};
use crate::{columns, items, strings, words};

fn recorded(source: &str, flags: &str) -> Scratch {
    let scratch = Scratch::new();
    let program = scratch.compile(&format!("reports/{source}"), &words(flags));
    scratch.trace("out", &["--memory"], &[&program]);
    scratch
}

/// Checks that each function gets the result that its name promises, to the byte and to the cache line.
#[track_caller]
fn assert_results_follow_names(scratch: &Scratch, module: &str, expected: usize) {
    for (granularity, of_banks) in [(1, "address"), (64, "same")] {
        let arguments = format!("--calls *_* --module {module} --granularity {granularity} out");
        let rows = diverge(scratch, &arguments, 3).0["rows"].take();
        let promise = |row: &Value| match row["function"].as_str()?.split('_').next()? {
            "safe" => Some("same"),
            "branch" => Some("path"),
            "index" => Some("address"),
            "bank" => Some(of_banks),
            _ => None,
        };
        let promised: Vec<_> = items(&rows).iter().filter_map(|row| Some((row, promise(row)?))).collect();
        assert_eq!(promised.len(), expected);
        for (row, result) in promised {
            assert_eq!(row["result"], result, "{row} at granularity {granularity}");
        }
    }
}

#[test]
fn another_buffer_is_no_leak_and_another_index_always_is() {
    for flags in ["-O0", "-O2", "-O2 -fno-pie -no-pie"] {
        assert_results_follow_names(&recorded("secrets.c", flags), "secrets", 20);
    }
}

#[test]
fn masks_and_gathers_count_by_their_active_elements() {
    if !is_x86_feature_detected!("avx512f") {
        return skip::machine_lacks("AVX-512");
    }
    assert_results_follow_names(&recorded("secret_vectors.c", "-O2"), "secret_vectors", 4);
}

#[test]
fn a_leak_is_shown_with_its_line_and_both_stacks() {
    let scratch = recorded("secrets.c", "-O1 -g");
    let first = parting(&scratch, "--calls index_static out", "address", "index_static");
    assert_line(&first, "secrets.c", "// The lookup.");
    let accesses = items(&first["sides"]).iter().map(|side| &side["memory"][0]);
    assert_eq!(
        columns(accesses, "kind size variable"),
        json!([["read", 1, "table"], ["read", 1, "table+0x40"]])
    );

    // The fifth secret is the first with the bit.
    let first = parting(&scratch, "--calls branch_in_callee out", "path", "branch_on_bit");
    assert_line(&first, "secrets.c", "// The branch.");
    assert_eq!(columns(items(&first["sides"]), "call does"), json!([[1, "branch"], [5, "branch"]]));
    assert_ne!(first["sides"][0]["next"]["symbol"], first["sides"][1]["next"]["symbol"]);
    for side in items(&first["sides"]) {
        assert_eq!(strings(&side["stack"])[..4], ["branch_on_bit", "branch_in_callee", "at_depth", "main"]);
        // Its number leads to the same instruction in the listing.
        let listed = scratch.addresses(&["out", "--skip", &side["n"].to_string(), "--limit", "1"]);
        assert_eq!(side["address"], format!("{:#x}", listed[0]));
    }
    let (selected, _) =
        diverge(&scratch, &format!("--calls branch_in_callee --limit {} out", first["sides"][1]["n"]), 0);
    assert_eq!(selected["calls"], 4);

    let text = scratch.ptreport(&words("diverge --calls safe_scan out")).success().text();
    assert!(text.contains("All 6 calls") && text.contains("only the inputs that were tried"), "{text}");
    assert!(text.contains("different buffers (rsi, rdi)"), "{text}");
    parting(&scratch, "--calls safe_scan --same-buffers out", "address", "safe_scan");
}

#[test]
fn without_addresses_it_says_that_it_saw_only_branches() {
    let (scratch, _) = crate::traced("secrets.c", &["-O1"]);
    let (json, outcome) = diverge(&scratch, "--calls index_static out", 0);
    assert_eq!(json["addresses_compared"], false);
    outcome.says("saw only branches");
    parting(&scratch, "--calls branch_on_bit out", "path", "branch_on_bit");
    scratch
        .ptreport(&words("diverge --calls safe_sum --granularity 64 out"))
        .exits_with(1)
        .says("ptrec --memory");
}

#[test]
fn calls_in_threads_and_handlers_count_and_the_handlers_themselves_do_not() {
    let scratch = recorded("unusual_calls.c", "-O1 -g -Wl,-z,lazy");
    assert_eq!(same(&scratch, "--calls interrupted out")["calls"], 3);
    assert_eq!(same(&scratch, "--calls in_threads out")["calls"], 3);
    let first = parting(&scratch, "--calls leaks_in_a_thread out", "address", "leaks_in_a_thread");
    assert_ne!(first["sides"][0]["tid"], first["sides"][1]["tid"]);
    let first = parting(&scratch, "--calls reentered out", "address", "reentered");
    assert_eq!(first["sides"][1]["stack"][1], "handle");
    let first = parting(&scratch, "--calls lengthy out", "address", "lengthy");
    assert_eq!(columns([&first["sides"][1]], "call"), json!([[3]]));
    assert_eq!(first["sides"][1]["memory"][0]["variable"], "table+0x4");

    let (json, _) = diverge(&scratch, "--calls binds_lazily out", 3);
    assert!(json["remarks"][0].as_str().unwrap().contains("LD_BIND_NOW"), "{json:#}");
    assert_eq!(same(&scratch, "--calls binds_lazily --warm-up 1 out")["calls"], 2);
}

#[test]
fn too_few_calls_or_unseen_ones_never_pass() {
    let scratch = Scratch::new();
    let program = scratch.compile("reports/unusual_calls.c", &["-O1", "-g"]);
    scratch.trace("out", &["--memory"], &[&program, "dies"]);
    undecided(&scratch, "--calls interrupted out", "ended with status 143");
    same(&scratch, "--calls interrupted --allow-any-exit out");
    for (arguments, message) in [
        ("may_exit", "only a part of 1 call"),
        ("interrupted --warm-up 2", "1 whole call"),
        ("once", "never ran"),
        ("partly_inlined", "also ran inlined into main"),
    ] {
        undecided(&scratch, &format!("--allow-any-exit --calls {arguments} out"), message);
    }
    for (name, message) in
        [("only_inlined", "was inlined into main"), ("onse", "no function"), ("getppid@plt", "PLT stub")]
    {
        scratch.ptreport(&["diverge", "--calls", name, "out"]).exits_with(1).says(message);
    }
}
