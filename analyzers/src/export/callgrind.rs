//! Callgrind's profile: costs by function and line, and the calls between functions.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use ptrec_cli::printable;
use rustc_hash::FxHashMap;

use super::Options;
use crate::analysis::model::{Caches, Costs, Event, Model, Rows, Simulation, SourcePlace};
use crate::analysis::profile::Profile;
use crate::output::write_file;
use crate::{FunctionId, Selection};

const NO_LINE: (&str, u32) = ("???", 0);

/// Callgrind's name for each event, and whether the model needs data addresses for it.
const EVENTS: [(Event, &str, bool); 13] = [
    (Event::Instruction, "Ir", false),
    (Event::Read, "Dr", true),
    (Event::Write, "Dw", true),
    (Event::I1Miss, "I1mr", false),
    (Event::D1ReadMiss, "D1mr", true),
    (Event::D1WriteMiss, "D1mw", true),
    (Event::LlFetchMiss, "ILmr", true),
    (Event::LlReadMiss, "DLmr", true),
    (Event::LlWriteMiss, "DLmw", true),
    (Event::Conditional, "Bc", false),
    (Event::ConditionalMispredict, "Bcm", false),
    (Event::Indirect, "Bi", false),
    (Event::IndirectMispredict, "Bim", false),
];

/// Writes each name once, with a number that then stands for it. So no name can be mistaken for syntax.
#[derive(Default)]
struct Names<'a>(FxHashMap<&'a str, usize>);

impl<'a> Names<'a> {
    fn mention(&mut self, name: &'a str) -> String {
        let next = self.0.len() + 1;
        match *self.0.entry(name).or_insert(next) {
            number if number == next => format!("({number}) {}", printable(name)),
            number => format!("({number})"),
        }
    }
}

/// What the file says about one function.
#[derive(Default)]
struct FunctionEntry<'a> {
    /// Its own costs, by file and line.
    lines: BTreeMap<(&'a str, u32), Costs>,
    /// The number of calls to each, and their costs.
    callees: BTreeMap<FunctionId, (u64, Costs)>,
}

/// Returns the notes for the user.
pub(super) fn write(selection: &Selection, options: &Options) -> Result<Vec<String>> {
    let (trace, functions) = (selection.trace(), selection.functions()?);
    let simulates = options.simulate || options.caches.is_given() || trace.has_accesses();
    let model = simulates.then(|| Model::new(options.caches.or(Caches::default()), trace));
    let mut notes = Vec::from_iter(options.caches.warning(trace.has_accesses()));
    write_file(&options.output, |out| {
        let rows = Rows::new(selection, |id| SourcePlace::of(trace, functions, id))?;
        let simulation = match model {
            Some(model) => Simulation::with_calls(selection, model.caches, rows)?,
            None => Simulation::of_instructions(rows),
        };
        notes.extend(simulation.warning());
        write_entries(selection, model, entries(selection, &simulation)?, out)
    })?;
    Ok(notes)
}

fn entries<'a>(
    selection: &Selection,
    simulation: &Simulation<SourcePlace<'a>>,
) -> Result<BTreeMap<FunctionId, FunctionEntry<'a>>> {
    let mut entries = BTreeMap::<FunctionId, FunctionEntry>::new();
    for (place, costs) in &simulation.rows {
        let lines = &mut entries.entry(place.function).or_default().lines;
        lines.entry(place.line.unwrap_or(NO_LINE)).or_default().add(costs);
    }
    let is_counted = |function| selection.filter.code.counts_function(function);
    for ((caller, callee), cost) in Profile::with_edges(selection)?.edges {
        if cost.total.instructions > 0 && is_counted(caller) && is_counted(callee) {
            let simulated = simulation.calls.get(&(caller, callee)).copied();
            let costs = simulated.unwrap_or_else(|| Costs::of_instructions(cost.total.instructions));
            entries.entry(caller).or_default().callees.insert(callee, (cost.calls, costs));
        }
    }
    Ok(entries)
}

fn write_entries(
    selection: &Selection,
    model: Option<Model>,
    entries: BTreeMap<FunctionId, FunctionEntry>,
    out: &mut dyn Write,
) -> Result<()> {
    let functions = selection.functions()?;
    let mut events = EVENTS.to_vec();
    events.retain(|&(event, _, needs_addresses)| match model {
        Some(model) => model.has_addresses || !needs_addresses,
        None => event == Event::Instruction,
    });
    let counts =
        |costs: &Costs| events.iter().map(|it| costs[it.0].to_string()).collect::<Vec<_>>().join(" ");
    let definition = |id: FunctionId| {
        let function = functions.get(id);
        let image = &functions.images()[function.image];
        let line =
            function.symbol.and_then(|symbol| image.source().line_at(image.symbols.functions[symbol].start));
        line.map_or(NO_LINE, |line| (&*image.source().files[line.position.file as usize], line.position.line))
    };

    let command = String::from_utf8_lossy(&selection.trace().info().command.join(&b' ')).into_owned();
    writeln!(out, "# callgrind format\nversion: 1\ncreator: ptreport\ncmd: {}", printable(&command))?;
    if let Some(Model { caches, has_addresses, .. }) = model {
        let used = [("I1", caches.i1), ("D1", caches.d1), ("LL", caches.ll)];
        for (name, cache) in &used[..if has_addresses { used.len() } else { 1 }] {
            writeln!(out, "desc: {name} cache: {}", cache.valgrind_description())?;
        }
    }
    let mut total = Costs::default();
    entries.values().flat_map(|entry| entry.lines.values()).for_each(|costs| total.add(costs));
    let event_names: Vec<&str> = events.iter().map(|it| it.1).collect();
    writeln!(out, "positions: line\nevents: {}\nsummary: {}", event_names.join(" "), counts(&total))?;

    let mut modules = Names::default();
    let mut files = Names::default();
    let mut names = Names::default();
    let path = |id: FunctionId| &*functions.images()[functions.get(id).image].path;
    for (id, FunctionEntry { lines, callees }) in entries {
        let (own_file, own_line) = definition(id);
        writeln!(
            out,
            "\nob={}\nfl={}\nfn={}",
            modules.mention(path(id)),
            files.mention(own_file),
            names.mention(&functions.get(id).name)
        )?;
        for (callee, (calls, costs)) in callees {
            let (file, line) = definition(callee);
            writeln!(
                out,
                "cob={}\ncfi={}\ncfn={}",
                modules.mention(path(callee)),
                files.mention(file),
                names.mention(&functions.get(callee).name)
            )?;
            // With no calls, readers would take the cost for the caller's own.
            writeln!(out, "calls={} {line}\n{own_line} {}", calls.max(1), counts(&costs))?;
        }
        let mut current = own_file;
        for ((file, line), costs) in lines {
            // Inlined code may come from another file.
            if file != current {
                current = file;
                writeln!(out, "fi={}", files.mention(file))?;
            }
            writeln!(out, "{line} {}", counts(&costs))?;
        }
    }
    Ok(())
}
