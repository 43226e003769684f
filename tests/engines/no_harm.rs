//! Unusual programs and surroundings. The program ends as it does natively, or ptrec refuses to start it.

use crate::*;

/// The status with which our programs say that this machine lacks what they test.
const UNAVAILABLE: i32 = 77;

#[test]
fn code_runs_whatever_its_protection_key_forbids() {
    let scratch = Scratch::new();
    let program = scratch.compile("generated/protection_keys.c", &STATIC);
    if scratch.run(&program, &[]).status == UNAVAILABLE {
        return support::skip::machine_lacks("protection keys");
    }
    engines_agree(&scratch, &[&program]);
}

#[test]
fn code_that_is_taken_away_does_not_run_on() {
    let scratch = Scratch::new();
    let program = scratch.compile("generated/taken_away.c", &STATIC);
    for way in ["madvise", "process_madvise", "int 0x80"] {
        if scratch.run(&program, &[way]).status == 0 {
            engines_agree(&scratch, &[&program, way]);
        } else {
            support::skip::machine_lacks(&format!("a kernel that takes code away by {way}"));
        }
    }
}

#[test]
fn mlockall_locks_what_it_would_natively() {
    let (scratch, launcher) = for_ordinary_user();
    let program = scratch.compile("linux/locks_its_memory.c", &STATIC);
    let as_user = |line: &[&str]| scratch.run("prlimit", &[&["--memlock=8388608", &launcher], line].concat());
    if as_user(&["true"]).status != 0 {
        return support::skip::machine_lacks("a `ulimit -l` that can be raised to 8 MiB");
    }
    for (command, printed) in
        [(&[&*program][..], "4 more\n"), (&[&program, "too large"], "refused with 12\n")]
    {
        assert_eq!(as_user(command).success().text(), printed);
        assert_eq!(as_user(&[&["./ptrec", "--"], command].concat()).success().text(), printed);
        convert_whole(&scratch, "out");
    }
    // Root has no limit, and still must not have our memory locked.
    runs_unchanged(&scratch, "soft", &[&program]);
}

#[test]
fn a_shadow_stack_is_refused_as_by_a_cpu_without_one() {
    let scratch = Scratch::new();
    let program = scratch.compile("linux/asks_for_a_shadow_stack.c", &STATIC);
    for engine in ["soft", "step"] {
        assert_eq!(
            record_with(&scratch, engine, &[&program]).success().says("shadow stack").text(),
            "EOPNOTSUPP\n"
        );
        convert_whole(&scratch, engine);
    }
}

#[test]
fn a_program_with_file_capabilities_keeps_them_or_is_refused() {
    let (scratch, launcher) = for_ordinary_user();
    scratch
        .run("sh", &["-c", "cp $(command -v cat) . && echo secret >private && chmod 600 private"])
        .success();
    // Version 2 of the attribute, with CAP_DAC_OVERRIDE permitted and effective.
    let attribute = [0x0200_0001_u32, 1 << 1, 0, 0, 0].map(u32::to_le_bytes);
    let path = std::ffi::CString::new(scratch.path("cat").to_str().unwrap()).unwrap();
    // SAFETY: both strings end in a zero, and the value has the length given.
    let set = unsafe {
        libc::setxattr(path.as_ptr(), c"security.capability".as_ptr(), attribute.as_ptr().cast(), 20, 0)
    };
    if set != 0 || scratch.run(&launcher, &["./cat", "private"]).status != 0 {
        return support::skip::machine_lacks("root, or a folder that allows file capabilities");
    }
    let by_descriptor = "import os; os.execve(os.open('cat', os.O_RDONLY), ['cat', 'private'], {})";
    scratch.run("sh", &["-c", "echo '#! ./cat' >script && chmod 755 script"]).success();
    let as_interpreter = scratch.run(&launcher, &["./ptrec", "--", "sh", "-c", "./script private"]);
    assert_eq!(as_interpreter.exits_with(125).says("file capabilities").text(), "#! ./cat\nsecret\n");
    for parent in [
        &["sh", "-c", "./cat private"][..],
        &["sh", "-c", "exec 5<cat; /dev/fd/5 private"],
        &["/usr/bin/python3", "-IS", "-c", by_descriptor],
    ] {
        let as_child = scratch.run(&launcher, &[&["./ptrec", "--"], parent].concat());
        assert_eq!(as_child.exits_with(125).says("file capabilities").text(), "secret\n");
        assert_eq!(convert(&scratch, "out")["gaps"], 1);
    }
    let refused = scratch.run(&launcher, &["./ptrec", "--", "./cat", "private"]);
    assert_eq!(refused.exits_with(125).says("file capabilities").text(), "");
}

#[test]
fn a_proc_that_is_missing_or_of_another_namespace_is_refused() {
    let (scratch, ptrec) = (Scratch::new(), binary("ptrec"));
    // Everything runs in a pid namespace of its own, so that a failure could reach none but our processes.
    let isolated = |script: &str| {
        let line = ["-rpf", "--mount-proc", "sh", "-c", script, ptrec.to_str().unwrap()];
        scratch.run("unshare", &line)
    };
    if isolated("unshare -pf true").status != 0 {
        return support::skip::machine_lacks("the right to make pid and mount namespaces");
    }
    for (surroundings, message) in [
        ("unshare -pf", "another pid namespace"),
        ("unshare -p", "/proc"),
        ("mount -t tmpfs none /proc &&", "cannot read /proc/self/status"),
    ] {
        isolated(&format!("{surroundings} $0 --start-at write -- touch ran")).exits_with(125).says(message);
        assert!(!scratch.path("ran").exists() && !scratch.path("out").exists());
    }
}

