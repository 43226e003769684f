//! Which syscalls were record, and what they cost.

use std::collections::BTreeSet;

use anyhow::Result;
use clap::Args;
use ptrec_trace::{MachineId, Syscall};
use rustc_hash::FxHashMap;
use serde_json::json;

use super::interface::{CommonOptions, Reads, ReportKind, Reporter, Writes};
use super::{machine_column, row};
use crate::analysis::syscalls::{SyscallFollower, SyscallRecord, SyscallSink};
use crate::facts::{Facts, machine_name, why_no_kernel_code};
use crate::linux::{call_name, is_error};
use crate::output::{Column, Report, Table, counted};
use crate::time::{Clock, Cost};
use crate::{Needs, Selection};

#[derive(Args)]
#[group(skip)]
pub struct Options {}

impl Reporter for Options {
    fn kind(&self) -> ReportKind {
        ReportKind::new(Reads::Events, Writes::Tables)
    }

    fn run(&self, selection: &Selection, _: &CommonOptions) -> Result<Report> {
        report(selection)
    }
}

#[derive(Default)]
struct SyscallTotals {
    calls: u64,
    errors: u64,
    inferred: u64,
    /// The calls whose kernel code is in the trace.
    traced: u64,
    kernel_instructions: u64,
    /// The most kernel instructions of one call.
    largest: u64,
    time: Cost,
}

#[derive(Default)]
struct Mix {
    rows: FxHashMap<(MachineId, Syscall), SyscallTotals>,
}

impl Mix {
    fn include(&mut self, key: (MachineId, Syscall), other: &SyscallTotals) {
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

impl SyscallSink for Mix {
    fn add(&mut self, record: SyscallRecord) -> Result<()> {
        let kernel_instructions = record.kernel_instructions.unwrap_or(0);
        let row = SyscallTotals {
            calls: 1,
            errors: record.result.is_some_and(is_error).into(),
            inferred: record.inferred.into(),
            traced: record.kernel_instructions.is_some().into(),
            kernel_instructions,
            largest: kernel_instructions,
            time: record.cost,
        };
        self.include((record.machine, record.call), &row);
        Ok(())
    }
}

pub fn report(selection: &Selection) -> Result<Report> {
    let trace = selection.trace();
    let mut mix = Mix::default();
    // On other machines, the number of errors is unknown.
    let mut with_results = BTreeSet::<MachineId>::new();
    let begin = |_| Ok(SyscallFollower::new(selection, Mix::default()));
    selection.analyze(Needs::Markers, begin, |thread| {
        with_results.extend(&thread.machines_with_results);
        for (key, row) in &thread.finish()?.rows {
            mix.include(*key, row);
        }
        Ok(())
    })?;
    let sum = |of: fn(&SyscallTotals) -> u64| mix.rows.values().map(of).sum::<u64>();
    let calls = sum(|row| row.calls);
    let kernel = sum(|row| row.kernel_instructions);
    let inferred = sum(|row| row.inferred);
    let clock = Clock::of(trace)?;
    let no_kernel_code = why_no_kernel_code(trace);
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
        let mean = it.kernel_instructions.checked_div(it.traced);
        let largest = (it.traced > 0).then_some(it.largest);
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
    let facts = Facts::of(trace);
    if facts.is_emulated && has_kernel {
        let kernel = facts.kernel.unwrap_or("an unknown version");
        let outside = facts.disk.map_or(String::new(), |disk| format!("outside its disk ({disk}) "));
        report.remarks.push(format!(
            "the kernel is the guest's ({kernel}), and {outside}its file syscalls go through a shared filesystem, \
             so they run other code than on a disk"
        ));
    }
    Ok(report)
}
