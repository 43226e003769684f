//! Syscalls and signals, in order.

mod filter;

use std::io::Write;

use anyhow::Result;
use clap::Args;
use ptrec_cli::printable;
use ptrec_trace::{Marker, MarkerKind, Segment, Thread, Time};
use serde_json::{Value, json};

use super::view::markers::{call_text, describe};
use crate::linux::{self, call_name, error_name, is_error, result_text, signal_name};
use crate::output::{Format, Report, begin_records, duration, write_record};
use crate::select::Pattern;
use crate::time::{Clock, Cost, Stopwatch, origin};
use crate::walk::{Order, Sink};
use crate::{Analyzer, FunctionId, Functions, Needs, Place, Selection};
use filter::{Field, Filter};

const COLUMNS: [&str; 12] =
    ["time", "pid", "tid", "n", "kind", "name", "number", "args", "ret", "errno", "text", "stack"];

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// Only these syscalls or signals, such as 'open*,read,SIG*'
    #[arg(short, long, value_name = "NAMES", value_delimiter = ',')]
    event: Vec<String>,
    /// Only events for which this holds, such as 'ret == ENOENT && arg0 != 3'.
    /// The fields are name, ret, errno, arg0 to arg5, signal, pid, tid and duration
    #[arg(long, value_name = "EXPR")]
    filter: Option<String>,
    /// Show each event's call stack
    #[arg(long)]
    stacks: bool,
    /// The order of the threads' events
    #[arg(long, value_enum, default_value_t = Order::Time, ignore_case = true)]
    order: Order,
}

/// What the threads share.
struct Settings<'a, 't> {
    selection: &'a Selection<'t>,
    names: Vec<Pattern>,
    filter: Option<Filter>,
    /// Present if stacks are wanted.
    functions: Option<&'a Functions<'t>>,
    format: Format,
    columns: Vec<&'static str>,
    clock: Clock,
    origin: Time,
}

pub fn print(selection: &Selection, options: &Options, format: Format) -> Result<Report> {
    let names: Vec<Pattern> = options.event.iter().map(|name| Pattern::in_any_case(name)).collect();
    let known: Vec<_> =
        linux::syscalls().map(|it| it.2.into()).chain(linux::signals().map(|it| it.0)).collect();
    if let Some(pattern) = names.iter().find(|pattern| !known.iter().any(|name| pattern.matches(name))) {
        return Err(pattern.unknown("syscall or signal", known.iter().map(|name| &**name)));
    }
    let settings = Settings {
        selection,
        names,
        filter: options.filter.as_deref().map(Filter::parse).transpose()?,
        functions: options.stacks.then(|| selection.functions()).transpose()?,
        format,
        columns: [&COLUMNS[..], &Clock::KEYS].concat(),
        clock: Clock::of(selection.trace())?,
        origin: origin(selection.trace())?,
    };
    let mut out = begin_records(format, &settings.columns)?;
    selection.list(options.order, &mut out, |thread, sink| {
        let mut lister = Lister {
            settings: &settings,
            thread,
            sink,
            stopwatch: Stopwatch::default(),
            waiting: Vec::new(),
        };
        selection.walk(thread, if options.stacks { Needs::Stack } else { Needs::Markers }, &mut lister)?;
        lister.flush()
    })?;
    out.flush()?;
    Ok(Report::printed(settings.clock.syscall_note()))
}

struct Event {
    marker: Marker,
    /// What a marker other than a syscall says.
    text: String,
    stack: Vec<FunctionId>,
    start: Cost,
    result: Option<i64>,
    time: Option<Cost>,
}

struct Lister<'a, 't, 'o> {
    settings: &'a Settings<'a, 't>,
    thread: &'t Thread,
    sink: &'a mut Sink<'o>,
    stopwatch: Stopwatch,
    /// A syscall that has no result yet, and the events since.
    waiting: Vec<Event>,
}

