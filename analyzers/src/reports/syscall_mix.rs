//! Which syscalls were made, and what they cost.

use anyhow::Result;
use ptrec_trace::{Marker, MarkerKind, Segment, Syscall};
use rustc_hash::FxHashMap;
use serde_json::json;

use super::{fact, is_emulated, row, why_no_kernel_code};
use crate::linux::{call_name, is_error};
use crate::output::{Column, Report, Table, counted};
use crate::time::{Clock, Cost, Stopwatch};
use crate::{Analyzer, Needs, Place, Selection};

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
    rows: FxHashMap<Syscall, Row>,
    has_results: bool,
    stopwatch: Stopwatch,
    /// The selected call that is under way, and the stopwatch at its start.
    open: Option<(Syscall, Cost)>,
    /// Its kernel instructions so far. A gap can cut its segment in two.
    open_instructions: Option<u64>,
}

impl Mix {
    fn close(&mut self) {
        if let Some((call, _)) = self.open.take()
            && let Some(instructions) = self.open_instructions.take()
        {
            let row = self.rows.entry(call).or_default();
            row.traced += 1;
            row.kernel_instructions += instructions;
            row.largest = row.largest.max(instructions);
        }
    }

    fn charge_time(&mut self) {
        if let Some((call, since)) = &mut self.open {
            self.rows.entry(*call).or_default().time += self.stopwatch.reading - *since;
            *since = self.stopwatch.reading;
        }
    }

    fn add(&mut self, mut other: Self) {
        other.close();
        self.has_results |= other.has_results;
        for (call, other) in other.rows {
            let row = self.rows.entry(call).or_default();
            row.calls += other.calls;
            row.errors += other.errors;
            row.inferred += other.inferred;
            row.traced += other.traced;
            row.kernel_instructions += other.kernel_instructions;
            row.largest = row.largest.max(other.largest);
            row.time += other.time;
        }
    }
}

impl Analyzer for Mix {
    fn marker(&mut self, marker: &Marker, place: &Place) -> Result<()> {
        self.unselected_marker(marker);
        match marker.kind {
            MarkerKind::Syscall { call, inferred, .. } => {
                let row = self.rows.entry(call).or_default();
                row.calls += 1;
                row.inferred += u64::from(inferred);
                self.open = Some((call, self.stopwatch.reading));
            }
            MarkerKind::SegmentEnd(Segment::Syscall(_)) if self.open.is_some() => {
                *self.open_instructions.get_or_insert(0) += place.segment_instructions();
                self.charge_time();
            }
            MarkerKind::SyscallResult { value, .. } => {
                if let Some((call, _)) = self.open {
                    self.rows.entry(call).or_default().errors += u64::from(is_error(value));
                }
                self.charge_time();
                self.close();
            }
            _ => {}
        }
        Ok(())
    }

    fn unselected_marker(&mut self, marker: &Marker) {
        self.stopwatch.advance(marker);
        match marker.kind {
            MarkerKind::Syscall { arguments, .. } => {
                self.has_results |= arguments.is_some();
                self.close();
            }
            MarkerKind::SyscallResult { .. } => self.has_results = true,
            _ => {}
        }
    }
}

pub fn report(selection: &Selection) -> Result<Report> {
    let (trace, mut mix) = (selection.trace(), Mix::default());
    selection.analyze(
        Needs::Markers,
        |_| Ok(Mix::default()),
        |thread| {
            mix.add(thread);
            Ok(())
        },
    )?;
    let sum = |of: fn(&Row) -> u64| mix.rows.values().map(of).sum::<u64>();
    let (calls, kernel, inferred) =
        (sum(|row| row.calls), sum(|row| row.kernel_instructions), sum(|row| row.inferred));
    let (clock, no_kernel_code) = (Clock::of(trace)?, why_no_kernel_code(trace));
    let has_kernel = no_kernel_code.is_none();

    let columns = [
        Column::text("name"),
        Column::id("number"),
        if has_kernel { Column::count("calls") } else { Column::share("calls", calls) },
        Column::count("errors").in_text_if(mix.has_results),
        Column::count("traced").in_text_if(has_kernel),
        Column::share("kernel_instructions", kernel).in_text_if(has_kernel),
        Column::count("mean_kernel_instructions").titled("mean").in_text_if(has_kernel),
        Column::count("largest_kernel_instructions").titled("largest").in_text_if(has_kernel),
    ];
    let rows = mix.rows.iter().map(|(&call, it)| {
        let errors = mix.has_results.then_some(it.errors);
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
        row(counts, clock.cells(it.time))
    });
    let table = Table::new([&columns[..], &clock.columns("time")].concat(), rows).largest_first("calls");

    let mut report =
        Report::new(json!({"calls": calls, "inferred": inferred, "clock": clock.to_json()})).with(table);
    let with_kernel =
        if has_kernel { format!(", {}", counted(kernel, "kernel instruction")) } else { String::new() };
    report.heading.push(counted(calls, "syscall") + &with_kernel);
    report.notes.extend(clock.exists().then(|| clock.syscall_note()).flatten());
    report.notes.extend(no_kernel_code.filter(|note| !selection.notes().contains(note)));
    if inferred > 0 {
        report.notes.push(format!(
            "the numbers of {} are inferred from the code that ran",
            counted(inferred, "call")
        ));
    }
    if is_emulated(trace) && has_kernel {
        let kernel = fact(trace, "kernel").unwrap_or("an unknown version");
        report.notes.push(format!(
            "the kernel is the guest's ({kernel}), and its file syscalls go through a shared filesystem, \
             so they run other code than on a disk"
        ));
    }
    Ok(report)
}
