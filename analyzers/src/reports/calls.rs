//! The indented call trace.
//!
//! A call's line comes before those of its callees and holds its total cost, so lines wait until their call ends.
//! A first pass finds the cost of the few calls that would keep too many waiting.

use std::collections::VecDeque;
use std::io::Write;

use anyhow::Result;
use clap::Args;
use ptrec_cli::{grouped, parse_count, parse_duration, printable};
use ptrec_trace::{Marker, MarkerKind, Thread, Time};
use rustc_hash::FxHashMap;
use serde_json::json;

use super::view::markers::describe;
use crate::output::{Format, Report, begin_records, duration, write_record};
use crate::time::{Clock, Cost, Meter};
use crate::walk::{Order, Sink};
use crate::{Analyzer, FunctionId, Functions, Needs, Place, Selection, StackChange, Stretch};

const MOST_WAITING_LINES: u64 = 1 << 12;
/// Deeper calls show their depth as a number.
const DEEPEST_INDENT: usize = 60;

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// Show only this many levels
    #[arg(long, value_name = "N", value_parser = parse_count)]
    depth: Option<u64>,
    /// Show only calls of at least this many instructions, or this long, such as 10k or 50us
    #[arg(long, value_name = "COUNT|TIME", value_parser = Minimum::parse)]
    min: Option<Minimum>,
}

/// The least that a call must cost to be shown.
#[derive(Clone, Copy)]
pub enum Minimum {
    Instructions(u64),
    Nanoseconds(u128),
}

impl Minimum {
    pub fn parse(text: &str) -> Result<Self, String> {
        let time = || parse_duration(text).map(|time| Self::Nanoseconds(time.as_nanos()));
        parse_count(text)
            .map(Self::Instructions)
            .or_else(|_| time())
            .or(Err("expected a count or a time, such as 10k or 50us".to_owned()))
    }

    pub fn admits(self, cost: Cost) -> bool {
        match self {
            Self::Instructions(least) => cost.instructions >= least,
            Self::Nanoseconds(least) => u128::from(cost.elapsed) >= least,
        }
    }
}

pub fn print(selection: &Selection, options: &Options, format: Format) -> Result<Report> {
    let (functions, clock) = (selection.functions()?, Clock::of(selection.trace())?);
    let columns = [
        &["n", "pid", "tid", "depth", "function", "module", "instructions", "whole"],
        &Clock::KEYS[..],
        &["gap"],
    ]
    .concat();
    let mut out = begin_records(format, &columns)?;
    if format == Format::Text {
        writeln!(out, "{:>14}  {:>14}  {:>8}  function", "n", "instructions", "time")?;
    }
    selection.list(Order::Thread, &mut out, |thread, sink| {
        let mut survey = Tracer::new(selection, options, thread, None)?;
        selection.walk(thread, Needs::Stack, &mut survey)?;
        let output =
            Output { sink, format, columns: &columns, clock: &clock, functions, thread, has_heading: false };
        let mut tracer = Tracer::new(selection, options, thread, Some(output))?;
        tracer.long_calls = survey.long_calls;
        selection.walk(thread, Needs::Stack, &mut tracer)
    })?;
    out.flush()?;
    Ok(Report::printed(clock.exists().then(|| clock.note())))
}

struct Frame {
    function: FunctionId,
    /// Where the call began, if that is in the trace.
    called_at: Option<u64>,
    /// Whether it, or under `--callees` one of its callers, is named by the selectors.
    is_chosen: bool,
    /// How many shown calls are at or below it.
    depth: usize,
    /// Its place among the lines, and the meter at its first selected instruction.
    line: Option<(u64, Cost)>,
}

enum Line {
    /// `outcome` is the cost, and whether the call ended. It is `None` while the line waits.
    Call {
        function: FunctionId,
        number: u64,
        depth: usize,
        began: bool,
        outcome: Option<(Cost, bool)>,
    },
    Marker {
        text: String,
        number: u64,
        depth: usize,
        is_gap: bool,
    },
}

struct Tracer<'a, 't, 'o> {
    selection: &'a Selection<'t>,
    functions: &'a Functions<'t>,
    options: &'a Options,
    meter: Meter,
    stack: Vec<Frame>,
    /// How many frames, from the bottom, have had a selected instruction.
    opened: usize,
    lines: u64,
    waiting: VecDeque<Line>,
    long_calls: FxHashMap<u64, (Cost, bool)>,
    /// `None` in the first pass.
    output: Option<Output<'a, 't, 'o>>,
}

impl<'a, 't, 'o> Tracer<'a, 't, 'o> {
    fn new(
        selection: &'a Selection<'t>,
        options: &'a Options,
        thread: &Thread,
        output: Option<Output<'a, 't, 'o>>,
    ) -> Result<Self> {
        Ok(Self {
            selection,
            functions: selection.functions()?,
            options,
            meter: Meter::new(selection.trace(), thread.id)?,
            stack: Vec::new(),
            opened: 0,
            lines: 0,
            waiting: VecDeque::new(),
            long_calls: FxHashMap::default(),
            output,
        })
    }

    fn add(&mut self, line: impl FnOnce() -> Line) -> Result<()> {
        self.lines += 1;
        self.waiting.extend(self.output.is_some().then(line));
        self.flush()
    }

    fn flush(&mut self) -> Result<()> {
        let Some(output) = &mut self.output else { return Ok(()) };
        while !matches!(self.waiting.front(), Some(Line::Call { outcome: None, .. }))
            && let Some(line) = self.waiting.pop_front()
        {
            output.write(&line, self.options.min)?;
        }
        Ok(())
    }

    fn shows_depth(&self, depth: usize) -> bool {
        self.options.depth.is_none_or(|levels| (depth as u64) < levels)
    }

