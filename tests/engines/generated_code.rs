use crate::*;

compared_with_step!("generated": writable_and_executable, changes_its_next_instruction, protection_flips, second_writable_mapping,
    with_alignment_checks,
);
run_under_both!("generated": patched_by_another_thread);

#[test]
fn far_from_other_code() {
    let scratch = Scratch::new();
    let blob = support::project_file("tests/programs/generated/far_from_other_code.S");
    engines_agree(
        &scratch,
        &[&scratch.compile("generated/far_from_other_code.c", &["-static", blob.to_str().unwrap()])],
    );
}

#[test]
fn a_module_stays_one_when_a_page_of_it_becomes_writable() {
    let scratch = Scratch::new();
    let program = scratch.compile("generated/one_writable_page.S", &[]);
    let recorded = record_on_one_cpu(&scratch, &[&program]).success();
    assert!(statistic(&recorded, "hot-paths-retranslated") > 0, "{}", recorded.stderr);
    let all = convert_whole(&scratch, "soft")["instructions"].clone();
    assert_eq!(all, scratch.addresses(&["soft", "--module", "one_writable_page"]).len());
}

#[test]
fn each_version_of_the_code_has_its_own_bytes() {
    let scratch = Scratch::new();
    runs_unchanged(
        &scratch,
        "soft",
        &[&scratch.compile("generated/changes_its_next_instruction.c", &STATIC)],
    );
    let listing = scratch.ptreport(&["view", "--fields", "bytes", "soft"]).success().text().replace(' ', "");
    let lines: Vec<_> = listing.lines().collect();
    let after_store: Vec<_> =
        lines.windows(2).filter(|pair| pair[0] == "893d01000000").map(|pair| pair[1]).collect();
    assert_eq!(after_store, (0..20).map(|value| format!("b8{value:02x}000000")).collect::<Vec<_>>());
}

#[test]
fn a_library_replaced_at_the_same_name_and_address() {
    let scratch = Scratch::new();
    for (name, value) in [("one", 1), ("two", 2)] {
        let flags = ["-O1", "-shared", "-fPIC", &format!("-DNAME={name}"), &format!("-DVALUE={value}")];
        scratch.compile_as(name, "generated/plugin.c", &flags);
    }
    runs_unchanged(
        &scratch,
        "soft",
        &[&scratch.compile("generated/library_replaced.c", &[]), "one", "two", "one"],
    );
    let instructions_in = |name| scratch.addresses(&["--function", name, "soft"]).len();
    assert_eq!((instructions_in("one"), instructions_in("two")), (4, 2));
}

#[test]
fn names_come_from_perf_maps_and_jitdump_files() {
    let scratch = Scratch::new();
    let map = record_with(&scratch, "soft", &[&scratch.compile("generated/names_its_code.c", &[])])
        .success()
        .text();
    std::fs::remove_file(map).unwrap();
    convert_whole(&scratch, "soft");
    for name in ["from the map", "from_dump"] {
        assert_eq!(scratch.addresses(&["--function", name, "soft"]).len(), 2);
    }
}
