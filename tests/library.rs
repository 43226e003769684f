//! The reader crate agrees with the commands, with its own walk through chunks, and with `docs/library.md`.

mod support;

use std::collections::BTreeMap;

use ptrec_trace::symbols::{Function, LinkAddress, Symbols};
use ptrec_trace::write::{ChunkDraft, CodeTables, EncodedSymbols, Writer};
use ptrec_trace::*;
use support::{Scratch, project_file};

/// How many starting numbers are tried in a thread that has too many to try them all.
const STARTS: u64 = 100;
/// How many entries are compared from each start.
const COMPARED: usize = 20;

fn by_chunks(trace: &Trace, thread: ThreadId, from: u64) -> Vec<String> {
    let mut entries = Vec::new();
    for info in trace.chunks_from(thread, from) {
        let chunk = trace.read(info).unwrap();
        let wanted = COMPARED - entries.len();
        entries.extend(chunk.entries_from(from).take(wanted).map(|entry| format!("{entry:?}")));
    }
    entries
}

#[test]
fn a_kept_thread_can_be_entered_anywhere() {
    let mut random = fastrand::Rng::with_seed(1);
    for set in ["family", "window", "only", "long", "kernel", "guest", "machine", "filter", "gaps"] {
        let trace = Trace::open(project_file("tests/kept").join(set).join("trace.itr")).unwrap();
        for thread in trace.threads() {
            let mut starts = Vec::from_iter(trace.chunks_of(thread.id).iter().map(|chunk| chunk.range().end));
            if thread.instructions < 10 * STARTS {
                starts.extend(0..=thread.instructions + 1);
            } else {
                starts.extend(starts.clone().iter().map(|end| end.saturating_sub(1)));
                starts.extend((0..STARTS).map(|_| random.u64(..thread.instructions)));
            }
            for from in starts {
                let entries = trace.entries(thread.id, from).take(COMPARED);
                let entries = Vec::from_iter(entries.map(|entry| format!("{:?}", entry.unwrap())));
                assert_eq!(entries, by_chunks(&trace, thread.id, from), "{set}: {} from {from}", thread.tid);
            }
        }
    }
}

/// How many instructions each function ran, by `Trace::function_name`.
fn counted_by_name(trace: &Trace) -> BTreeMap<String, u64> {
    let mut counts = BTreeMap::new();
    for entry in trace.threads().iter().flat_map(|thread| trace.entries(thread.id, 0)) {
        if let ThreadEntry::Instruction(executed) = entry.unwrap()
            && let Some(name) = trace.function_name(executed.id).unwrap()
        {
            *counts.entry(name.to_owned()).or_default() += 1;
        }
    }
    counts
}

/// The same by `ptreport profile`, without the code that nothing names.
fn profiled(scratch: &Scratch, trace: &str) -> BTreeMap<String, u64> {
    let mut counts = BTreeMap::new();
    for row in scratch.json(&["profile", trace])["rows"].as_array().unwrap() {
        let name = row["function"].as_str().unwrap();
        if !name.ends_with("@?") {
            *counts.entry(name.to_owned()).or_default() += row["self"].as_u64().unwrap();
        }
    }
    counts
}

#[test]
fn a_real_programs_functions_have_the_names_of_the_profile() {
    let path = project_file("tests/kept/family/trace.itr");
    let counts = counted_by_name(&Trace::open(&path).unwrap());
    assert!(counts.contains_key("on_signal"), "{counts:?}");
    assert_eq!(counts, profiled(&Scratch::new(), path.to_str().unwrap()));
}

/// A trace that runs one `nop` in each of these one-byte functions and one after them, in each of two modules that
/// share their symbols.
fn trace_through(names: &[&str], stub: &str) -> Vec<u8> {
    let mut symbols = Symbols::default();
    for (name, start) in names.iter().zip(0..) {
        let function =
            Function { start: LinkAddress(start), size: 1, name: (*name).into(), is_stub: *name == stub };
        symbols.functions.push(function);
    }
    let mut writer = Writer::new(Vec::new()).unwrap();
    let symbols = writer.add_symbols(&EncodedSymbols::new(&symbols).unwrap()).unwrap();
    let nops = vec![Encoding::new(&[0x90], Mode::Bits64, Flow::Next, 0, false).unwrap(); names.len() + 1];
    let mut code = CodeTables::default();
    let mut draft = ChunkDraft::default();
    let mut modules = Vec::new();
    for (path, id) in ["/lib/one", "/lib/two"].into_iter().zip(0..) {
        let mut module = Module::default();
        module.path = path.into();
        module.bias = 0x1000 << id;
        module.symbols = Some(symbols);
        draft.steps.push(Step { block: code.block(ModuleId(id), Address(module.bias), &nops), taken: false });
        draft.run_ends.push(id + 1);
        draft.passes.push(RunId(id));
        draft.instructions += nops.len() as u64;
        modules.push(module);
    }
    let marker = |position, kind| Marker { position, time: Time(0), kind };
    draft.markers = vec![
        marker(0, MarkerKind::ThreadStart),
        marker(draft.instructions, MarkerKind::ThreadEnd { exited: true }),
    ];
    writer.append(draft.encode().unwrap()).unwrap();
    writer.finish(Info::default(), vec![Thread::default()], modules, &code).unwrap()
}

#[test]
fn every_kind_of_function_has_the_name_of_the_profile() {
    let scratch = Scratch::new();
    scratch.write(
        "trace",
        trace_through(&["f", "_Z4workv.cold", "_Z4workv", "", "_Z4stubi", "lone.cold"], "_Z4stubi"),
    );
    let counts = counted_by_name(&Trace::open(scratch.path("trace")).unwrap());
    let expected =
        [("f", 2), ("work()", 4), ("one@0x3", 1), ("two@0x3", 1), ("stub(int)@plt", 2), ("lone.cold", 2)];
    assert_eq!(counts, expected.map(|(name, count)| (name.to_owned(), count)).into());
    assert_eq!(counts, profiled(&scratch, "trace"));
}

/// Code without its indentation, blank lines and the marks of doc comments.
fn bare(code: &str) -> String {
    let lines =
        code.lines().map(|line| line.trim().trim_start_matches("//!").trim_start_matches("///").trim());
    Vec::from_iter(lines.filter(|line| !line.is_empty())).join("\n")
}

#[test]
fn each_example_on_the_page_is_one_that_gets_compiled() {
    let read = |path| std::fs::read_to_string(project_file(path)).unwrap();
    let compiled = ["recorder/region/src/lib.rs", "raw2trace/trace/src/lib.rs", "analyzers/src/lib.rs"]
        .map(|path| bare(&read(path)));
    let page = read("docs/library.md");
    let examples =
        Vec::from_iter(page.split("```rust\n").skip(1).map(|rest| bare(rest.split_once("```").unwrap().0)));
    assert!(!examples.is_empty());
    for example in examples {
        assert!(compiled.iter().any(|source| source.contains(&example)), "no doc test has:\n{example}");
    }
}
