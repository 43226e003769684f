//! Puts a comparison's findings into words and JSON.

use anyhow::{Context, Result};
use ptrec_cli::grouped;
use ptrec_trace::{Access, AccessKind, InstructionId, ThreadEntry, Trace};
use serde_json::{Value, json};

use super::Options;
use super::findings::{Findings, First, Row};
use super::parting::{Deed, Kind, Parting, Side};
use super::stream::Position;
use crate::analysis::memory::{AddressSpaces, CallSite, CallSites, ThreadPoint, Variables};
use crate::code::{Disassembler, Syntax};
use crate::output::{Column, Report, Table, counted};
use crate::{Analyzer, Needs, Selection, StackChange, Stretch, ThreadContext};

/// The text shows no more of a stack's frames, or of a gather's accesses. JSON has all.
const MOST_LINES: usize = 24;

pub fn report(findings: Findings, selections: [&Selection; 2], options: &Options) -> Result<Report> {
    let Findings { subject, exception, has_addresses, rows, first, failures, notes, limits, fields } =
        findings;
    let instructions: u64 = rows.iter().map(|row| row.instructions).sum();
    let is_same = first.is_none() && failures.is_empty() && instructions > 0;
    let granularity = options.granularity().bytes();
    let mut report = Report::new(json!({
        "same": is_same,
        "first": null,
        "instructions": instructions,
        "addresses_compared": has_addresses,
        "granularity": has_addresses.then_some(granularity),
        "lacking_evidence": failures,
    }));
    report.fields.extend(fields);
    report.notes = notes;
    report.failures = failures;
    let parted = first.and_then(|first| Some((rows[first.row].parting.as_ref()?, first)));
    if let Some((parting, first)) = parted {
        describe(parting, first, selections, &mut report)?;
    } else {
        let touched = match (has_addresses, granularity) {
            (false, _) => " (only branches were seen)".to_owned(),
            (true, 1) => " and touch the same addresses".to_owned(),
            (true, _) => format!(" and touch the same addresses, to {granularity} bytes"),
        };
        report.heading.push(if is_same {
            format!("{subject} take the same path{touched}{exception}")
        } else {
            "No difference was found, but too little could be compared to call that the same".to_owned()
        });
        report.remarks = limits;
        report.remarks.push(
            "this covers only the inputs that were tried, and not instructions whose time depends on their data, such \
             as a division"
                .to_owned(),
        );
    }
    if !has_addresses {
        report.notes.push(
            "warning: without `ptrec --memory` this saw only branches, and no table index or turns of a `rep`".to_owned(),
        );
    }
    report.fields.insert("remarks".to_owned(), report.remarks.clone().into());
    Ok(report.with(table(&rows, selections, options)?))
}

fn table(rows: &[Row], selections: [&Selection; 2], options: &Options) -> Result<Table> {
    let mut lines = Vec::new();
    for Row { name, calls, instructions, parting, is_complete } in rows {
        let unparted = if *is_complete { "same" } else { "unknown" };
        let result = parting.as_ref().map_or(unparted, |parting| parting.kind.name());
        let place = parting.as_ref().map(|parting| place_of(parting, selections)).transpose()?.flatten();
        let (symbol, source) = place.map(|place| (place.symbol, place.source)).unzip();
        lines.push(json!([name, calls, instructions, result, symbol, source.flatten()]));
    }
    let (has_calls, has_parting) = (options.calls.is_some(), rows.iter().any(|row| row.parting.is_some()));
    let columns = [
        Column::name(if has_calls { "function" } else { "thread" }),
        Column::count("calls").in_text_if(has_calls),
        Column::count("instructions").titled("instructions alike"),
        Column::text("result"),
        Column::text("symbol").titled("parts at").in_text_if(has_parting),
        Column::name("source").in_text_if(has_parting),
    ];
    Ok(Table::new(columns, lines))
}

