//! Syscalls, signals and tracepoints, in order.

mod choice;

use std::borrow::Cow;
use std::io::Write;

use anyhow::Result;
use clap::Args;
use ptrec_events::line;
use ptrec_trace::{MachineId, Marker, MarkerKind, Segment, Thread, Time};
use serde_json::{Value, json};

use super::view::markers::{call_text, describe};
use crate::linux::{call_name, error_name, result_text, signal_name};
use crate::output::{Format, Report, begin_records, duration, write_record};
use crate::time::{Clock, Cost, Stopwatch, origin};
use crate::walk::{Order, Sink};
use crate::{Analyzer, FunctionId, Functions, Needs, Place, Selection};
use choice::Choice;

const COLUMNS: [&str; 15] = [
    "time", "pid", "tid", "n", "kind", "name", "number", "args", "ret", "errno", "text", "stack", "comm",
    "cpu", "fields",
];

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// Only these syscalls, signals or tracepoints, such as 'open*,SIG*,msr:*'
    #[arg(short, long, value_name = "NAMES", value_delimiter = ',')]
    event: Vec<String>,
    /// Only events for which this holds, such as 'ret == ENOENT && arg0 != 3'.
    /// The fields are name, ret, errno, arg0 to arg5, duration, signal, pid, tid, cpu, comm, and a tracepoint's own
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
    choice: Choice<'a>,
    /// Present if stacks are wanted.
    functions: Option<&'a Functions<'t>>,
    format: Format,
    columns: Vec<&'static str>,
    clock: Clock,
    origin: Time,
}

pub fn print(selection: &Selection, options: &Options, format: Format) -> Result<Report> {
    let settings = Settings {
        selection,
        choice: Choice::new(selection.tracepoints(), &options.event, options.filter.as_deref())?,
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
            stopwatch: Stopwatch::new(selection),
            waiting: Vec::new(),
        };
        selection.walk(thread, if options.stacks { Needs::Stack } else { Needs::Markers }, &mut lister)?;
        lister.flush()
    })?;
    out.flush()?;
    // Only a filter on durations lets the engine's distortion decide which events are listed.
    let chooses_by_time = options.filter.as_ref().is_some_and(|filter| filter.contains("duration"));
    Ok(Report::printed(settings.clock.syscall_note().filter(|_| chooses_by_time)))
}

struct Event {
    marker: Marker,
    comm: String,
    machine: MachineId,
    cpu: Option<u32>,
    /// What a signal or a gap says.
    text: String,
    stack: Vec<FunctionId>,
    start: Cost,
    result: Option<i64>,
    time: Option<Cost>,
}

impl Event {
    fn signal(&self) -> Option<u8> {
        match &self.marker.kind {
            MarkerKind::Signal { number, .. } => Some(*number),
            MarkerKind::FatalSignal(fatal) => Some(fatal.number),
            _ => None,
        }
    }

