//! How long a function's calls took, and how the slowest differ from the median.
//!
//! A function may have millions of calls, too many to keep a breakdown of each. So one pass only ranks them. A second
//! breaks down the slowest, and those just below the median. The mean of the latter is the *usual* call: a single
//! median call would carry its own accidents, and the error of its estimated time, into every comparison.
//!
//! A slow call is explained by *excess*, which is what a callee or a syscall cost beyond its cost in the usual call.
//! The most expensive callee would often be one that is expensive every time.

mod explain;
mod timer;

use std::cmp::Reverse;
use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use clap::Args;
use ptrec_cli::parse_count;
use ptrec_trace::Trace;
use serde_json::{Map, Value, json};

use super::interface::{CommonOptions, Reporter};
use super::row;
use crate::Selection;
use crate::analysis::RecorderShare;
use crate::filter::NamedCode;
use crate::output::{Column, Report, Table, counted};
use crate::time::{Clock, Cost, origin};
use explain::{Causes, Explainer};
use timer::{Breakdown, CallSink, Rank, TimedCall, time_calls};

const PERCENTILES: [(&str, f64); 6] =
    [("min", 0.0), ("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("p99.9", 0.999), ("max", 1.0)];
/// The calls between these ranks, as fractions of all, make the usual call. A wider band would be steadier, and less
/// like the median.
const USUAL_CALLS: RangeInclusive<f64> = 0.45..=0.5;

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// The function whose calls to time
    #[arg(id = "subject", value_name = "FUNCTION")]
    function: String,
    /// How many of the slowest calls to explain
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = parse_slowest)]
    slowest: u64,
}

impl Reporter for Options {
    fn run(&self, selection: &Selection, _: &CommonOptions) -> Result<Report> {
        report(selection, self)
    }
}

fn parse_slowest(text: &str) -> Result<u64, String> {
    Some(parse_count(text)?).filter(|&count| count > 0).ok_or_else(|| "expected at least 1".to_owned())
}

/// The first pass.
#[derive(Default)]
struct Ranks {
    all: Vec<Rank>,
    total: Cost,
}

impl CallSink for Ranks {
    const WANTS_BREAKDOWN: bool = false;

    fn add(&mut self, call: TimedCall) {
        self.all.push(call.rank());
        self.total += call.cost;
    }
}

impl Ranks {
    /// Leaves them sorted.
    fn of(selection: &Selection, is_subject: &[bool]) -> Result<Self> {
        let mut ranks = Self::default();
        time_calls(selection, is_subject, Self::default, |thread| {
            ranks.all.extend(thread.all);
            ranks.total += thread.total;
        })?;
        ranks.all.sort_unstable();
        Ok(ranks)
    }
}

/// The second pass.
struct Details {
    usual_ranks: RangeInclusive<Rank>,
    /// The rank of the quickest of the slow calls, and how many of those are wanted.
    slow_rank: Rank,
    most_slow_calls: usize,
    usual_calls: u64,
    /// Their sum, and in the end their mean.
    usual: Breakdown,
    slow: Vec<TimedCall>,
}

impl CallSink for Details {
    const WANTS_BREAKDOWN: bool = true;

    fn add(&mut self, call: TimedCall) {
        if self.usual_ranks.contains(&call.rank()) {
            self.add_usual(1, &call.breakdown);
        }
        // Without a clock, very many calls can tie.
        if call.rank() > self.slow_rank
            || (call.rank() == self.slow_rank && self.slow.len() < self.most_slow_calls)
        {
            self.slow.push(call);
        }
    }
}

impl Details {
    /// There must be a rank. The slow calls come slowest first.
    fn of(selection: &Selection, is_subject: &[bool], ranks: &[Rank], slow_calls: u64) -> Result<Self> {
        let most_slow_calls = (slow_calls as usize).clamp(1, ranks.len());
        let empty = || Self {
            usual_ranks: percentile(ranks, *USUAL_CALLS.start())..=percentile(ranks, *USUAL_CALLS.end()),
            slow_rank: ranks[ranks.len() - most_slow_calls],
            most_slow_calls,
            usual_calls: 0,
            usual: Breakdown::default(),
            slow: Vec::new(),
        };
        let mut details = empty();
        time_calls(selection, is_subject, empty, |thread| {
            details.add_usual(thread.usual_calls, &thread.usual);
            details.slow.extend(thread.slow);
        })?;
        for cost in details.usual.values_mut() {
            *cost = cost.divided_by(details.usual_calls);
        }
        details.slow.sort_by_key(|call| Reverse(call.rank()));
        details.slow.truncate(most_slow_calls);
        Ok(details)
    }