impl Analyzer for Lister<'_, '_, '_> {
    fn marker(&mut self, marker: &Marker, place: &Place) -> Result<()> {
        self.stopwatch.advance(marker);
        let text = match (&marker.kind, self.waiting.first_mut()) {
            (MarkerKind::SegmentEnd(Segment::Syscall(_)), Some(call)) => {
                call.time = Some(self.stopwatch.reading - call.start);
                return Ok(());
            }
            (MarkerKind::SyscallResult { value, .. }, Some(call)) => {
                (call.result, call.time) = (Some(*value), Some(self.stopwatch.reading - call.start));
                return self.flush();
            }
            (MarkerKind::Syscall { .. }, _) => self.flush().map(|()| String::new())?,
            (MarkerKind::Signal { .. } | MarkerKind::FatalSignal(_) | MarkerKind::Gap(_), _) => {
                describe(self.settings.selection.trace(), marker, place, |_| None).0
            }
            _ => return Ok(()),
        };
        let is_kernel = |id: &FunctionId| self.settings.functions.is_some_and(|all| all.get(*id).is_kernel);
        let stack = place.stack().into_iter().filter(|id| !is_kernel(id)).collect();
        self.waiting.push(Event {
            marker: marker.clone(),
            text,
            stack,
            start: self.stopwatch.reading,
            result: None,
            time: None,
        });
        if matches!(self.waiting[0].marker.kind, MarkerKind::Syscall { .. }) { Ok(()) } else { self.flush() }
    }

    fn unselected_marker(&mut self, marker: &Marker) {
        self.stopwatch.advance(marker);
    }
}

impl Lister<'_, '_, '_> {
    fn flush(&mut self) -> Result<()> {
        std::mem::take(&mut self.waiting).iter().try_for_each(|event| self.write(event))
    }

    fn value_of(&self, event: &Event, field: Field) -> Option<i64> {
        match (field, &event.marker.kind) {
            (Field::Pid, _) => Some(self.thread.pid.0.into()),
            (Field::Tid, _) => Some(self.thread.tid.0.into()),
            (Field::Result, _) => event.result,
            (Field::Errno, _) => event.result.map(|result| if is_error(result) { -result } else { 0 }),
            (Field::Duration, _) => event.time.map(|time| time.elapsed.cast_signed()),
            (Field::Number, MarkerKind::Syscall { call, .. }) => call.number.map(i64::from),
            (Field::Argument(index), MarkerKind::Syscall { arguments, .. }) => {
                arguments.map(|all| all[index].cast_signed())
            }
            (Field::Signal, MarkerKind::Signal { number, .. }) => Some((*number).into()),
            (Field::Signal, MarkerKind::FatalSignal(fatal)) => Some(fatal.number.into()),
            _ => None,
        }
    }

    fn write(&mut self, event: &Event) -> Result<()> {
        let Settings { names, filter, functions, format, columns, clock, origin, .. } = self.settings;
        let (kind, name, number) = match &event.marker.kind {
            MarkerKind::Syscall { call, .. } => ("syscall", call_name(*call), call.number),
            MarkerKind::Signal { number, .. } => ("signal", signal_name(*number), Some((*number).into())),
            MarkerKind::FatalSignal(fatal) => {
                ("fatal-signal", signal_name(fatal.number), Some(fatal.number.into()))
            }
            _ => ("gap", "gap".into(), None),
        };
        let is_wanted = (names.is_empty() || names.iter().any(|pattern| pattern.matches(&name)))
            && filter.as_ref().is_none_or(|filter| filter.accepts(&|field| self.value_of(event, field)));
        if !is_wanted && kind != "gap" {
            return Ok(());
        }
        let (text, arguments) = match event.marker.kind {
            MarkerKind::Syscall { call, arguments, .. } => (
                format!(
                    "{} = {}",
                    call_text(call, arguments),
                    event.result.map_or("?".to_owned(), result_text)
                ),
                arguments,
            ),
            _ => (event.text.clone(), None),
        };
        let (time, tid) = (event.marker.time.0.saturating_sub(origin.0), self.thread.tid);
        let stack = functions.map(|all| event.stack.iter().map(|&id| all.get(id)));
        let out = self.sink.at(event.marker.time)?;
        if *format == Format::Text {
            let spent = event.time.filter(|_| clock.exists());
            let spent = spent.map_or(String::new(), |time| {
                format!("  <{}{}>", duration(time.elapsed), Clock::waits(time))
            });
            writeln!(out, "{:>11.6}  {tid}  {}{spent}", time as f64 / 1e9, printable(&text))?;
            for function in stack.into_iter().flatten() {
                writeln!(out, "{:16}{} ({})", "", printable(&function.name), printable(&function.module))?;
            }
            return Ok(());
        }
        let mut record = json!({
            "time": time, "pid": self.thread.pid.0, "tid": tid.0, "n": event.marker.position, "kind": kind, "name": name,
            "number": number, "args": arguments.map(|all| all.map(u64::cast_signed)), "ret": event.result,
            "errno": event.result.and_then(error_name), "text": text,
        });
        let times = event.time.map(|time| clock.cells(time)).unwrap_or_default();
        Clock::KEYS.into_iter().zip(times).for_each(|(key, value)| record[key] = value);
        if let Some(stack) = stack {
            record["stack"] = stack.map(|function| Value::from(&*function.name)).collect();
        }
        Ok(write_record(out, *format, columns, &record)?)
    }
}
