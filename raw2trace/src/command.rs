//! The command line.

use std::ffi::OsString;
use std::io::{self, BufWriter};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{ArgGroup, Parser, ValueEnum};
use ptrec_cli::{counted, file_size, say, shell_word};
use ptrec_raw::{CpuModel, Pid};

use crate::assemble::{Totals, missing_files};
use crate::convert::{Settings, convert};
use crate::decode::DecoderKind;
use crate::output::Output;
use crate::source::bare::{self, CodeFile};
use crate::source::guest::{self, Supplied};
use crate::source::{Source, perf, recording};
use crate::{COMMAND, extract, packets, warn};

/// The options that only matter to decoding, which `--extract` and `--packets` do not do.
const DECODING: [&str; 8] =
    ["output", "ignore_decode_failures", "jobs", "decoder", "verify", "guest", "guest_code", "cpu_model"];
/// The options that supply code, which `--packets` does not read.
const CODE: [&str; 3] = ["symfs", "raw", "elf"];

/// Converts a recording into a trace that ptreport reads.
#[derive(Debug, Parser)]
#[command(name = COMMAND, version, group = ArgGroup::new("input").required(true))]
pub struct Options {
    /// The folder that ptrec wrote; or perf's file or --kcore folder, or - for perf's output on standard input
    #[arg(value_name = "DIR|perf.data", group = "input")]
    recording: Option<PathBuf>,
    /// Where to write the trace [default: DIR/trace.itr]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Mark what cannot be decoded as a gap, or as <unknown>, and go on
    #[arg(long)]
    ignore_decode_failures: bool,
    /// The most threads to use [default: all cores]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    jobs: Option<u16>,
    /// Which decoder finds the path
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    decoder: DecoderKind,
    /// Run both decoders, and fail if they differ
    #[arg(long)]
    verify: bool,

    /// For perf.data: look for the binaries under this folder too
    #[arg(long, value_name = "DIR", conflicts_with = "pt", help_heading = "Code from elsewhere")]
    symfs: Option<PathBuf>,
    /// A guest's code: a recording made in it, a folder with its kcore and kallsyms, or a memory dump (may repeat)
    #[arg(long, value_name = "[NAME=]PATH", help_heading = "Code from elsewhere")]
    guest: Vec<OsString>,
    /// Take a guest's code from the VMM's own memory, as KVM's self-tests have it
    #[arg(long, help_heading = "Code from elsewhere")]
    guest_code: bool,

    /// Convert this file of bare Intel PT packets instead of a recording
    #[arg(long, value_name = "FILE", group = "input", help_heading = "Bare packets")]
    pt: Option<PathBuf>,
    /// Code: a file, or its bytes from offset FROM up to TO, at a hex address
    #[arg(long, value_name = "FILE[:FROM-TO]:ADDRESS", value_parser = OsStringValueParser::new().try_map(CodeFile::parse_raw), conflicts_with = "recording", help_heading = "Bare packets")]
    raw: Vec<CodeFile>,
    /// Code: an ELF file, with its lowest segment at BASE
    #[arg(long, value_name = "FILE[:BASE]", value_parser = OsStringValueParser::new().try_map(CodeFile::parse_elf), conflicts_with = "recording", help_heading = "Bare packets")]
    elf: Vec<CodeFile>,
    /// The CPU that wrote the packets, for its errata
    #[arg(long, visible_alias = "cpu", value_name = "FAMILY/MODEL/STEPPING", value_parser = bare::parse_cpu, conflicts_with = "recording", help_heading = "Bare packets")]
    cpu_model: Option<CpuModel>,

    /// Write TO/<tid>.pt and TO/<address>.img for other PT decoders
    #[arg(long, value_name = "TO", conflicts_with = "packets", conflicts_with_all = DECODING, help_heading = "Instead of converting")]
    extract: Option<PathBuf>,
    /// Extract only this process
    // clap waives a requirement that conflicts with a given option, so those conflicts are repeated.
    #[arg(long, requires = "extract", conflicts_with = "packets", conflicts_with_all = DECODING, help_heading = "Instead of converting")]
    pid: Option<i32>,
    /// List the packets
    #[arg(long, conflicts_with_all = DECODING, conflicts_with_all = CODE, help_heading = "Instead of converting")]
    packets: bool,
    /// With json, --packets counts the packets of each kind
    #[arg(
        long,
        value_enum,
        requires = "packets",
        conflicts_with = "extract",
        conflicts_with_all = DECODING,
        conflicts_with_all = CODE,
        ignore_case = true,
        help_heading = "Instead of converting"
    )]
    format: Option<Format>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Format {
    Text,
    Json,
}

