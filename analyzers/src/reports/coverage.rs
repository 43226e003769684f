//! Which functions, lines and branches ran, and which never did.

use anyhow::Result;
use clap::Args;
use serde_json::json;

use super::interface::{CommonOptions, Reporter};
use crate::Selection;
use crate::analysis::coverage::{Coverage, FileCoverage, FunctionCoverage, NO_LINES};
use crate::output::{Column, Report, Table};

/// How many ranges of lines that never ran the text names for a file.
const MISSED_RANGES: usize = 12;

#[derive(Args)]
#[group(skip)]
pub struct Options {}

impl Reporter for Options {
    fn run(&self, selection: &Selection, _: &CommonOptions) -> Result<Report> {
        report(selection)
    }
}

fn report(selection: &Selection) -> Result<Report> {
    let coverage = Coverage::of(selection)?;
    let all_functions = function_table(&coverage, |_| true).keyed("functions");
    let never_run = function_table(&coverage, |function| !function.has_run).keyed("functions_never_run");
    let mut report = Report::default()
        .with(line_table(&coverage))
        .with(file_table(&coverage))
        .with(all_functions.largest_first("count").data_only())
        .with(never_run.titled("Functions that never ran"))
        .with(branch_table(&coverage))
        .with(module_table(&coverage));
    if coverage.files.is_empty() {
        report.notes.push(NO_LINES.to_owned());
    }
    Ok(report)
}

fn line_table(coverage: &Coverage) -> Table {
    let mut rows = Vec::new();
    for (path, file) in &coverage.files {
        rows.extend(file.lines.iter().map(|(line, count)| json!([path, line, count])));
    }
    let columns = [Column::text("file"), Column::id("line"), Column::count("count")];
    Table::new(columns, rows).largest_first("count").data_only()
}

fn file_table(coverage: &Coverage) -> Table {
    let rows = coverage.files.iter().map(|(path, file)| {
        let lines = file.lines.len() as u64;
        let ran = file.lines.values().filter(|count| **count > 0).count() as u64;
        let outcomes = 2 * file.branches.len() as u64;
        let seen: u64 =
            file.branches.iter().map(|it| u64::from(it.taken > 0) + u64::from(it.not_taken > 0)).sum();
        json!([
            path,
            lines,
            ran,
            percent(ran, lines),
            outcomes,
            seen,
            percent(seen, outcomes),
            missed_lines(file)
        ])
    });
    let columns = [
        Column::text("file"),
        Column::count("lines"),
        Column::count("lines_run").titled("ran"),
        Column::count("lines_percent").titled("%").text_only(),
        Column::count("branch_outcomes"),
        Column::count("branch_outcomes_seen").titled("seen"),
        Column::count("branches_percent").titled("%").text_only(),
        Column::name("lines_never_run"),
    ];
    Table::new(columns, rows).keyed("files").titled("Source files").largest_first("lines")
}

fn function_table(coverage: &Coverage, is_listed: fn(&FunctionCoverage) -> bool) -> Table {
    let mut rows = Vec::new();
    for (path, file) in &coverage.files {
        let listed = file.functions.iter().filter(|function| is_listed(function));
        rows.extend(listed.map(|it| json!([it.name, it.module, path, it.line, it.entries, it.has_run])));
    }
    let columns = [
        Column::name("function"),
        Column::text("module").data_only(),
        Column::text("file"),
        Column::id("line"),
        Column::count("count").data_only(),
        Column::text("ran").data_only(),
    ];
    Table::new(columns, rows)
}

fn branch_table(coverage: &Coverage) -> Table {
    let mut rows = Vec::new();
    for (path, file) in &coverage.files {
        for branch in &file.branches {
            rows.push(json!([
                path,
                branch.line,
                format!("{:#x}", branch.address.0),
                branch.taken,
                branch.not_taken
            ]));
        }
    }
    let columns = [
        Column::text("file"),
        Column::id("line"),
        Column::text("address"),
        Column::count("taken"),
        Column::count("not_taken"),
    ];
    Table::new(columns, rows).keyed("branches").data_only()
}

fn module_table(coverage: &Coverage) -> Table {
    let rows = (coverage.modules.iter())
        .map(|it| json!([it.name, it.functions, it.functions_run, percent(it.functions_run, it.functions)]));
    let columns = [
        Column::text("module"),
        Column::count("functions"),
        Column::count("functions_run").titled("ran"),
        Column::count("percent").titled("%").text_only(),
    ];
    Table::new(columns, rows).keyed("modules").titled("Modules").largest_first("functions_run")
}

/// Such as `3-7, 12`. Lines without code do not end a range.
fn missed_lines(file: &FileCoverage) -> String {
    let lines: Vec<(u32, bool)> = file.lines.iter().map(|(line, count)| (*line, *count > 0)).collect();
    let mut ranges = Vec::new();
    for alike in lines.chunk_by(|(_, a), (_, b)| a == b) {
        match alike {
            [(_, true), ..] | [] => {}
            _ if ranges.len() == MISSED_RANGES => {
                ranges.push("...".to_owned());
                break;
            }
            [(only, _)] => ranges.push(only.to_string()),
            [(first, _), .., (last, _)] => ranges.push(format!("{first}-{last}")),
        }
    }
    ranges.join(", ")
}

fn percent(part: u64, whole: u64) -> Option<String> {
    (whole > 0).then(|| format!("{:.1}", 100.0 * part as f64 / whole as f64))
}
