//! The data behind the page's pictures. Each is cut to a size that does not grow with the trace.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use ptrec_trace::{InstructionId, MarkerKind, Thread, Time, Trace};
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use crate::analysis::CallTree;
use crate::code::{Disassembler, Syntax};
use crate::linux::{lossy_text, signal_name};
use crate::reports::view;
use crate::time::{Timeline, origin};
use crate::{Analyzer, Counts, Function, Functions, Needs, Selection, Stretch, ThreadContext};

/// The flame graph's frames, and the functions that they name.
const MOST_FRAMES: usize = 20_000;
const MOST_NAMES: usize = 5_000;
/// In characters.
const LONGEST_NAME: usize = 240;
/// The timeline's rows, its columns, and the gaps and signals in one row.
const MOST_THREADS: usize = 64;
const TIME_SLICES: u64 = 400;
const MOST_MARKS: usize = 200;
/// The listings of hot code, and the lines in one.
const HOTTEST_FUNCTIONS: usize = 8;
const MOST_INSTRUCTIONS: usize = 300;

fn shortened(name: &str) -> String {
    name.char_indices()
        .nth(LONGEST_NAME)
        .map_or_else(|| name.to_owned(), |(end, _)| format!("{}…", &name[..end]))
}

/// The widest frames, each as its parent, its function and its instructions. A parent comes before its children.
pub fn flame_graph(selection: &Selection, tree: &CallTree) -> Result<Value> {
    let functions = selection.functions()?;
    let totals = tree.totals();
    let mut widest: Vec<usize> = (1..totals.len()).filter(|&node| totals[node] > 0).collect();
    // A parent is at least as wide as its children, and the sort is stable, so it still comes before them.
    widest.sort_by_key(|&node| Reverse(totals[node]));
    // Both lists begin with the root. The maps give a function's index in one, and a node's in the other.
    let mut names = vec![json!(["all", "", false])];
    let mut frames = vec![json!([-1, 0, totals[0]])];
    let mut name_indices = FxHashMap::default();
    let mut frame_indices = FxHashMap::from_iter([(0, 0)]);
    for index in widest.into_iter().take(MOST_FRAMES) {
        let node = &tree.nodes[index];
        let name = *name_indices.entry(node.function).or_insert_with(|| {
            let function = functions.get(node.function);
            names.push(json!([shortened(&function.name), function.module, function.is_kernel]));
            names.len() - 1
        });
        frame_indices.insert(index, frames.len());
        frames.push(json!([frame_indices[&node.parent], name, totals[index]]));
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
    let read = |thread: &&Thread| Timeline::read(trace, thread.id, selection.window(thread.id));
    let mut timelines = threads.iter().map(read).collect::<Result<Vec<_>>>()?;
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
        let number_at = |slice| timeline.number_at(edge(slice), window.clone());
        let edges: Vec<u64> =
            [window.start].into_iter().chain((1..TIME_SLICES).map(number_at)).chain([window.end]).collect();
        let life = life.map(|time| time.saturating_sub(start));
        let marks = marks(trace, thread, window, start)?;
        let slices = instructions_between(selection, thread, &edges)?;
        rows.push(json!({"tid": thread.tid.0, "comm": lossy_text(&thread.name), "life": life, "slices": slices, "marks": marks}));
    }
    let start = start.saturating_sub(origin(trace)?.0);
    let all_threads = selection.threads().count();
    Ok(json!({"start": start, "nanoseconds": length, "threads": rows, "all_threads": all_threads}))
}

/// A thread's gaps and then its signals, each as its time since `start`, its kind and a label.
fn marks(trace: &Trace, thread: &Thread, window: Range<u64>, start: u64) -> Result<Vec<Value>> {
    let mut gaps = Vec::new();
    let mut signals = Vec::new();
    for chunk in
        trace.chunks_from(thread.id, window.start).iter().take_while(|it| it.first_instruction <= window.end)
    {
        for marker in trace.markers(chunk)? {
            let time = marker.time.0.saturating_sub(start);
            match marker.kind {
                _ if !(window.start..=window.end).contains(&marker.position) => {}
                MarkerKind::Gap(gap) => gaps.push(json!([time, "gap", gap.cause.to_string()])),
                MarkerKind::Signal { number, .. } => {
                    signals.push(json!([time, "signal", signal_name(number)]))
                }
                MarkerKind::FatalSignal(fatal) => {
                    signals.push(json!([time, "signal", signal_name(fatal.number)]))
                }
                _ => {}
            }
        }
    }
    Ok(gaps.into_iter().chain(signals).take(MOST_MARKS).collect())
}

/// How many selected instructions lie between each two of these numbers.
fn instructions_between<'t>(
    selection: &Selection<'t>,
    thread: &'t Thread,
    edges: &[u64],
) -> Result<Vec<u64>> {
    if selection.filter.accepts_whole_window(thread.id) {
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
    fn instructions(&mut self, stretch: &Stretch, _: &ThreadContext) -> Result<()> {
        let mut numbers = stretch.numbers();
        while let Some(&edge) = self.edges.get(self.current + 1) {
            let end = edge.clamp(numbers.start, numbers.end);
            self.counts[self.current] += end - numbers.start;
            numbers.start = end;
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
    let functions = selection.functions()?;
    let counts = selection.counts()?;
    let totals = counts.sums(functions.all().len(), |id| functions.of(id).index());
    let mut hottest: Vec<_> = functions.all().iter().zip(totals).filter(|(_, total)| *total > 0).collect();
    hottest.sort_by_key(|(_, total)| Reverse(*total));
    let listing = |(function, total): (&Function, u64)| {
        let rows = busiest_instructions(selection.trace(), functions, &counts, function);
        json!({"function": shortened(&function.name), "module": function.module, "self": total, "rows": rows})
    };
    Ok(hottest.into_iter().take(HOTTEST_FUNCTIONS).map(listing).collect())
}

fn busiest_instructions(
    trace: &Trace,
    functions: &Functions,
    counts: &Counts,
    function: &Function,
) -> Vec<Value> {
    // By link address, so that all processes that ran the function add up.
    let mut sites = BTreeMap::<_, (InstructionId, u64)>::new();
    for (id, count) in counts.executed().filter(|(id, _)| functions.of(*id) == function.id) {
        let instruction = trace.instruction(id);
        let (_, address) = functions.image_at(instruction);
        let (_, sum) = sites.entry((address, instruction.encoding)).or_insert((id, 0));
        *sum += count;
    }
    let mut sites: Vec<_> = sites.into_iter().collect();
    sites.sort_by_key(|(_, (_, count))| Reverse(*count));
    sites.truncate(MOST_INSTRUCTIONS);
    sites.sort_unstable();

    let mut disassembler = Disassembler::new(Syntax::Intel);
    let mut rows = Vec::new();
    for ((address, encoding), (id, count)) in sites {
        let instruction = trace.instruction(id);
        let assembly = view::assembly(&mut disassembler, functions, trace.encoding(encoding), instruction);
        let source = functions.source_line(instruction).as_deref().map(shortened);
        let symbol = functions.symbol(instruction);
        let offset =
            symbol.strip_prefix(&function.name).map_or_else(|| format!("{:#x}", address.0), str::to_owned);
        rows.push(json!({"count": count, "offset": offset, "asm": shortened(&assembly), "source": source}));
    }
    rows
}