    fn add_usual(&mut self, calls: u64, sum: &Breakdown) {
        self.usual_calls += calls;
        for (contributor, cost) in sum {
            *self.usual.entry(*contributor).or_default() += *cost;
        }
    }
}

/// By the nearest-rank method, so it is always one of the values.
fn percentile<T: Copy>(sorted: &[T], fraction: f64) -> T {
    sorted[((fraction * sorted.len() as f64).ceil() as usize).clamp(1, sorted.len()) - 1]
}

fn report(selection: &Selection, options: &Options) -> Result<Report> {
    let functions = selection.functions()?;
    let mut is_subject = NamedCode::find(functions, &[], std::slice::from_ref(&options.function))?.functions;
    // `--module` and `--function` tell functions of one name apart. With `--callees`, the walk applies them.
    for function in functions.all() {
        is_subject[function.id.index()] &= selection.filter.code.counts_function(function.id);
    }
    let Ranks { all: ranks, total } = Ranks::of(selection, &is_subject)?;
    ensure!(
        !ranks.is_empty(),
        "no call of {} both begins and ends in the selected part of the trace",
        options.function
    );
    let Details { usual, slow, .. } = Details::of(selection, &is_subject, &ranks, options.slowest)?;

    let clock = Clock::of(selection.trace())?;
    let time_at = |fraction| clock.exists().then_some(percentile(&ranks, fraction).nanoseconds);
    let times: Map<String, Value> =
        PERCENTILES.iter().map(|&(name, fraction)| (name.into(), time_at(fraction).into())).collect();
    let mut report = Report::new(
        json!({"function": options.function, "calls": ranks.len(), "percentiles": times, "clock": clock.to_json()}),
    );
    report.heading.push(format!("{} of {}", counted(ranks.len() as u64, "call"), options.function));
    report.recorder = Some(RecorderShare::new(total.recorder_instructions, total.instructions));
    if clock.exists() {
        report.remarks.push(clock.note());
    } else {
        report.notes.push(clock.note());
    }

    // Times and instructions each have their own percentiles, so a row need not be of one call.
    let mut counts: Vec<u64> = ranks.iter().map(|rank| rank.instructions).collect();
    counts.sort_unstable();
    let rows =
        PERCENTILES.map(|(name, fraction)| json!([name, time_at(fraction), percentile(&counts, fraction)]));
    let columns =
        [Column::text("percentile"), Column::time("nanoseconds", "time"), Column::count("instructions")];
    let explainer = Explainer { functions, usual: &usual };
    Ok(report
        .with(Table::new(columns, rows).keyed("distribution"))
        .with(slowest_table(selection.trace(), &slow, &explainer, &clock)?)
        .with(explainer.comparison(&slow[0])))
}

fn slowest_table(trace: &Trace, calls: &[TimedCall], explainer: &Explainer, clock: &Clock) -> Result<Table> {
    let origin = origin(trace)?;
    let rows = calls.iter().map(|call| {
        let tid = trace.threads()[call.thread.index()].tid.0;
        let began = call.start.0.saturating_sub(origin.0);
        let Causes { callee, syscall } = explainer.causes(call);
        let cells = clock.cells(call.cost).into_iter().chain([syscall.into(), callee.into()]);
        row(json!([tid, call.numbers.start, call.numbers.end, began, call.cost.instructions]), cells)
    });
    let call = [
        Column::id("tid"),
        Column::id("from"),
        Column::id("to"),
        Column::time("start_nanoseconds", "began at"),
        Column::count("instructions"),
    ];
    let causes = [
        Column::text("syscall").titled("waiting in"),
        Column::name("callee").titled("most of the excess in"),
    ];
    let table = Table::new([&call[..], &clock.columns("time"), &causes].concat(), rows);
    Ok(table.keyed("slowest").titled("The slowest calls"))
}
