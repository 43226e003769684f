//! How a thread died.

mod last_calls;
mod recursion;

use anyhow::{Context, Result};
use clap::Args;
use ptrec_cli::parse_count;
use ptrec_trace::{Address, FatalSignal, InstructionId, Marker, MarkerKind, ModuleId, Thread};
use serde_json::{Map, Value, json};

use super::view::excerpts;
use super::view::markers::{unretired_address, unretired_text};
use crate::linux::{signal_cause, signal_name};
use crate::output::{Column, Report, Table};
use crate::{Analyzer, FunctionId, Functions, Needs, Place, Selection, StackChange, Stretch};
use last_calls::{LastCalls, Surrender};

/// The `si_code` of a signal from `raise` or `tgkill`.
const SI_TKILL: i32 = -6;
const REGISTERS: [&str; 16] = [
    "rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13", "r14",
    "r15",
];

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// How many of the last instructions to list
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = parse_count)]
    context: u64,
}

/// The user's side of a thread up to its death.
struct Witness<'a> {
    functions: &'a Functions<'a>,
    last_calls: LastCalls<'a>,
    /// The latest instruction of each function on the stack, by depth.
    positions: Vec<Option<InstructionId>>,
    end_of_user_code: u64,
    /// The call that would have raised the signal, if the thread sent it itself.
    surrender: Option<Surrender>,
    /// Whether calls of the program that died may be missing from the trace.
    is_partial: bool,
    frames: Vec<(FunctionId, bool, Option<InstructionId>)>,
}

impl Analyzer for Witness<'_> {
    fn instructions(&mut self, stretch: &Stretch, _: &Place) -> Result<()> {
        if let Some(position) = self.positions.last_mut() {
            *position = stretch.slices().last().map(|slice| InstructionId(slice.ids.end - 1));
        }
        if !self.functions.get(stretch.function()).is_kernel {
            self.end_of_user_code = stretch.numbers().end;
        }
        Ok(())
    }

    fn marker(&mut self, marker: &Marker, place: &Place) -> Result<()> {
        match marker.kind {
            MarkerKind::Gap(_) | MarkerKind::Filtered => self.is_partial = true,
            MarkerKind::Exec { .. } => self.is_partial = false,
            _ => {}
        }
        if let MarkerKind::FatalSignal(_) = marker.kind {
            self.surrender = self.last_calls.surrender();
            let frames = place.frames().into_iter().zip(self.positions.iter().rev());
            let user = frames.filter(|((function, _), _)| !self.functions.get(*function).is_kernel);
            self.frames =
                user.map(|((function, has_left), position)| (function, has_left, *position)).collect();
        }
        Ok(())
    }

    fn stack_changed(&mut self, change: StackChange, number: u64) -> Result<()> {
        match change {
            StackChange::Call(_) | StackChange::Resume(_) => self.positions.push(None),
            _ => drop(self.positions.pop()),
        }
        self.last_calls.stack_changed(change, number)
    }
}

