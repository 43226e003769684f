//! Which instructions ran.

use anyhow::Result;
use clap::{Args, ValueEnum};
use rustc_hash::FxHashMap;
use serde_json::json;

use super::interface::{CommonOptions, Reporter};
use crate::code::{category, form};
use crate::output::{Column, Report, Table, counted};
use crate::{Selection, opcode};

#[derive(Args, Default)]
#[group(skip)]
pub struct Options {
    /// What to count by
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub by: Grouping,
}

impl Reporter for Options {
    fn run(&self, selection: &Selection, _: &CommonOptions) -> Result<Report> {
        report(selection, self)
    }
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Grouping {
    /// The mnemonic, such as mov
    #[default]
    Opcode,
    /// The mnemonic and the kinds of its operands, such as mov r64, m64
    Form,
    /// The kind of work, such as load or conditional branch
    Category,
}

pub fn report(selection: &Selection, options: &Options) -> Result<Report> {
    let trace = selection.trace();
    let counts = selection.counts()?;
    let by_encoding = counts.sums(trace.encodings().len(), |id| trace.instruction(id).encoding.index());
    let (key, classify): (_, fn(_) -> _) = match options.by {
        Grouping::Opcode => ("opcode", opcode),
        Grouping::Form => ("form", form),
        Grouping::Category => ("category", category),
    };
    let mut rows = FxHashMap::<String, u64>::default();
    for (encoding, count) in trace.encodings().iter().zip(by_encoding).filter(|(_, count)| *count > 0) {
        *rows.entry(classify(encoding)).or_default() += count;
    }
    let mut report = Report::new(json!({"instructions": counts.total()}));
    report.heading.push(counted(counts.total(), "instruction"));
    let columns = [Column::text(key), Column::share("count", counts.total())];
    let rows = rows.into_iter().map(|(name, count)| json!([name, count]));
    Ok(report.with(Table::new(columns, rows).largest_first("count")))
}
