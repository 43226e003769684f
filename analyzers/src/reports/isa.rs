//! Which CPU features ran.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::{ArgGroup, Args};
use ptrec_trace::{InstructionId, Trace};
use rustc_hash::FxHashMap;
use serde_json::json;

use super::ending::Ending;
use super::fact;
use super::gate::{Allowances, GATE, Losses};
use crate::code::features::{self, Demand, Level, demand, squeezed};
use crate::code::{Disassembler, Syntax, UNKNOWN};
use crate::output::{Column, Report, Table, counted};
use crate::select::{Pattern, Space};
use crate::walk::FirstUse;
use crate::{FunctionId, Functions, Selection};

#[derive(Args, Default)]
#[group(skip)]
#[command(group = ArgGroup::new(GATE).args(["max", "deny"]).multiple(true))]
pub struct Options {
    /// Fail if anything ran that this level does not promise, such as x86-64-v2
    #[arg(long, value_name = "LEVEL", value_parser = Level::parse)]
    max: Option<Level>,
    /// Fail if one of these features ran (* is a wildcard)
    #[arg(long, value_name = "FEATURE", value_delimiter = ',')]
    deny: Vec<String>,
    /// Let these features pass --max, such as aes, which no level promises
    #[arg(long, value_name = "FEATURE", value_delimiter = ',', requires = "max")]
    allow: Vec<String>,
    #[command(flatten)]
    allowances: Allowances,
}

impl Options {
    pub fn is_gate(&self) -> bool {
        self.max.is_some() || !self.deny.is_empty()
    }
}

/// Instructions that ask the same of the CPU.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Class {
    demand: Demand,
    /// The kernel fits its own code and the vDSO to the CPU, so they ask nothing of it.
    is_fitted: bool,
}

#[derive(Default)]
struct Feature {
    count: u64,
    /// How many of those an older CPU could not have run.
    required: u64,
    first: Option<FirstUse>,
    first_required: Option<FirstUse>,
    by_function: FxHashMap<FunctionId, FunctionUse>,
}

#[derive(Default)]
struct FunctionUse {
    count: u64,
    required: u64,
}

