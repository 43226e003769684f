//! Records built-in programs with an engine and with `step`, and compares the traces.
//!
//! It runs the installed commands, so it tests all that lies between the CPU and a report.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use ptrec_cli::grouped;
use tempfile::TempDir;

use super::programs;
use crate::options::{EngineName, Options};
use crate::pt::access;

pub fn self_test(options: &Options) -> Result<u8> {
    let engine = match options.engine {
        EngineName::Auto if access::unit().is_ok() => EngineName::Pt,
        EngineName::Auto => EngineName::Soft,
        named => named,
    };
    let mut arguments = vec![format!("--engine={}", engine.as_str()).into(), "--vm-trust-qemu".into()];
    arguments.extend(options.vm.arguments()?.into_iter().chain(options.pt.arguments()));
    compare_with_step(&arguments, &mut io::stdout())
        .with_context(|| format!("the {} engine failed", engine.as_str()))?;
    writeln!(io::stdout(), "The {} engine agrees with step.", engine.as_str()).ok();
    Ok(0)
}

/// Tests the engine that these arguments of ptrec select, and reports each program that passes.
pub fn compare_with_step(arguments: &[OsString], report: &mut dyn Write) -> Result<()> {
    let folder = TempDir::with_prefix("ptrec-self-test-").context("cannot make a temporary folder")?;
    for (name, program) in programs::all() {
        let path = folder.path().join(name);
        File::options().write(true).create_new(true).mode(0o700).open(path)?.write_all(&program)?;
        match compare(folder.path(), name, arguments) {
            Ok(agreement) => writeln!(report, "{name:<10}ok: {agreement}").ok(),
            Err(error) => {
                return Err(error.context(format!("on the program {}", folder.keep().join(name).display())));
            }
        };
    }
    Ok(())
}

fn compare(folder: &Path, program: &str, arguments: &[OsString]) -> Result<String> {
    let tested = trace(folder, program, "tested", arguments)?;
    let expected = trace(folder, program, "expected", &["--engine=step".into()])?;
    let [(kernel, user), (_, reference)] =
        [&tested, &expected].map(|trace| trace.lines().partition::<Vec<_>, _>(|line| line.len() == 16));
    if let Some(at) = (0..user.len().max(reference.len())).find(|&at| user.get(at) != reference.get(at)) {
        let [found, wanted] = [&user, &reference].map(|list| *list.get(at).unwrap_or(&"the end"));
        bail!("user instruction {at} is at {found}, and under step at {wanted}");
    }
    ensure!(!user.is_empty(), "both traces are empty");
    let mut agreement = format!("{} user instructions match", grouped(user.len() as u64));
    if !kernel.is_empty() {
        agreement += &format!(", and {} kernel instructions decode", grouped(kernel.len() as u64));
    }
    Ok(agreement)
}

/// The program's addresses, one a line.
fn trace(folder: &Path, program: &str, label: &str, arguments: &[OsString]) -> Result<String> {
    let recording = format!("{program}.{label}");
    let run = |tool: &str, first: &[OsString], rest: &[&str]| {
        let ptrec = std::env::current_exe()?;
        let path = if tool == "ptrec" { ptrec } else { ptrec.with_file_name(tool) };
        let mut command = Command::new(&path);
        // The programs are in a folder that only we can enter.
        command.args(first).args(rest).current_dir(folder).env_remove("SUDO_UID");
        let output = command.stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot run {}", path.display()))?;
        ensure!(
            output.status.success(),
            "{tool} said:\n{}",
            String::from_utf8_lossy(&output.stderr).trim_end()
        );
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    };
    run("ptrec", arguments, &["-o", &recording, "--", &format!("./{program}")])?;
    run("raw2trace", &[], &[&recording])?;
    run("ptreport", &[], &["check", &recording])?;
    run("ptreport", &[], &["view", "--fields", "ip", &recording])
}