/// If `folds_stack`, the text shows a recursion once, and only the two ends of a stack that is still very deep.
pub fn report(selection: &Selection, options: &Options, folds_stack: bool) -> Result<Report> {
    let functions = selection.functions()?;
    let mut deaths = deaths(selection)?;
    // A fault or an abort tells more than the signals with which others then end the rest.
    deaths.sort_by_key(|(_, marker, fatal)| {
        (fatal.code <= 0 && signal_name(fatal.number) != "SIGABRT", marker.time)
    });
    let (thread, marker, fatal) = deaths.first().context(
        "no selected thread was killed by a signal; `ptreport view --last 20` shows how each one ended",
    )?;
    let mut witness = Witness {
        functions,
        last_calls: LastCalls::new(functions, None),
        surrender: None,
        positions: Vec::new(),
        end_of_user_code: 0,
        is_partial: false,
        frames: Vec::new(),
    };
    selection.excerpt(thread.id, 0..marker.position).walk(thread, Needs::Stack, &mut witness)?;
    let was_raised = fatal.code == SI_TKILL || signal_name(fatal.number) == "SIGABRT";
    if let Some(surrender) = witness.surrender.filter(|_| was_raised) {
        witness.last_calls = LastCalls::new(functions, Some(surrender));
        let until_then = selection.excerpt(thread.id, 0..surrender.number + 1);
        until_then.walk(thread, Needs::Stack, &mut witness.last_calls)?;
    }

    let rip = unretired_address(fatal);
    let frames = frames(selection, thread, &witness, rip)?;
    let stack: Vec<&Value> = frames.iter().filter(|frame| frame[5] == false).map(|frame| &frame[0]).collect();
    let general = REGISTERS.into_iter().zip(fatal.registers.general);
    let registers: Vec<(&str, u64)> = match rip {
        Some(rip) => general.chain([("rip", rip.0), ("rflags", fatal.registers.rflags)]).collect(),
        None => Vec::new(),
    };
    let numbers = witness.end_of_user_code.saturating_sub(options.context)..witness.end_of_user_code;
    let listing = excerpts(selection, &[(thread.id, numbers)])?.concat();
    let (name, cause, instruction) =
        (signal_name(fatal.number), signal_cause(fatal.number, fatal.code), unretired_text(fatal));

    let mut report = Report::new(json!({
        "pid": thread.pid.0,
        "tid": thread.tid.0,
        "signal": fatal.number,
        "signal_name": name,
        "code": fatal.code,
        "cause": cause,
        "address": rip.map(|rip| rip.to_string()),
        "fault_address": fatal.fault_address.map(|address| address.to_string()),
        "instruction": instruction,
        "stack": stack,
        "stack_may_lack_callers": witness.is_partial,
        "registers": registers.iter().map(|(name, value)| ((*name).into(), format!("{value:#x}").into())).collect::<Map<_, _>>(),
        "last_instructions": listing,
    }));
    let cause = cause.map_or(String::new(), |cause| format!(" ({cause})"));
    report.heading.push(format!(
        "Thread {} of process {} ({}) was killed by {name}{cause}",
        thread.tid,
        thread.pid,
        super::text(&thread.name)
    ));
    report.heading.push(match rip {
        Some(rip) => {
            format!("Address        {rip}: {}", instruction.as_deref().unwrap_or("there is no code"))
        }
        None => "It died before its registers could be read".to_owned(),
    });
    report.heading.extend(fatal.fault_address.map(|address| format!("Fault address  {address}")));
    report.heading.push(String::new());
    let register_line = |some: &[(&str, u64)]| {
        some.iter().map(|(name, value)| format!("{name:>6} {value:016x}")).collect::<Vec<_>>().join("  ")
    };
    report.heading.extend(registers.chunks(3).map(register_line));
    report.footing = [String::new(), "Last instructions".to_owned()].into_iter().chain(listing).collect();
    if witness.is_partial {
        report
            .notes
            .push("the trace has only a part of this thread, so the stack may lack outer callers".to_owned());
    }
    report.notes.extend(deaths[1..].iter().take(5).map(|(thread, _, fatal)| {
        format!("thread {0} was killed by {1} too; --tid {0} shows it", thread.tid, signal_name(fatal.number))
    }));

    let has_source = frames.iter().any(|frame| !frame[4].is_null());
    let has_tail_calls = frames.iter().any(|frame| frame[5] == true);
    let columns = [
        Column::text("function").in_text_if(false),
        Column::text("address"),
        Column::text("module"),
        Column::text("symbol"),
        Column::name("source").in_text_if(has_source),
        Column::text("left_by_tail_call").titled("tail call").in_text_if(has_tail_calls),
    ];
    let title = "Stack, innermost first";
    let table = Table::new(columns.clone(), frames.clone()).keyed("frames").titled(title);
    if folds_stack {
        let left_out = |text: String| json!(["", "", "", text, "", ""]);
        let folded = Table::new(columns, recursion::fold(&frames, left_out)).titled(title);
        report.tables.extend([table.data_only(), folded.text_only()]);
    } else {
        report.tables.push(table);
    }
    Ok(report.with(witness.last_calls.table()))
}

