//! Who touched some memory, in order: a watchpoint over the past.

mod line;
mod target;
mod watcher;

use std::collections::BTreeSet;
use std::io::Write;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use clap::{ArgGroup, Args};
use ptrec_trace::Address;

use super::interface::{CommonOptions, Reads, ReportKind, Reporter, Writes};
use crate::output::listing::{self, Order};
use crate::output::{Format, Report, begin_records, duration, write_remarks};
use crate::time::{Clock, origin};
use crate::{Needs, Selection, facts};
use line::{COLUMNS, LineWriter};
use target::{Target, parse_bytes};
use watcher::{Seen, Watcher};

const KERNEL_REMARK: &str = "the kernel's own accesses are not recorded; syscalls such as read are listed where their \
                             arguments and result give the buffer";

#[derive(Args)]
#[group(skip)]
#[command(group(ArgGroup::new("bytes").required(true).args(["address", "variable"])))]
pub struct Options {
    /// The bytes to watch: a hex address, and how many there are, such as 0x4040a0+8 [default size: 1]
    #[arg(long, value_name = "ADDRESS[+SIZE]", value_parser = parse_bytes)]
    address: Option<Range<Address>>,
    /// The global or static variable to watch. FILE:NAME chooses one of a module or a source file
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    variable: Option<String>,
    /// Only writes
    #[arg(long)]
    writes: bool,
    /// Show each access's call stack
    #[arg(long)]
    stacks: bool,
    /// The order of the threads' accesses
    #[arg(long, value_enum, default_value_t = Order::Time, ignore_case = true)]
    order: Order,
}

impl Reporter for Options {
    fn kind(&self) -> ReportKind {
        ReportKind::new(Reads::Instructions, Writes::Listing)
    }

    fn run(&self, selection: &Selection, common: &CommonOptions) -> Result<Report> {
        facts::accesses_needed(selection.trace(), "`ptreport accesses`")?;
        let target = match &self.address {
            Some(bytes) => Target::Address(bytes.clone()),
            None => Target::variable(selection, self.variable.as_deref().unwrap_or_default())?,
        };
        self.print(selection, &target, common.format)
    }
}

impl Options {
    fn print(&self, selection: &Selection, target: &Target, format: Format) -> Result<Report> {
        let (functions, origin) = (selection.functions()?, origin(selection.trace())?);
        let seen = Mutex::new(Vec::new());
        let mut out = begin_records(format, &COLUMNS)?;
        listing::write(selection, self.order, &mut out, |thread, sink| {
            let lines = LineWriter::new(selection.trace(), functions, format, origin, sink);
            let mut watcher = Watcher::new(selection, thread, target, self.writes, self.stacks, lines)?;
            selection.walk(thread, if self.stacks { Needs::Stack } else { Needs::Threads }, &mut watcher)?;
            seen.lock().unwrap_or_else(PoisonError::into_inner).push(watcher.seen);
            Ok(())
        })?;
        let seen = seen.into_inner().unwrap_or_else(PoisonError::into_inner);
        let listed: Vec<&Seen> = seen.iter().filter(|it| it.has_lines).collect();
        let order_remark = order_remark(selection)?;
        let mut notes = [target.notes(selection)?, blind_spots(&seen)].concat();
        if matches!(target, Target::Address(_)) && listed.iter().any(|it| it.pid != listed[0].pid) {
            notes.push(
                "several processes are listed, each with its own memory there; --pid chooses one".into(),
            );
        }
        if format == Format::Text {
            if listed.is_empty() {
                writeln!(
                    out,
                    "Nothing that is selected {} it.",
                    if self.writes { "wrote" } else { "touched" }
                )?;
            }
            let remarks = target.remark().into_iter().chain([order_remark, KERNEL_REMARK.to_owned()]);
            write_remarks(&mut out, &Vec::from_iter(remarks))?;
        } else if listed.len() > 1 && self.order == Order::Time {
            notes.push(order_remark);
        }
        out.flush()?;
        Ok(Report::printed(notes))
    }
}

fn order_remark(selection: &Selection) -> Result<String> {
    let resolution = Clock::of(selection.trace())?.resolution;
    let apart =
        resolution.map_or(String::new(), |time| format!(", which are about {} apart", duration(time)));
    Ok(format!(
        "the order is exact within a thread, and between threads only as fine as the clock readings{apart}"
    ))
}

/// What may have touched the bytes unseen, apart from gaps, of which every report warns.
fn blind_spots(seen: &[Seen]) -> Vec<String> {
    let mut notes = Vec::new();
    let syscalls: BTreeSet<&str> = seen.iter().flat_map(|it| &it.unseen_syscalls).copied().collect();
    if !syscalls.is_empty() {
        notes.push(format!(
            "the buffers of {} lie behind an iovec or a like list, which a trace does not hold, so these calls are \
             not listed",
            Vec::from_iter(syscalls).join(", ")
        ));
    }
    notes.extend(seen.iter().filter_map(|it| it.unfinished.clone()).collect::<BTreeSet<_>>());
    if seen.iter().any(|it| it.is_partial) {
        notes.push("only a part of the run was recorded, and accesses in the rest are not listed".to_owned());
    }
    notes
}
