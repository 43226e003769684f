//! The indented call trace.

use std::io::{self, Write};

use anyhow::Result;
use clap::Args;
use ptrec_cli::{grouped, parse_count, printable};
use ptrec_trace::Thread;
use serde_json::{Value, json};

use crate::output::{Format, Report, begin_records, duration, write_record, write_remarks};
use crate::stack::{CallEntry, CallLimits, Happening, Minimum};
use crate::time::Clock;
use crate::{Functions, Selection};

const COLUMNS: [&str; 9] = ["n", "pid", "tid", "depth", "function", "module", "instructions", "whole", "gap"];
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

pub fn print(selection: &Selection, options: &Options, format: Format) -> Result<Report> {
    let (functions, clock) = (selection.functions()?, Clock::of(selection.trace())?);
    let columns = [&COLUMNS[..], &Clock::KEYS, &["recorder_instructions"]].concat();
    let mut out = begin_records(format, &columns)?;
    let shows_events_at = |depth| {
        format == Format::Text
            && options.min.is_none()
            && options.depth.is_none_or(|levels| (depth as u64) < levels)
    };
    for thread in selection.threads() {
        let mut needs_heading = format == Format::Text;
        selection.list_calls(
            thread,
            CallLimits { levels: options.depth, minimum: options.min },
            &mut |entry| {
                if matches!(entry.what, Happening::Event(_)) && !shows_events_at(entry.depth) {
                    return Ok(());
                }
                if std::mem::take(&mut needs_heading) {
                    writeln!(
                        out,
                        "thread {} of process {}: {}",
                        thread.tid,
                        thread.pid,
                        printable(&super::text(&thread.name))
                    )?;
                    writeln!(out, "{:>12}  {:>14}  {:>8}  function", "n", "instructions", "time")?;
                }
                Ok(match format {
                    Format::Text => write_line(&mut out, &entry, functions, &clock),
                    _ => write_record(&mut out, format, &columns, &record(thread, &entry, functions, &clock)),
                }?)
            },
        )?;
    }
    if format == Format::Text && clock.exists() {
        write_remarks(&mut out, &[clock.note()])?;
    }
    out.flush()?;
    Ok(Report::printed(None))
}

fn record(thread: &Thread, entry: &CallEntry, functions: &Functions, clock: &Clock) -> Value {
    let mut record =
        json!({"n": entry.number, "pid": thread.pid.0, "tid": thread.tid.0, "depth": entry.depth});
    match entry.what {
        Happening::Call { function, cost, began, ended } => {
            record["function"] = json!(functions.get(function).name);
            record["module"] = json!(functions.get(function).module);
            record["instructions"] = json!(cost.instructions);
            record["whole"] = json!(began && ended);
            Clock::KEYS.into_iter().zip(clock.cells(cost)).for_each(|(key, value)| record[key] = value);
            record["recorder_instructions"] = json!(cost.recorder_instructions);
        }
        Happening::Event(ref text) | Happening::Gap(ref text) => record["gap"] = json!(text),
    }
    record
}

fn write_line(
    out: &mut impl Write,
    entry: &CallEntry,
    functions: &Functions,
    clock: &Clock,
) -> io::Result<()> {
    let CallEntry { number, depth, .. } = *entry;
    let level = if depth > DEEPEST_INDENT { format!("({depth}) ") } else { String::new() };
    let indent = 2 * depth.min(DEEPEST_INDENT);
    match entry.what {
        Happening::Call { function, cost, began, .. } => {
            let time = if clock.exists() { duration(cost.elapsed) } else { "-".to_owned() };
            let (count, remark) =
                (grouped(cost.instructions).to_string(), if began { "" } else { " (continued)" });
            let (name, waits) = (printable(&functions.get(function).name), Clock::waits(cost));
            let recorder = match cost.recorder_instructions {
                0 => String::new(),
                count => format!(", {} for the recorder", grouped(count)),
            };
            writeln!(
                out,
                "{number:>12}  {count:>14}  {time:>8}  {:indent$}{level}{name}{remark}{waits}{recorder}",
                ""
            )
        }
        Happening::Event(ref text) | Happening::Gap(ref text) => {
            writeln!(out, "{number:>12}  {:26}{:indent$}{level}[{}]", "", "", printable(text))
        }
    }
}
