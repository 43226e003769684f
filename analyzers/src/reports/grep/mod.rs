//! Where a sequence of instructions ran.

mod pattern;

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use clap::Args;
use ptrec_cli::parse_count;
use ptrec_trace::{
    BlockCount, BlockId, InstructionId, MachineId, Marker, MarkerKind, Pid, Segment, ThreadId,
};
use rustc_hash::FxHashMap;
use serde_json::json;

use super::{gaps, machine_column, view};
use crate::output::{Column, Report, Table, counted};
use crate::select::machine_name;
use crate::{Analyzer, Needs, Place, Selection, Stretch, opcode};
use pattern::{Progress, Sequence, StepSet};

/// `--context` lists the first match at no more places than this.
const MOST_LISTINGS: usize = 20;

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// Steps separated by `;`: a mnemonic (* is a wildcard, a|b either), or `...` for any instructions.
    /// For example 'rdtsc*; ...; clflush*; ...; rdtsc*'
    pattern: String,
    /// The most instructions that each `...` stands for
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = parse_count)]
    within: u64,
    /// List the first match at each place, with this many instructions before and after
    #[arg(long, value_name = "N", value_parser = parse_count)]
    context: Option<u64>,
}

/// Which steps each instruction, and any of each block's, can stand for.
struct Tables {
    sequence: Sequence,
    of_instruction: Vec<StepSet>,
    of_block: Vec<StepSet>,
}

/// The search in a thread's own code, or in one interrupt, fault or VM exit.
struct Level {
    progress: Progress<(InstructionId, u64)>,
    /// The instructions so far of the levels above it, which a match steps over.
    stepped_over: u64,
    start: u64,
}

struct Site {
    count: u64,
    first: (ThreadId, Range<u64>),
    name: String,
}

struct Search<'a> {
    tables: &'a Tables,
    levels: Vec<Level>,
    /// The searches of the machines that are not running, each with the number at which it stopped.
    parked: FxHashMap<MachineId, (Vec<Level>, u64)>,
    /// Unknown at first, since the walk may begin in any.
    machine: Option<MachineId>,
    sites: FxHashMap<(MachineId, Pid, InstructionId), Site>,
}

impl Tables {
    fn level(&self, start: u64) -> Level {
        Level { progress: Progress::new(&self.sequence), stepped_over: 0, start }
    }
}

impl Analyzer for Search<'_> {
    #[inline]
    fn instructions(&mut self, stretch: &Stretch, place: &Place) -> Result<()> {
        let tables = self.tables;
        let is_relevant = stretch.steps().iter().any(|step| tables.of_block[step.block.index()] != 0);
        let Some(level) = self.levels.last_mut().filter(|_| is_relevant) else { return Ok(()) };
        self.machine = Some(place.machine);
        let ids = (0..stretch.times()).flat_map(|_| stretch.slices()).flat_map(|slice| slice.ids);
        let mut numbers = stretch.numbers();
        ids.for_each(|id| {
            let (steps, number) = (tables.of_instruction[id as usize], numbers.next().unwrap_or_default());
            let position = number - level.stepped_over;
            if let Some((first, start)) =
                level.progress.advance(&tables.sequence, steps, position, (InstructionId(id), number))
            {
                let site = || Site {
                    count: 0,
                    first: (place.thread.id, start..number + 1),
                    name: place.name.clone(),
                };
                self.sites.entry((place.machine, place.thread.pid, first)).or_insert_with(site).count += 1;
            }
        });
        Ok(())
    }

    fn marker(&mut self, marker: &Marker, place: &Place) -> Result<()> {
        if !place.is_crossing() {
            self.unselected_marker(marker);
        }
        Ok(())
    }

    fn unselected_marker(&mut self, marker: &Marker) {
        let (is_own, position) =
            (|segment| matches!(segment, Segment::Syscall(_) | Segment::Unknown), marker.position);
        match marker.kind {
            MarkerKind::SegmentStart(segment) if !is_own(segment) => {
                self.levels.push(self.tables.level(position))
            }
            MarkerKind::SegmentEnd(segment) if !is_own(segment) => match &mut self.levels[..] {
                [.., outer, inner] => {
                    outer.stepped_over += position - inner.start;
                    self.levels.pop();
                }
                // The walk began inside the segment.
                levels => levels.iter_mut().for_each(|level| level.progress.reset()),
            },
            MarkerKind::Machine(machine) if Some(machine) != self.machine => {
                let fresh = || (vec![self.tables.level(position)], position);
                let (mut levels, stopped) = self.parked.remove(&machine).unwrap_or_else(fresh);
                levels.last_mut().into_iter().for_each(|level| level.stepped_over += position - stopped);
                let left = std::mem::replace(&mut self.levels, levels);
                self.parked.extend(self.machine.replace(machine).map(|former| (former, (left, position))));
            }
            MarkerKind::GuestSwitch => {
                self.levels.iter_mut().for_each(|level| level.progress.reset());
            }
            MarkerKind::Gap(_) | MarkerKind::Filtered | MarkerKind::Exec { .. } => {
                let parked = self.parked.values_mut().flat_map(|(levels, _)| levels);
                self.levels.iter_mut().chain(parked).for_each(|level| level.progress.reset());
            }
            _ => {}
        }
    }

    fn wants_chunk(&self, mut counts_of_group: impl Iterator<Item = BlockCount>) -> bool {
        counts_of_group.any(|count| self.tables.of_block[count.block.index()] != 0)
    }
}

