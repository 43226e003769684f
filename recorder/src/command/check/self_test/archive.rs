//! The archive that a user can send. `docs/pt-engine.md` describes it, and `tests/self_test/` replays it.
//!
//! It is made only of the values below, and never of a recording's files or of messages: those name the user's paths,
//! and hold the kernel's code and addresses.

use std::arch::x86_64::__cpuid;
use std::io::{Cursor, Write};
use std::path::Path;

use anyhow::{Result, ensure};
use ptrec_raw::{Address, Header};
use serde::Serialize;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use super::finding::Verdict;
use super::packets;
use super::workspace::{Run, fact, has_kernel_code};
use crate::command::flags::EngineName;
use crate::messages::say;

const FORMAT_VERSION: u32 = 1;
const MANIFEST: &str = "self-test.json";
/// How much of a run's packets is kept: a sample if it passed, and enough to find the fault if it failed.
const BYTES_IF_PASSED: usize = 64 << 10;
const BYTES_IF_FAILED: usize = 2 << 20;

/// What wrote the packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Producer {
    Hardware,
    Emulator,
    Software,
}

impl Producer {
    pub fn of(engine: EngineName) -> Self {
        match engine {
            EngineName::Pt if !runs_under_qemus_emulation() => Self::Hardware,
            EngineName::Pt | EngineName::Vm => Self::Emulator,
            _ => Self::Software,
        }
    }

    /// What the verdicts are worth.
    pub fn caveat(self) -> &'static str {
        match self {
            Self::Hardware => "This ran on PT hardware.",
            Self::Emulator => "This ran on an emulated PT unit, so it confirms nothing about hardware.",
            Self::Software => {
                "This ran without a PT unit; `ptrec --check` says whether --engine pt can work here."
            }
        }
    }
}

/// Inside the vm engine's guest, only the CPU's own word tells the `pt` engine that its unit is not real.
#[allow(unused_unsafe, reason = "older compilers call CPUID unsafe")]
fn runs_under_qemus_emulation() -> bool {
    /// This leaf spells the hypervisor's name. QEMU gives that of its translator, TCG, when it emulates the CPU.
    const HYPERVISOR_LEAF: u32 = 0x4000_0000;
    // SAFETY: every x86-64 CPU has CPUID.
    let name = unsafe { __cpuid(HYPERVISOR_LEAF) };
    [name.ebx, name.ecx, name.edx].map(u32::to_le_bytes).as_flattened() == b"TCGTCGTCGTCG"
}

#[derive(Serialize)]
struct Manifest<'a> {
    format: u32,
    ptrec: &'static str,
    engine: &'a str,
    #[serde(rename = "origin")]
    producer: Producer,
    cpu: Option<&'a str>,
    /// As `raw2trace --cpu-model` takes it.
    cpu_model: Option<String>,
    kernel: Option<&'a str>,
    tests: &'a [Test],
    runs: &'a [KeptRun],
}

#[derive(Serialize)]
struct Test {
    name: &'static str,
    verdict: Verdict,
}

/// A run's files, by their names in the archive.
#[derive(Serialize)]
struct KeptRun {
    name: &'static str,
    /// The bits of `IA32_RTIT_CTL`, if a unit wrote the packets.
    config: Option<u64>,
    program: String,
    /// Stretches that each begin at a PSB. Something is missing between any two.
    packets: Vec<String>,
    /// Whether the packets are all that the run wrote.
    whole: bool,
    /// The addresses that the step engine saw.
    expected: Option<String>,
}

#[derive(Default)]
pub struct Archive {
    tests: Vec<Test>,
    runs: Vec<KeptRun>,
    files: Vec<(String, Vec<u8>)>,
}

impl Archive {
    pub fn add_verdict(&mut self, name: &'static str, verdict: Verdict) {
        self.tests.push(Test { name, verdict });
    }

    /// The names of the tests that failed.
    pub fn failures(&self) -> Vec<&'static str> {
        self.tests.iter().filter(|test| test.verdict == Verdict::Failed).map(|test| test.name).collect()
    }

    /// Adds a program and the packets of its run. A recording that cannot be read costs the archive only that run.
    pub fn add_run(&mut self, run: &Run, verdict: Verdict, expected: Option<&[Address]>) {
        if let Err(error) = self.try_add_run(run, verdict, expected) {
            say(format_args!(
                "warning: the archive will lack the packets of {}: {error:#}",
                run.program.name
            ));
        }
    }

    fn try_add_run(&mut self, run: &Run, verdict: Verdict, expected: Option<&[Address]>) -> Result<()> {
        let name = run.program.name;
        let recording = run.recording()?;
        ensure!(!has_kernel_code(&recording.header), "they describe kernel code");
        let parts = packets::between_losses(&recording)?;
        let limit = if verdict == Verdict::Failed { BYTES_IF_FAILED } else { BYTES_IF_PASSED };
        let mut kept = 0;
        let mut files = Vec::new();
        for part in &parts {
            for stretch in packets::without_kernel_addresses(&part[..part.len().min(limit - kept)]) {
                kept += stretch.len();
                files.push(self.add_file(format!("{name}/{}.pt", files.len()), stretch));
            }
        }
        let whole = matches!(parts.as_slice(), [only] if only.len() == kept) && files.len() == 1;
        let program = self.add_file(format!("{name}/program"), run.program.file.clone());
        let expected = expected.map(|addresses| {
            let lines: String = addresses.iter().map(|address| format!("{:x}\n", address.0)).collect();
            self.add_file(format!("{name}/expected.txt"), lines.into_bytes())
        });
        let config = recording.header.hardware.as_ref().map(|hardware| hardware.config);
        self.runs.push(KeptRun { name, config, program, packets: files, whole, expected });
        Ok(())
    }

    fn add_file(&mut self, name: String, content: Vec<u8>) -> String {
        self.files.push((name.clone(), content));
        name
    }

    /// Writes it, and gives its size. `header` is that of any of the recordings.
    pub fn write(&self, path: &Path, header: &Header, producer: Producer) -> Result<u64> {
        let manifest = Manifest {
            format: FORMAT_VERSION,
            ptrec: env!("CARGO_PKG_VERSION"),
            engine: &header.engine,
            producer,
            cpu: fact(header, "cpu"),
            cpu_model: header.cpu.map(|cpu| format!("{}/{}/{}", cpu.family, cpu.model, cpu.stepping)),
            kernel: fact(header, "kernel"),
            tests: &self.tests,
            runs: &self.runs,
        };
        let manifest = (MANIFEST.to_owned(), serde_json::to_vec_pretty(&manifest)?);
        let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
        for (name, content) in [&manifest].into_iter().chain(&self.files) {
            zip.start_file(
                name,
                SimpleFileOptions::default().compression_method(CompressionMethod::Deflated),
            )?;
            zip.write_all(content)?;
        }
        let bytes = zip.finish()?.into_inner();
        ptrec_cli::write_file(path, |file| Ok(file.write_all(&bytes)?))?;
        Ok(bytes.len() as u64)
    }
}
