//! What a trace says about how its run was recorded.

use ptrec_trace::{Part, Setup, Trace};

use crate::kept::kept;
use crate::support::{Scratch, binary, run};

fn setup_of(scratch: &Scratch, options: &[&str], program: &str) -> Setup {
    scratch.trace("out", &[&["--engine", "soft"], options].concat(), &[program]);
    Trace::open(scratch.path("out")).unwrap().setup().unwrap()
}

#[test]
fn each_option_that_selects_a_part_is_remembered() {
    let scratch = Scratch::new();
    let program = scratch.compile("converter/sampler.S", &[]);
    let cases: [(&[&str], &[Part]); 5] = [
        (&[], &[]),
        (&["--duration", "1h", "--max-size", "1G"], &[]),
        (
            &["--start-at", "work", "--stop-at", "handler"],
            &[Part::StartAt("work".into()), Part::StopAt("handler".into())],
        ),
        (&["--only", "leaf"], &[Part::Only("leaf".into())]),
        (&["--snapshot", "4K"], &[Part::Snapshots]),
    ];
    for (options, parts) in cases {
        let setup = setup_of(&scratch, options, &program);
        assert_eq!(setup.parts, parts, "{options:?}");
        assert_eq!((setup.user_code, setup.kernel_code), (Some(true), Some(false)));
        assert!(!setup.is_derived && !setup.repeatable && !setup.emulated && setup.cpuid.is_none());
    }
}

#[test]
fn marks_are_remembered_if_they_were_obeyed() {
    let scratch = Scratch::new();
    let program = scratch.compile("windows/marked.c", &["-static"]);
    assert_eq!(setup_of(&scratch, &[], &program).parts, [Part::Marks]);
    assert_eq!(setup_of(&scratch, &["--ignore-marks"], &program).parts, []);
}

#[test]
fn a_limit_counts_when_it_ends_the_recording() {
    let scratch = Scratch::new();
    // The program ends only once its tracer has let it go.
    scratch.write("wait.sh", "until grep -q 'TracerPid:.0' /proc/$$/status; do :; done");
    for (options, part) in
        [(["--duration", "50ms"], "--duration 0.05s"), (["--max-size", "1K"], "--max-size 1024")]
    {
        scratch.trace("out", &[&["--engine", "soft"], &options[..]].concat(), &["sh", "wait.sh"]);
        let parts = Trace::open(scratch.path("out")).unwrap().setup().unwrap().parts;
        assert_eq!(Vec::from_iter(parts.iter().map(Part::to_string)), [part]);
    }
}

#[test]
fn the_level_of_cpuid_is_the_one_that_the_engine_used() {
    let scratch = Scratch::new();
    let program = scratch.compile("converter/sampler.S", &[]);
    for options in [&["--repeatable"][..], &["--cpuid", "x86-64"]] {
        let setup = setup_of(&scratch, options, &program);
        let summary = scratch.json(&["summary", "out"]);
        assert_eq!(setup.cpuid.unwrap(), summary["facts"]["cpuid"]);
        assert_eq!(setup.repeatable, options.len() == 1);
    }
}

#[test]
fn the_environment_has_names_and_digests_but_no_values() {
    let scratch = Scratch::new();
    let program = scratch.compile("converter/sampler.S", &[]);
    let environment = |secret| {
        let mut ptrec = scratch.command(binary("ptrec"), &["--engine", "soft", "--", &program]);
        run(ptrec.env_clear().env("TOKEN", secret).env("LANG", "C")).success();
        let header = ptrec_raw::Recording::open(&scratch.path("out")).unwrap().header;
        let bytes = format!("{:?}", str::as_bytes(secret));
        assert!(
            ![secret, bytes.trim_matches(['[', ']'])].iter().any(|it| format!("{header:?}").contains(it))
        );
        scratch.raw2trace(&["out"]).success();
        Trace::open(scratch.path("out")).unwrap().setup().unwrap().environment.unwrap()
    };
    let (first, second) = (environment("swordfish"), environment("hunter2"));
    assert_eq!(Vec::from_iter(first.iter().map(|it| it.name.as_slice())), [&b"LANG"[..], b"TOKEN"]);
    assert!(first[0] == second[0] && first[1] != second[1]);
}

#[test]
fn traces_of_the_first_release_say_what_they_show() {
    let setup = |set: &str| Trace::open(kept(&format!("{set}/trace.itr"))).unwrap().setup().unwrap();
    for (set, parts) in [
        ("family", &[][..]),
        ("long", &[]),
        ("kernel", &[]),
        ("snapshots", &[Part::Snapshots]),
        ("only", &[Part::Filtered]),
        ("window", &[Part::BeginsLate, Part::EndsEarly]),
    ] {
        let setup = setup(set);
        assert_eq!(setup.parts, parts, "{set}");
        assert!(setup.is_derived && setup.environment.is_none());
        assert_eq!((setup.repeatable, setup.kernel_code), (set == "window", Some(set == "kernel")), "{set}");
    }
    assert_eq!(setup("window").cpuid.as_deref(), Some("x86-64-v2"));
    assert_eq!(setup("kernel").syscalls, None);
}
