//! Which syscalls were made, and what they cost.

use std::collections::BTreeSet;

use anyhow::Result;
use ptrec_trace::{MachineId, Syscall};
use rustc_hash::FxHashMap;
use serde_json::json;

use super::{fact, is_emulated, machine_column, row, why_no_kernel_code};
use crate::linux::{call_name, is_error};
use crate::output::{Column, Report, Table, counted};
use crate::select::machine_name;
use crate::time::{Clock, Cost};
use crate::walk::{CallSink, MadeCall, SyscallFollower};
use crate::{Needs, Selection};

#[derive(Default)]
struct Row {
    calls: u64,
    errors: u64,
    inferred: u64,
    traced: u64,
    kernel_instructions: u64,
    largest: u64,
    time: Cost,
}

#[derive(Default)]
struct Mix {
    rows: FxHashMap<(MachineId, Syscall), Row>,
}

impl Mix {
    fn include(&mut self, key: (MachineId, Syscall), other: &Row) {
        let row = self.rows.entry(key).or_default();
        row.calls += other.calls;
        row.errors += other.errors;
        row.inferred += other.inferred;
        row.traced += other.traced;
        row.kernel_instructions += other.kernel_instructions;
        row.largest = row.largest.max(other.largest);
        row.time += other.time;
    }
}

impl CallSink for Mix {
    fn add(&mut self, made: MadeCall) -> Result<()> {
        let kernel_instructions = made.kernel_instructions.unwrap_or(0);
        let row = Row {
            calls: 1,
            errors: made.result.is_some_and(is_error).into(),
            inferred: made.inferred.into(),
            traced: made.kernel_instructions.is_some().into(),
            kernel_instructions,
            largest: kernel_instructions,
            time: made.cost,
        };
        self.include((made.machine, made.call), &row);
        Ok(())
    }
}

pub fn report(selection: &Selection) -> Result<Report> {
    let (trace, mut mix, mut with_results) =
        (selection.trace(), Mix::default(), BTreeSet::<MachineId>::new());
    let begin = |_| Ok(SyscallFollower::new(selection, Mix::default()));
    selection.analyze(Needs::Markers, begin, |thread| {
        with_results.extend(&thread.machines_with_results);
        thread.finish()?.rows.iter().for_each(|(key, row)| mix.include(*key, row));
        Ok(())
    })?;
    let sum = |of: fn(&Row) -> u64| mix.rows.values().map(of).sum::<u64>();
    let (calls, kernel, inferred) =
        (sum(|row| row.calls), sum(|row| row.kernel_instructions), sum(|row| row.inferred));
    let (clock, no_kernel_code) = (Clock::of(trace)?, why_no_kernel_code(trace));
    let has_kernel = no_kernel_code.is_none();

    let columns = [
        Column::text("name"),
        Column::id("number"),
        if has_kernel { Column::count("calls") } else { Column::share("calls", calls) },
        Column::count("errors").in_text_if(!with_results.is_empty()),
        Column::count("traced").in_text_if(has_kernel),
        Column::share("kernel_instructions", kernel).in_text_if(has_kernel),
        Column::count("mean_kernel_instructions").titled("mean").in_text_if(has_kernel),
        Column::count("largest_kernel_instructions").titled("largest").in_text_if(has_kernel),
    ];
    let rows = mix.rows.iter().map(|(&(machine, call), it)| {
        let errors = with_results.contains(&machine).then_some(it.errors);
        let (mean, largest) =
            (it.kernel_instructions.checked_div(it.traced), (it.traced > 0).then_some(it.largest));
        let counts = json!([
            call_name(call),
            call.number,
            it.calls,
            errors,
            it.traced,
            it.kernel_instructions,
            mean,
            largest
        ]);
        row(counts, clock.cells(it.time).into_iter().chain([machine_name(trace, machine).into()]))
    });
    let columns = [&columns[..], &clock.columns("time"), &[machine_column(trace)]].concat();
    let table = Table::new(columns, rows).largest_first("calls");

    let mut report =
        Report::new(json!({"calls": calls, "inferred": inferred, "clock": clock.to_json()})).with(table);
    let with_kernel =
        if has_kernel { format!(", {}", counted(kernel, "kernel instruction")) } else { String::new() };
    report.heading.push(counted(calls, "syscall") + &with_kernel);
    report.remarks.extend(clock.exists().then(|| clock.syscall_note()).flatten());
    report.remarks.extend(no_kernel_code.filter(|note| !selection.notes().contains(note)));
    if inferred > 0 {
        report.notes.push(format!(
            "the numbers of {} are inferred from the code that ran",
            counted(inferred, "call")
        ));
    }
    if is_emulated(trace) && has_kernel {
        let kernel = fact(trace, "kernel").unwrap_or("an unknown version");
        let outside = fact(trace, "disk").map_or(String::new(), |disk| format!("outside its disk ({disk}) "));
        report.remarks.push(format!(
            "the kernel is the guest's ({kernel}), and {outside}its file syscalls go through a shared filesystem, \
             so they run other code than on a disk"
        ));
    }
    Ok(report)
}