/// Runs raw2trace with this process's arguments.
pub fn main() -> ExitCode {
    ptrec_cli::fail_at_file_size_limit();
    match run(&Options::parse()) {
        Err(error) if !ptrec_cli::is_closed_pipe(&error) => {
            ptrec_cli::report_error(COMMAND, &error);
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// Does what the options say.
pub fn run(options: &Options) -> Result<()> {
    ensure!(
        cfg!(feature = "libipt") || (options.decoder == DecoderKind::Fast && !options.verify),
        "this raw2trace was built without libipt; build it with its default features"
    );
    let is_perfs = options.recording.as_deref().is_some_and(perf::is_meant);
    ensure!(
        is_perfs || options.symfs.is_none(),
        "--symfs is only for perf.data; a recording of ptrec's holds its code"
    );
    let mut source = match (&options.pt, &options.recording) {
        (None, Some(path)) if is_perfs => perf::open(path, options.symfs.clone())?,
        (Some(file), _) => {
            bare::open(file, &[options.elf.clone(), options.raw.clone()].concat(), options.cpu_model)?
        }
        (None, folder) => recording::open(folder.as_deref().unwrap_or(Path::new("out")))?,
    };
    if let Some(folder) = &options.extract {
        return extract::extract(&source, folder, options.pid.map(Pid));
    }
    if options.packets {
        let output = BufWriter::new(io::stdout().lock());
        return if options.format == Some(Format::Json) {
            packets::count(&source, output)
        } else {
            packets::list(&source, output)
        };
    }
    if is_perfs {
        perf::ensure_control_flow(&source)?;
    }
    let (output, shown) = match (&options.output, &options.recording) {
        (Some(file), _) => (Output::named(file)?, file),
        (None, Some(folder)) if !is_perfs => (Output::in_recording(folder)?, folder),
        (None, _) => bail!("give -o FILE to say where the trace goes"),
    };
    ensure!(
        source.hardware.is_some() || (options.guest.is_empty() && !options.guest_code),
        "--guest and --guest-code are only for packets from Intel PT; the {} engine never records a guest",
        source.info.engine
    );
    let guests: Vec<Supplied> = options.guest.iter().map(|text| Supplied::parse(text)).collect();
    guest::add(&mut source, &guests, options.guest_code)?;
    let (totals, size) = write_trace(&source, options, output)?;
    report(&source, &totals, size, shown);
    Ok(())
}

fn write_trace(source: &Source, options: &Options, output: Output) -> Result<(Totals, u64)> {
    let cores = || std::thread::available_parallelism().map_or(1, NonZero::get);
    let settings = Settings {
        jobs: options.jobs.map_or_else(cores, usize::from).min(ptrec_cli::affordable_workers()),
        decoder: options.decoder,
        verify: options.verify,
        ignore_failures: options.ignore_decode_failures,
    };
    let totals = convert(source, settings, BufWriter::new(output.file()))?;
    if let Some(packets) = options.pt.as_ref().filter(|_| totals.instructions == 0 && totals.gaps.is_empty())
    {
        bail!(
            "{} holds no Intel PT packets that describe instructions; --packets lists what it has",
            packets.display()
        );
    }
    Ok((totals, output.finish()?))
}

fn report(source: &Source, totals: &Totals, size: u64, trace: &Path) {
    for (cause, count) in &totals.gaps {
        warn(format_args!("{}: {cause}", counted(*count, "gap")));
    }
    totals.lacks_code.then(|| missing_files(source)).flatten().into_iter().for_each(warn);
    totals.describe_guests().for_each(|text| say(COMMAND, format_args!("a guest ran: {text}")));
    if totals.has_unknown_instructions {
        warn("some instructions have no name that we know, and show as <unknown>");
    }
    say(
        COMMAND,
        format_args!(
            "{} in {}, {}, {}. Next: ptreport summary {}",
            counted(totals.instructions, "instruction"),
            counted(totals.threads as u64, "thread"),
            counted(totals.gaps.values().sum(), "gap"),
            file_size(size),
            shell_word(&trace.to_string_lossy()),
        ),
    );
}
