//! The `vm` engine as the program sees it, and as the user ends it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use crate::convert_whole;
use crate::support::guest::Guest;
use crate::support::{Scratch, binary, run_within};

#[test]
fn the_program_has_the_users_files_arguments_environment_and_streams() {
    let Some(guest) = Guest::new() else { return };
    let elsewhere = Scratch::new();
    elsewhere.write("note", "from the host\n");
    let input: Vec<u8> = (0..300_000u32).map(|index| (index % 251) as u8).collect();
    guest.write("input", &input);
    let script = r#"cat; read -r note <"$1/note"; echo "$note|$2|$WORD" >&2
                    echo changed >"$1/note" && echo kept >written; exit 42"#;
    let (folder, output) = (elsewhere.path(""), elsewhere.path("a, b"));
    let mut ptrec =
        guest.command(binary("ptrec"), &["--engine", "vm", "--no-kernel", "-o", output.to_str().unwrap()]);
    ptrec.args(["--", "sh", "-c", script, "sh", folder.to_str().unwrap(), "two words"]).env("WORD", "é");
    let outcome = run_within(ptrec.stdin(File::open(guest.path("input")).unwrap()), Duration::from_secs(900));

    let outcome = outcome.exits_with(42).says("from the host|two words|é\n").says("vm engine");
    assert!(outcome.stdout == input);
    assert_eq!(fs::read_to_string(guest.path("written")).unwrap(), "kept\n");
    assert_eq!(fs::read_to_string(elsewhere.path("note")).unwrap(), "from the host\n");
    assert_eq!(convert_whole(&guest, output.to_str().unwrap()).info().engine, "vm");
}

#[test]
fn the_guest_has_the_cpus_and_memory_asked_for() {
    let Some(guest) = Guest::new() else { return };
    let commands = ["nproc", "grep MemTotal /proc/meminfo | tr -dc 0-9"];
    let [cpus, memory] = guest.shell_with(&["--vm-cpus", "1", "--vm-memory", "512M"], commands);
    assert_eq!(cpus.success().text(), "1\n");
    let mebibytes = memory.success().text().parse::<u64>().unwrap() >> 10;
    assert!((400..=512).contains(&mebibytes), "{mebibytes}");
}

#[test]
fn no_qemu_outlives_ptrec() {
    let Some(guest) = Guest::new() else { return };
    for signal in [libc::SIGINT, libc::SIGKILL] {
        let arguments = ["--engine", "vm", "--no-kernel", "--", "sh", "-c", "echo started; exec sleep 100"];
        let (output, to_output) = std::io::pipe().unwrap();
        let mut command = guest.command(binary("ptrec"), &arguments);
        let mut ptrec = command
            .stdout(to_output.try_clone().unwrap())
            .stderr(to_output)
            .stdin(Stdio::null())
            .spawn()
            .unwrap();
        drop(command);
        let mut lines = BufReader::new(output).lines().map(Result::unwrap);
        assert!(lines.any(|line| line == "started"));
        let qemu = fs::read_to_string(format!("/proc/{0}/task/{0}/children", ptrec.id())).unwrap();
        let is_running = || fs::read_link(format!("/proc/{}/exe", qemu.trim())).is_ok();
        assert!(is_running());

        // SAFETY: `kill` touches no memory, and the process is our child.
        unsafe { libc::kill(ptrec.id().cast_signed(), signal) };
        let (status, since) = (ptrec.wait().unwrap(), Instant::now());
        while is_running() {
            assert!(since.elapsed() < Duration::from_secs(30), "QEMU outlived signal {signal}");
            std::thread::sleep(Duration::from_millis(10));
        }
        if signal == libc::SIGINT {
            assert_eq!(status.code(), Some(128 + signal));
            assert!(lines.any(|line| line.contains("next: raw2trace")));
            convert_whole(&guest, "out");
        }
    }
}

#[test]
fn what_cannot_work_is_refused_before_anything_is_changed() {
    let Some(guest) = Guest::new() else { return };
    guest.vm(&["--", "no-such-program"]).exits_with(127);
    guest.vm(&["-p", "1"]).exits_with(125).says("cannot attach");
    guest.vm(&["--repeatable", "--", "true"]).exits_with(125).says("--engine soft");
    guest.vm(&["--syscall", "raed", "--", "true"]).exits_with(125).says("read");
    guest.vm(&["--vm-memory", "1M", "--", "true"]).exits_with(125).says("at least 256M");
    guest.vm(&["--vm-kernel", "/bin/true", "--", "true"]).exits_with(125).says("not a Linux boot image");
    guest.ptrec(&["--engine", "soft", "--kernel", "--", "true"]).exits_with(125).says("--engine pt or vm");

    // A QEMU of another version that fails the self-test.
    guest.write(
        "bin/qemu-system-x86_64",
        "#!/bin/sh\n[ $1 = --version ] && echo QEMU emulator version 99.1.0\n",
    );
    fs::set_permissions(guest.path("bin/qemu-system-x86_64"), fs::Permissions::from_mode(0o755)).unwrap();
    let mut ptrec = guest.command(binary("ptrec"), &["--engine", "vm", "--", "/bin/true"]);
    let outcome = run_within(
        ptrec.env("PATH", guest.path("bin")).env("TMPDIR", guest.path("")),
        Duration::from_secs(900),
    );
    outcome.exits_with(125).says("QEMU 99.1.0 does not work");
    assert!(!guest.path("out").exists());
}
