//! The flags, as clap parses them.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{ArgGroup, Parser, ValueEnum};
use ptrec_raw::CpuModel;

use crate::decode::DecoderKind;
use crate::messages::COMMAND;
use crate::source::bare::{self, CodeFile};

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
    pub(super) recording: Option<PathBuf>,
    /// Where to write the trace [default: DIR/trace.itr]
    #[arg(short, long, value_name = "FILE")]
    pub(super) output: Option<PathBuf>,
    /// Mark what cannot be decoded as a gap, or as <unknown>, and go on
    #[arg(long)]
    pub(super) ignore_decode_failures: bool,
    /// The most threads to use [default: all cores]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub(super) jobs: Option<u16>,
    /// Which decoder finds the path
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub(super) decoder: DecoderKind,
    /// Run both decoders, and fail if they differ
    #[arg(long)]
    pub(super) verify: bool,

    /// For perf.data: look for the binaries under this folder too
    #[arg(long, value_name = "DIR", conflicts_with = "pt", help_heading = "Code from elsewhere")]
    pub(super) symfs: Option<PathBuf>,
    /// A guest's code: a recording made in it, a folder with its kcore and kallsyms, or a memory dump (may repeat)
    #[arg(long, value_name = "[NAME=]PATH", help_heading = "Code from elsewhere")]
    pub(super) guest: Vec<OsString>,
    /// Take a guest's code from the VMM's own memory, as KVM's self-tests have it
    #[arg(long, help_heading = "Code from elsewhere")]
    pub(super) guest_code: bool,

    /// Convert this file of bare Intel PT packets instead of a recording
    #[arg(long, value_name = "FILE", group = "input", help_heading = "Bare packets")]
    pub(super) pt: Option<PathBuf>,
    /// Code: a file, or its bytes from offset FROM up to TO, at a hex address
    #[arg(long, value_name = "FILE[:FROM-TO]:ADDRESS", value_parser = OsStringValueParser::new().try_map(CodeFile::parse_raw), conflicts_with = "recording", help_heading = "Bare packets")]
    pub(super) raw: Vec<CodeFile>,
    /// Code: an ELF file, with its lowest segment at BASE
    #[arg(long, value_name = "FILE[:BASE]", value_parser = OsStringValueParser::new().try_map(CodeFile::parse_elf), conflicts_with = "recording", help_heading = "Bare packets")]
    pub(super) elf: Vec<CodeFile>,
    /// The CPU that wrote the packets, for its errata
    #[arg(long, visible_alias = "cpu", value_name = "FAMILY/MODEL/STEPPING", value_parser = bare::parse_cpu, conflicts_with = "recording", help_heading = "Bare packets")]
    pub(super) cpu_model: Option<CpuModel>,

    /// Write TO/<tid>.pt and TO/<address>.img for other PT decoders
    #[arg(long, value_name = "TO", conflicts_with = "packets", conflicts_with_all = DECODING, help_heading = "Instead of converting")]
    pub(super) extract: Option<PathBuf>,
    /// Extract only this process
    // clap waives a requirement that conflicts with a given option, so those conflicts are repeated.
    #[arg(long, requires = "extract", conflicts_with = "packets", conflicts_with_all = DECODING, help_heading = "Instead of converting")]
    pub(super) pid: Option<i32>,
    /// List the packets
    #[arg(long, conflicts_with_all = DECODING, conflicts_with_all = CODE, help_heading = "Instead of converting")]
    pub(super) packets: bool,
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
    pub(super) format: Option<Format>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Format {
    Text,
    Json,
}
