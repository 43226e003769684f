//! Who may read what we write, and who runs the command under sudo.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use crate::sampled;
use crate::support::guest::Guest;
use crate::support::{Outcome, Scratch, binary, run, skip};

const NOBODY: u32 = 65534;

/// Asserts that everything at and below a path belongs to this user, and to nobody else.
#[track_caller]
fn assert_private(path: &Path, user: u32) {
    let about = path.metadata().unwrap();
    assert_eq!((about.uid(), about.mode() & 0o077), (user, 0), "{}", path.display());
    for entry in fs::read_dir(path).into_iter().flatten() {
        assert_private(&entry.unwrap().path(), user);
    }
}

fn own_user(scratch: &Scratch) -> u32 {
    scratch.path("").metadata().unwrap().uid()
}

#[test]
fn results_are_private_whatever_the_umask() {
    let scratch = sampled();
    let script = "umask 0; $0 -o a/b -- ./sampler && $1 a/b && $1 a/b -o trace && $1 a/b --extract to";
    run(scratch.command("sh", &["-c", script]).args(["ptrec", "raw2trace"].map(binary))).success();
    ["a", "trace", "to"].iter().for_each(|name| assert_private(&scratch.path(name), own_user(&scratch)));
}

/// Whether this test can pose as sudo. If so, it lets others into the folder.
fn may_pose_as_sudo(scratch: &Scratch) -> bool {
    let is_root = own_user(scratch) == 0;
    if !is_root {
        skip::machine_lacks("root, which alone can run a command as sudo does");
    }
    fs::set_permissions(scratch.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    is_root
}

fn sudo(scratch: &Scratch, line: &[&str]) -> Outcome {
    let variables = [("SUDO_UID", NOBODY), ("SUDO_GID", NOBODY)].map(|(name, id)| (name, id.to_string()));
    run(scratch.command(binary(line[0]), &line[1..]).envs(variables).env("USER", "root")).success()
}

const WHO: [&str; 4] = ["--", "/bin/sh", "-c", "echo $(id -u) $(id -G) $USER"];

#[test]
fn under_sudo_the_command_and_the_result_are_the_invoking_users() {
    let scratch = Scratch::new();
    if !may_pose_as_sudo(&scratch) {
        return;
    }
    assert_eq!(sudo(&scratch, &[&["ptrec", "-o", "a/b"], &WHO[..]].concat()).text(), "65534 65534 nobody\n");
    sudo(&scratch, &["raw2trace", "a/b"]).says("0 gaps");
    sudo(&scratch, &["raw2trace", "a/b", "--extract", "to"]);
    sudo(&scratch, &["ptreport", "export", "--to", "folded", "-o", "folded", "a/b"]);
    sudo(&scratch, &["ptreport", "export", "--to", "drmemtrace", "-o", "zips", "a/b"]);
    let as_root = sudo(&scratch, &[&["ptrec", "--as-root"], &WHO[..]].concat()).text();
    assert!(as_root.starts_with("0 ") && as_root.ends_with(" root\n"), "{as_root}");
    ["a", "to", "out", "folded", "zips"].iter().for_each(|name| assert_private(&scratch.path(name), NOBODY));
}

#[test]
fn under_sudo_the_guests_command_and_result_are_the_invoking_users() {
    let Some(guest) = Guest::new().filter(|guest| may_pose_as_sudo(guest)) else { return };
    let line = ["ptrec", "--engine", "vm", "--no-kernel", "--", "/usr/bin/id", "-u"];
    assert_eq!(sudo(&guest, &line).text(), "65534\n");
    assert_private(&guest.path("out"), NOBODY);
}

#[test]
fn a_read_only_recording_converts_with_o() {
    let scratch = sampled();
    fs::remove_file(scratch.path("out/trace.itr")).unwrap();
    scratch.run("chmod", &["-R", "a-w", "out"]).success();
    // Root writes anywhere, until it gives up that right.
    let unprivileged: &[&str] = if own_user(&scratch) == 0 { &["--bounding-set=-dac_override"] } else { &[] };
    let convert =
        |arguments| run(scratch.command("setpriv", unprivileged).arg(binary("raw2trace")).args(arguments));
    convert(&["out"][..]).exits_with(1).says("choose another place with -o");
    convert(&["out", "-o", "trace"]).success();
    scratch.ptreport(&["check", "trace"]).success();
    scratch.run("chmod", &["-R", "u+w", "out"]).success();
}