    fn depth_below(&self, index: usize) -> usize {
        self.stack[..index].last().map_or(0, |frame| frame.depth)
    }
}

impl Analyzer for Tracer<'_, '_, '_> {
    fn instructions(&mut self, stretch: &Stretch, _: &Place) -> Result<()> {
        let number = stretch.numbers().start;
        for index in std::mem::replace(&mut self.opened, self.stack.len())..self.stack.len() {
            let (depth, Frame { function, called_at, .. }) = (self.depth_below(index), &self.stack[index]);
            if self.stack[index].depth > depth && self.shows_depth(depth) {
                let (function, began) = (*function, *called_at == Some(number));
                let outcome = self.output.as_ref().and_then(|_| self.long_calls.remove(&self.lines));
                self.stack[index].line = Some((self.lines, self.meter.total));
                self.add(|| Line::Call { function, number, depth, began, outcome })?;
            }
        }
        self.meter.add(stretch);
        Ok(())
    }

    fn marker(&mut self, marker: &Marker, place: &Place) -> Result<()> {
        let (depth, trace) = (self.depth_below(self.stack.len()), self.selection.trace());
        let is_gap = matches!(marker.kind, MarkerKind::Gap(_));
        let is_event = matches!(
            marker.kind,
            MarkerKind::Syscall { .. }
                | MarkerKind::Signal { .. }
                | MarkerKind::FatalSignal(_)
                | MarkerKind::Exec { .. }
        );
        let is_shown = is_gap || (is_event && self.options.min.is_none() && self.shows_depth(depth));
        if !is_shown {
            return Ok(());
        }
        self.add(|| Line::Marker {
            text: describe(trace, marker, place, |_| None).0,
            number: marker.position,
            depth,
            is_gap,
        })
    }

    fn stack_changed(&mut self, change: StackChange, number: u64) -> Result<()> {
        if let StackChange::Call(function) | StackChange::Resume(function) = change {
            let inherits = self.selection.callees && self.stack.last().is_some_and(|caller| caller.is_chosen);
            let is_chosen = inherits || self.selection.has_function(function);
            let is_shown = is_chosen && !self.functions.get(function).is_trampoline;
            let depth = self.depth_below(self.stack.len()) + usize::from(is_shown);
            let called_at = matches!(change, StackChange::Call(_)).then_some(number);
            self.stack.push(Frame { function, called_at, is_chosen, depth, line: None });
            return Ok(());
        }
        let line = self.stack.pop().and_then(|frame| frame.line);
        self.opened = self.opened.min(self.stack.len());
        let Some((line, start)) = line else { return Ok(()) };
        let (result, age) =
            ((self.meter.total - start, matches!(change, StackChange::Return(_))), self.lines - line);
        if self.output.is_none() && age > MOST_WAITING_LINES {
            self.long_calls.insert(line, result);
        }
        let index = self.waiting.len().checked_sub(age as usize);
        if let Some(Line::Call { outcome, .. }) = index.and_then(|index| self.waiting.get_mut(index)) {
            *outcome = Some(result);
        }
        self.flush()
    }
}

struct Output<'a, 't, 'o> {
    sink: &'a mut Sink<'o>,
    format: Format,
    columns: &'a [&'a str],
    clock: &'a Clock,
    functions: &'a Functions<'t>,
    thread: &'t Thread,
    has_heading: bool,
}

impl Output<'_, '_, '_> {
    fn write(&mut self, line: &Line, minimum: Option<Minimum>) -> Result<()> {
        let Thread { pid, tid, name, .. } = self.thread;
        let (number, depth, call, text) = match *line {
            Line::Call { function, number, depth, began, outcome } => {
                let (cost, ended) = outcome.unwrap_or_default();
                if minimum.is_some_and(|minimum| !minimum.admits(cost)) {
                    return Ok(());
                }
                let function = self.functions.get(function);
                (number, depth, Some((function, cost, began, ended)), &function.name)
            }
            Line::Marker { is_gap: false, .. } if self.format != Format::Text => return Ok(()),
            Line::Marker { ref text, number, depth, .. } => (number, depth, None, text),
        };
        let out = self.sink.at(Time(0))?;
        if self.format != Format::Text {
            let mut record = json!({"n": number, "pid": pid.0, "tid": tid.0, "depth": depth});
            if let Some((function, cost, began, ended)) = call {
                let own =
                    [json!(text), json!(function.module), json!(cost.instructions), json!(began && ended)];
                let values = own.into_iter().chain(self.clock.cells(cost));
                self.columns[4..].iter().zip(values).for_each(|(key, value)| record[key] = value);
            } else {
                record["gap"] = json!(text);
            }
            return Ok(write_record(out, self.format, self.columns, &record)?);
        }
        if !std::mem::replace(&mut self.has_heading, true) {
            writeln!(out, "thread {tid} of process {pid}: {}", printable(&super::text(name)))?;
        }
        let level = if depth > DEEPEST_INDENT { format!("({depth}) ") } else { String::new() };
        let (indent, text) = (2 * depth.min(DEEPEST_INDENT), printable(text));
        let Some((_, cost, began, _)) = call else {
            return Ok(writeln!(out, "{number:>14}  {:26}{:indent$}{level}[{text}]", "", "")?);
        };
        let time = if self.clock.exists() { duration(cost.elapsed) } else { "-".to_owned() };
        let (count, remark) =
            (grouped(cost.instructions).to_string(), if began { "" } else { " (continued)" });
        let waits = Clock::waits(cost);
        Ok(writeln!(out, "{number:>14}  {count:>14}  {time:>8}  {:indent$}{level}{text}{remark}{waits}", "")?)
    }
}
