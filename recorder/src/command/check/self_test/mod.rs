//! `--self-test`: records built-in programs, checks the traces, and leaves an archive that others can replay.
//!
//! It runs the installed commands, so it tests all that lies between the CPU and a report. It has two parts. First, short
//! programs must give the same addresses as under the `step` engine (`agreement`). Then, if the engine has a PT unit,
//! longer ones try what a real unit does and the emulator only imitates (`points`).

mod agreement;
mod archive;
mod finding;
mod packets;
mod points;
mod programs;
mod workspace;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use ptrec_cli::printable;
use ptrec_raw::Header;

use self::archive::{Archive, Producer};
use self::finding::Finding;
use self::points::Unit;
use self::workspace::{Workspace, has_kernel_code};
use crate::command::flags::{EngineName, Flags};
use crate::command::resolve::guest_settings;
use crate::messages::say;
use crate::perf::access;

const DEFAULT_ARCHIVE: &str = "ptrec-self-test.zip";

/// The width of the column of the programs' names.
const NAME_WIDTH: usize = 10;

/// Tests the engine that the flags choose, prints the results, and writes the archive. Fails if any test does.
pub fn self_test(flags: &Flags) -> Result<u8> {
    let engine = match flags.engine {
        EngineName::Auto if access::unit().is_ok() => EngineName::Pt,
        EngineName::Auto => EngineName::Soft,
        named => named,
    };
    let failure = || format!("the {engine} engine failed");
    let mut engine_arguments = vec![format!("--engine={engine}").into(), "--vm-trust-qemu".into()];
    engine_arguments.extend(flags.vm.arguments()?);
    let workspace = Workspace::new()?;
    let mut archive = Archive::default();

    let header = test_programs(&workspace, &engine_arguments, flags, &mut archive).with_context(failure)?;
    if archive.failures().is_empty() {
        writeln!(io::stdout(), "The {engine} engine agrees with step.").ok();
    }
    writeln!(io::stdout()).ok();
    let producer = Producer::of(engine);
    let cpus = if engine == EngineName::Vm {
        (0..guest_settings(&flags.vm).cpus.into()).collect()
    } else {
        points::our_cpus()?
    };
    let unit = Unit { workspace: &workspace, arguments: &engine_arguments, header: &header, producer, cpus };
    points::try_all(&unit, &mut archive);
    writeln!(io::stdout(), "\n{}", producer.caveat()).ok();

    let saved = save(&archive, &header, producer, flags);
    let failures = archive.failures();
    if failures.is_empty() {
        return saved.map(|()| 0);
    }
    if let Err(error) = saved {
        say(format_args!("{error:#}"));
    }
    let error = anyhow!("{}. The recordings are kept in {}", failures.join(", "), workspace.keep().display());
    Err(error.context(failure()))
}

/// Compares each program's trace with step's, and gives the header of a recording. Fails if a program cannot be recorded.
fn test_programs(
    workspace: &Workspace,
    engine_arguments: &[OsString],
    flags: &Flags,
    archive: &mut Archive,
) -> Result<Header> {
    let as_asked: Vec<OsString> =
        engine_arguments.iter().cloned().chain(flags.pt.self_test_arguments()).collect();
    let user_only = [engine_arguments, &["--no-kernel".into()]].concat();
    let mut header = None;
    for (name, code) in programs::all() {
        let program = workspace.install(name, code)?;
        let mut run = program.record("tested", &as_asked)?;
        let expected = agreement::under_step(&program)?;
        let mut result = agreement::compare(&run, &expected);
        let header = header.insert(run.recording()?.header);
        // Packets of kernel code give away the kernel's addresses, so the archive needs a run without them.
        if has_kernel_code(header) {
            run = program.record("user", &user_only)?;
            let again = agreement::compare(&run, &expected).context("without kernel code");
            result = result.and_then(|agreement| again.map(|_| agreement));
        }
        let finding = result.map_or_else(Finding::failed, Finding::passed);
        finding.print(name, NAME_WIDTH);
        archive.add_verdict(name, finding.verdict);
        archive.add_run(&run, finding.verdict, Some(&expected));
    }
    header.context("there are no programs")
}

fn save(archive: &Archive, header: &Header, producer: Producer, flags: &Flags) -> Result<()> {
    // The default of `-o` is meant for recordings, so only a value that the user typed names the archive.
    let is_named = flags.is_output_given;
    let path = match &flags.output {
        _ if !is_named => PathBuf::from(DEFAULT_ARCHIVE),
        folder if folder.is_dir() => folder.join(DEFAULT_ARCHIVE),
        file => file.clone(),
    };
    match archive.write(&path, header, producer) {
        Ok(size) => announce(&path, size),
        Err(error) if is_named => return Err(error),
        // Whether the engine works does not depend on the folder that the user happens to be in.
        Err(error) => say(format_args!("warning: {error:#}; -o FILE puts the archive elsewhere")),
    }
    Ok(())
}

fn announce(path: &Path, size: u64) {
    let path = path.to_string_lossy();
    let size = ptrec_cli::file_size(size);
    let content = "the verdicts, the test programs, their user-code packets, and the CPU and kernel versions";
    writeln!(io::stdout(), "Wrote {} ({size}), which you can send. It has only {content}.", printable(&path))
        .ok();
}

/// Tests the engine that these arguments of ptrec select. It prints nothing, and stops at the first failure.
pub fn compare_with_step(arguments: &[OsString]) -> Result<()> {
    let workspace = Workspace::new()?;
    for (name, code) in programs::all() {
        let program = workspace.install(name, code)?;
        let run = program.record("tested", arguments);
        if let Err(error) = run.and_then(|run| agreement::compare(&run, &agreement::under_step(&program)?)) {
            return Err(error.context(format!("on the program {}", workspace.keep().join(name).display())));
        }
    }
    Ok(())
}
