//! Names and lines, from the program and from separate debug files.

use std::fs;

use crate::support::Scratch;
use crate::{items, row, traced};

fn functions(scratch: &Scratch, options: &[&str]) -> Vec<String> {
    let profile = scratch.json(&[&["profile", "--module", "calls", "out"], options].concat());
    items(&profile["rows"]).iter().map(|row| row["function"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_stripped_function_is_named_by_its_start_until_a_debug_file_is_supplied() {
    for build_id in ["-Wl,--build-id=0x0123456789", "-Wl,--build-id=none"] {
        let scratch = Scratch::new();
        let program = scratch.compile("reports/calls.c", &["-g", build_id]);
        let table = scratch.run("nm", &[&program]).text();
        let start = table.lines().find(|line| line.ends_with(" leaf")).unwrap()[..16].trim_start_matches('0');
        fs::create_dir_all(scratch.path("debug/.build-id/01")).unwrap();
        scratch
            .run("objcopy", &["--only-keep-debug", "--compress-debug-sections", &program, "debug/linked"])
            .success();
        scratch.run("objcopy", &["--strip-all", "--add-gnu-debuglink=debug/linked", &program]).success();
        scratch.trace("out", &["--engine", "soft"], &[&program]);
        if !build_id.ends_with("none") {
            fs::rename(scratch.path("debug/linked"), scratch.path("debug/.build-id/01/23456789.debug"))
                .unwrap();
        }

        assert!(functions(&scratch, &[]).contains(&format!("calls@0x{start}")));
        assert!(functions(&scratch, &["--debug-dir", "debug"]).contains(&"leaf".to_owned()));
        let coverage = scratch.json(&["coverage", "--debug-dir", "debug", "out"]);
        assert_eq!(row(&coverage["functions"], "function", "leaf")["line"], 9);

        fs::create_dir(scratch.path("other")).unwrap();
        scratch.compile_as("other/linked", "reports/calls.c", &["-g", "-O1"]);
        scratch.ptreport(&["profile", "--function", "leaf", "--debug-dir", "other", "out"]).exits_with(1);
        scratch
            .ptreport(&["profile", "--debug-dir", "other", "out"])
            .success()
            .says("other/linked is not from the build");
    }
}

#[test]
fn lines_and_inlined_calls_agree_with_addr2line_after_the_program_is_gone() {
    let (scratch, program) = traced("inlined.cc", &["-g", "-O1", "-no-pie", "-fcf-protection=none"]);
    let first = scratch.addresses(&["--function", "shapes::draw", "out"])[0];
    let reference = scratch.run("addr2line", &["-i", "-e", &program, &format!("{first:x}")]).success().text();
    let [inner, outer] = reference.lines().collect::<Vec<_>>()[..] else { panic!("{reference}") };
    fs::remove_file(&program).unwrap();
    let line = &scratch.json_lines(&[
        "view",
        "--from",
        "shapes::draw(int)",
        "--limit",
        "1",
        "--fields",
        "symbol,source",
        "out",
    ])[0];
    assert_eq!(line["symbol"], "shapes::draw(int)");
    assert_eq!(line["source"], format!("{inner} (shapes::store(int) inlined at {outer})"));
}

#[test]
fn rust_names_are_demangled() {
    let scratch = Scratch::new();
    scratch.write("tool.rs", "mod inner { #[inline(never)] pub fn work() {} } fn main() { inner::work() }");
    scratch.run("rustc", &["tool.rs"]).success();
    scratch.trace("out", &["--engine", "soft"], &["./tool"]).success();
    assert_eq!(row(&scratch.json(&["profile", "out"])["rows"], "function", "tool::inner::work")["calls"], 1);
}