/// The fatal signals that the choice of who and of a snapshot leaves.
struct Deaths<'a, 't> {
    selection: &'a Selection<'t>,
    found: Vec<(Marker, FatalSignal)>,
}

impl Analyzer for Deaths<'_, '_> {
    fn marker(&mut self, marker: &Marker, place: &Place) -> Result<()> {
        if let MarkerKind::FatalSignal(fatal) = &marker.kind
            && self.selection.context.accepts_thread(place)
            && self.selection.is_in_snapshot(place.thread.id, marker.position)
        {
            self.found.push((marker.clone(), (**fatal).clone()));
        }
        Ok(())
    }
}

fn deaths<'t>(selection: &Selection<'t>) -> Result<Vec<(&'t Thread, Marker, FatalSignal)>> {
    let mut all = Vec::new();
    for thread in selection.threads() {
        let mut deaths = Deaths { selection, found: Vec::new() };
        selection.excerpt(thread.id, 0..thread.instructions).walk(thread, Needs::Markers, &mut deaths)?;
        all.extend(deaths.found.into_iter().map(|(marker, fatal)| (thread, marker, fatal)));
    }
    Ok(all)
}

/// The rows of the stack. Each caller is shown at its call, and the innermost function where it died.
fn frames(
    selection: &Selection,
    thread: &Thread,
    witness: &Witness,
    rip: Option<Address>,
) -> Result<Vec<Value>> {
    let (trace, functions) = (selection.trace(), witness.functions);
    let row = |module: ModuleId, address: Address, name: &str, has_left: bool| {
        let (image, linked) = functions.link(module, address);
        let image = &functions.images()[image];
        json!([
            name,
            address.to_string(),
            image.name,
            image.symbol_at(linked).as_deref().unwrap_or(name),
            image.line_at(linked),
            has_left
        ])
    };
    let mut rows: Vec<Value> = (witness.frames.iter())
        .map(|&(id, has_left, position)| {
            match (functions.get(id), position.map(|id| trace.instruction(id))) {
                (function, Some(last)) => row(last.module, last.address, &function.name, has_left),
                (function, None) => {
                    json!([function.name, null, function.module, function.name, null, has_left])
                }
            }
        })
        .collect();

    let Some(rip) = rip else { return Ok(rows) };

    // The instruction that did not retire is not in the trace, and may be the first of a further call.
    let last = witness.frames.first().and_then(|frame| frame.2).map(|id| trace.instruction(id));
    let counts = selection.excerpt(thread.id, 0..thread.instructions).counts()?;
    let mut modules: Vec<ModuleId> = counts.executed().map(|(id, _)| trace.instruction(id).module).collect();
    modules.dedup();
    let holder =
        last.map(|last| last.module).into_iter().chain(modules.into_iter().rev()).find_map(|module| {
            let (image, linked) = functions.link(module, rip);
            let image = &functions.images()[image];
            let symbol = image.symbols.function_at(linked)?;
            Some((module, image.function_name(symbol), image.symbols.functions[symbol].start == linked))
        });
    if let Some((module, name, is_entry)) = holder {
        let flow = last.map(|last| last.flow);
        let was_called = matches!(flow, Some(ptrec_trace::Flow::Call | ptrec_trace::Flow::IndirectCall));
        let has_returned = flow == Some(ptrec_trace::Flow::Return) && !is_entry;
        let is_it = |row: &Value| {
            row[0].as_str().is_some_and(|it| {
                name == it || name.strip_prefix(it).is_some_and(|rest| rest.contains(".cold"))
            })
        };
        let same = rows
            .iter()
            .skip(usize::from(has_returned))
            .position(is_it)
            .filter(|&index| !was_called && (index == 0 || !is_entry));
        let name = same
            .and_then(|index| rows[index + usize::from(has_returned)][0].as_str())
            .unwrap_or(&name)
            .to_owned();
        rows.splice(
            ..same.map_or(0, |index| index + usize::from(has_returned) + 1),
            [row(module, rip, &name, false)],
        );
    }
    Ok(rows)
}
