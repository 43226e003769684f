//! Taken and not taken, per branch.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::Args;
use ptrec_trace::{Flow, InstructionId};
use serde_json::json;

use super::interface::{CommonOptions, Reporter};
use crate::Selection;
use crate::output::{Column, Report, Table, counted};

#[derive(Args)]
#[group(skip)]
pub struct Options {}

impl Reporter for Options {
    fn run(&self, selection: &Selection, _: &CommonOptions) -> Result<Report> {
        report(selection)
    }
}

/// One branch instruction.
struct BranchSite {
    id: InstructionId,
    kind: &'static str,
    executed: u64,
    taken: u64,
}

fn report(selection: &Selection) -> Result<Report> {
    let trace = selection.trace();
    let functions = selection.functions()?;
    let counts = selection.counts()?;
    // Blocks that overlap each have their own id for an instruction that they share.
    let mut sites = BTreeMap::new();
    for (id, count) in counts.executed() {
        let instruction = trace.instruction(id);
        let Some(kind) = kind(instruction.flow) else { continue };
        let key = (instruction.address, instruction.module, instruction.encoding);
        let site = sites.entry(key).or_insert(BranchSite { id, kind, executed: 0, taken: 0 });
        site.executed += count;
        site.taken += counts.taken(id).min(count);
    }
    let executed: u64 = sites.values().map(|site| site.executed).sum();
    let taken: u64 = sites.values().map(|site| site.taken).sum();
    let mut report = Report::new(json!({"branches": executed, "taken": taken}));
    report.heading.push(format!(
        "{} at {}, {:.1}% taken",
        counted(executed, "branch"),
        counted(sites.len() as u64, "place"),
        100.0 * taken as f64 / executed.max(1) as f64
    ));
    let rows = sites.into_values().map(|BranchSite { id, kind, executed, taken }| {
        let function = functions.containing(id);
        let address = trace.instruction(id).address.to_string();
        let symbol = functions.symbol(trace.instruction(id));
        json!([address, kind, executed, taken, executed - taken, function.name, symbol, function.module])
    });
    let columns = [
        Column::text("address"),
        Column::text("kind"),
        Column::share("count", executed),
        Column::count("taken"),
        Column::count("not_taken"),
        Column::name("function").data_only(),
        Column::name("symbol"),
        Column::name("module"),
    ];
    Ok(report.with(Table::new(columns, rows).largest_first("count")))
}

fn kind(flow: Flow) -> Option<&'static str> {
    Some(match flow {
        Flow::Conditional => "conditional",
        Flow::Jump => "jump",
        Flow::Call => "call",
        Flow::IndirectJump => "indirect-jump",
        Flow::IndirectCall => "indirect-call",
        Flow::Return => "return",
        Flow::Next | Flow::Syscall | Flow::FarCall | Flow::FarReturn | Flow::FarJump => return None,
    })
}
