//! One self-contained page. It holds the reports as JSON, and its script draws them.

mod pictures;

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use serde_json::json;

use super::interface::{CommonOptions, Reads, ReportKind, Reporter, Writes};
use super::{isa, opcode_mix, profile, summary, syscall_mix};
use crate::Selection;
use crate::analysis::profile::Profile;
use crate::output::{Report, ensure_not_the_trace, escape_controls, write_file};

/// Without `--top`, each table ends here.
const MOST_ROWS: usize = 500;

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// The page to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

impl Reporter for Options {
    fn kind(&self) -> ReportKind {
        ReportKind::new(Reads::Instructions, Writes::Page)
    }

    fn run(&self, selection: &Selection, common: &CommonOptions) -> Result<Report> {
        write(selection, self, common.top)
    }
}

fn write(selection: &Selection, options: &Options, top: Option<u64>) -> Result<Report> {
    ensure_not_the_trace(selection.trace(), &options.output)?;
    let rows = match top {
        None => MOST_ROWS,
        Some(0) => usize::MAX,
        Some(rows) => rows as usize,
    };
    let embed = |mut report: Report| {
        report.shorten(rows);
        let mut data = report.to_json();
        data["notes"] = json!([report.notes, report.remarks].concat());
        data
    };
    let by_category = opcode_mix::Options { by: opcode_mix::Grouping::Category };
    let (costs, tree) = Profile::with_tree(selection, profile::shows_edges(selection))?;
    let data = json!({
        "summary": embed(summary::report(selection)?),
        "opcodes": embed(opcode_mix::report(selection, &opcode_mix::Options::default())?),
        "categories": embed(opcode_mix::report(selection, &by_category)?),
        "isa": embed(isa::report(selection, &isa::Options::default())?),
        "syscalls": embed(syscall_mix::report(selection)?),
        "profile": embed(profile::report_of(selection, &costs)?),
        "flame": pictures::flame_graph(selection, &tree)?,
        "timeline": pictures::timeline(selection)?,
        "hottest": pictures::hottest_code(selection)?,
    });
    // Only a `<` could end the script element early, and in JSON it can stand only inside a string.
    let data = escape_controls(data.to_string()).replace('<', "\\u003c");
    let page = format!(
        include_str!("page.html"),
        style = include_str!("page.css"),
        script = include_str!("page.js"),
        data = data
    );
    write_file(&options.output, |out| Ok(out.write_all(page.as_bytes())?))?;
    Ok(Report::printed(Vec::new()))
}
