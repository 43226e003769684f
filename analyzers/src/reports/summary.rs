//! What is in a trace.

use std::collections::BTreeMap;

use anyhow::Result;
use ptrec_cli::{grouped, shell_word};
use ptrec_trace::{MachineId, Marker, MarkerKind, Time, Trace, Transaction};
use rustc_hash::FxHashSet;
use serde_json::json;

use super::{facts, gaps, machine_column, text};
use crate::output::{Column, Report, Table, duration};
use crate::select::{machine_name, machines, snapshots};
use crate::time::origin;
use crate::walk::RecorderShare;
use crate::{Analyzer, Counts, Needs, Place, Selection, Stretch};

#[derive(Default)]
struct Totals {
    syscalls: u64,
    signals: u64,
    tracepoints: u64,
    aborted_instructions: u64,
    transaction_start: u64,
    times: Option<(Time, Time)>,
}

impl Totals {
    fn cover(&mut self, (first, last): (Time, Time)) {
        self.times = Some(self.times.map_or((first, last), |known| (known.0.min(first), known.1.max(last))));
    }

    fn add(&mut self, other: &Self) {
        self.syscalls += other.syscalls;
        self.signals += other.signals;
        self.tracepoints += other.tracepoints;
        self.aborted_instructions += other.aborted_instructions;
        other.times.into_iter().for_each(|times| self.cover(times));
    }
}

impl Analyzer for Totals {
    fn marker(&mut self, marker: &Marker, _: &Place) -> Result<()> {
        match marker.kind {
            MarkerKind::Syscall { .. } => self.syscalls += 1,
            MarkerKind::Signal { .. } | MarkerKind::FatalSignal(_) => self.signals += 1,
            MarkerKind::Tracepoint(_) => self.tracepoints += 1,
            MarkerKind::Transaction(Transaction::Begin) => self.transaction_start = marker.position,
            MarkerKind::Transaction(Transaction::Abort) => {
                self.aborted_instructions += marker.position - self.transaction_start;
                self.transaction_start = marker.position;
            }
            _ => {}
        }
        if marker.time.0 > 0 {
            self.cover((marker.time, marker.time));
        }
        Ok(())
    }
}

pub fn report(selection: &Selection) -> Result<Report> {
    let (trace, counts) = (selection.trace(), selection.counts()?);
    let mut totals = Totals::default();
    selection.analyze(
        Needs::Markers,
        |_| Ok(Totals::default()),
        |thread| {
            totals.add(&thread);
            Ok(())
        },
    )?;
    let encodings: FxHashSet<_> = counts.executed().map(|(id, _)| trace.instruction(id).encoding).collect();
    let kernel: u64 = selection.threads().map(|thread| counts.of_thread(thread.id)[1]).sum();
    let (total, info) = (counts.total(), trace.info());
    let recorder = RecorderShare::new(selection.recorder_instructions()?, total);
    let command: Vec<String> = info.command.iter().map(|word| text(word)).collect();
    let elapsed = totals.times.map(|(first, last)| last.0 - first.0);
    let machines: Vec<&str> = machines(trace).collect();
    let guest_cpus = info.facts.iter().filter(|(key, _)| key == "guest-cpu").map(|(_, spaces)| spaces);

    let mut report = Report::new(json!({
        "engine": info.engine,
        "instructions": total,
        "user_instructions": total - kernel,
        "kernel_instructions": kernel,
        "recorder_instructions": recorder.instructions,
        "aborted_instructions": totals.aborted_instructions,
        "unique_encodings": encodings.len(),
        "syscalls": totals.syscalls,
        "signals": totals.signals,
        "tracepoints": totals.tracepoints,
        "gaps": gaps::count(trace),
        "nanoseconds": elapsed,
        "command": command,
        "status": info.status,
        "machines": machines,
        "guest_cpus": guest_cpus.collect::<Vec<_>>(),
        "facts": facts(trace),
    }));
    report.recorder = Some(recorder);
    let number = |count: u64| Some(grouped(count).to_string());
    let if_any = |count: u64| number(count).filter(|_| count > 0);
    let lines = [
        ("Command", Some(command.iter().map(|word| shell_word(word)).collect::<Vec<_>>().join(" "))),
        ("Exit status", info.status.map(|status| status.to_string())),
        ("Engine", Some(info.engine.clone())),
        ("Instructions", number(total)),
        ("  user", number(total - kernel).filter(|_| kernel > 0)),
        ("  kernel", if_any(kernel)),
        ("    for the recorder", if_any(recorder.instructions)),
        ("  in aborted transactions", if_any(totals.aborted_instructions)),
        ("Unique encodings", number(encodings.len() as u64)),
        ("Syscalls", number(totals.syscalls)),
        ("Signals", if_any(totals.signals)),
        ("Tracepoints", if_any(totals.tracepoints)),
        ("Gaps", number(gaps::count(trace))),
        ("Elapsed", elapsed.map(duration)),
    ];
    let facts = info
        .facts
        .iter()
        .filter(|(key, _)| key != "cpu-features")
        .map(|(key, value)| (&**key, Some(value.clone())));
    let lines: Vec<(&str, String)> = lines
        .into_iter()
        .chain(facts)
        .filter_map(|(label, value)| Some((label, value.filter(|it| !it.is_empty())?)))
        .collect();
    let width = lines.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
    report.heading = lines.iter().map(|(label, value)| format!("{label:width$}  {value}")).collect();

    let threads = selection.threads().map(|thread| {
        let [user, kernel] = counts.of_thread(thread.id);
        json!([thread.pid.0, thread.tid.0, user + kernel, kernel, text(&thread.name)])
    });
    let columns = [
        Column::id("pid"),
        Column::id("tid"),
        Column::share("instructions", total),
        Column::count("kernel_instructions").titled("kernel").in_text_if(kernel > 0),
        Column::name("comm"),
    ];
    let threads = Table::new(columns, threads).keyed("threads").titled("Threads");

    let tables =
        [threads, machine_table(selection, total)?, snapshot_table(selection)?, module_table(trace, &counts)];
    report.tables.extend(tables);
    Ok(report.with(gaps::table(trace)?))
}