pub fn report(selection: &Selection, options: &Options) -> Result<Report> {
    let (denied, allowed) = (find_features(&options.deny)?, find_features(&options.allow)?);
    let (trace, functions) = (selection.trace(), selection.functions()?);
    let Usage { features, total, judged } = gather(selection)?;
    let required =
        || features.iter().filter(|(_, feature)| feature.required > 0).map(|(name, _)| name.as_str());
    let level = required().filter_map(Level::of).max().unwrap_or(Level::BASELINE);
    let extras: Vec<&str> = required().filter(|name| Level::of(name).is_none()).collect();

    let mut disassembler = Disassembler::new(Syntax::Intel);
    let mut describe = |first: FirstUse| {
        let instruction = trace.instruction(first.instruction);
        let encoding = trace.encoding(instruction.encoding);
        let module = &functions.get(functions.of(first.instruction)).module;
        let text = disassembler.text(encoding.bytes(), encoding.mode, instruction.address);
        let line = functions.source_line(instruction).map_or(String::new(), |line| format!(", {line}"));
        let (symbol, tid) = (functions.symbol(instruction), trace.threads()[first.thread.index()].tid);
        format!("`{text}` at {symbol} in {module}{line} (thread {tid}, instruction {})", first.number)
    };
    let mut report =
        Report::new(json!({"level": level.to_string(), "also_needs": extras, "instructions": total}));
    for (name, feature) in &features {
        let promised_by = Level::of(name);
        let is_above =
            options.max.filter(|&max| promised_by.is_none_or(|level| level > max) && !allowed.contains(name));
        let first_denied = if promised_by.is_some() { feature.first_required } else { feature.first };
        let failure =
            match (first_denied.filter(|_| denied.contains(name)), is_above.zip(feature.first_required)) {
                _ if name == UNKNOWN => None,
                (Some(first), _) => Some((first, "is denied".to_owned())),
                (_, Some((max, first))) => Some((first, format!("is not in {max}"))),
                _ => None,
            };
        report.failures.extend(
            failure.map(|(first, why)| format!("failed: {name} {why}, and first ran as {}", describe(first))),
        );
    }
    if !report.failures.is_empty() && features.contains_key("cpuid") && fact(trace, "cpuid").is_none() {
        let level = options.max.map_or("LEVEL".to_owned(), |max| max.to_string());
        report.failures.push(format!(
            "the program read CPUID, and may have chosen that code for this CPU, as glibc does; \
             to see what it runs on an older one, record with `ptrec --cpuid {level}`"
        ));
    }
    if options.is_gate() {
        demand_evidence(trace, judged, &options.allowances, &mut report)?;
        let unknown = features
            .get(UNKNOWN)
            .and_then(|feature| feature.first)
            .filter(|_| !options.allowances.allow_gaps);
        report.failures.extend(unknown.map(|first| {
            format!("failed: the features of {} are unknown; --allow-gaps judges the rest", describe(first))
        }));
    }

    let beyond = if extras.is_empty() { String::new() } else { format!(", and {}", extras.join(", ")) };
    report.heading.push(format!("{} needed {level}{beyond}", counted(total, "instruction")));
    let rows = features.iter().map(|(name, feature)| {
        let first = feature.first_required.or(feature.first);
        let instruction = first.map(|first| trace.instruction(first.instruction));
        json!([
            name,
            feature.count,
            Level::of(name).map(|level| level.to_string()),
            feature.required > 0,
            first.map(|first| &functions.get(functions.of(first.instruction)).module),
            instruction.map(|instruction| functions.symbol(instruction)),
            instruction.map(|instruction| instruction.address.to_string()),
            first.map(|first| trace.threads()[first.thread.index()].tid.0),
            first.map(|first| first.number),
        ])
    });
    let columns = [
        Column::text("feature"),
        Column::share("count", total),
        Column::text("level"),
        Column::text("required"),
        Column::text("first_module").titled("first in"),
        Column::name("first_symbol").titled("at"),
        Column::text("first_address").in_text_if(false),
        Column::id("first_tid").in_text_if(false),
        Column::id("first_n").in_text_if(false),
    ];
    let report = report.with(Table::new(columns, rows).largest_first("count"));
    let (all_users, needing_users) = function_tables(&features, functions);
    Ok(report.with(all_users).with(needing_users))
}

/// The functions that use each feature beyond x86-64-v1: all of them for JSON, and for the text those that need it.
/// A function whose only `bmi1` is `tzcnt` passes every gate, and must not be shown as going beyond a level.
fn function_tables(features: &BTreeMap<String, Feature>, functions: &Functions) -> (Table, Table) {
    let (mut all, mut needing) = (Vec::new(), Vec::new());
    for (name, feature) in features.iter().filter(|(name, _)| Level::of(name) != Some(Level::BASELINE)) {
        for (&id, &FunctionUse { count, required }) in &feature.by_function {
            let function = functions.get(id);
            let row = |count: u64| json!([name, function.name, function.module, count, required > 0]);
            all.push(row(count));
            needing.extend((required > 0).then(|| row(required)));
        }
    }
    let columns = [
        Column::text("feature"),
        Column::name("function"),
        Column::text("module"),
        Column::count("count"),
        Column::text("required").in_text_if(false),
    ];
    let all = Table::new(columns.clone(), all).keyed("functions").largest_first("count");
    let needing =
        Table::new(columns, needing).titled("Functions that go beyond x86-64-v1").largest_first("count");
    (all.data_only(), needing.text_only())
}