/// What one execution of an instruction is called.
pub struct Place {
    id: InstructionId,
    pub function: String,
    pub module: String,
    symbol: String,
    source: Option<String>,
    address: String,
    instruction: String,
}

impl Place {
    pub fn of(selection: &Selection, position: Position) -> Result<Self> {
        let (trace, functions) = (selection.trace(), selection.functions()?);
        let id = instruction_at(trace, position)?;
        let (instruction, function) = (trace.instruction(id), functions.containing(id));
        let bytes = trace.encoding(instruction.encoding).bytes();
        Ok(Self {
            id,
            function: function.name.clone(),
            module: function.module.clone(),
            symbol: functions.symbol(instruction),
            source: functions.source_line(instruction),
            address: instruction.address.to_string(),
            instruction: Disassembler::new(Syntax::Intel).text(bytes, instruction.mode, instruction.address),
        })
    }

    fn text(&self) -> String {
        self.source
            .as_ref()
            .map_or_else(|| self.symbol.clone(), |source| format!("{}  {source}", self.symbol))
    }

    fn to_json(&self) -> Value {
        let Self { function, module, symbol, source, address, instruction, .. } = self;
        json!({
            "function": function, "module": module, "symbol": symbol, "source": source, "address": address,
            "instruction": instruction,
        })
    }
}

fn instruction_at(trace: &Trace, position: Position) -> Result<InstructionId> {
    let mut instructions = trace.entries(position.thread, position.number).filter_map(|entry| match entry {
        Ok(ThreadEntry::Instruction(executed)) => Some(Ok(executed.id)),
        Ok(_) => None,
        Err(error) => Some(Err(error)),
    });
    Ok(instructions.next().context("the trace lacks an instruction that it had before")??)
}

/// A side that has ended only shows where it was last, so the other side's place says more.
fn place_of(parting: &Parting, selections: [&Selection; 2]) -> Result<Option<Place>> {
    let places =
        parting.sides.iter().zip(selections).filter_map(|(side, selection)| {
            Some((matches!(side.deed, Deed::Ends), side.position?, selection))
        });
    let chosen = places.min_by_key(|(has_ended, ..)| *has_ended);
    chosen.map(|(_, position, selection)| Place::of(selection, position)).transpose()
}

fn describe(parting: &Parting, first: First, selections: [&Selection; 2], report: &mut Report) -> Result<()> {
    let place = place_of(parting, selections)?;
    let how = if parting.kind == Kind::Path { "in their path" } else { "in an address" };
    let at = place.as_ref().map_or(String::new(), |place| format!(" at {}", place.text()));
    report.heading.push(format!("{} part {how}{at}", first.subject));
    report.heading.extend(place.iter().map(|place| format!("  {}", place.instruction)));
    let mut object = place.as_ref().map_or_else(|| json!({ "function": null }), Place::to_json);
    let mut sides = Vec::new();
    for (index, side) in parting.sides.iter().enumerate() {
        report.heading.push(String::new());
        let mut described =
            describe_side(side, &first.labels[index], selections[index], &mut report.heading)?;
        described["call"] = first.calls.map(|calls| calls[index]).into();
        sides.push(described);
    }
    object["kind"] = parting.kind.name().into();
    object["sides"] = sides.into();
    report.fields.insert("first".to_owned(), object);
    let within = place.map_or(String::new(), |place| format!(", in {}", place.function));
    let mut subject = first.subject;
    subject.get_mut(..1).into_iter().for_each(str::make_ascii_lowercase);
    report.failures.insert(0, format!("failed: {subject} part {how}{within}"));
    report.remarks = first.hints;
    Ok(())
}

