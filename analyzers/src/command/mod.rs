//! The `ptreport` command line.

mod kinds;

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser};
use ptrec_cli::{grouped, is_closed_pipe, parse_count, printable, report_error, say};
use ptrec_trace::Trace;

use crate::output::{Format, Report};
use crate::reports::{
    branches, calls, check, coverage, crash, diff, events, gaps, grep, html, isa, latency, opcode_mix,
    outdated, profile, summary, syscall_mix, view,
};
use crate::walk::RecorderShare;
use crate::{Selection, Selectors, export};
use kinds::{Input, Kind, Output, WrongUsage};

const NAME: &str = "ptreport";
const WRONG_USAGE: u8 = 2;
const FAILED_GATE: u8 = 3;
/// Without `--top`, a table on a terminal ends here, so that its most important rows stay on the screen.
const ROWS_ON_A_TERMINAL: usize = 40;

/// Answers questions about a trace that raw2trace wrote.
#[derive(Parser)]
#[command(name = NAME, version, subcommand_value_name = "REPORT", subcommand_help_heading = "Reports")]
#[command(after_help = "Status: 1 is an error, 2 wrong usage, and 3 a failed gate.")]
#[allow(private_interfaces, reason = "other crates only parse it and run it")]
pub enum Command {
    /// What is in this trace
    Summary(Request<NoOptions>),
    /// Which instructions ran
    OpcodeMix(Request<opcode_mix::Options>),
    /// Which syscalls were made, and what they cost
    SyscallMix(Request<NoOptions>),
    /// The listing of every instruction
    View(Request<view::Options>),
    /// Whether the trace is consistent; status 1 if not
    Check(Request<NoOptions>),
    /// Which CPU features ran; a gate with --max or --deny
    Isa(Request<isa::Options>),
    /// Instructions and time per function; with --function, its callers and callees
    Profile(Request<NoOptions>),
    /// The indented call trace
    Calls(Request<calls::Options>),
    /// How long a function's calls took, and how the slowest differ from the median
    Latency(Request<latency::Options>),
    /// The crashed thread's signal, registers, stack and last instructions
    Crash(Request<crash::Options>),
    /// Taken and not taken, per branch
    Branches(Request<NoOptions>),
    /// Syscalls, signals and tracepoints, in order
    Events(Request<events::Options>),
    /// Where a sequence of instructions ran
    Grep(Request<grep::Options>),
    /// Which functions, lines and branches ran
    Coverage(Request<NoOptions>),
    /// What changed between two runs; a gate with --max-increase
    Diff(Request<diff::Options>),
    /// Write the trace in a format that other tools read
    Export(Request<export::Options>),
    /// One self-contained page with the pictures
    Html(Request<html::Options>),
}

#[derive(Args)]
struct NoOptions {}

#[derive(Args)]
struct Request<O: Args> {
    #[command(flatten)]
    options: O,
    /// A recording's folder, or a trace file
    #[arg(value_name = "DIR|FILE")]
    trace: PathBuf,
    /// The form of the output
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    format: Format,
    /// Only the first N rows of each table, or 0 for all [default: all, but 40 on a terminal]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    top: Option<u64>,
    #[command(flatten)]
    selectors: Selectors,
}

impl<O: Args> Request<O> {
    /// Makes a report and prints it. Returns whether it passed.
    fn run(&self, kind: Kind, make: impl FnOnce(&Selection, &O) -> Result<Report>) -> Result<bool> {
        kind.check(self.format, self.top, &self.selectors)?;
        let trace = Trace::open(&self.trace)?;
        let selection = Selection::new(&trace, &self.selectors)?;
        let mut report = make(&selection, &self.options)?;
        if kind.input == Input::Instructions {
            let recorder = report.recorder.map_or_else(|| selection.recorder_share(), Ok)?;
            self.add_recorder_share(&mut report, recorder);
        }
        add_losses(&mut report, &trace, kind);
        let on_a_terminal = self.format == Format::Text && io::stdout().is_terminal();
        let top = self.top.map(|top| top as usize).or(on_a_terminal.then_some(ROWS_ON_A_TERMINAL));
        if let Some(top @ 1..) = top {
            report.tables.iter_mut().for_each(|table| table.shorten(top));
        }
        // A gate's verdict stands even if nobody reads the table.
        let printed = if report.is_printed { Ok(()) } else { report.print(self.format) };
        for note in selection.notes().iter().chain(&report.notes).chain(&report.failures) {
            say(NAME, printable(note));
        }
        if report.failures.is_empty() { printed.map(|()| true) } else { Ok(false) }
    }