/// Code that did not run, or is not in the trace, uses no features. That must not pass for a program that needs none.
fn demand_evidence(trace: &Trace, judged: u64, allowances: &Allowances, report: &mut Report) -> Result<()> {
    report.failures.extend(allowances.judge_losses(&[&Losses::of(trace)?]));
    if judged == 0 {
        report.failures.extend(allowances.judge_emptiness("none of the program's instructions is selected"));
    }
    let ending = Ending::of(trace)?;
    if ending.is_failure() {
        report.failures.extend(allowances.judge_ending(&format!("the run ended with {ending}")));
    }
    let parts: Vec<String> = trace.setup()?.parts.iter().map(ToString::to_string).collect();
    if !parts.is_empty() {
        report.notes.push(format!(
            "the gate judges only the part of the run that was recorded ({})",
            parts.join(", ")
        ));
    }
    Ok(())
}

struct Usage {
    /// Each feature that ran.
    features: BTreeMap<String, Feature>,
    total: u64,
    /// The instructions that could fail a gate: those that the kernel did not fit to the CPU.
    judged: u64,
}

fn gather(selection: &Selection) -> Result<Usage> {
    let (trace, functions, counts) = (selection.trace(), selection.functions()?, selection.counts()?);
    let (mut classes, mut ids, mut known) = (Vec::new(), FxHashMap::default(), FxHashMap::default());
    let mut keys = vec![None; trace.instructions().len()];
    let mut uses = FxHashMap::<(u32, FunctionId), u64>::default();
    let mut judged = 0;
    for (id, count) in counts.executed() {
        let (encoding, is_fitted) =
            (trace.instruction(id).encoding, selection.space != Space::Kernel && is_fitted(trace, id));
        let key = *known.entry((encoding, is_fitted)).or_insert_with(|| {
            *ids.entry(Class { demand: demand(trace.encoding(encoding)), is_fitted }).or_insert_with_key(
                |class| {
                    classes.push(class.clone());
                    classes.len() as u32 - 1
                },
            )
        });
        keys[id.index()] = Some(key);
        judged += if is_fitted { 0 } else { count };
        *uses.entry((key, functions.of(id))).or_default() += count;
    }
    let mut features = BTreeMap::<String, Feature>::new();
    let mut update = |key: u32, change: &dyn Fn(&mut Feature, bool)| {
        let Class { demand, is_fitted } = &classes[key as usize];
        let is_required = !demand.is_optional && !is_fitted;
        demand
            .features
            .iter()
            .for_each(|name| change(features.entry(name.clone()).or_default(), is_required));
    };
    for ((key, function), count) in uses {
        update(key, &|feature, is_required| {
            feature.count += count;
            let required = if is_required { count } else { 0 };
            feature.required += required;
            let in_function = feature.by_function.entry(function).or_default();
            in_function.count += count;
            in_function.required += required;
        });
    }
    let mut firsts = selection.first_uses(&keys, classes.len())?;
    firsts.sort_by_key(|first| (first.time, first.thread, first.number));
    for first in firsts {
        update(first.key, &|feature, is_required| {
            feature.first.get_or_insert(first);
            feature.first_required = feature.first_required.or(is_required.then_some(first));
        });
    }
    Ok(Usage { features, total: counts.total(), judged })
}

fn is_fitted(trace: &Trace, id: InstructionId) -> bool {
    let instruction = trace.instruction(id);
    instruction.address.is_kernel() || trace.module(instruction.module).path == b"[vdso]"
}

fn find_features(typed: &[String]) -> Result<Vec<String>> {
    let (known, mut found) = (features::names(), Vec::new());
    for text in typed {
        let (pattern, before) = (Pattern::new(&squeezed(text)), found.len());
        found.extend(known.iter().filter(|name| pattern.matches(&squeezed(name))).cloned());
        if found.len() == before {
            return Err(Pattern::new(text).unknown("CPU feature", known.iter().map(String::as_str)));
        }
    }
    Ok(found)
}