/// Appends the side's lines of text, and returns its JSON.
fn describe_side(side: &Side, label: &str, selection: &Selection, lines: &mut Vec<String>) -> Result<Value> {
    let Some(position) = side.position else {
        let (deed, text) = match side.deed {
            Deed::IsAbsent => ("absent", "it has no such thread"),
            Deed::TakesSignal => ("signal", "a signal's handler comes first"),
            _ => ("end", "the thread has no selected instruction"),
        };
        lines.push(format!("{label}: {text}"));
        return Ok(json!({ "does": deed }));
    };
    let thread = &selection.trace().threads()[position.thread.index()];
    let place = Place::of(selection, position)?;
    let mut object = place.to_json();
    (object["pid"], object["tid"], object["n"]) =
        (thread.pid.0.into(), thread.tid.0.into(), position.number.into());
    lines.push(format!("{label}: thread {}, instruction {}", thread.tid, grouped(position.number)));
    let (deed, texts) = match &side.deed {
        Deed::GoesTo(next) => {
            let next = Place::of(selection, *next)?;
            object["next"] = next.to_json();
            ("branch", vec![format!("goes on at {}", next.text())])
        }
        Deed::Touches(accesses) => ("access", describe_accesses(accesses, selection, position, &mut object)?),
        Deed::Runs => ("run", vec![format!("runs {}", place.text())]),
        Deed::TakesSignal => ("signal", vec![format!("takes a signal after {}", place.text())]),
        Deed::Ends | Deed::IsAbsent => ("end", vec![format!("ends after {}", place.text())]),
    };
    object["does"] = deed.into();
    lines.extend(shortened(texts, "  "));

    let sites = CallSites::new(selection.trace(), selection.functions()?);
    let mut finder = StackFinder { sites, number: position.number, id: place.id, stack: Vec::new() };
    selection.excerpt(thread.id, 0..position.number + 1).walk(thread, Needs::Stack, &mut finder)?;
    CallSite::add_to(&finder.stack, &mut object);
    lines.extend(shortened(finder.stack.iter().map(CallSite::text).collect(), "    "));
    Ok(object)
}

fn describe_accesses(
    accesses: &[Access],
    selection: &Selection,
    position: Position,
    object: &mut Value,
) -> Result<Vec<String>> {
    let spaces = AddressSpaces::of(selection.trace())?;
    let variables = Variables::load(selection.trace(), selection.functions()?, &spaces)?;
    let space = spaces.at(ThreadPoint { thread: position.thread, number: position.number });
    let (mut texts, mut objects) = (Vec::new(), Vec::new());
    for &Access { kind, address, size, .. } in accesses {
        let verb = match kind {
            AccessKind::Flush => "flushes".to_owned(),
            AccessKind::Prefetch => "prefetches".to_owned(),
            _ => format!("{kind}s"),
        };
        let variable = variables.name_at(space, address);
        let name = variable.as_ref().map_or(String::new(), |name| format!(" ({name})"));
        texts.push(format!("{verb} {} at {address}{name}", counted(size, "byte")));
        objects.push(json!({ "kind": kind.name(), "address": address.to_string(), "size": size, "variable": variable }));
    }
    object["memory"] = objects.into();
    Ok(if texts.is_empty() { vec!["touches nothing".to_owned()] } else { texts })
}

fn shortened(lines: Vec<String>, indent: &str) -> impl Iterator<Item = String> {
    let rest =
        (lines.len() > MOST_LINES).then(|| format!("... and {} more, in JSON", lines.len() - MOST_LINES));
    lines.into_iter().take(MOST_LINES).chain(rest).map(move |line| format!("{indent}{line}"))
}

/// Takes the stack at one instruction.
struct StackFinder<'a> {
    sites: CallSites<'a>,
    number: u64,
    id: InstructionId,
    stack: Vec<CallSite>,
}

impl Analyzer for StackFinder<'_> {
    fn instructions(&mut self, stretch: &Stretch, context: &ThreadContext) -> Result<()> {
        self.sites.follow(stretch);
        if stretch.numbers().end > self.number {
            self.stack = self.sites.stack(context, Some(self.id));
        }
        Ok(())
    }

    fn stack_changed(&mut self, change: StackChange, number: u64) -> Result<()> {
        self.sites.change(change, number);
        Ok(())
    }
}
