//! Whether a trace is consistent, and marks all that it lacks. It checks whole threads: a part of one proves little.

mod flow;
mod pairing;

use anyhow::Result;
use ptrec_cli::progress_bar;
use ptrec_trace::{BlockId, Chunk, Group, Item, MarkerKind, Thread, Trace, UnmarkedLoss};
use rustc_hash::FxHashMap;
use serde_json::json;

use crate::Selection;
use crate::output::{Column, Report, Table, counted};
use crate::walk::in_batches;
use flow::Flow;
use pairing::Pairing;

/// One fault tends to repeat, so a thread's list ends here.
const MOST_PROBLEMS: usize = 20;

/// What is wrong in one thread, each with the number of the instruction at which it shows.
#[derive(Default)]
struct Problems(Vec<(u64, String)>);

impl Problems {
    #[inline]
    fn require(&mut self, holds: bool, number: u64, what: impl FnOnce() -> String) {
        if !holds && self.0.len() < MOST_PROBLEMS {
            self.0.push((number, what()));
        }
    }
}

pub fn report(selection: &Selection) -> Result<Report> {
    let trace = selection.trace();
    let mut problems: Vec<String> = trace.verify_checksums().err().iter().map(ToString::to_string).collect();
    let threads: Vec<&Thread> = selection.threads().collect();
    let progress =
        progress_bar("Checking", threads.iter().map(|it| trace.chunks_of(it.id).len() as u64).sum());
    let check = |thread: &&Thread| {
        let mut checker = Checker {
            trace,
            flow: Flow::default(),
            pairing: Pairing::new(trace.info().guests.len()),
            problems: Problems::default(),
        };
        let groups = &trace.groups()[trace.groups().partition_point(|group| group.thread < thread.id)..];
        let mut own = groups.iter().take_while(|group| group.thread == thread.id);
        let read =
            own.try_for_each(|group| checker.group(group).map(|()| progress.inc(group.chunks.len() as u64)));
        if read.is_ok() {
            checker.pairing.finish(thread.instructions, &mut checker.problems);
        }
        let found = checker
            .problems
            .0
            .iter()
            .map(|(n, what)| format!("thread {}, instruction {n}: {what}", thread.tid));
        Ok(found.chain(read.err().map(|error| error.to_string())).collect::<Vec<_>>())
    };
    in_batches(&threads, check, |found| {
        problems.extend(found);
        Ok(())
    })?;
    match unmarked_loss(trace, &threads) {
        Ok(found) => problems.extend(found),
        // The damage shows in the walk through the same markers too.
        Err(error) if problems.contains(&error.to_string()) => {}
        Err(error) => problems.push(error.to_string()),
    }
    problems.dedup();

    let mut report = Report::new(json!({"ok": problems.is_empty(), "problems": problems}));
    if problems.is_empty() {
        let instructions = counted(threads.iter().map(|thread| thread.instructions).sum(), "instruction");
        report.heading.push(format!("ok: {instructions} in {}", counted(threads.len() as u64, "thread")));
    } else {
        report
            .failures
            .push(format!("the trace is not consistent: {}", counted(problems.len() as u64, "problem")));
    }
    Ok(report.with(Table::new([Column::name("problem")], problems.iter().map(|problem| json!([problem])))))
}

/// The loss that no gap marks, as far as it concerns these threads, which are in order.
fn unmarked_loss(trace: &Trace, threads: &[&Thread]) -> ptrec_trace::Result<Vec<String>> {
    const REMEDY: &str = "and no gap says so; run raw2trace again to mark it";
    let describe = |loss: UnmarkedLoss| {
        let Some(id) = loss.thread else { return Some(format!("{loss}, {REMEDY}")) };
        let thread = threads[threads.binary_search_by_key(&id, |thread| thread.id).ok()?];
        Some(format!("thread {}: {loss}, {REMEDY}", thread.tid))
    };
    Ok(trace.unmarked_loss()?.into_iter().filter_map(describe).collect())
}

struct Checker<'t> {
    trace: &'t Trace,
    flow: Flow,
    pairing: Pairing,
    problems: Problems,
}

impl Checker<'_> {
    fn group(&mut self, group: &Group) -> Result<()> {
        let chunks = &self.trace.chunks()[group.chunks.clone()];
        let mut counts = FxHashMap::default();
        for info in chunks {
            self.chunk(&self.trace.read(info)?, &mut counts);
        }
        let stored = self.trace.counts(group)?;
        let agree = stored.len() == counts.len()
            && stored.iter().all(|it| counts.get(&it.block) == Some(&[it.executed, it.taken]));
        self.problems.require(agree, chunks[0].first_instruction, || {
            "the stored counts differ from the stream".to_owned()
        });
        Ok(())
    }

    fn chunk(&mut self, chunk: &Chunk, counts: &mut FxHashMap<BlockId, [u64; 2]>) {
        let (info, problems) = (chunk.info(), &mut self.problems);
        self.pairing.begin_chunk(info, problems);
        let endings: Vec<_> =
            chunk.runs().iter().map(|run| flow::ending(self.trace, chunk.steps(run))).collect();
        let (mut passes, mut kernel) = (vec![0; chunk.runs().len()], 0);
        for item in chunk.items() {
            match item {
                Item::Pass(pass) => {
                    if passes[pass.run.id.index()] == 0 {
                        flow::check_run(self.trace, chunk.steps(pass.run), pass.number, problems);
                    }
                    passes[pass.run.id.index()] += pass.times;
                    kernel +=
                        if pass.run.address.is_kernel() { pass.times * pass.run.instructions } else { 0 };
                    self.flow.pass(&pass, endings[pass.run.id.index()], problems);
                    self.pairing.pass(&pass, problems);
                }
                Item::Marker(marker) => {
                    self.flow.marker(marker, problems);
                    self.pairing.marker(marker, problems);
                }
            }
        }
        for (run, passes) in chunk.runs().iter().zip(passes).filter(|(_, passes)| *passes > 0) {
            for step in chunk.steps(run) {
                let [executed, taken] = counts.entry(step.block).or_default();
                *executed += passes;
                *taken += if step.taken { passes } else { 0 };
            }
        }
        let count = |is_it: fn(&MarkerKind) -> bool| {
            chunk.markers().iter().filter(|it| is_it(&it.kind)).count() as u64
        };
        for (what, found, stored) in [
            ("kernel instructions", kernel, info.kernel_instructions),
            ("syscalls", count(|kind| matches!(kind, MarkerKind::Syscall { .. })), info.syscalls),
            ("gaps", count(|kind| matches!(kind, MarkerKind::Gap(_))), info.gaps),
        ] {
            problems.require(found == stored, info.first_instruction, || {
                format!("a chunk has {found} {what}, and the index says {stored}")
            });
        }
    }
}
