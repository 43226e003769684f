//! Where a sequence of instructions ran.
//!
//! `steps` finds the instructions that can stand for each step of the `pattern`, and `plan` the chunks that can hold a
//! match. `search` takes a thread through those. `effect` works out what a run does to the search, `memo` repeats that
//! at each further pass, and `sites` counts the matches.

mod effect;
mod memo;
mod pattern;
mod plan;
mod search;
mod sites;
mod steps;

use anyhow::Result;
use clap::Args;
use ptrec_cli::parse_count;
use serde_json::json;

use super::interface::{CommonOptions, Reporter};
use super::{machine_column, view};
use crate::Selection;
use crate::facts::{gap_count, machine_name};
use crate::output::{Column, Report, Table, counted};
use pattern::Sequence;
use search::search;
use sites::MatchSite;

/// `--context` lists the first match at no more places than this.
const MOST_LISTINGS: usize = 20;

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// Steps separated by `;`: a mnemonic (* is a wildcard, a|b either), or `...` for any instructions.
    /// For example 'rdtsc*; ...; clflush*; ...; rdtsc*'
    pattern: String,
    /// The most instructions that each `...` stands for
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = parse_count)]
    within: u64,
    /// List the first match at each place, with this many instructions before and after
    #[arg(long, value_name = "N", value_parser = parse_count)]
    context: Option<u64>,
}

impl Reporter for Options {
    fn run(&self, selection: &Selection, _: &CommonOptions) -> Result<Report> {
        report(selection, self)
    }
}

fn report(selection: &Selection, options: &Options) -> Result<Report> {
    let trace = selection.trace();
    let counts = selection.counts()?;
    let sites = search(selection, &counts, Sequence::parse(&options.pattern, options.within)?)?;
    let matches: u64 = sites.iter().map(|site| site.count).sum();
    let is_unknown = |id| trace.encoding(trace.instruction(id).encoding).unknown;
    let unknown: u64 = counts.executed().filter(|(id, _)| is_unknown(*id)).map(|(_, count)| count).sum();

    let mut report =
        Report::new(json!({"matches": matches, "searched": counts.total(), "unknown_instructions": unknown}));
    let found = match matches {
        0 => "No match".to_owned(),
        _ => format!("{} at {}", counted(matches, "match"), counted(sites.len() as u64, "place")),
    };
    report.heading.push(format!("{found} in {}", counted(counts.total(), "instruction")));
    if matches == 0 {
        // That nothing was found proves something only if nothing was hidden.
        let gaps = counted(gap_count(trace), "gap");
        report.heading.push(format!("Not decoded: {gaps}, {}", counted(unknown, "unknown instruction")));
    }

    let mut listings = Vec::new();
    if let Some(margin) = options.context {
        let widen = |site: &MatchSite| {
            (site.thread, site.numbers.start.saturating_sub(margin)..site.numbers.end.saturating_add(margin))
        };
        listings =
            view::excerpts(selection, &sites.iter().take(MOST_LISTINGS).map(widen).collect::<Vec<_>>())?;
    }
    let mut rows = Vec::new();
    for (index, site) in sites.iter().enumerate() {
        // A search without a match needs no names.
        let functions = selection.functions()?;
        let function = functions.containing(site.instruction);
        let instruction = trace.instruction(site.instruction);
        let symbol = functions.symbol(instruction);
        let tid = trace.threads()[site.thread.index()].tid.0;
        let listing = listings.get(index);
        if let Some(listing) = listing {
            let title = format!(
                "First match at {symbol}: instructions {} to {} of thread {tid}",
                site.numbers.start,
                site.numbers.end - 1
            );
            report.footing.extend([String::new(), title].into_iter().chain(listing.iter().cloned()));
        }
        rows.push(json!([
            machine_name(trace, site.machine),
            site.pid.0,
            site.comm,
            function.name,
            symbol,
            function.module,
            instruction.address.to_string(),
            site.count,
            tid,
            site.numbers.start,
            listing
        ]));
    }
    let columns = [
        machine_column(trace),
        Column::id("pid"),
        Column::text("comm"),
        Column::name("function").data_only(),
        Column::name("symbol"),
        Column::name("module"),
        Column::text("address"),
        Column::share("count", matches),
        Column::id("first_tid").data_only(),
        Column::id("first_n").titled("first at"),
        Column::text("listing").data_only(),
    ];
    Ok(report.with(Table::new(columns, rows)))
}
