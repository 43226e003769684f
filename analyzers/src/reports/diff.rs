//! Instructions per function, between two runs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use ptrec_cli::{grouped, parse_count};
use ptrec_trace::Trace;
use serde_json::{Value, json};

use super::{fact, gaps};
use crate::output::{Column, Format, Report, Table};
use crate::select::without_clone_suffix;
use crate::{Selection, Selectors};

/// A failed gate names no more functions than this.
const MOST_FAILURES: usize = 20;

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// The earlier run: a folder, a trace, or the output of `ptreport profile --format json`
    before: PathBuf,
    /// Fail if user instructions grew by more than this share or count, such as 2% or 10k
    #[arg(long, value_name = "PERCENT%|COUNT", value_parser = Allowance::parse)]
    max_increase: Option<Allowance>,
    /// Apply --max-increase to each function, and not to the total
    #[arg(long, requires = "max_increase")]
    per_function: bool,
    /// Let the gate pass although a trace has gaps
    #[arg(long)]
    allow_gaps: bool,
}

#[derive(Clone, Copy)]
enum Allowance {
    Percent(f64),
    Instructions(u64),
}

impl Allowance {
    fn parse(text: &str) -> Result<Self, String> {
        let parsed = match text.trim().strip_suffix('%') {
            Some(number) => {
                number.trim().parse().ok().filter(|it: &f64| it.is_finite() && *it >= 0.0).map(Self::Percent)
            }
            None => parse_count(text).ok().map(Self::Instructions),
        };
        parsed.ok_or_else(|| "expected a share or a count, such as 2%, 0.5% or 10k".to_owned())
    }

    fn is_exceeded(self, before: u64, after: u64) -> bool {
        let increase = after.saturating_sub(before);
        match self {
            Self::Percent(percent) => 100.0 * increase as f64 > percent * before as f64,
            Self::Instructions(count) => increase > count,
        }
    }
}

/// What must be equal for two runs' counts to be comparable.
pub fn environment(trace: &Trace) -> Value {
    let is_libc = |path: &[u8]| {
        let name = path.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
        ["libc.so", "libc-", "ld-musl"].iter().any(|prefix| name.starts_with(prefix.as_bytes()))
    };
    json!({
        "engine": trace.info().engine,
        "cpu-features": fact(trace, "cpu-features"),
        "cpuid": fact(trace, "cpuid"),
        "repeatable": fact(trace, "repeatable").is_some(),
        "libc": trace.modules().iter().find(|module| is_libc(&module.path)).and_then(|module| trace.symbols(module.symbols?).ok()).map(|symbols| hex::encode(symbols.build_id)),
    })
}

#[derive(Default)]
struct Run {
    /// By name, and whether it is the kernel's.
    functions: BTreeMap<(String, bool), u64>,
    gaps: u64,
    environment: Value,
}

impl Run {
    fn of(selection: &Selection) -> Result<Self> {
        let (trace, functions) = (selection.trace(), selection.functions()?);
        let mut counts = vec![0; functions.all().len()];
        selection.counts()?.executed().for_each(|(id, count)| counts[functions.of(id).index()] += count);
        let mut run = Self { gaps: gaps::count(trace), environment: environment(trace), ..Self::default() };
        functions
            .all()
            .iter()
            .zip(counts)
            .for_each(|(function, count)| run.add(&function.name, function.is_kernel, count));
        Ok(run)
    }

    fn open(path: &Path, selectors: &Selectors) -> Result<Self> {
        let opened = Trace::open(path);
        if matches!(opened, Err(ptrec_trace::Error::NotATrace(_))) && path.is_file() {
            let context = || {
                format!(
                    "{} is neither a trace nor the output of `ptreport profile --format json`",
                    path.display()
                )
            };
            return Self::of_profile(path).with_context(context);
        }
        Self::of(&Selection::new(&opened?, selectors).with_context(|| format!("in {}", path.display()))?)
    }

