//! Which CPU features ran, and the gate that holds a program to a level.
//!
//! A feature that ran is not always *required*. Older CPUs accept some new encodings, such as `endbr64`, and the kernel
//! fits its own code and the vDSO to the CPU. Those uses are listed, but neither raise the level nor fail `--max`.
//!
//! The counts say which features ran. Only their first uses need a walk, and that skips most of the trace.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::{ArgGroup, Args};
use ptrec_trace::{EncodingId, InstructionId, Trace};
use ptrec_x86::Level;
use rustc_hash::FxHashMap;
use serde_json::json;

use super::ending::RunEnding;
use super::gate::{Allowances, GATE, Losses};
use super::interface::{CommonOptions, ReportKind, Reporter};
use crate::code::features::{self, Demand, demand, level_of, normalized};
use crate::code::{Disassembler, Syntax, UNKNOWN};
use crate::facts::Facts;
use crate::filter::Pattern;
use crate::output::{Column, Report, Table, counted};
use crate::walk::{FirstUse, first_uses};
use crate::{FunctionId, Functions, Selection, Space};

#[derive(Args, Default)]
#[group(skip)]
#[command(group = ArgGroup::new(GATE).args(["max", "deny"]).multiple(true))]
pub struct Options {
    /// Fail if anything ran that this level does not promise, such as x86-64-v2
    #[arg(long, value_name = "LEVEL")]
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

impl Reporter for Options {
    fn kind(&self) -> ReportKind {
        ReportKind { is_gate: self.is_gate(), ..ReportKind::TABLES }
    }

    fn run(&self, selection: &Selection, _: &CommonOptions) -> Result<Report> {
        report(selection, self)
    }
}

impl Options {
    fn is_gate(&self) -> bool {
        self.max.is_some() || !self.deny.is_empty()
    }
}

/// Instructions that ask the same of the CPU.
#[derive(Clone, PartialEq, Eq, Hash)]
struct DemandClass {
    demand: Demand,
    /// The kernel fits its own code and the vDSO to the CPU, so they ask nothing of it.
    is_fitted: bool,
}

impl DemandClass {
    fn is_required(&self) -> bool {
        !self.demand.is_optional && !self.is_fitted
    }
}

#[derive(Default)]
struct FeatureUse {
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
    let policy = Policy {
        max: options.max,
        denied: find_features(&options.deny)?,
        allowed: find_features(&options.allow)?,
    };
    let trace = selection.trace();
    let functions = selection.functions()?;
    let FeatureUses { features, total, judged } = gather(selection)?;
    let required =
        || features.iter().filter(|(_, feature)| feature.required > 0).map(|(name, _)| name.as_str());
    let level = required().filter_map(level_of).max().unwrap_or(Level::V1);
    let extras: Vec<&str> = required().filter(|name| level_of(name).is_none()).collect();

    let mut report =
        Report::new(json!({"level": level.to_string(), "also_needs": extras, "instructions": total}));
    let beyond = if extras.is_empty() { String::new() } else { format!(", and {}", extras.join(", ")) };
    report.heading.push(format!("{} needed {level}{beyond}", counted(total, "instruction")));
    if options.is_gate() {
        report.failures = policy.failures(trace, functions, &features);
        demand_evidence(trace, judged, &options.allowances, &mut report)?;
        if let Some(first) = features.get(UNKNOWN).and_then(|feature| feature.first)
            && !options.allowances.allow_gaps
        {
            let instruction = describe(trace, functions, first);
            report.failures.push(format!(
                "failed: the features of {instruction} are unknown; --allow-gaps judges the rest"
            ));
        }
    }
    let (all_users, needing_users) = function_tables(&features, functions);
    Ok(report.with(feature_table(trace, functions, &features, total)).with(all_users).with(needing_users))
}

/// `--max`, `--deny` and `--allow`, with their patterns resolved to names.
struct Policy {
    max: Option<Level>,
    denied: Vec<String>,
    allowed: Vec<String>,
}

impl Policy {
    fn failures(
        &self,
        trace: &Trace,
        functions: &Functions,
        features: &BTreeMap<String, FeatureUse>,
    ) -> Vec<String> {
        let mut failures = Vec::new();
        for (name, feature) in features.iter().filter(|(name, _)| *name != UNKNOWN) {
            if let Some((first, why)) = self.violation(name, feature) {
                failures.push(format!(
                    "failed: {name} {why}, and first ran as {}",
                    describe(trace, functions, first)
                ));
            }
        }
        if !failures.is_empty() && features.contains_key("cpuid") && !Facts::of(trace).limits_cpuid {
            let level = self.max.map_or("LEVEL".to_owned(), |max| max.to_string());
            failures.push(format!(
                "the program read CPUID, and may have chosen that code for this CPU, as glibc does; \
                 to see what it runs on an older one, record with `ptrec --cpuid {level}`"
            ));
        }
        failures
    }

