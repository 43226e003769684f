//! Copies of modules, whatever happens to their files, and programs with many mappings.

use ptrec_raw::{CodeRecord, CodeSource, CopyPart, Record, Recording};

use crate::*;

/// A folder with `changes_its_library`, and builds of its library whose functions return 1 and 2.
fn with_libraries() -> Scratch {
    let scratch = Scratch::new();
    scratch.compile("modules/changes_its_library.c", &["-O1"]);
    let source = support::project_file("tests/programs/modules/far_apart.S");
    for (name, value) in [("one.so", "-DVALUE=1"), ("two.so", "-DVALUE=2")] {
        scratch.run("gcc", &["-shared", "-nostdlib", value, "-o", name, source.to_str().unwrap()]).success();
    }
    restore_libraries(&scratch);
    scratch
}

fn restore_libraries(scratch: &Scratch) {
    fs::copy(scratch.path("one.so"), scratch.path("library.so")).unwrap();
    fs::copy(scratch.path("two.so"), scratch.path("other.so")).unwrap();
}

/// Each function of the library that the trace `out` shows, with the value that it returns there.
fn library_calls(scratch: &Scratch) -> Vec<String> {
    let view = ["view", "--fields", "symbol,bytes", "--module", "library.so", "out"];
    let listing = scratch.ptreport(&view).success().text();
    let moves = listing.lines().filter_map(|line| line.trim().split_once(" b8"));
    moves.map(|(name, value)| format!("{} {}", name.trim(), &value[1..2])).collect()
}

#[test]
fn a_library_is_recorded_as_it_ran_whatever_happens_to_its_file() {
    let scratch = with_libraries();
    for (change, later) in [("none", 1), ("delete", 1), ("replace", 1), ("rewrite", 2), ("truncate", 1)] {
        restore_libraries(&scratch);
        let outcome = scratch.record("out", &SOFT, &["./changes_its_library", change]).success();
        assert_eq!(outcome.says("nothing lost").text(), format!("1 {later} {later}\n"));
        fs::remove_file(scratch.path("library.so")).ok();
        scratch.raw2trace(&["out"]).success();
        let expected = ["first 1".to_owned(), format!("second {later}"), format!("across {later}")];
        assert_eq!(library_calls(&scratch), expected, "{change}");
    }
}

#[test]
fn a_recording_has_only_the_pages_that_ran_and_each_once() {
    let scratch = with_libraries();
    let twice = "./changes_its_library none; touch library.so; ./changes_its_library none";
    scratch.trace("out", &SOFT, &["sh", "-c", twice]).success();
    let recording = Recording::open(&scratch.path("out")).unwrap();
    let images = Vec::from_iter(recording.records.iter().filter_map(|record| match record {
        Record::Code(CodeRecord { source: CodeSource::Image { image, path, .. }, .. }) => {
            path.ends_with(b"/library.so").then_some(*image)
        }
        _ => None,
    }));
    assert_eq!(images.len(), 2);
    let pages = |part| {
        let mut file = recording.pages(images[1], part, false).unwrap();
        std::iter::from_fn(|| file.read().unwrap()).map(|(list, _)| list.numbers.len()).sum::<usize>()
    };
    assert_eq!(pages(CopyPart::Pages), 4);
    assert!((1..5).contains(&pages(CopyPart::Tables)));
    let profile = scratch.json(&["profile", "--function", "across", "out"]);
    assert_eq!(profile["rows"].as_array().unwrap().len(), 1, "{profile}");
    assert_eq!(profile["rows"][0]["calls"], 2);
}

#[test]
fn with_few_descriptors_files_are_opened_for_each_page() {
    let scratch = with_libraries();
    // Three files may stay open, and the library is the fourth.
    let ptrec = binary("ptrec");
    let line =
        ["--nofile=31", ptrec.to_str().unwrap(), "--engine", "soft", "--", "env", "LD_PRELOAD=./two.so"];
    let mut command = scratch.command("prlimit", &line);
    support::run(command.args(["./changes_its_library", "none"])).success().says("nothing lost");
    convert_whole(&scratch, "out");
    assert_eq!(library_calls(&scratch), ["first 1", "second 1", "across 1"]);
}

#[test]
fn the_list_of_mappings_is_not_read_for_each_new_one() {
    let scratch = Scratch::new();
    let program = scratch.compile("modules/many_mappings.c", &STATIC);
    let old_kernel = scratch.compile("modules/without_map_query.c", &[]);
    if !fs::exists("/proc/self/io").unwrap() {
        return support::skip::machine_lacks("accounting of I/O");
    }
    for launcher in ["env", &old_kernel] {
        let [few, many] = [50, 200].map(|rounds| {
            // A shell's count takes in those of the processes that it has waited for.
            let line =
                format!("{launcher} \"$0\" --engine soft -- {program} {rounds} && head -1 /proc/$$/io");
            let counted =
                scratch.run("sh", &["-c", &line, binary("ptrec").to_str().unwrap()]).success().text();
            counted.trim().strip_prefix("rchar: ").unwrap().parse::<u64>().unwrap()
        });
        // Each round reads two pages of code. The list would soon be longer than that.
        assert!(
            (150 * 4096..150 * 6 * 4096).contains(&(many - few)),
            "{few} and {many} bytes under {launcher}"
        );
        scratch.raw2trace(&["out"]).success();
        assert_eq!(calls_of_function(&scratch, &["out"], "mapped_again"), 200);
    }
}

#[test]
fn without_a_query_for_one_mapping_changing_code_is_recorded_the_same() {
    let scratch = Scratch::new();
    let old_kernel = scratch.compile("modules/without_map_query.c", &[]);
    let ptrec = binary("ptrec");
    for source in ["generated/protection_flips.c", "generated/writable_and_executable.c"] {
        let program = scratch.compile(source, &STATIC);
        let [new, old] = ["env", &old_kernel].map(|launcher| {
            let line = ["setarch", "-R", ptrec.to_str().unwrap(), "--engine", "soft", "--", &program];
            scratch.run(launcher, &line).success();
            scratch.raw2trace(&["out"]).success();
            scratch.ptreport(&["view", "--fields", "ip,module,bytes", "out"]).success().text()
        });
        let instructions =
            |text: &str| Vec::from_iter(text.lines().filter(|it| !it.contains(" [")).map(str::to_owned));
        assert!(instructions(&new).len() > 1000 && instructions(&new) == instructions(&old), "{source}");
    }
}
