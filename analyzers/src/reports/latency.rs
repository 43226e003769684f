//! How long a function's calls took, and how the slowest differ from the median.
//!
//! One pass times the calls. A second breaks down only the slowest, and those around the median.

use std::cmp::Reverse;
use std::ops::{Range, RangeInclusive};

use anyhow::{Result, ensure};
use clap::Args;
use ptrec_cli::parse_count;
use ptrec_trace::{Marker, MarkerKind, Syscall, Thread, ThreadId, Time};
use rustc_hash::FxHashMap;
use serde_json::{Map, Value, json};

use super::row;
use crate::linux::call_name;
use crate::output::{Column, Report, Table, counted};
use crate::select::NamedCode;
use crate::time::{Clock, Cost, Meter, origin};
use crate::walk::RecorderShare;
use crate::{Analyzer, FunctionId, Functions, Needs, Place, Selection, StackChange, Stretch};

const PERCENTILES: [(&str, f64); 6] =
    [("min", 0.0), ("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("p99.9", 0.999), ("max", 1.0)];
const COMPARED_PARTS: usize = 12;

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

fn parse_slowest(text: &str) -> Result<u64, String> {
    Some(parse_count(text)?).filter(|&count| count > 0).ok_or_else(|| "expected at least 1".to_owned())
}

/// Calls are ranked by nanoseconds, and then by instructions.
type Rank = (u64, u64);

/// Where a call's cost went. A syscall's is also part of the callee that made it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Part {
    OwnCode,
    Callee(FunctionId),
    Syscall(Syscall),
}

type Parts = FxHashMap<Part, Cost>;

struct Call {
    thread: ThreadId,
    numbers: Range<u64>,
    start: Time,
    cost: Cost,
    parts: Parts,
}

impl Call {
    fn rank(&self) -> Rank {
        (self.cost.elapsed, self.cost.instructions)
    }
}

/// Follows the outermost calls of the function that begin and end in the selection.
struct Timer<'a, F> {
    is_subject: &'a [bool],
    meter: Meter,
    thread: ThreadId,
    stack: Vec<FunctionId>,
    /// The call under way, and its place on the stack.
    open: Option<(Call, usize)>,
    syscall: Option<(Syscall, Time)>,
    keeps_parts: bool,
    results: F,
}

trait Results {
    fn add(&mut self, call: Call);
}

