//! Which functions, lines and branches ran, and which never did.

use std::collections::BTreeMap;

use anyhow::Result;
use ptrec_trace::Flow;
use ptrec_trace::symbols::{LinkAddress, Position};
use rustc_hash::FxHashMap;
use serde_json::json;

use crate::Selection;
use crate::code::{Image, demangle};
use crate::output::{Column, Report, Table};

pub const NO_LINES: &str = "the selected code has no source lines; \
    build with -g, name the debug files with --debug-dir, or name a system library with --module";
/// How many stretches of lines that never ran the text names for a file.
const MISSED_RANGES: usize = 12;

#[derive(Default)]
pub struct Coverage<'a> {
    pub files: BTreeMap<&'a str, File<'a>>,
    /// For each module, how many functions it has and how many of them ran.
    modules: Vec<(&'a str, u64, u64)>,
}

#[derive(Default)]
pub struct File<'a> {
    pub lines: BTreeMap<u32, u64>,
    pub functions: Vec<FunctionCoverage<'a>>,
    /// The functions that were inlined somewhere, each with the first of its lines that has code.
    pub inlined: BTreeMap<String, u32>,
    pub branches: Vec<Branch>,
}

pub struct FunctionCoverage<'a> {
    pub name: String,
    module: &'a str,
    pub line: u32,
    /// How often its first instruction ran.
    pub entries: u64,
    pub has_run: bool,
}

pub struct Branch {
    pub line: u32,
    address: LinkAddress,
    pub taken: u64,
    pub not_taken: u64,
}

/// What one instruction did, in all the processes that ran its file.
#[derive(Clone, Copy, Default)]
struct Site {
    executed: u64,
    taken: u64,
    is_conditional: bool,
}

impl<'a> Coverage<'a> {
    pub fn of(selection: &'a Selection) -> Result<Self> {
        let (trace, functions, counts) = (selection.trace(), selection.functions()?, selection.counts()?);
        let mut sites = vec![BTreeMap::<LinkAddress, Site>::new(); functions.images().len()];
        for (id, count) in counts.executed() {
            let instruction = trace.instruction(id);
            let (image, address) = functions.link(instruction.module, instruction.address);
            let site = sites[image].entry(address).or_default();
            site.executed += count;
            site.taken += counts.taken(id).min(count);
            site.is_conditional = instruction.flow == Flow::Conditional;
        }
        let mut coverage = Self::default();
        for (index, (image, sites)) in functions.images().iter().zip(sites).enumerate() {
            let named = selection.code.as_ref();
            let is_named = named.is_some_and(|code| code.has_image(index));
            let is_whole = named.is_none() || (selection.callees && !is_named);
            if is_named || (is_whole && !sites.is_empty()) {
                let has_symbol =
                    |symbol| named.is_none_or(|code| selection.callees || code.has_symbol(index, symbol));
                // The system's libraries would bury the user's own lines.
                coverage.add(image, &sites, has_symbol, is_named || !image.has_system_source());
            }
        }
        Ok(coverage)
    }

    fn add(
        &mut self,
        image: &'a Image,
        sites: &BTreeMap<LinkAddress, Site>,
        has_symbol: impl Fn(usize) -> bool,
        with_lines: bool,
    ) {
        let symbols = &image.symbols;
        // A part that the compiler moved out of line, `name.cold`, is no function of its own.
        let is_function = |it: &ptrec_trace::symbols::Function| !it.is_stub && !it.name.contains(".cold");
        let chosen = || {
            symbols.functions.iter().enumerate().filter(|(index, it)| is_function(it) && has_symbol(*index))
        };
        let has_run = |function: &ptrec_trace::symbols::Function| {
            sites.range(function.start..function.end()).next().is_some()
        };
        self.modules.push((
            &image.name,
            chosen().count() as u64,
            chosen().filter(|(_, it)| has_run(it)).count() as u64,
        ));
        if !with_lines {
            return;
        }
        let source = image.source();
        let holder = |address| symbols.function_at(address).filter(|&symbol| has_symbol(symbol));
        let mut file = |position: Position, change: &mut dyn FnMut(&mut File<'a>)| {
            change(self.files.entry(&source.files[position.file as usize]).or_default());
        };

        // A line ran as often as its busiest instruction, in each function that has a copy of it.
        let mut copies = FxHashMap::<(Position, usize), u64>::default();
        let mut inlined = FxHashMap::<(u32, &str), Position>::default();
        for line in &source.lines {
            let end = LinkAddress(line.start.0.saturating_add(line.size.into()));
            if let Some(symbol) = holder(line.start) {
                let busiest = copies.entry((line.position, symbol)).or_default();
                *busiest =
                    sites.range(line.start..end).map(|(_, site)| site.executed).fold(*busiest, u64::max);
                if let Some(call) = source.inlined_calls(line).next() {
                    let first = inlined.entry((line.position.file, &call.name)).or_insert(line.position);
                    *first = line.position.min(*first);
                }
            }
        }
        for ((_, name), first) in inlined {
            file(first, &mut |file| _ = file.inlined.insert(demangle(name).into_owned(), first.line));
        }
        for ((position, _), count) in copies {
            file(position, &mut |file| *file.lines.entry(position.line).or_default() += count);
        }
        for (index, function) in chosen() {
            if let Some(&ptrec_trace::symbols::Line { position, .. }) = source.line_at(function.start) {
                let entries = sites.get(&function.start).map_or(0, |site| site.executed);
                let (module, line, has_run) = (&*image.name, position.line, has_run(function));
                file(position, &mut |file| {
                    file.functions.push(FunctionCoverage {
                        name: image.function_name(index),
                        module,
                        line,
                        entries,
                        has_run,
                    })
                });
            }
        }
        let seen = sites.iter().filter(|(_, site)| site.is_conditional).map(|(address, _)| address);
        let branches: std::collections::BTreeSet<_> = source.branches.iter().chain(seen).copied().collect();
        for address in branches.into_iter().filter(|&address| holder(address).is_some()) {
            if let Some(&ptrec_trace::symbols::Line { position, .. }) = source.line_at(address) {
                let Site { executed, taken, .. } = sites.get(&address).copied().unwrap_or_default();
                file(position, &mut |file| {
                    file.branches.push(Branch {
                        line: position.line,
                        address,
                        taken,
                        not_taken: executed - taken,
                    })
                });
            }
        }
    }
}

