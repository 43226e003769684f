//! The data behind the page's pictures. Each is cut to a size that does not grow with the trace.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;
use ptrec_trace::{InstructionId, MarkerKind, Thread, Time};
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use crate::code::{Disassembler, Syntax};
use crate::reports::{text, view};
use crate::stack::CallTree;
use crate::time::{Timeline, origin};
use crate::{Analyzer, Needs, Place, Selection, Stretch};

const MOST_FRAMES: usize = 20_000;
const MOST_NAMES: usize = 5_000;
const LONGEST_NAME: usize = 240;
const MOST_THREADS: usize = 64;
const TIME_SLICES: u64 = 400;
const MOST_MARKS: usize = 200;
const HOTTEST_FUNCTIONS: usize = 8;
const MOST_INSTRUCTIONS: usize = 300;

fn shortened(name: &str) -> String {
    name.char_indices()
        .nth(LONGEST_NAME)
        .map_or_else(|| name.to_owned(), |(end, _)| format!("{}…", &name[..end]))
}

/// The widest frames, each as its parent, its function and its instructions. A parent comes before its children.
pub fn flame_graph(selection: &Selection) -> Result<Value> {
    let (functions, tree) = (selection.functions()?, CallTree::of(selection)?);
    let totals = tree.totals();
    let mut widest: Vec<usize> = (1..totals.len()).filter(|&node| totals[node] > 0).collect();
    widest.sort_by_key(|&node| Reverse(totals[node]));
    let (mut names, mut name_places) = (vec![json!(["all", "", false])], FxHashMap::default());
    let (mut frames, mut places) = (vec![json!([-1, 0, totals[0]])], FxHashMap::from_iter([(0, 0)]));
    for index in widest.into_iter().take(MOST_FRAMES) {
        let node = &tree.nodes[index];
        let name = *name_places.entry(node.function).or_insert_with(|| {
            let function = functions.get(node.function);
            names.push(json!([shortened(&function.name), function.module, function.is_kernel]));
            names.len() - 1
        });
        places.insert(index, frames.len());
        frames.push(json!([places[&node.parent], name, totals[index]]));
        if names.len() == MOST_NAMES {
            break;
        }
    }
    Ok(json!({"functions": names, "frames": frames}))
}

/// For the busiest threads, their instructions in each slice of the run.
pub fn timeline(selection: &Selection) -> Result<Value> {
    let trace = selection.trace();
    let mut threads: Vec<_> = selection.threads().collect();
    threads
        .sort_by_key(|thread| Reverse(selection.window(thread.id).end - selection.window(thread.id).start));
    threads.truncate(MOST_THREADS);
    threads.sort_by_key(|thread| thread.id);
    let mut timelines = threads.iter().map(|it| Timeline::read(trace, it.id)).collect::<Result<Vec<_>>>()?;
    let lives: Vec<[u64; 2]> = (threads.iter().zip(&mut timelines))
        .map(|(thread, timeline)| timeline.times_of(selection.window(thread.id)))
        .collect();
    let start = lives.iter().map(|life| life[0]).min().unwrap_or(0);
    let length = lives.iter().map(|life| life[1]).max().unwrap_or(0).saturating_sub(start);
    let mut rows = Vec::new();
    for ((thread, mut timeline), life) in threads.into_iter().zip(timelines).zip(lives).filter(|_| length > 0)
    {
        let window = selection.window(thread.id);
        let edge =
            |slice: u64| Time(start.saturating_add(length.div_ceil(TIME_SLICES).saturating_mul(slice)));
        let number_at =
            |slice| timeline.number_at(edge(slice), thread.instructions).clamp(window.start, window.end);
        let edges: Vec<u64> =
            [window.start].into_iter().chain((1..TIME_SLICES).map(number_at)).chain([window.end]).collect();
        let (mut marks, life) = (Vec::new(), life.map(|time| time.saturating_sub(start)));
        for chunk in trace.chunks_of(thread.id) {
            for marker in trace.markers(chunk)? {
                let time = marker.time.0.saturating_sub(start);
                let label = match marker.kind {
                    _ if !(window.start..=window.end).contains(&marker.position) => continue,
                    MarkerKind::Gap(gap) => ("gap", gap.cause.to_string()),
                    MarkerKind::Signal { number, .. } => {
                        ("signal", crate::linux::signal_name(number).into_owned())
                    }
                    MarkerKind::FatalSignal(fatal) => {
                        ("signal", crate::linux::signal_name(fatal.number).into_owned())
                    }
                    _ => continue,
                };
                marks.push((time, label.0, label.1));
            }
        }
        marks.sort_by_key(|mark| mark.1);
        marks.truncate(MOST_MARKS);
        let slices = instructions_between(selection, thread, &edges)?;
        rows.push(json!({"tid": thread.tid.0, "comm": text(&thread.name), "life": life, "slices": slices, "marks": marks}));
    }
    let (start, all_threads) = (start.saturating_sub(origin(trace)?.0), selection.threads().count());
    Ok(json!({"start": start, "nanoseconds": length, "threads": rows, "all_threads": all_threads}))
}

