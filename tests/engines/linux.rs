use crate::*;

/// Any other static program begins to unwind by sorting all its frames, which takes minutes to step through.
const UNWINDS_QUICKLY: [&str; 3] = ["-O1", "-static-pie", "-fPIE"];

compared_with_step!("linux": swapcontext, vector_state, seccomp_strict);

#[test]
fn rseq_is_absent() {
    let scratch = Scratch::new();
    let program = scratch.compile("linux/rseq_is_absent.c", &STATIC);
    for engine in ["soft", "step"] {
        record_with(&scratch, engine, &[&program]).success();
    }
}

#[test]
fn exceptions() {
    let scratch = Scratch::new();
    runs_unchanged(&scratch, "soft", &[&scratch.compile("linux/exceptions.cc", &["-O1"])]);
    engines_agree(&scratch, &[&scratch.compile("linux/exceptions.cc", &UNWINDS_QUICKLY)]);
}

#[test]
fn backtrace() {
    let scratch = Scratch::new();
    engines_agree(&scratch, &[&scratch.compile("linux/backtrace.c", &UNWINDS_QUICKLY)]);
}

#[test]
fn seccomp_filter() {
    let scratch = Scratch::new();
    let program = scratch.compile("linux/seccomp_filter.c", &STATIC);
    runs_unchanged(&scratch, "soft", &[&program]);
    engines_agree(&scratch, &[&program, "without filling the log"]);
}

#[test]
fn uses_gs() {
    let scratch = Scratch::new();
    let program = scratch.compile("linux/uses_gs.c", &STATIC);
    runs_unchanged(&scratch, "soft", &[&program]);
    engines_agree(&scratch, &[&program, "without a thread"]);
}

#[test]
fn musl() {
    let scratch = Scratch::new();
    for name in ["flow/sorting.c", "signals/faults_see_own_state.c"] {
        let source = support::project_file("tests/programs").join(name);
        scratch.run("musl-gcc", &["-O1", "-o", "program", source.to_str().unwrap()]).success();
        engines_agree(&scratch, &[scratch.path("program").to_str().unwrap()]);
    }
}

#[test]
fn a_32_bit_syscall_from_64_bit_code() {
    let scratch = Scratch::new();
    let program = scratch.compile("linux/exits_in_32_bit_code.S", &[]);
    if scratch.run(&program, &[]).status != 0 {
        return support::skip::machine_lacks("32-bit syscalls");
    }
    assert_eq!(engines_agree(&scratch, &[&program]).len(), 3);
    assert_eq!(calls_of(&scratch, "soft", "exit"), 1);
}

#[track_caller]
fn is_named_and_let_go(scratch: &Scratch, what: &str, message: &str) {
    let program = scratch.compile("linux/cannot_be_followed.c", &STATIC);
    for engine in ["soft", "step"] {
        assert_eq!(
            record_with(scratch, engine, &[&program, what]).exits_with(125).says(message).text(),
            "finished\n"
        );
        let summary = convert(scratch, engine);
        assert!(
            summary["gaps"].as_u64() > Some(0) && summary["instructions"].as_u64() > Some(1000),
            "{summary}"
        );
    }
}

#[test]
fn a_program_that_calls_ptrace_is_let_go() {
    is_named_and_let_go(&Scratch::new(), "ptrace", "calls ptrace");
}

#[test]
fn a_program_that_steps_itself_is_let_go() {
    is_named_and_let_go(&Scratch::new(), "trap-flag", "trap flag");
}

#[test]
fn a_32_bit_program_is_let_go() {
    let scratch = Scratch::new();
    let program = scratch.compile("linux/exits_in_32_bit_code.S", &["-m32"]);
    if !scratch.command(&program, &[]).status().is_ok_and(|status| status.success()) {
        return support::skip::machine_lacks("support for 32-bit programs");
    }
    is_named_and_let_go(&scratch, &program, "32-bit code");
}

#[test]
fn an_ordinary_user_needs_no_perf_events() {
    let (scratch, launcher) = for_ordinary_user();
    for source in [
        "threads/exec_from_other_thread.c",
        "signals/job_control.c",
        "generated/second_writable_mapping.c",
        "windows/marked.c",
    ] {
        scratch
            .run(&launcher, &["./ptrec", "--", &scratch.compile(source, &["-O1"])])
            .success()
            .says("soft engine");
        convert_whole(&scratch, "out");
    }
}

#[test]
fn a_setuid_program_keeps_its_privilege_or_is_refused() {
    let (scratch, launcher) = for_ordinary_user();
    scratch.run("sh", &["-c", "cp $(command -v id) . && chmod u+s id"]).success();
    if scratch.run(&launcher, &["./id", "-u"]).text() != "0\n" {
        return support::skip::machine_lacks("root, or a folder that allows setuid programs");
    }
    let as_child =
        scratch.run(&launcher, &["./ptrec", "--", "sh", "-c", "./id -u"]).exits_with(125).says("setuid");
    assert_eq!(as_child.text(), "0\n");
    assert_eq!(
        scratch.run(&launcher, &["./ptrec", "--", "./id", "-u"]).exits_with(125).says("setuid").text(),
        ""
    );
}

#[test]
fn a_program_that_drops_its_privilege_is_followed() {
    let (scratch, launcher) = for_ordinary_user();
    runs_unchanged(&scratch, "soft", &[&launcher, "sh", "-c", "id -u; id -g"]);
}

#[test]
fn cpuid_hides_features() {
    let scratch = Scratch::new();
    let levels = |level| {
        let help = scratch
            .record("out", &["--cpuid", level], &["/lib64/ld-linux-x86-64.so.2", "--help"])
            .success()
            .text();
        help.lines().filter(|line| line.contains("x86-64-v") && line.contains("supported")).count()
    };
    assert_eq!((levels("x86-64"), levels("x86-64-v2")), (0, 1));
    convert_whole(&scratch, "out");
}

#[test]
fn repeatable_runs_repeat() {
    let scratch = Scratch::new();
    let script = "import os, random, time; time.monotonic(); print({str(n) for n in range(99)}, id(os), random.random(), open('/dev/urandom', 'rb').read(9))";
    let runs = [(); 3].map(|()| {
        let printed = scratch
            .record("out", &["--repeatable"], &["/usr/bin/python3", "-IB", "-c", script])
            .success()
            .text();
        scratch.raw2trace(&["out"]).success();
        (printed, scratch.json(&["summary", "out"])["instructions"].as_u64().unwrap())
    });
    assert!(calls_of(&scratch, "out", "clock_gettime") > 0, "the clock was read through the vDSO");
    for (printed, instructions) in &runs[1..] {
        assert_eq!(*printed, runs[0].0);
        assert!(
            instructions.abs_diff(runs[0].1) <= instructions / 1_000_000,
            "{instructions} against {}",
            runs[0].1
        );
    }
}