#[test]
fn repeatable_is_refused_where_addresses_cannot_be_fixed() {
    if std::fs::read_to_string("/proc/sys/kernel/randomize_va_space").unwrap().trim() == "0" {
        return support::skip::machine_lacks("address randomisation");
    }
    let (scratch, ptrec) = (Scratch::new(), binary("ptrec"));
    let denying = scratch.compile("linux/denying.c", &[]);
    let line = ["personality", ptrec.to_str().unwrap(), "--repeatable", "--", "touch", "ran"];
    scratch.run(&denying, &line).exits_with(125).says("--security-opt seccomp=unconfined");
    assert!(!scratch.path("ran").exists());
}

#[test]
fn the_soft_engine_needs_no_thread() {
    let (scratch, ptrec) = (Scratch::new(), binary("ptrec"));
    let denying = scratch.compile("linux/denying.c", &[]);
    let line = ["clone3", ptrec.to_str().unwrap(), "--engine", "soft", "--", "echo", "ran"];
    assert_eq!(scratch.run(&denying, &line).success().text(), "ran\n");
    convert_whole(&scratch, "out");
}

/// Records a shell's script under a limit, as a user who cannot raise it.
fn limited(limit: &str, script: &str) -> (Scratch, Outcome) {
    let (scratch, launcher) = for_ordinary_user();
    let line = ["prlimit", limit, "./ptrec", "--engine", "soft", "--", "sh", "-c", script];
    let outcome = scratch.run(&launcher, &line);
    (scratch, outcome)
}

#[test]
fn the_program_outlives_the_supervisors_cpu_time() {
    // It goes on until it is let go, which each new process can see.
    let script = "until grep -q 'TracerPid:.0' /proc/self/status; do :; done; echo finished";
    let (scratch, outcome) = limited("--cpu=1", script);
    assert_eq!(outcome.exits_with(125).says("CPU time that `ulimit -t` allows").text(), "finished\n");
    scratch.raw2trace(&["out"]).success();
    assert!(scratch.json(&["summary", "out"])["gaps"].as_u64().unwrap() > 0);
}

#[test]
fn a_limit_on_memory_or_descriptors_is_named_or_does_no_harm() {
    let (scratch, outcome) = limited("--as=300000000", "/bin/echo finished; :");
    assert_eq!(outcome.success().says("`ulimit -v`").text(), "finished\n");
    convert_whole(&scratch, "out");

    let memory = [60, 100, 140, 200].map(|megabytes| (format!("--as={megabytes}000000"), "`ulimit -v`"));
    let descriptors = (6..=16).map(|count| (format!("--nofile={count}"), "`ulimit -n`"));
    for (limit, name) in memory.into_iter().chain(descriptors) {
        let (scratch, outcome) = limited(&limit, "/bin/echo finished; :");
        if outcome.status == 0 {
            assert_eq!(outcome.text(), "finished\n");
            convert_whole(&scratch, "out");
            continue;
        }
        let outcome = outcome.exits_with(125).says(name);
        assert!(["", "finished\n"].contains(&outcome.text().as_str()), "{outcome:?}");
        assert!(
            !outcome.stderr.contains("nothing lost") && !outcome.stderr.contains("panicked"),
            "{outcome:?}"
        );
        if ptrec_raw::is_recording(&scratch.path("out")) {
            assert!(convert(&scratch, "out")["gaps"].as_u64().unwrap() > 0, "{outcome:?}");
        }
    }
}

#[test]
fn a_limit_on_data_leaves_room_for_many_processes() {
    let (scratch, outcome) = limited("--data=1000000000", &format!("echo finished{}", " | cat".repeat(40)));
    assert_eq!(outcome.success().text(), "finished\n");
    convert_whole(&scratch, "out");
}

#[test]
fn a_leak_checker_is_let_go_and_the_way_round_it_is_named() {
    let scratch = Scratch::new();
    let program = scratch.compile("linux/not_dumpable.c", &["-O1", "-fsanitize=address"]);
    // Older sanitizers fail at random under today's address randomisation.
    let native = scratch.run("setarch", &["-R", &program]);
    if native.status != 0 {
        return support::skip::machine_lacks("what LeakSanitizer needs to run");
    }
    record_with(&scratch, "soft", &[&program]).exits_with(125).says("ASAN_OPTIONS=detect_leaks=0");
    record_with(&scratch, "soft", &["env", "ASAN_OPTIONS=detect_leaks=0", &program]).success();
    convert_whole(&scratch, "soft");
}

#[test]
fn processes_that_are_killed_at_any_moment_neither_hang_ptrec_nor_leave_unexplained_ends() {
    let (scratch, launcher) = for_ordinary_user();
    let program = scratch.compile("threads/killed_at_any_moment.c", &STATIC);
    let outcome = scratch.run(&launcher, &["./ptrec", "--engine", "soft", "--", &program]);
    assert_eq!(outcome.success().text(), "finished\n");
    // A thread that is killed in translated code can lose its last instructions, and says so.
    let said = scratch.raw2trace(&["out"]).success().stderr;
    assert!(!said.contains("without an exit"), "{said}");
    scratch.ptreport(&["check", "out"]).success();
    scratch.ptreport(&["crash", "out"]).success();
}
