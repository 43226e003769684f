//! Where a bad pointer came from, and who put it there.
//!
//! A trace has addresses and no values, so the answer comes from data flow. `fault` picks the registers that made the
//! faulting address. `trail` follows them backward through the thread, with `data_flow` for each instruction, until it
//! meets the loads that fetched them. `last_write` then searches all threads of the process for the last write to each
//! of those places, and `show` puts it in words.

mod data_flow;
mod fault;
mod history;
mod last_write;
mod origin;
mod rewind;
mod show;
mod stacks;
mod trail;
mod writes;

use anyhow::Result;
use iced_x86::Register;
use ptrec_trace::{Address, FatalSignal};
use serde_json::Value;

use crate::Selection;
use crate::analysis::memory::{AddressSpaces, ThreadPoint, Variables};
use crate::output::Report;
use fault::Fault;
use last_write::WriteSearch;
use origin::Source;
use show::{Explained, Explanation};

/// Adds the JSON member `bad_pointer`, and the end of the text. `death` is where the thread took the signal.
pub fn explain(
    selection: &Selection,
    death: ThreadPoint,
    signal: &FatalSignal,
    report: &mut Report,
) -> Result<()> {
    report.fields.insert("bad_pointer".to_owned(), Value::Null);
    let trace = selection.trace();
    let Some(fault) = Fault::of(signal) else { return Ok(()) };
    let Some(operands) = trace.operands()? else {
        report.remarks.push(
            "recorded with `ptrec --memory`, this would also show the load that fetched the bad pointer, and the \
             last write to that place"
                .to_owned(),
        );
        return Ok(());
    };
    let spaces = AddressSpaces::of(trace)?;
    let space = spaces.at(death);
    let mut search = WriteSearch::new(trace, operands, &spaces, space)?;
    let stack_pointer = Address(signal.registers.general[Register::RSP.number()]);
    let Some(trails) = trail::follow(trace, operands, death, &fault, stack_pointer, &mut search)? else {
        return Ok(());
    };
    let variables = Variables::load(trace, selection.functions()?, &spaces)?;
    let mut origins = Vec::new();
    for origin in trails.origins {
        let (mut variable, mut last_write) = (None, None);
        if let Source::Load(load) = &origin.source {
            variable = variables.name_at(space, load.bytes.start);
            last_write = Some(search.last_write(ThreadPoint { number: load.number, ..death }, &load.bytes)?);
        }
        origins.push(Explained { origin, variable, last_write });
    }
    let unmapping =
        signal.fault_address.map(|address| search.unmapping(death, address)).transpose()?.flatten();
    let explanation = Explanation { kind: trails.kind, origins, has_more: trails.has_more, unmapping };
    show::add_to(report, selection, death, signal, &explanation)
}
