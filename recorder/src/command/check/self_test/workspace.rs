//! The temporary folder in which the self-test runs ptrec's commands.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use ptrec_raw::{Header, Recording};
use ptrec_trace::Trace;
use tempfile::TempDir;

pub struct Workspace(TempDir);

/// A built-in program, as a file in the workspace.
pub struct Program<'w> {
    workspace: &'w Workspace,
    pub name: &'static str,
    pub file: Vec<u8>,
}

/// A recording of a program.
pub struct Run<'p> {
    pub program: &'p Program<'p>,
    folder: String,
}

impl Workspace {
    pub fn new() -> Result<Self> {
        TempDir::with_prefix("ptrec-self-test-").map(Self).context("cannot make a temporary folder")
    }

    /// Leaves the folder in place, and gives its path.
    pub fn keep(self) -> PathBuf {
        self.0.keep()
    }

    pub fn install(&self, name: &'static str, file: Vec<u8>) -> Result<Program<'_>> {
        let path = self.0.path().join(name);
        let created = File::options().write(true).create_new(true).mode(0o700).open(&path);
        created
            .and_then(|mut created| created.write_all(&file))
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Program { workspace: self, name, file })
    }

    /// Runs one of ptrec's commands, which must succeed, and gives its output.
    fn run(&self, tool: &str, arguments: &[impl AsRef<OsStr>]) -> Result<String> {
        let ptrec = std::env::current_exe()?;
        let path = if tool == "ptrec" { ptrec } else { ptrec.with_file_name(tool) };
        let mut command = Command::new(&path);
        // The programs are in a folder that only we can enter, so under sudo they must run as root too.
        command.args(arguments).current_dir(self.0.path()).env_remove("SUDO_UID");
        let output = command.stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot run {}", path.display()))?;
        ensure!(
            output.status.success(),
            "{tool} said:\n{}",
            String::from_utf8_lossy(&output.stderr).trim_end()
        );
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

impl Program<'_> {
    /// Records it with these arguments of ptrec. `label` tells its recordings apart.
    pub fn record(&self, label: &str, arguments: &[OsString]) -> Result<Run<'_>> {
        let folder = format!("{}.{label}", self.name);
        let rest = ["-o", &folder, "--", &format!("./{}", self.name)].map(OsString::from);
        self.workspace.run("ptrec", &[arguments, &rest].concat())?;
        Ok(Run { program: self, folder })
    }
}

impl Run<'_> {
    fn path(&self) -> PathBuf {
        self.program.workspace.0.path().join(&self.folder)
    }

    pub fn recording(&self) -> Result<Recording> {
        Ok(Recording::open(&self.path())?)
    }

    pub fn raw2trace(&self, options: &[&str]) -> Result<String> {
        self.program.workspace.run("raw2trace", &[options, &[&self.folder]].concat())
    }

    pub fn ptreport(&self, report: &[&str]) -> Result<String> {
        self.program.workspace.run("ptreport", &[report, &[&self.folder]].concat())
    }

    /// Converts it. There must be no decode failure, and the trace must be consistent.
    pub fn convert(&self, options: &[&str]) -> Result<Trace> {
        self.raw2trace(options)?;
        self.ptreport(&["check"])?;
        self.trace()
    }

    /// The trace that [`Self::convert`] has made.
    pub fn trace(&self) -> Result<Trace> {
        Ok(Trace::open(self.path())?)
    }
}

pub fn has_kernel_code(header: &Header) -> bool {
    header.hardware.as_ref().is_some_and(|hardware| hardware.kernel)
}

/// One of the things that a header tells people about the recording.
pub fn fact<'h>(header: &'h Header, name: &str) -> Option<&'h str> {
    header.facts.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
}
