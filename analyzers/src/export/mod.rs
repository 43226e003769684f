//! Writes what other tools read.

mod archive;
mod callgrind;
mod champsim;
mod drmemtrace;
mod folded;
mod lcov;
mod parquet;
mod perf;
mod perfetto;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};

use crate::Selection;
use crate::output::{Report, protect, write_file};
use crate::stack::Minimum;

const NO_DATA: &str =
    "a trace has no data addresses, so only studies of branches and instruction fetch are meaningful";

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// The format to write
    #[arg(long, value_enum, value_name = "FORMAT", ignore_case = true)]
    to: Target,
    /// The file to write, or - for standard output; for drmemtrace and parquet, a folder
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,
    /// perfetto: leave out calls of fewer instructions, or shorter, than this
    #[arg(long, value_name = "COUNT|TIME", value_parser = Minimum::parse)]
    min: Option<Minimum>,
    /// drmemtrace: add a made-up data record for each memory operand, for simulators that expect one
    #[arg(long)]
    placeholder_data: bool,
    /// drmemtrace: the version to write, for simulators built on an older DynamoRIO [default: 7]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(3..=7))]
    format_version: Option<u64>,
    /// parquet: the trace's name in the data set [default: a hash of the trace]
    #[arg(long, value_name = "ID", value_parser = parquet::parse_trace_id)]
    trace_id: Option<String>,
    /// parquet: add the table of runs, which holds every instruction in order and is large
    #[arg(long)]
    runs: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Target {
    /// For DynamoRIO's tools and the simulators built on them
    Drmemtrace,
    /// For ChampSim; compressed if the name ends in .gz
    Champsim,
    /// Every call on a timeline, for the Perfetto UI
    Perfetto,
    /// For KCachegrind and callgrind_annotate
    Callgrind,
    /// For flame graph tools
    Folded,
    /// For genhtml and other coverage viewers
    Lcov,
    /// For perf script; needs the recording
    Perf,
    /// Tables for SQL; many traces can go into one folder
    Parquet,
}

pub fn write(selection: &Selection, options: &Options) -> Result<Report> {
    let Options { to, output, min, placeholder_data, format_version, trace_id, runs } = options;
    ensure!(min.is_none() || *to == Target::Perfetto, "--min is only for --to perfetto");
    let has_drmemtrace_options = *placeholder_data || format_version.is_some();
    ensure!(
        !has_drmemtrace_options || *to == Target::Drmemtrace,
        "--placeholder-data and --format-version are only for --to drmemtrace"
    );
    let has_parquet_options = trace_id.is_some() || *runs;
    ensure!(
        !has_parquet_options || *to == Target::Parquet,
        "--trace-id and --runs are only for --to parquet"
    );
    protect(selection.trace(), output)?;
    let mut notes = Vec::new();
    match to {
        Target::Drmemtrace => {
            notes.extend(drmemtrace::write(selection, output, *format_version, *placeholder_data)?)
        }
        Target::Champsim => champsim::write(selection, output)?,
        Target::Perf => notes = perf::write(selection, output)?,
        Target::Parquet => notes.extend(parquet::write(selection, output, trace_id.as_deref(), *runs)?),
        Target::Perfetto => write_file(output, |out| perfetto::write(selection, *min, out))?,
        Target::Callgrind => write_file(output, |out| callgrind::write(selection, out))?,
        Target::Folded => write_file(output, |out| folded::write(selection, out))?,
        Target::Lcov => notes.extend(lcov::write(selection, output)?),
    }
    notes.extend(matches!(to, Target::Drmemtrace | Target::Champsim).then(|| NO_DATA.to_owned()));
    Ok(Report::printed(notes))
}