    fn add_recorder_share(&self, report: &mut Report, RecorderShare { instructions, share }: RecorderShare) {
        report.fields.insert("recorder_instructions".to_owned(), instructions.into());
        report.fields.insert("recorder_share".to_owned(), share.into());
        if instructions == 0 {
            return;
        }
        let line = format!(
            "{} of the instructions ({:.1}%) ran only for the recorder; --no-recorder leaves them out",
            grouped(instructions),
            100.0 * share
        );
        // Listings, files and CSV have no place for it.
        if report.is_printed || self.format == Format::Csv {
            report.notes.push(line);
        } else {
            report.heading.push(line);
        }
    }
}

/// Every report tells what the whole trace lacks, whatever is selected.
fn add_losses(report: &mut Report, trace: &Trace, kind: Kind) {
    // Damage in a part that the report did not read is no reason to withhold its answer. Gates read all.
    let unmarked = gaps::unmarked(trace).unwrap_or_default();
    report.fields.entry("gaps").or_insert(gaps::count(trace).into());
    report.fields.entry("unmarked_losses").or_insert(unmarked.len().into());
    report.notes.extend(gaps::warning(trace));
    report.notes.extend(gaps::unmarked_warning(&unmarked));
    // A gate fails for it.
    if !kind.is_gate {
        report.notes.extend(outdated::explain_if_cheap(trace).map(|why| format!("warning: {why}")));
    }
}

/// Runs `ptreport`.
pub fn main() -> ExitCode {
    let command = Command::parse();
    ptrec_cli::fail_at_file_size_limit();
    // Users of rayon know this variable, and it is the only way to limit the reports' threads.
    let threads = std::env::var("RAYON_NUM_THREADS").ok().and_then(|count| count.parse().ok());
    ptrec_cli::start_thread_pool(threads.filter(|&count| count > 0));
    match run(&command) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) if matches!(command, Command::Check(_)) => ExitCode::FAILURE,
        Ok(false) => ExitCode::from(FAILED_GATE),
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            report_error(NAME, &error);
            if error.is::<WrongUsage>() { ExitCode::from(WRONG_USAGE) } else { ExitCode::FAILURE }
        }
    }
}

/// Prints a report. Returns whether it passed.
pub fn run(command: &Command) -> Result<bool> {
    const COUNTS: Kind = Kind::new(Output::Tables, Input::Instructions);
    const LISTING: Kind = Kind::new(Output::Listing, Input::Instructions);
    match command {
        Command::Summary(it) => it.run(COUNTS, |selection, _| summary::report(selection)),
        Command::OpcodeMix(it) => it.run(COUNTS, opcode_mix::report),
        Command::SyscallMix(it) => {
            it.run(Kind::new(Output::Tables, Input::Events), |selection, _| syscall_mix::report(selection))
        }
        Command::View(it) => it.run(LISTING, |selection, options| view::print(selection, options, it.format)),
        Command::Check(it) => {
            it.run(Kind::new(Output::Tables, Input::WholeThreads), |selection, _| check::report(selection))
        }
        Command::Isa(it) => it.run(Kind { is_gate: it.options.is_gate(), ..COUNTS }, isa::report),
        Command::Profile(it) => it.run(COUNTS, |selection, _| {
            let mut report = profile::report(selection)?;
            if it.format == Format::Json {
                diff::remember(&mut report, selection.trace(), &it.selectors)?;
            }
            Ok(report)
        }),
        Command::Calls(it) => {
            it.run(LISTING, |selection, options| calls::print(selection, options, it.format))
        }
        Command::Latency(it) => it.run(COUNTS, latency::report),
        Command::Crash(it) => it.run(Kind::new(Output::Tables, Input::Death), |selection, options| {
            crash::report(selection, options, it.top.is_none())
        }),
        Command::Branches(it) => it.run(COUNTS, |selection, _| branches::report(selection)),
        Command::Events(it) => it.run(Kind::new(Output::Listing, Input::Events), |selection, options| {
            events::print(selection, options, it.format)
        }),
        Command::Grep(it) => it.run(COUNTS, grep::report),
        Command::Coverage(it) => it.run(COUNTS, |selection, _| coverage::report(selection)),
        Command::Diff(it) => it
            .run(Kind { is_gate: it.options.is_gate(), ..COUNTS }, |selection, options| {
                diff::report(selection, options, &it.selectors, it.format)
            }),
        Command::Export(it) => it.run(Kind::new(Output::Export, Input::Instructions), export::write),
        Command::Html(it) => it.run(Kind::new(Output::Page, Input::Instructions), |selection, options| {
            html::write(selection, options, it.top.map(|rows| rows as usize))
        }),
    }
}