    /// Functions and modules, innermost first. The trace supplies the side that was not sampled.
    fn calls<'a>(&'a self, functions: &'a Functions) -> Vec<(Cow<'a, str>, &'a str)> {
        let traced = |is_kernel| {
            let calls =
                self.stack.iter().map(|&id| functions.get(id)).filter(move |it| it.is_kernel == is_kernel);
            calls.map(|function| (Cow::from(&*function.name), &*function.module))
        };
        let MarkerKind::Tracepoint(hit) = &self.marker.kind else { return traced(false).collect() };
        let side = |is_kernel| {
            let sampled = hit.stack.iter().filter(|frame| frame.address.is_kernel() == is_kernel);
            let sampled: Vec<_> = sampled.map(line::names).collect();
            if sampled.is_empty() { traced(is_kernel).collect() } else { sampled }
        };
        [side(true), side(false)].concat()
    }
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
        let text = match (&marker.kind, self.waiting.first_mut().filter(|call| call.machine == place.machine))
        {
            (MarkerKind::SegmentEnd(Segment::Syscall(_)), Some(call)) => {
                call.time = Some(self.stopwatch.reading - call.start);
                return Ok(());
            }
            (MarkerKind::SyscallResult { value, .. }, Some(call)) => {
                (call.result, call.time) = (Some(*value), Some(self.stopwatch.reading - call.start));
                return self.flush();
            }
            (MarkerKind::Syscall { .. }, _) => self.flush().map(|()| String::new())?,
            (MarkerKind::Tracepoint(_), _) => String::new(),
            (MarkerKind::Signal { .. } | MarkerKind::FatalSignal(_) | MarkerKind::Gap(_), _) => {
                describe(self.settings.selection, marker, place, |_| None).0
            }
            _ => return Ok(()),
        };
        self.waiting.push(Event {
            marker: marker.clone(),
            comm: place.name.clone(),
            machine: place.machine,
            cpu: if let MarkerKind::Tracepoint(hit) = &marker.kind { Some(hit.cpu) } else { place.cpu },
            text,
            stack: place.stack(),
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

    fn write(&mut self, event: &Event) -> Result<()> {
        let Settings { selection, choice, functions, format, columns, clock, origin } = self.settings;
        if !choice.wants(self.thread, event) {
            return Ok(());
        }
        let (tracepoints, marker) = (selection.tracepoints(), &event.marker);
        let (text, arguments) = match &marker.kind {
            &MarkerKind::Syscall { call, arguments, .. } => {
                let result = event.result.map_or("?".to_owned(), result_text);
                (format!("{} = {result}", call_text(call, arguments)), arguments)
            }
            MarkerKind::Tracepoint(hit) => (tracepoints.text(hit), None),
            _ => (event.text.clone(), None),
        };
        let (time, tid) = (marker.time.0.saturating_sub(origin.0), self.thread.tid);
        let stack = functions.map(|functions| event.calls(functions));
        let out = self.sink.at(marker.time)?;
        if *format == Format::Text {
            let spent = event.time.filter(|_| clock.exists());
            let spent = spent.map_or(String::new(), |time| {
                format!("  <{}{}>", duration(time.elapsed), Clock::waits(time))
            });
            writeln!(out, "{}{spent}", line::event(time, tid, &event.comm, &text))?;
            for (function, module) in stack.into_iter().flatten() {
                writeln!(out, "{}", line::call(&function, module))?;
            }
            return Ok(());
        }
        let (kind, name, number) = match (&marker.kind, event.signal()) {
            (MarkerKind::Syscall { call, .. }, _) => ("syscall", call_name(*call), call.number),
            (MarkerKind::Tracepoint(hit), _) => ("tracepoint", tracepoints.name(hit).into(), None),
            (MarkerKind::FatalSignal(_), Some(it)) => ("fatal-signal", signal_name(it), Some(it.into())),
            (_, Some(it)) => ("signal", signal_name(it), Some(it.into())),
            (_, None) => ("gap", "gap".into(), None),
        };
        let mut record = json!({
            "time": time, "pid": self.thread.pid.0, "tid": tid.0, "n": marker.position, "kind": kind, "name": name,
            "number": number, "args": arguments.map(|all| all.map(u64::cast_signed)), "ret": event.result,
            "errno": event.result.and_then(error_name), "text": text, "comm": event.comm, "cpu": event.cpu,
        });
        if let MarkerKind::Tracepoint(hit) = &marker.kind {
            (record["fields"], record["values"]) = tracepoints.fields(hit);
        }
        let times = event.time.map(|time| clock.cells(time)).unwrap_or_default();
        Clock::KEYS.into_iter().zip(times).for_each(|(key, value)| record[key] = value);
        if let Some(stack) = stack {
            record["stack"] = stack.into_iter().map(|(function, _)| Value::from(function)).collect();
        }
        Ok(write_record(out, *format, columns, &record)?)
    }
}
