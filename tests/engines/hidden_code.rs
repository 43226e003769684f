//! Processes and code that Linux makes hard to see. They are followed, or else they leave a gap.

use crate::*;

/// Root as Docker's defaults have it.
const WITHOUT_PTRACE_CAPABILITY: [&str; 4] = ["--bounding-set", "-sys_ptrace", "--inh-caps", "-sys_ptrace"];

/// Asserts that the recording `out` is whole, and has the four calls of `work`.
#[track_caller]
fn has_all_work(scratch: &Scratch, outcome: Outcome) {
    assert_eq!(outcome.success().says("nothing lost").text(), "finished\n");
    convert_whole(scratch, "out");
    assert_eq!(calls_of_function(scratch, &["out"], "work"), 4);
}

#[test]
fn a_process_that_is_not_dumpable_is_followed() {
    let (scratch, launcher) = for_ordinary_user();
    let program = scratch.compile("linux/not_dumpable.c", &STATIC);
    for options in [&SOFT[..], &["--engine", "step"], &["--start-at", "work"]] {
        let line = [&["./ptrec"], options, &["--", &program, "prctl"]].concat();
        has_all_work(&scratch, scratch.run(&launcher, &line));
    }
}

#[test]
fn a_process_that_becomes_another_user_is_followed_in_a_container() {
    let (scratch, _) = for_ordinary_user();
    let program = scratch.compile("linux/not_dumpable.c", &["-O1"]);
    let in_container = |line: &[&str]| scratch.run("setpriv", &[&WITHOUT_PTRACE_CAPABILITY, line].concat());
    if in_container(&[&program, "setuid"]).status != 0 {
        return support::skip::machine_lacks("the right to change users");
    }
    has_all_work(&scratch, in_container(&["./ptrec", "--engine", "soft", "--", &program, "setuid"]));
}

#[test]
fn a_program_that_cannot_be_read_is_refused_or_a_gap() {
    let (scratch, launcher) = for_ordinary_user();
    let program = scratch.compile("linux/not_dumpable.c", &STATIC);
    std::fs::set_permissions(&program, std::fs::Permissions::from_mode(0o111)).unwrap();
    let refused = scratch.run(&launcher, &["./ptrec", "--", &program, "prctl"]);
    assert_eq!(refused.exits_with(125).says("cannot be read").text(), "");

    for options in [&SOFT[..], &["--start-at", "work"]] {
        let line = [&["./ptrec"], options, &["--", "sh", "-c", "./not_dumpable prctl; :"]].concat();
        let as_child = scratch.run(&launcher, &line).exits_with(125).says("cannot be read").says("1 gap");
        assert_eq!(as_child.text(), "finished\n");
        assert_eq!(convert(&scratch, "out")["gaps"], 1);
    }
}

#[test]
fn probed_code_is_recorded_as_if_it_had_no_probe() {
    let scratch = Scratch::new();
    let program = scratch.compile("linux/probed.c", &STATIC);
    let native = scratch.run(&program, &["entry"]);
    if native.status == 77 {
        return support::skip::machine_lacks("uprobes, or the right to set them");
    }
    assert_eq!(native.success().text(), "10 hits\n");
    let listing = |engine: &str, probes: &str| {
        let outcome = record_with(&scratch, engine, &[&program, probes]).success();
        assert_eq!(outcome.text(), if probes == "none" { "0 hits\n" } else { "10 hits\n" });
        assert_eq!(outcome.stderr.contains("return probes"), probes == "return", "{}", outcome.stderr);
        convert_whole(&scratch, engine);
        let view = ["view", "--fields", "ip,asm", "--function", "all_calls", "--callees", engine];
        scratch.ptreport(&view).success().text()
    };
    let unprobed = listing("soft", "none");
    assert_eq!(unprobed.matches("push rbx").count(), 11, "{unprobed}");
    for engine in ["soft", "step"] {
        for probes in ["entry", "return"] {
            assert_eq!(listing(engine, probes), unprobed, "{engine}, with {probes} probes");
        }
    }
}

compared_with_step!("generated": own_breakpoint);

#[test]
fn each_name_holds_from_the_moment_that_it_is_set() {
    let scratch = Scratch::new();
    let program = scratch.compile("threads/renamed.c", &STATIC);
    let names = ["by_prctl", "by_file", "unnamed", "while_running", "while_asleep"];
    for engine in ["soft", "step"] {
        runs_unchanged(&scratch, engine, &[&program]);
        for name in names {
            let calls =
                names.map(|function| calls_of_function(&scratch, &["--comm", name, engine], function));
            assert_eq!(calls, names.map(|function| u64::from(function == name)), "{engine}, as {name}");
        }
    }
}
