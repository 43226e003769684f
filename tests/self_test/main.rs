//! `ptrec --self-test`, and the archives that it has left on this and other machines.

mod archive;
#[path = "../support/mod.rs"]
mod support;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use archive::Archive;
use ptrec_raw::packet::{Packet, PacketReader};
use support::guest::Guest;
use support::{Outcome, Scratch, binary, project_file, run_within};

const ARCHIVE: &str = "ptrec-self-test.zip";
const PROGRAMS: [&str; 3] = ["branches", "syscalls", "signals"];
const POINTS: [&str; 5] = [
    "resumes-on-cpu-0",
    "resumes-on-another-cpu",
    "kernel-return-compression",
    "psbs-across-cpus",
    "verify-fine-timing",
];

/// What the report says about a test.
#[track_caller]
fn line(outcome: &Outcome, name: &str) -> String {
    let text = outcome.text();
    let rest = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    rest.unwrap_or_else(|| panic!("nothing on {name} in:\n{text}")).trim().to_owned()
}

/// `PTREC_ARCHIVES` may name another folder, to try an archive before it is added.
#[test]
fn every_kept_archive_replays() {
    let folder =
        std::env::var_os("PTREC_ARCHIVES").map_or(project_file("tests/self_test/archives"), PathBuf::from);
    let paths = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
    let paths: Vec<PathBuf> =
        paths.filter(|path| path.extension().is_some_and(|it| it.eq_ignore_ascii_case("zip"))).collect();
    assert!(!paths.is_empty(), "{} has no archive", folder.display());
    for path in paths {
        let archive = Archive::open(&path);
        println!("{}: packets from {}", path.display(), archive.manifest["origin"]);
        archive.replay();
    }
}

#[test]
#[should_panic(expected = "addresses part at")]
fn a_replay_notices_packets_of_another_path() {
    let mut archive =
        Archive::open(&project_file("tests/self_test/archives/emulated-qemu-7.2-linux-6.1.zip"));
    let expected = archive.files.get_mut("branches/expected.txt").unwrap();
    expected.splice(0..0, *b"400000\n");
    archive.replay();
}

#[test]
#[ignore = "it needs libipt, and takes long under emulation; `make test-long` runs it"]
fn every_point_passes_in_the_guest_and_the_archive_has_nothing_private() {
    const SECRET: &str = "a-private-name";
    let Some(guest) = Guest::new() else { return };
    fs::create_dir(guest.path(SECRET)).unwrap();
    let mut ptrec = guest.command(binary("ptrec"), &["--self-test", "--engine", "vm"]);
    ptrec.env("TMPDIR", guest.path(SECRET)).env("USER", SECRET).env("TOKEN", SECRET);
    let outcome = run_within(&mut ptrec, Duration::from_secs(900));
    println!("{}", outcome.text());
    let outcome = outcome.success();
    for name in PROGRAMS.iter().chain(&POINTS) {
        assert!(line(&outcome, name).starts_with("ok: "), "{name}");
    }
    assert!(line(&outcome, "syscalls").contains("kernel instructions decode"));
    assert!(outcome.text().contains("confirms nothing about hardware"));
    assert_eq!(fs::read_dir(guest.path(SECRET)).unwrap().count(), 0, "recordings were left behind");

    assert!(fs::metadata(guest.path(ARCHIVE)).unwrap().len() < 256 << 10);
    let archive = Archive::open(&guest.path(ARCHIVE));
    assert_eq!(archive.verdicts(), PROGRAMS.iter().chain(&POINTS).map(|name| (*name, "passed")).collect());
    assert_eq!(archive.manifest["origin"], "emulator");
    assert!(archive.manifest["cpu"].as_str().unwrap().contains("Skylake"));
    let release = archive.manifest["kernel"].as_str().unwrap();
    assert!(guest.ptrec(&["--check", "--engine", "vm"]).text().contains(&format!("Linux {release}")));
    assert_eq!(archive.runs().len(), 7);
    assert_eq!(archive.runs().iter().filter(|run| run["whole"] == true).count(), PROGRAMS.len());
    archive.replay();

    let keys: Vec<&String> = archive.manifest.as_object().unwrap().keys().collect();
    assert_eq!(keys, ["format", "ptrec", "engine", "origin", "cpu", "cpu_model", "kernel", "tests", "runs"]);
    for (name, content) in &archive.files {
        assert_eq!(memchr::memmem::find(content, SECRET.as_bytes()), None, "{name}");
        match name.rsplit(['/', '.']).next().unwrap() {
            "pt" => assert_only_the_programs_addresses(content),
            "program" => assert!(content.len() < 512, "{name}"),
            "txt" => assert!(content.split(|&byte| byte == b'\n').all(|line| line.len() <= 6), "{name}"),
            _ => assert_eq!(name, "self-test.json"),
        }
    }
}

fn assert_only_the_programs_addresses(packets: &[u8]) {
    let (mut reader, mut last_ip) = (PacketReader::new(packets, 0), 0);
    while reader.offset < packets.len() {
        match reader.read().unwrap() {
            Packet::Tip(ip) | Packet::TipPge(ip) | Packet::TipPgd(ip) | Packet::Fup(ip) => {
                let address = ip.expand(&mut last_ip);
                assert!(address.is_none_or(|it| (0x40_0000..0x40_1000).contains(&it.0)), "{address:?}");
            }
            packet => assert!(!matches!(packet, Packet::Pip { .. } | Packet::Vmcs(_)), "{packet:?}"),
        }
    }
}

/// Overflows make the traces differ from step's, as a faulty unit would.
#[test]
#[ignore = "it takes long under emulation; `make test-long` runs it"]
fn a_failure_and_what_cannot_be_tried_are_named_and_still_archived() {
    let Some(guest) = Guest::new() else { return };
    let options = ["--self-test", "--engine=vm", "--no-kernel", "--vm-packets=overflow", "-o", "mine.zip"];
    let outcome = run_within(
        guest.command(binary("ptrec"), &options).env("TMPDIR", guest.path("")),
        Duration::from_secs(900),
    );
    println!("{}", outcome.text());
    let outcome = outcome.exits_with(125).says("the vm engine failed").says("branches").says("are kept in");
    assert!(line(&outcome, "branches").starts_with("FAILED: user instruction"));
    assert!(line(&outcome, "kernel-return-compression").starts_with("not tried: --no-kernel was given"));
    assert!(!outcome.text().contains("agrees with step"));

    let archive = Archive::open(&guest.path("mine.zip"));
    let verdicts = archive.verdicts();
    assert_eq!([verdicts["branches"], verdicts["kernel-return-compression"]], ["failed", "not-tried"]);
    archive.replay();
}

#[test]
fn without_a_unit_no_point_is_tried() {
    let scratch = Scratch::new();
    let outcome = scratch.ptrec(&["--self-test", "--engine", "soft"]).success();
    for name in POINTS {
        assert_eq!(line(&outcome, name), "not tried: the soft engine uses no PT unit");
    }
    let archive = Archive::open(&scratch.path(ARCHIVE));
    let expected: BTreeMap<_, _> = PROGRAMS
        .map(|name| (name, "passed"))
        .into_iter()
        .chain(POINTS.map(|name| (name, "not-tried")))
        .collect();
    assert_eq!(archive.verdicts(), expected);
    assert_eq!(archive.manifest["origin"], "software");
    archive.replay();

    let unwritable = ["--self-test", "--engine", "soft", "-o", "missing/archive.zip"];
    scratch.ptrec(&unwritable).exits_with(125).says("cannot write missing/archive.zip");
}