/// How many selected instructions lie between each two of these numbers.
fn instructions_between<'t>(
    selection: &Selection<'t>,
    thread: &'t Thread,
    edges: &[u64],
) -> Result<Vec<u64>> {
    if selection.has_whole_window(thread.id) {
        return Ok(edges.windows(2).map(|pair| pair[1].saturating_sub(pair[0])).collect());
    }
    let mut slicer = Slicer { edges, counts: vec![0; edges.len() - 1], current: 0 };
    selection.walk(thread, Needs::Threads, &mut slicer)?;
    Ok(slicer.counts)
}

struct Slicer<'a> {
    edges: &'a [u64],
    counts: Vec<u64>,
    current: usize,
}

impl Analyzer for Slicer<'_> {
    fn instructions(&mut self, stretch: &Stretch, _: &Place) -> Result<()> {
        let mut numbers = stretch.numbers();
        while let Some(&edge) = self.edges.get(self.current + 1) {
            let end = edge.clamp(numbers.start, numbers.end);
            self.counts[self.current] += end - std::mem::replace(&mut numbers.start, end);
            if numbers.is_empty() {
                break;
            }
            self.current += 1;
        }
        Ok(())
    }
}

/// The busiest instructions of the busiest functions, in order of address.
pub fn hottest_code(selection: &Selection) -> Result<Value> {
    let (trace, functions, counts) = (selection.trace(), selection.functions()?, selection.counts()?);
    let mut totals = vec![0; functions.all().len()];
    counts.executed().for_each(|(id, count)| totals[functions.of(id).index()] += count);
    let mut hottest: Vec<_> = functions.all().iter().zip(totals).filter(|(_, total)| *total > 0).collect();
    hottest.sort_by_key(|(_, total)| Reverse(*total));
    let mut disassembler = Disassembler::new(Syntax::Intel);
    let listing = |&(function, total): &(&crate::Function, u64)| {
        let mut sites = BTreeMap::<_, (InstructionId, u64)>::new();
        for (id, count) in counts.executed().filter(|(id, _)| functions.of(*id) == function.id) {
            let instruction = trace.instruction(id);
            sites.entry((functions.image_at(instruction).1, instruction.encoding)).or_insert((id, 0)).1 +=
                count;
        }
        let mut sites: Vec<_> = sites.into_iter().collect();
        sites.sort_by_key(|(_, (_, count))| Reverse(*count));
        sites.truncate(MOST_INSTRUCTIONS);
        sites.sort_unstable();
        let rows = sites.into_iter().map(|((address, encoding), (id, count))| {
            let instruction = trace.instruction(id);
            let assembly = view::assembly(&mut disassembler, functions, trace.encoding(encoding), instruction);
            let (symbol, source) = (functions.symbol(instruction), functions.source_line(instruction));
            let offset = symbol.strip_prefix(&function.name).map_or_else(|| format!("{:#x}", address.0), str::to_owned);
            json!({"count": count, "offset": offset, "asm": shortened(&assembly), "source": source.as_deref().map(shortened)})
        });
        json!({"function": shortened(&function.name), "module": function.module, "self": total, "rows": rows.collect::<Vec<_>>()})
    };
    Ok(hottest.iter().take(HOTTEST_FUNCTIONS).map(listing).collect())
}