    /// The first use of a feature that breaks the policy, and how it does.
    fn violation(&self, name: &String, feature: &FeatureUse) -> Option<(FirstUse, String)> {
        let level = level_of(name);
        // Denying a level's feature asks whether a CPU without it would do, so `tzcnt` passes `--deny bmi1`. Any other
        // feature is denied in all its uses, or `--deny cet_ibt` could never fail.
        let first_denied = if level.is_some() { feature.first_required } else { feature.first };
        if let Some(first) = first_denied.filter(|_| self.denied.contains(name)) {
            return Some((first, "is denied".to_owned()));
        }
        let max = self.max?;
        let first = feature.first_required?;
        let is_above = level.is_none_or(|level| level > max) && !self.allowed.contains(name);
        is_above.then(|| (first, format!("is not in {max}")))
    }
}

/// An instruction's text, and where and when it ran.
fn describe(trace: &Trace, functions: &Functions, first: FirstUse) -> String {
    let instruction = trace.instruction(first.instruction);
    let encoding = trace.encoding(instruction.encoding);
    let text = Disassembler::new(Syntax::Intel).text(encoding.bytes(), encoding.mode, instruction.address);
    let symbol = functions.symbol(instruction);
    let module = &functions.containing(first.instruction).module;
    let line = functions.source_line(instruction).map_or(String::new(), |line| format!(", {line}"));
    let tid = trace.threads()[first.thread.index()].tid;
    format!("`{text}` at {symbol} in {module}{line} (thread {tid}, instruction {})", first.number)
}

fn feature_table(
    trace: &Trace,
    functions: &Functions,
    features: &BTreeMap<String, FeatureUse>,
    total: u64,
) -> Table {
    let rows = features.iter().map(|(name, feature)| {
        let first = feature.first_required.or(feature.first);
        let instruction = first.map(|first| trace.instruction(first.instruction));
        json!([
            name,
            feature.count,
            level_of(name).map(|level| level.to_string()),
            feature.required > 0,
            first.map(|first| &functions.containing(first.instruction).module),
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
        Column::text("first_address").data_only(),
        Column::id("first_tid").data_only(),
        Column::id("first_n").data_only(),
    ];
    Table::new(columns, rows).largest_first("count")
}

/// The functions that use each feature beyond x86-64-v1: all of them for JSON, and for the text those that need it.
/// A function whose only `bmi1` is `tzcnt` passes every gate, and must not be shown as going beyond a level.
fn function_tables(features: &BTreeMap<String, FeatureUse>, functions: &Functions) -> (Table, Table) {
    let mut all = Vec::new();
    let mut needing = Vec::new();
    for (name, feature) in features.iter().filter(|(name, _)| level_of(name) != Some(Level::V1)) {
        for (&id, &FunctionUse { count, required }) in &feature.by_function {
            let function = functions.get(id);
            let row = |count: u64| json!([name, function.name, function.module, count, required > 0]);
            all.push(row(count));
            if required > 0 {
                needing.push(row(required));
            }
        }
    }
    let columns = [
        Column::text("feature"),
        Column::name("function"),
        Column::text("module"),
        Column::count("count"),
        Column::text("required").data_only(),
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
    let ending = RunEnding::of(trace)?;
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

struct FeatureUses {
    /// Each feature that ran.
    features: BTreeMap<String, FeatureUse>,
    total: u64,
    /// The instructions that could fail a gate: those that the kernel did not fit to the CPU.
    judged: u64,
}

/// Gives each distinct [`DemandClass`] a key: its index in `all`.
#[derive(Default)]
struct Classes {
    all: Vec<DemandClass>,
    keys: FxHashMap<DemandClass, u32>,
    /// Saves decoding an encoding twice.
    by_encoding: FxHashMap<(EncodingId, bool), u32>,
}

impl Classes {
    fn key(&mut self, trace: &Trace, encoding: EncodingId, is_fitted: bool) -> u32 {
        *self.by_encoding.entry((encoding, is_fitted)).or_insert_with(|| {
            let class = DemandClass { demand: demand(trace.encoding(encoding)), is_fitted };
            *self.keys.entry(class).or_insert_with_key(|class| {
                self.all.push(class.clone());
                self.all.len() as u32 - 1
            })
        })
    }
}

fn gather(selection: &Selection) -> Result<FeatureUses> {
    let trace = selection.trace();
    let functions = selection.functions()?;
    let counts = selection.counts()?;
    // Whoever asks for the kernel's code alone wants that judged.
    let judges_kernel = selection.filter.code.space == Space::Kernel;

    let mut classes = Classes::default();
    let mut keys = vec![None; trace.instructions().len()];
    let mut uses = FxHashMap::<(u32, FunctionId), u64>::default();
    let mut judged = 0;
    for (id, count) in counts.executed() {
        let is_fitted = !judges_kernel && is_fitted(trace, id);
        let key = classes.key(trace, trace.instruction(id).encoding, is_fitted);
        keys[id.index()] = Some(key);
        judged += if is_fitted { 0 } else { count };
        *uses.entry((key, functions.of(id))).or_default() += count;
    }

    let mut features = BTreeMap::<String, FeatureUse>::new();
    for ((key, function), count) in uses {
        let class = &classes.all[key as usize];
        let required = if class.is_required() { count } else { 0 };
        for name in &class.demand.features {
            let feature = features.entry(name.clone()).or_default();
            feature.count += count;
            feature.required += required;
            let in_function = feature.by_function.entry(function).or_default();
            in_function.count += count;
            in_function.required += required;
        }
    }

    let mut firsts = first_uses(&selection.filter, &keys, classes.all.len())?;
    firsts.sort_by_key(|first| (first.time, first.thread, first.number));
    for first in firsts {
        let class = &classes.all[first.key as usize];
        for name in &class.demand.features {
            let feature = features.entry(name.clone()).or_default();
            feature.first.get_or_insert(first);
            if class.is_required() {
                feature.first_required.get_or_insert(first);
            }
        }
    }
    Ok(FeatureUses { features, total: counts.total(), judged })
}

fn is_fitted(trace: &Trace, id: InstructionId) -> bool {
    let instruction = trace.instruction(id);
    instruction.address.is_kernel() || trace.module(instruction.module).path == b"[vdso]"
}

fn find_features(typed: &[String]) -> Result<Vec<String>> {
    let known = features::names();
    let mut found = Vec::new();
    for text in typed {
        let pattern = Pattern::new(&normalized(text));
        let before = found.len();
        found.extend(known.iter().filter(|name| pattern.matches(&normalized(name))).cloned());
        if found.len() == before {
            return Err(Pattern::new(text).unknown("CPU feature", known.iter().map(String::as_str)));
        }
    }
    Ok(found)
}