impl File<'_> {
    /// Such as `3-7, 12`. Lines without code do not end a stretch.
    fn missed_lines(&self) -> String {
        let lines: Vec<(u32, bool)> = self.lines.iter().map(|(line, count)| (*line, *count > 0)).collect();
        let missed = lines.chunk_by(|a, b| a.1 == b.1).filter(|stretch| !stretch[0].1);
        let mut ranges: Vec<String> = (missed.take(MISSED_RANGES + 1))
            .map(|stretch| match stretch {
                [(first, _), .., (last, _)] => format!("{first}-{last}"),
                _ => stretch[0].0.to_string(),
            })
            .collect();
        ranges.get_mut(MISSED_RANGES).into_iter().for_each(|last| *last = "...".to_owned());
        ranges.join(", ")
    }
}

fn percent(part: u64, whole: u64) -> Option<String> {
    (whole > 0).then(|| format!("{:.1}", 100.0 * part as f64 / whole as f64))
}

pub fn report(selection: &Selection) -> Result<Report> {
    let Coverage { files, modules } = Coverage::of(selection)?;
    let lines = files
        .iter()
        .flat_map(|(path, file)| file.lines.iter().map(move |(line, count)| json!([path, line, count])));
    let lines = Table::new([Column::text("file"), Column::id("line"), Column::count("count")], lines);

    let summaries = files.iter().map(|(path, file)| {
        let (lines, ran) =
            (file.lines.len() as u64, file.lines.values().filter(|count| **count > 0).count() as u64);
        let outcomes: u64 =
            file.branches.iter().map(|it| u64::from(it.taken > 0) + u64::from(it.not_taken > 0)).sum();
        let possible = 2 * file.branches.len() as u64;
        json!([
            path,
            lines,
            ran,
            percent(ran, lines),
            possible,
            outcomes,
            percent(outcomes, possible),
            file.missed_lines()
        ])
    });
    let columns = [
        Column::text("file"),
        Column::count("lines"),
        Column::count("lines_run").titled("ran"),
        Column::count("lines_percent").titled("%").text_only(),
        Column::count("branch_outcomes"),
        Column::count("branch_outcomes_seen").titled("seen"),
        Column::count("branches_percent").titled("%").text_only(),
        Column::name("lines_never_run"),
    ];
    let summaries = Table::new(columns, summaries).keyed("files").titled("Source files");

    let functions = |only_missed: bool| {
        let all =
            files.iter().flat_map(|(path, file)| file.functions.iter().map(move |function| (path, function)));
        let rows = all
            .filter(|(_, it)| !only_missed || !it.has_run)
            .map(|(path, it)| json!([it.name, it.module, path, it.line, it.entries, it.has_run]));
        let shown = [
            Column::name("function"),
            Column::text("module").in_text_if(false),
            Column::text("file"),
            Column::id("line"),
        ];
        Table::new(
            [&shown[..], &[Column::count("count").in_text_if(false), Column::text("ran").in_text_if(false)]]
                .concat(),
            rows,
        )
    };
    let branches = files.iter().flat_map(|(path, file)| {
        file.branches
            .iter()
            .map(move |it| json!([path, it.line, format!("{:#x}", it.address.0), it.taken, it.not_taken]))
    });
    let columns = [
        Column::text("file"),
        Column::id("line"),
        Column::text("address"),
        Column::count("taken"),
        Column::count("not_taken"),
    ];
    let branches = Table::new(columns, branches).keyed("branches").data_only();
    let modules = modules.iter().map(|&(name, all, ran)| json!([name, all, ran, percent(ran, all)]));
    let columns = [
        Column::text("module"),
        Column::count("functions"),
        Column::count("functions_run").titled("ran"),
        Column::count("percent").titled("%").text_only(),
    ];

    let mut report = Report::default()
        .with(lines.largest_first("count").data_only())
        .with(summaries.largest_first("lines"))
        .with(functions(false).keyed("functions").largest_first("count").data_only())
        .with(functions(true).keyed("functions_never_run").titled("Functions that never ran"))
        .with(branches)
        .with(Table::new(columns, modules).keyed("modules").titled("Modules").largest_first("functions_run"));
    if files.is_empty() {
        report.notes.push(NO_LINES.to_owned());
    }
    Ok(report)
}
