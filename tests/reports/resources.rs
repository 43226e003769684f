//! Too few threads, descriptors, memory or disk space. A report gives its usual answer, or one clear error.

use std::fs;

use crate::support::{Outcome, Scratch, binary};
use crate::{traced, words};

/// Runs ptreport under another command, such as `prlimit`.
fn under(scratch: &Scratch, wrapper: &str, report: &str) -> Outcome {
    let (ptreport, wrapper) = (binary("ptreport"), words(wrapper));
    scratch.run(wrapper[0], &[&wrapper[1..], &[ptreport.to_str().unwrap()], &words(report)].concat())
}

#[track_caller]
fn assert_one_error(outcome: Outcome, cause: &str) {
    let stderr = outcome.exits_with(1).says(cause).stderr;
    assert!(stderr.starts_with("ptreport: error: ") && stderr.lines().count() == 1, "{stderr}");
}

fn names_in(scratch: &Scratch, folder: &str) -> Vec<String> {
    let entries = fs::read_dir(scratch.path(folder)).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn reports_need_no_second_thread() {
    let (scratch, _) = traced("threads.c", &["-pthread"]);
    let wrapper = scratch.compile("reports/without_threads.c", &[]);
    for report in ["summary out", "profile out", "check out", "calls out", "events --order thread out"] {
        let usual = scratch.ptreport(&words(report)).success();
        assert_eq!(under(&scratch, &wrapper, report).success().text(), usual.text(), "{report}");
    }
    assert_one_error(under(&scratch, &wrapper, "events out"), "--order thread");
    // The listing's threads must not wait for a pool whose only thread is the one that waits for them.
    let on_one_core = under(&scratch, "env RAYON_NUM_THREADS=1", "events --stacks out").success();
    assert_eq!(on_one_core.text(), scratch.ptreport(&words("events --stacks out")).text());
}

#[test]
fn a_lack_of_memory_is_named() {
    const STEP: usize = 1 << 20;
    let (scratch, _) = traced("threads.c", &["-pthread", "-static"]);
    let limited = |bytes: usize, report: &str| under(&scratch, &format!("prlimit --as={bytes}"), report);
    let least =
        (1..).map(|steps| steps * STEP).find(|&bytes| limited(bytes, "--version").status == 0).unwrap();
    let mut refusals = 0;
    for report in ["profile out", "events out", "export --to champsim -o - --from main out"] {
        let usual = scratch.ptreport(&words(report)).success().stdout;
        for bytes in (least..).step_by(STEP / 2) {
            let outcome = limited(bytes, report);
            if outcome.status == 0 {
                assert!(outcome.stdout == usual, "{report} gives another answer in {bytes} bytes");
                break;
            }
            assert_one_error(outcome, "memory");
            refusals += 1;
        }
    }
    assert!(refusals > 0, "no limit was low enough");
}

#[test]
fn a_lack_of_descriptors_is_named() {
    let (scratch, _) = traced("threads.c", &["-pthread"]);
    let usual = scratch.ptreport(&words("profile out")).success().text();
    assert_eq!(under(&scratch, "prlimit --nofile=4", "profile out").success().text(), usual);
    fs::create_dir(scratch.path("exports")).unwrap();
    for format in ["drmemtrace", "parquet"] {
        let export = format!("export --to {format} -o exports/{format} out");
        assert_one_error(under(&scratch, "prlimit --nofile=4", &export), "Too many open files");
        assert_eq!(names_in(&scratch, "exports"), [""; 0]);
    }
}

#[test]
fn an_export_that_does_not_fit_gives_one_error_and_leaves_nothing() {
    let (scratch, _) = traced("threads.c", &["-pthread", "-g"]);
    fs::create_dir(scratch.path("disk")).unwrap();
    let formats = words("drmemtrace champsim perfetto callgrind folded lcov perf parquet");
    let exports = formats.iter().map(|format| {
        let one_thread = if *format == "champsim" { "--from main" } else { "" };
        format!("export --to {format} -o disk/{format} {one_thread} out")
    });
    let others = ["export --to parquet -o disk/new/set out", "html -o disk/page out"];
    for report in exports.chain(others.map(String::from)) {
        // The limit holds for standard error too, which is a file here, so it must leave room for the message.
        assert_one_error(under(&scratch, "prlimit --fsize=150", &report), "cannot write disk/");
        assert_eq!(names_in(&scratch, "disk"), [""; 0], "{report}");
    }
}

#[test]
fn the_next_export_removes_what_one_left_that_was_killed_before_it_wrote() {
    let (scratch, _) = traced("features.s", &[]);
    fs::create_dir_all(scratch.path("exports/.ptrec-folder.partial")).unwrap();
    scratch.write("exports/.ptrec-file.partial", "");
    let running = fs::File::create(scratch.path("exports/.ptrec-running.partial")).unwrap();
    running.lock().unwrap();
    scratch.ptreport(&words("export --to folded -o exports/stacks out")).success();
    let mut names = names_in(&scratch, "exports");
    names.sort();
    assert_eq!(names, [".ptrec-running.partial", "stacks"]);
}
