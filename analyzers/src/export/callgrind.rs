//! Callgrind's profile: instructions by function and line, and the calls between functions.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use ptrec_cli::printable;
use rustc_hash::FxHashMap;

use crate::analysis::profile::{FunctionCost, Profile};
use crate::{FunctionId, Selection};

const NO_FILE: &str = "???";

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
    /// Its own instructions, by file and line.
    lines: BTreeMap<(&'a str, u32), u64>,
    callees: BTreeMap<FunctionId, FunctionCost>,
}

pub(super) fn write(selection: &Selection, out: &mut dyn Write) -> Result<()> {
    let trace = selection.trace();
    let functions = selection.functions()?;
    let counts = selection.counts()?;
    let position = |image: usize, address| {
        let source = functions.images()[image].source();
        source
            .line_at(address)
            .map_or((NO_FILE, 0), |line| (&*source.files[line.position.file as usize], line.position.line))
    };
    let definition = |id: FunctionId| {
        let function = functions.get(id);
        let start = |symbol: usize| functions.images()[function.image].symbols.functions[symbol].start;
        function.symbol.map_or((NO_FILE, 0), |symbol| position(function.image, start(symbol)))
    };
    let mut costs = BTreeMap::<FunctionId, FunctionEntry>::new();
    for (id, count) in counts.executed() {
        let (image, address) = functions.link(trace.instruction(id).module, trace.instruction(id).address);
        *costs.entry(functions.of(id)).or_default().lines.entry(position(image, address)).or_default() +=
            count;
    }
    for ((caller, callee), cost) in Profile::with_edges(selection)?.edges {
        if cost.total.instructions > 0
            && selection.filter.code.counts_function(caller)
            && selection.filter.code.counts_function(callee)
        {
            costs.entry(caller).or_default().callees.insert(callee, cost);
        }
    }

    let command = String::from_utf8_lossy(&trace.info().command.join(&b' ')).into_owned();
    writeln!(out, "# callgrind format\nversion: 1\ncreator: ptreport\ncmd: {}", printable(&command))?;
    writeln!(out, "positions: line\nevents: Ir\nsummary: {}", counts.total())?;
    let mut modules = Names::default();
    let mut files = Names::default();
    let mut names = Names::default();
    let path = |id: FunctionId| &*functions.images()[functions.get(id).image].path;
    for (id, FunctionEntry { lines, callees }) in costs {
        let (own_file, own_line) = definition(id);
        writeln!(
            out,
            "\nob={}\nfl={}\nfn={}",
            modules.mention(path(id)),
            files.mention(own_file),
            names.mention(&functions.get(id).name)
        )?;
        for (callee, cost) in callees {
            let (file, line) = definition(callee);
            writeln!(
                out,
                "cob={}\ncfi={}\ncfn={}",
                modules.mention(path(callee)),
                files.mention(file),
                names.mention(&functions.get(callee).name)
            )?;
            // With no calls, readers would take the cost for the caller's own.
            writeln!(out, "calls={} {line}\n{own_line} {}", cost.calls.max(1), cost.total.instructions)?;
        }
        let mut current = own_file;
        for ((file, line), count) in lines {
            // Inlined code may come from another file.
            if file != current {
                current = file;
                writeln!(out, "fi={}", files.mention(file))?;
            }
            writeln!(out, "{line} {count}")?;
        }
    }
    Ok(())
}