pub fn report(selection: &Selection, options: &Options) -> Result<Report> {
    let (trace, counts) = (selection.trace(), selection.counts()?);
    let sequence = Sequence::parse(&options.pattern, options.within)?;
    let mut of_opcode = FxHashMap::default();
    let steps_of =
        |encoding| *of_opcode.entry(opcode(encoding)).or_insert_with_key(|name| sequence.steps_of(name));
    let of_encoding: Vec<StepSet> = trace.encodings().iter().map(steps_of).collect();
    let mut of_instruction = vec![0; trace.instructions().len()];
    let (mut possible, mut unknown) = (0, 0);
    for (id, count) in counts.executed() {
        let encoding = trace.instruction(id).encoding;
        of_instruction[id.index()] = of_encoding[encoding.index()];
        possible |= of_instruction[id.index()];
        unknown += if trace.encoding(encoding).unknown { count } else { 0 };
    }
    let in_block = |block| &of_instruction[trace.block_start(block).index()..][..trace.block(block).len()];
    let of_block = (0..trace.block_count() as u32)
        .map(|block| in_block(BlockId(block)).iter().fold(0, |all, steps| all | steps))
        .collect();
    let tables = Tables { sequence, of_instruction, of_block };

    let mut sites = BTreeMap::<_, (InstructionId, Site)>::new();
    if possible == tables.sequence.all_steps() {
        let begin = |_| {
            let (parked, sites) = Default::default();
            Ok(Search { tables: &tables, levels: vec![tables.level(0)], parked, machine: None, sites })
        };
        selection.analyze(Needs::Threads, begin, |search| {
            for ((machine, pid, id), site) in search.sites {
                let (instruction, count) = (trace.instruction(id), site.count);
                let key = (machine, pid, instruction.address, instruction.module);
                sites.entry(key).and_modify(|known| known.1.count += count).or_insert((id, site));
            }
            Ok(())
        })?;
    }
    let mut sites: Vec<_> = sites.into_iter().collect();
    sites.sort_by_key(|(_, (_, site))| std::cmp::Reverse(site.count));

    let matches: u64 = sites.iter().map(|(_, (_, site))| site.count).sum();
    let mut report =
        Report::new(json!({"matches": matches, "searched": counts.total(), "unknown_instructions": unknown}));
    let found = match matches {
        0 => "No match".to_owned(),
        _ => format!("{} at {}", counted(matches, "match"), counted(sites.len() as u64, "place")),
    };
    report.heading.push(format!("{found} in {}", counted(counts.total(), "instruction")));
    if matches == 0 {
        let (gaps, unknown) = (counted(gaps::count(trace), "gap"), counted(unknown, "unknown instruction"));
        report.heading.push(format!("Not decoded: {gaps}, {unknown}"));
    }
    let around = |context: u64| {
        let widen = |(_, (_, Site { first: (thread, numbers), .. })): &(_, (_, Site))| {
            (*thread, numbers.start.saturating_sub(context)..numbers.end.saturating_add(context))
        };
        view::excerpts(selection, &sites.iter().take(MOST_LISTINGS).map(widen).collect::<Vec<_>>())
    };
    let listings = options.context.map(around).transpose()?.unwrap_or_default();
    let mut rows = Vec::new();
    for (index, ((machine, pid, address, _), (id, site))) in sites.iter().enumerate() {
        let functions = selection.functions()?;
        let (function, symbol) = (functions.get(functions.of(*id)), functions.symbol(trace.instruction(*id)));
        let (tid, numbers) = (trace.threads()[site.first.0.index()].tid.0, &site.first.1);
        if let Some(listing) = listings.get(index) {
            let title = format!(
                "First match at {symbol}: instructions {} to {} of thread {tid}",
                numbers.start,
                numbers.end - 1
            );
            report.footing.extend([String::new(), title].into_iter().chain(listing.iter().cloned()));
        }
        let (machine, address, listing) =
            (machine_name(trace, *machine), address.to_string(), listings.get(index));
        rows.push(json!([
            machine,
            pid.0,
            site.name,
            function.name,
            symbol,
            function.module,
            address,
            site.count,
            tid,
            numbers.start,
            listing
        ]));
    }
    let columns = [
        machine_column(trace),
        Column::id("pid"),
        Column::text("comm"),
        Column::name("function").in_text_if(false),
        Column::name("symbol"),
        Column::name("module"),
        Column::text("address"),
        Column::share("count", matches),
        Column::id("first_tid").in_text_if(false),
        Column::id("first_n").titled("first at"),
        Column::text("listing").in_text_if(false),
    ];
    Ok(report.with(Table::new(columns, rows)))
}
