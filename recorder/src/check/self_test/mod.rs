//! `--self-test`: records built-in programs, checks the traces, and leaves an archive that others can replay.
//!
//! It runs the installed commands, so it tests all that lies between the CPU and a report.

mod agreement;
mod archive;
mod packets;
mod points;
mod workspace;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use clap::parser::ValueSource;
use ptrec_cli::printable;
use ptrec_raw::Header;
use serde::Serialize;

use self::archive::{Archive, Origin};
use self::points::Unit;
use self::workspace::Workspace;
use super::programs;
use crate::options::{EngineName, Options};
use crate::perf::access;

const DEFAULT_ARCHIVE: &str = "ptrec-self-test.zip";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Verdict {
    Passed,
    Failed,
    NotTried,
}

/// A verdict, with what was seen or what stood in the way.
struct Finding {
    verdict: Verdict,
    detail: String,
}

impl Finding {
    fn passed(detail: String) -> Self {
        Self { verdict: Verdict::Passed, detail }
    }

    fn not_tried(reason: impl Into<String>) -> Self {
        Self { verdict: Verdict::NotTried, detail: reason.into() }
    }

    fn failed(error: anyhow::Error) -> Self {
        Self { verdict: Verdict::Failed, detail: format!("{error:#}") }
    }

    /// Prints it at once, since the next may take a while. `width` is that of the column of names.
    fn print(&self, name: &str, width: usize) {
        let verdict = match self.verdict {
            Verdict::Passed => "ok",
            Verdict::Failed => "FAILED",
            Verdict::NotTried => "not tried",
        };
        let lines: Vec<_> = self.detail.lines().map(printable).collect();
        writeln!(io::stdout(), "{name:<width$}{verdict}: {}", lines.join(&format!("\n{:width$}", ""))).ok();
    }
}

pub fn self_test(options: &Options) -> Result<u8> {
    let engine = match options.engine {
        EngineName::Auto if access::unit().is_ok() => EngineName::Pt,
        EngineName::Auto => EngineName::Soft,
        named => named,
    };
    let failure = || format!("the {} engine failed", engine.as_str());
    let mut engine_arguments = vec![format!("--engine={}", engine.as_str()).into(), "--vm-trust-qemu".into()];
    engine_arguments.extend(options.vm.arguments()?);
    let (workspace, mut archive) = (Workspace::new()?, Archive::default());

    let header = test_programs(&workspace, &engine_arguments, options, &mut archive).with_context(failure)?;
    if archive.failures().is_empty() {
        writeln!(io::stdout(), "The {} engine agrees with step.", engine.as_str()).ok();
    }
    writeln!(io::stdout()).ok();
    let origin = Origin::of(engine);
    let cpus =
        if engine == EngineName::Vm { (0..options.vm.cpus().into()).collect() } else { points::our_cpus()? };
    let unit = Unit { workspace: &workspace, arguments: &engine_arguments, header: &header, origin, cpus };
    points::try_all(&unit, &mut archive);
    writeln!(io::stdout(), "\n{}", origin.caveat()).ok();

    let saved = save(&archive, &header, origin, options);
    let failures = archive.failures();
    if failures.is_empty() {
        return saved.map(|()| 0);
    }
    if let Err(error) = saved {
        crate::say(format_args!("{error:#}"));
    }
    let error = anyhow!("{}. The recordings are kept in {}", failures.join(", "), workspace.keep().display());
    Err(error.context(failure()))
}

/// Compares each program's trace with step's, and gives the header of a recording. Fails if a program cannot be recorded.
fn test_programs(
    workspace: &Workspace,
    engine_arguments: &[OsString],
    options: &Options,
    archive: &mut Archive,
) -> Result<Header> {
    let as_asked: Vec<OsString> = engine_arguments.iter().cloned().chain(options.pt.arguments()).collect();
    let user_only = [engine_arguments, &["--no-kernel".into()]].concat();
    let mut header = None;
    for (name, code) in programs::all() {
        let program = workspace.install(name, code)?;
        let mut run = program.record("tested", &as_asked)?;
        let expected = agreement::under_step(&program)?;
        let mut result = agreement::compare(&run, &expected);
        let header = header.insert(run.recording()?.header);
        // Packets of kernel code give away the kernel's addresses, so the archive needs a run without them.
        if header.hardware.as_ref().is_some_and(|hardware| hardware.kernel) {
            run = program.record("user", &user_only)?;
            let again = agreement::compare(&run, &expected).context("without kernel code");
            result = result.and_then(|agreement| again.map(|_| agreement));
        }
        let finding = result.map_or_else(Finding::failed, Finding::passed);
        finding.print(name, 10);
        archive.add_verdict(name, finding.verdict);
        archive.add_run(&run, finding.verdict, Some(&expected));
    }
    header.context("there are no programs")
}

fn save(archive: &Archive, header: &Header, origin: Origin, options: &Options) -> Result<()> {
    // The default of `-o` is meant for recordings, so only a value that the user typed names the archive.
    let is_named = crate::definition().get_matches().value_source("output") == Some(ValueSource::CommandLine);
    let path = match &options.output {
        _ if !is_named => PathBuf::from(DEFAULT_ARCHIVE),
        folder if folder.is_dir() => folder.join(DEFAULT_ARCHIVE),
        file => file.clone(),
    };
    match archive.write(&path, header, origin) {
        Ok(size) => announce(&path, size),
        Err(error) if is_named => return Err(error),
        // Whether the engine works does not depend on the folder that the user happens to be in.
        Err(error) => crate::say(format_args!("warning: {error:#}; -o FILE puts the archive elsewhere")),
    }
    Ok(())
}

fn announce(path: &Path, size: u64) {
    let (path, size) = (path.to_string_lossy(), ptrec_cli::file_size(size));
    let content = "the verdicts, the test programs, their user-code packets, and the CPU and kernel versions";
    writeln!(io::stdout(), "Wrote {} ({size}), which you can send. It has only {content}.", printable(&path))
        .ok();
}

/// Tests the engine that these arguments of ptrec select, and reports each program that passes.
pub fn compare_with_step(arguments: &[OsString], report: &mut dyn Write) -> Result<()> {
    let workspace = Workspace::new()?;
    for (name, code) in programs::all() {
        let program = workspace.install(name, code)?;
        let run = program.record("tested", arguments);
        match run.and_then(|run| agreement::compare(&run, &agreement::under_step(&program)?)) {
            Ok(agreement) => writeln!(report, "{name:<10}ok: {agreement}").ok(),
            Err(error) => {
                return Err(
                    error.context(format!("on the program {}", workspace.keep().join(name).display()))
                );
            }
        };
    }
    Ok(())
}
