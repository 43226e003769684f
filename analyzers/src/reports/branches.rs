//! Taken and not taken, per branch.

use std::collections::BTreeMap;

use anyhow::Result;
use ptrec_trace::Flow;
use serde_json::json;

use crate::Selection;
use crate::output::{Column, Report, Table, counted};

pub fn report(selection: &Selection) -> Result<Report> {
    let (trace, functions, counts) = (selection.trace(), selection.functions()?, selection.counts()?);
    let mut branches = BTreeMap::new();
    for (id, count) in counts.executed() {
        let instruction = trace.instruction(id);
        if let Some(kind) = kind(instruction.flow) {
            let key = (instruction.address, instruction.module, instruction.encoding);
            let (_, _, executed, taken) = branches.entry(key).or_insert((id, kind, 0, 0));
            (*executed, *taken) = (*executed + count, *taken + counts.taken(id).min(count));
        }
    }
    let (executed, taken) =
        branches.values().fold((0, 0), |sum, branch| (sum.0 + branch.2, sum.1 + branch.3));
    let mut report = Report::new(json!({"branches": executed, "taken": taken}));
    let places = counted(branches.len() as u64, "place");
    report.heading.push(format!(
        "{} at {places}, {:.1}% taken",
        counted(executed, "branch"),
        100.0 * taken as f64 / executed.max(1) as f64
    ));
    let rows = branches.into_values().map(|(id, kind, executed, taken)| {
        let (instruction, function) = (trace.instruction(id), functions.get(functions.of(id)));
        let (address, symbol) = (instruction.address.to_string(), functions.symbol(instruction));
        json!([address, kind, executed, taken, executed - taken, function.name, symbol, function.module])
    });
    let columns = [
        Column::text("address"),
        Column::text("kind"),
        Column::share("count", executed),
        Column::count("taken"),
        Column::count("not_taken"),
        Column::name("function").in_text_if(false),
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