    fn of_profile(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path)?;
        let profile: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        let gaps = profile["gaps"].as_u64().unwrap_or(0);
        let mut run = Self { gaps, environment: profile["environment"].clone(), ..Self::default() };
        for row in profile["rows"].as_array().context("it has no rows")? {
            let (name, count) = row["function"]
                .as_str()
                .zip(row["self"].as_u64())
                .context("a row lacks `function` or `self`")?;
            run.add(name, row["kernel"] == true, count);
        }
        let sum = run
            .functions
            .values()
            .try_fold(0u64, |sum, count| sum.checked_add(*count))
            .filter(|sum| *sum <= i64::MAX as u64);
        let is_whole =
            sum.is_some() && profile["instructions"].as_u64().is_none_or(|total| sum == Some(total));
        ensure!(is_whole, "its rows do not add up to its total; save it without --top");
        Ok(run)
    }

    fn add(&mut self, name: &str, is_kernel: bool, count: u64) {
        if count > 0 {
            let sum = self.functions.entry((without_clone_suffix(name).to_owned(), is_kernel)).or_default();
            *sum = sum.saturating_add(count);
        }
    }

    fn user_instructions(&self) -> u64 {
        self.functions.iter().filter(|((_, is_kernel), _)| !is_kernel).map(|(_, count)| count).sum()
    }
}

fn relative_change(before: u64, after: u64) -> String {
    match before {
        0 if after > 0 => "new".to_owned(),
        _ => format!("{:+.2}%", 100.0 * (after as f64 - before as f64) / before.max(1) as f64),
    }
}

pub fn report(
    selection: &Selection,
    options: &Options,
    selectors: &Selectors,
    format: Format,
) -> Result<Report> {
    let (before, after) = (Run::open(&options.before, selectors)?, Run::of(selection)?);
    let mut rows = BTreeMap::<&(String, bool), [u64; 2]>::new();
    for (side, run) in [&before, &after].into_iter().enumerate() {
        run.functions.iter().for_each(|(key, count)| rows.entry(key).or_default()[side] = *count);
    }
    let totals = [before.user_instructions(), after.user_instructions()];
    let growth = |[before, after]: [u64; 2]| {
        format!("from {} to {} ({})", grouped(before), grouped(after), relative_change(before, after))
    };
    let mut report = Report::new(
        json!({"before": totals[0], "after": totals[1], "gaps": before.gaps.saturating_add(after.gaps)}),
    );
    report.heading.push(format!("User instructions went {}", growth(totals)));
    report.notes = warnings(&before, &after, options);

    if let Some(allowance) = options.max_increase {
        let user_rows = rows
            .iter()
            .filter(|((_, is_kernel), _)| !is_kernel)
            .map(|((name, _), counts)| (name.as_str(), *counts));
        let mut judged: Vec<_> =
            if options.per_function { user_rows.collect() } else { vec![("user instructions", totals)] };
        judged.retain(|(_, [before, after])| allowance.is_exceeded(*before, *after));
        judged.sort_by_key(|(_, [before, after])| std::cmp::Reverse(after - before));
        let failures = judged
            .iter()
            .take(MOST_FAILURES)
            .map(|(name, counts)| format!("failed: {name} grew {}", growth(*counts)));
        report.failures = failures
            .chain(gaps::gate_failure(before.gaps.saturating_add(after.gaps), options.allow_gaps))
            .collect();
    }
    let shown = rows.iter().filter(|(_, [before, after])| format != Format::Text || before != after);
    let rows = shown.map(|((name, is_kernel), &[before, after])| {
        json!([
            name,
            before,
            after,
            after.wrapping_sub(before).cast_signed(),
            relative_change(before, after),
            is_kernel
        ])
    });
    let columns = [
        Column::name("function"),
        Column::count("before"),
        Column::count("after"),
        Column::change("change"),
        Column::count("relative").text_only(),
        Column::text("kernel").in_text_if(false),
    ];
    Ok(report.with(Table::new(columns, rows).largest_first("change")))
}

fn warnings(before: &Run, after: &Run, options: &Options) -> Vec<String> {
    let (old, new) = (&before.environment, &after.environment);
    let subjects = [
        ("engine", "engines"),
        ("cpu-features", "CPU features"),
        ("cpuid", "--cpuid levels"),
        ("libc", "builds of libc"),
    ];
    let differing = subjects.into_iter().filter(|(key, _)| old.is_object() && old[key] != new[key]);
    let mut warnings: Vec<String> = differing
        .map(|(_, what)| format!("warning: the runs had different {what}, which alone can change the counts"))
        .collect();
    if options.max_increase.is_some() && [old, new].iter().any(|run| run["repeatable"] == false) {
        warnings.push(
            "counts can vary from run to run unless both are recorded with `ptrec --repeatable`".to_owned(),
        );
    }
    if before.gaps > 0 {
        warnings.push(format!("warning: the earlier run has {}", crate::output::counted(before.gaps, "gap")));
    }
    warnings
}
