//! An option that would have no effect in one of raw2trace's modes is refused.

use crate::kept::kept;
use crate::support::Scratch;

const FOR_CONVERTING: [&str; 7] = [
    "--output=t",
    "--ignore-decode-failures",
    "--jobs=2",
    "--decoder=fast",
    "--verify",
    "--guest=g",
    "--guest-code",
];

#[track_caller]
fn assert_refused(scratch: &Scratch, line: &[&str], option: &str) {
    let name = option.split('=').next().unwrap();
    scratch.raw2trace(&[line, &[option]].concat()).exits_with(2).says(name);
}

#[test]
fn listing_and_extracting_refuse_what_only_converting_uses() {
    let scratch = Scratch::new();
    for mode in ["--packets", "--extract=to"] {
        for option in FOR_CONVERTING.into_iter().chain(["--cpu-model=6/85"]) {
            assert_refused(&scratch, &["--pt=p", mode], option);
        }
    }
    for option in ["--raw=code:1000", "--elf=code", "--pid=1"] {
        assert_refused(&scratch, &["--pt=p", "--packets"], option);
    }
    assert_refused(&scratch, &["perf.data", "--packets"], "--symfs=.");
    assert_refused(&scratch, &["out", "--extract=to"], "--format=json");
}

#[test]
fn converting_refuses_what_only_listing_and_extracting_use() {
    let scratch = Scratch::new();
    for option in ["--pid=1", "--format=json"] {
        assert_refused(&scratch, &["out"], option);
        assert_refused(&scratch, &["--pt=p", "--raw=code:1000"], option);
        for other in FOR_CONVERTING {
            assert_refused(&scratch, &["out", other], option);
        }
    }
}

#[test]
fn each_kind_of_input_refuses_the_others_options() {
    let (scratch, recording) = (Scratch::new(), kept("family/recording"));
    for option in ["--raw=code:1000", "--elf=code", "--cpu-model=6/85"] {
        assert_refused(&scratch, &[&recording], option);
    }
    assert_refused(&scratch, &["--pt=p"], "--symfs=.");
    for (option, message) in [
        ("--symfs=.", "only for perf.data"),
        ("--guest=.", "never records a guest"),
        ("--guest-code", "never records a guest"),
    ] {
        scratch.raw2trace(&[&recording, "-o", "trace", option]).exits_with(1).says(message);
    }
    assert!(!scratch.path("trace").exists());
}
