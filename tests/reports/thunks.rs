//! Thunks in user code. `tests/converter/kernel_segments.rs` has the kernel's.

use std::collections::BTreeMap;

use crate::support::Scratch;
use crate::{items, number, row};

#[test]
fn thunks_are_known_without_their_names_and_small_functions_are_not_taken_for_them() {
    let builds: [&[&str]; 4] = [
        &[],
        &["-mindirect-branch=thunk"],
        &["-mindirect-branch=thunk", "-mfunction-return=thunk"],
        &["-mindirect-branch=thunk-inline", "-mfunction-return=thunk", "-DINLINE_THUNKS"],
    ];
    for thunks in builds {
        let scratch = Scratch::new();
        let program =
            scratch.compile("reports/thunks.c", &[&["-O2", "-fcf-protection=none"], thunks].concat());
        let table = scratch.run("nm", &[&program]).success().text();
        let named_thunks = table.lines().map(|line| &line[19..]).filter(|name| name.starts_with("__x86_"));
        let renames: String =
            named_thunks.zip(0..).map(|(name, number)| format!("{name} renamed_{number}\n")).collect();
        scratch.write("renames", &renames);
        scratch.run("objcopy", &["--redefine-syms=renames", &program]).success();
        scratch.trace("out", &["--engine", "soft"], &[&program]).success();

        let mut calls = BTreeMap::<_, u32>::new();
        for call in scratch.json_lines(&["calls", "--function", "repeat", "--callees", "out"]) {
            *calls.entry(format!("{} {}", call["depth"], call["function"].as_str().unwrap())).or_default() +=
                1;
        }
        let expected = [("0 repeat", 1), ("1 empty", 10), ("1 forward", 10), ("1 leaf", 10), ("2 leaf", 10)];
        assert_eq!(calls, expected.map(|(call, count)| (call.to_owned(), count)).into(), "{thunks:?}");

        let profile = scratch.json(&["profile", "out"]);
        let is_thunk = |row: &&serde_json::Value| row["function"].as_str().unwrap().starts_with("renamed_");
        let rows: Vec<_> = items(&profile["rows"]).iter().filter(is_thunk).collect();
        assert_eq!(rows.is_empty(), thunks.is_empty());
        rows.iter().for_each(|thunk| assert_eq!(number(&thunk["total"]), number(&thunk["self"]), "{thunk}"));
        assert_eq!(row(&profile["rows"], "function", "leaf")["calls"], 20, "{thunks:?}");
    }
}