impl<F: Results> Analyzer for Timer<'_, F> {
    fn instructions(&mut self, stretch: &Stretch, place: &Place) -> Result<()> {
        if let Some((call, level)) = &mut self.open {
            let cost = self.meter.add(stretch, place);
            call.cost += cost;
            if self.keeps_parts {
                *call
                    .parts
                    .entry(self.stack.get(*level + 1).map_or(Part::OwnCode, |&it| Part::Callee(it)))
                    .or_default() += cost;
            }
        }
        Ok(())
    }

    fn marker(&mut self, marker: &Marker, place: &Place) -> Result<()> {
        match (&marker.kind, &mut self.open) {
            _ if place.is_crossing() => {}
            (MarkerKind::Syscall { call, .. }, Some(_)) if self.keeps_parts => {
                self.syscall = Some((*call, marker.time))
            }
            (
                MarkerKind::SyscallResult { .. } | MarkerKind::SegmentEnd(ptrec_trace::Segment::Syscall(_)),
                Some((open, _)),
            ) => {
                if let Some((call, start)) = self.syscall.take() {
                    open.parts.entry(Part::Syscall(call)).or_default().elapsed += marker.time.0 - start.0;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn stack_changed(&mut self, change: StackChange, number: u64) -> Result<()> {
        if let StackChange::Call(function) | StackChange::Resume(function) = change {
            if self.open.is_none()
                && change == StackChange::Call(function)
                && self.is_subject[function.index()]
            {
                let (start, cost, parts) =
                    (self.meter.timeline.time_at(number), Cost::default(), Parts::default());
                self.open = Some((
                    Call { thread: self.thread, numbers: number..number, start, cost, parts },
                    self.stack.len(),
                ));
            }
            self.stack.push(function);
            return Ok(());
        }
        self.stack.pop();
        if let Some((call, _)) = self.open.take_if(|(_, level)| *level == self.stack.len())
            && matches!(change, StackChange::Return(_))
        {
            self.results.add(Call { numbers: call.numbers.start..number, ..call });
        }
        Ok(())
    }
}

/// The first pass: every call's rank.
struct Ranks {
    first_selected: u64,
    all: Vec<Rank>,
    total: Cost,
}

impl Results for Ranks {
    fn add(&mut self, call: Call) {
        if call.cost.instructions > 0 && call.numbers.start >= self.first_selected {
            self.all.push(call.rank());
            self.total += call.cost;
        }
    }
}

/// The second pass.
struct Details {
    first_selected: u64,
    usual_ranks: RangeInclusive<Rank>,
    slow_rank: Rank,
    most_slow_calls: usize,
    usual: (u64, Parts),
    slow: Vec<Call>,
}

impl Results for Details {
    fn add(&mut self, call: Call) {
        if call.cost.instructions == 0 || call.numbers.start < self.first_selected {
            return;
        }
        if self.usual_ranks.contains(&call.rank()) {
            self.usual.0 += 1;
            call.parts.iter().for_each(|(part, cost)| *self.usual.1.entry(*part).or_default() += *cost);
        }
        if call.rank() > self.slow_rank
            || (call.rank() == self.slow_rank && self.slow.len() < self.most_slow_calls)
        {
            self.slow.push(call);
        }
    }
}

fn time_calls<F: Results + Send>(
    selection: &Selection,
    is_subject: &[bool],
    keeps_parts: bool,
    results: impl Fn(u64) -> F + Sync,
    mut finish: impl FnMut(F),
) -> Result<()> {
    let begin = |thread: &Thread| {
        let (meter, results) =
            (Meter::new(selection.trace(), thread.id)?, results(selection.window(thread.id).start));
        Ok(Timer {
            is_subject,
            meter,
            thread: thread.id,
            stack: Vec::new(),
            open: None,
            syscall: None,
            keeps_parts,
            results,
        })
    };
    selection.analyze(Needs::Stack, begin, |timer| {
        finish(timer.results);
        Ok(())
    })
}

fn percentile<T: Copy>(sorted: &[T], fraction: f64) -> T {
    sorted[((fraction * sorted.len() as f64).ceil() as usize).clamp(1, sorted.len()) - 1]
}

pub fn report(selection: &Selection, options: &Options) -> Result<Report> {
    let (trace, functions) = (selection.trace(), selection.functions()?);
    let mut is_subject = NamedCode::find(functions, &[], std::slice::from_ref(&options.function))?.functions;
    // `--module` and `--function` tell functions of one name apart. With `--callees`, the walk applies them.
    for function in functions.all() {
        is_subject[function.id.index()] &= selection.counts_function(function.id);
    }
    let (mut ranks, mut total) = (Vec::new(), Cost::default());
    let begin = |first_selected| Ranks { first_selected, all: Vec::new(), total: Cost::default() };
    time_calls(selection, &is_subject, false, begin, |thread| {
        ranks.extend(thread.all);
        total += thread.total;
    })?;
    ensure!(
        !ranks.is_empty(),
        "no call of {} both begins and ends in the selected part of the trace",
        options.function
    );
    ranks.sort_unstable();

    let most_slow_calls = (options.slowest as usize).clamp(1, ranks.len());
    let (mut usual_calls, mut usual, mut slow) = (0, Parts::default(), Vec::new());
    let begin = |first_selected| Details {
        first_selected,
        usual_ranks: percentile(&ranks, 0.45)..=percentile(&ranks, 0.5),
        slow_rank: ranks[ranks.len() - most_slow_calls],
        most_slow_calls,
        usual: Default::default(),
        slow: Vec::new(),
    };
    time_calls(selection, &is_subject, true, begin, |thread| {
        usual_calls += thread.usual.0;
        thread.usual.1.into_iter().for_each(|(part, cost)| *usual.entry(part).or_default() += cost);
        slow.extend(thread.slow);
    })?;
    usual.values_mut().for_each(|cost| *cost = cost.divided_by(usual_calls));
    slow.sort_by_key(|call| Reverse(call.rank()));
    slow.truncate(most_slow_calls);

    let (clock, origin) = (Clock::of(trace)?, origin(trace)?);
    let mut counts: Vec<u64> = ranks.iter().map(|rank| rank.1).collect();
    counts.sort_unstable();
    let times = PERCENTILES.map(|(_, fraction)| clock.exists().then_some(percentile(&ranks, fraction).0));
    let by_name: Map<String, Value> =
        PERCENTILES.iter().zip(times).map(|((name, _), time)| ((*name).into(), time.into())).collect();
    let mut report = Report::new(
        json!({"function": options.function, "calls": ranks.len(), "percentiles": by_name, "clock": clock.to_json()}),
    );
    report.heading.push(format!("{} of {}", counted(ranks.len() as u64, "call"), options.function));
    report.recorder = Some(RecorderShare::new(total.recorder_instructions, total.instructions));
    if clock.exists() { &mut report.remarks } else { &mut report.notes }.push(clock.note());

    let rows = PERCENTILES
        .iter()
        .zip(times)
        .map(|(&(name, fraction), time)| json!([name, time, percentile(&counts, fraction)]));
    let columns =
        [Column::text("percentile"), Column::time("nanoseconds", "time"), Column::count("instructions")];
    let distribution = Table::new(columns, rows).keyed("distribution");

    let explainer = Explainer { functions, usual: &usual };
    let rows = slow.iter().map(|call| {
        let (tid, began) =
            (trace.threads()[call.thread.index()].tid.0, call.start.0.saturating_sub(origin.0));
        let (callee, syscall) = explainer.culprits(call);
        let cells = clock.cells(call.cost).into_iter().chain([syscall.into(), callee.into()]);
        row(json!([tid, call.numbers.start, call.numbers.end, began, call.cost.instructions]), cells)
    });
    let place = [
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
    let slowest = Table::new([&place[..], &clock.columns("time"), &causes].concat(), rows)
        .keyed("slowest")
        .titled("The slowest calls");
    Ok(report.with(distribution).with(slowest).with(explainer.comparison(&slow[0])))
}

/// Compares calls with the mean of those around the median.
struct Explainer<'a> {
    functions: &'a Functions<'a>,
    usual: &'a Parts,
}

impl Explainer<'_> {
    fn name(&self, part: Part) -> String {
        match part {
            Part::OwnCode => "(its own code)".to_owned(),
            Part::Callee(function) => self.functions.get(function).name.clone(),
            Part::Syscall(call) => call_name(call).into_owned(),
        }
    }

    /// A call's parts with their usual cost, the greatest excess first.
    fn by_excess(&self, call: &Call) -> Vec<(Part, Cost, Cost)> {
        let with_usual =
            |(part, cost): (&Part, &Cost)| (*part, *cost, self.usual.get(part).copied().unwrap_or_default());
        let mut parts: Vec<_> = call.parts.iter().map(with_usual).collect();
        let excess = |cost: u64, usual: u64| Reverse(i128::from(cost) - i128::from(usual));
        parts.sort_by_cached_key(|(part, cost, usual)| {
            (
                excess(cost.elapsed, usual.elapsed),
                excess(cost.instructions, usual.instructions),
                self.name(*part),
            )
        });
        parts
    }

    /// The callee with the greatest excess, and the syscall that explains at least half as much.
    fn culprits(&self, call: &Call) -> (Option<String>, Option<String>) {
        let (syscalls, callees): (Vec<_>, Vec<_>) =
            self.by_excess(call).into_iter().partition(|it| matches!(it.0, Part::Syscall(_)));
        let excess = |(_, cost, usual): &(Part, Cost, Cost)| cost.elapsed.saturating_sub(usual.elapsed);
        let syscall = syscalls.first().filter(|it| excess(it) > callees.first().map_or(0, excess) / 2);
        (callees.first().map(|it| self.name(it.0)), syscall.map(|it| self.name(it.0)))
    }

    fn comparison(&self, call: &Call) -> Table {
        let rows = self.by_excess(call).into_iter().map(|(part, cost, usual)| {
            let is_syscall = matches!(part, Part::Syscall(_));
            let [count, usual_count] = [cost, usual].map(|cost| (!is_syscall).then_some(cost.instructions));
            json!([
                self.name(part),
                if is_syscall { "syscall" } else { "code" },
                cost.elapsed,
                usual.elapsed,
                count,
                usual_count
            ])
        });
        let columns = [
            Column::name("callee"),
            Column::text("kind"),
            Column::time("slowest_nanoseconds", "slowest"),
            Column::time("median_nanoseconds", "median"),
            Column::count("slowest_instructions").titled("instructions"),
            Column::count("median_instructions").titled("median"),
        ];
        Table::new(columns, rows.take(COMPARED_PARTS))
            .keyed("comparison")
            .titled("The slowest call against the median")
    }
}