fn module_table(trace: &Trace, counts: &Counts) -> Table {
    let mut by_module = BTreeMap::<_, u64>::new();
    let mut of_mapping = vec![0; trace.modules().len()];
    counts.executed().for_each(|(id, count)| of_mapping[trace.instruction(id).module.index()] += count);
    for (module, count) in trace.modules().iter().zip(of_mapping).filter(|(_, count)| *count > 0) {
        *by_module.entry((&module.path, module.machine)).or_default() += count;
    }
    let rows = by_module.into_iter();
    let rows = rows.map(|((path, machine), count)| json!([text(path), count, machine_name(trace, machine)]));
    let columns =
        [Column::name("module"), Column::share("instructions", counts.total()), machine_column(trace)];
    Table::new(columns, rows).keyed("modules").titled("Modules").largest_first("instructions")
}

/// Each machine's selected instructions.
#[derive(Default)]
struct ByMachine(BTreeMap<MachineId, u64>);

impl Analyzer for ByMachine {
    fn instructions(&mut self, stretch: &Stretch, place: &Place) -> Result<()> {
        *self.0.entry(place.machine).or_default() += stretch.numbers().end - stretch.numbers().start;
        Ok(())
    }
}

fn machine_table(selection: &Selection, total: u64) -> Result<Table> {
    let (trace, mut counts) = (selection.trace(), BTreeMap::new());
    let has_guests = !trace.info().guests.is_empty();
    if has_guests {
        let add = |ByMachine(part)| {
            part.into_iter().for_each(|(machine, count)| *counts.entry(machine).or_default() += count);
            Ok(())
        };
        selection.analyze(Needs::Chunks, |_| Ok(ByMachine::default()), add)?;
    } else {
        counts.insert(MachineId(0), total);
    }
    let rows =
        machines(trace).zip(0..).map(|(name, id)| json!([name, counts.get(&MachineId(id)).unwrap_or(&0)]));
    let table = Table::new([Column::name("machine"), Column::share("instructions", total)], rows);
    let table = table.keyed("by_machine").titled("Machines");
    Ok(if has_guests { table } else { table.data_only() })
}

/// Like the gaps, the snapshots are listed whatever is selected.
fn snapshot_table(selection: &Selection) -> Result<Table> {
    let (trace, origin) = (selection.trace(), origin(selection.trace())?);
    let rows = snapshots(trace)?.into_iter().map(|(number, snapshot)| {
        let instructions: u64 = snapshot.threads.values().map(|numbers| numbers.end - numbers.start).sum();
        let end = (snapshot.end.0 > 0).then(|| snapshot.end.0.saturating_sub(origin.0));
        json!([number, end, snapshot.threads.len(), instructions])
    });
    let columns = [
        Column::id("snapshot"),
        Column::time("end_nanoseconds", "ends at"),
        Column::count("threads"),
        Column::count("instructions"),
    ];
    Ok(Table::new(columns, rows).keyed("snapshots").titled("Snapshots"))
}
