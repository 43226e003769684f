//! Which functions, lines and branches ran, and which never did.
//!
//! The counts say what ran. A module's symbols and lines say what there is, since they cover code that never ran too.
//! Addresses are those of the file, so that all processes that loaded it add up.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use ptrec_trace::symbols::{self, LinkAddress, Position, Source};
use ptrec_trace::{Flow, demangle};
use rustc_hash::FxHashMap;

use crate::Selection;
use crate::code::Image;

pub const NO_LINES: &str = "the selected code has no source lines; \
    build with -g, name the debug files with --debug-dir, or name a system library with --module";

#[derive(Default)]
pub struct Coverage<'a> {
    pub files: BTreeMap<&'a str, FileCoverage<'a>>,
    pub modules: Vec<ModuleCoverage<'a>>,
}

pub struct ModuleCoverage<'a> {
    pub name: &'a str,
    pub functions: u64,
    pub functions_run: u64,
}

#[derive(Default)]
pub struct FileCoverage<'a> {
    /// How often each line with code ran.
    pub lines: BTreeMap<u32, u64>,
    pub functions: Vec<FunctionCoverage<'a>>,
    /// The functions that were inlined somewhere, each with the first of its lines that has code.
    pub inlined: BTreeMap<String, u32>,
    pub branches: Vec<BranchCoverage>,
}

pub struct FunctionCoverage<'a> {
    pub name: String,
    pub module: &'a str,
    pub line: u32,
    /// How often its first instruction ran.
    pub entries: u64,
    pub has_run: bool,
}

pub struct BranchCoverage {
    pub line: u32,
    pub address: LinkAddress,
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

/// One file of code, with what ran in it.
struct CoveredImage<'a> {
    image: &'a Image,
    sites: BTreeMap<LinkAddress, Site>,
    /// For each of its symbols, whether the selectors choose it.
    is_chosen: Vec<bool>,
}

impl<'a> CoveredImage<'a> {
    /// The chosen functions, with their indices. A `name.cold` is a part of another function.
    fn functions(&self) -> impl Iterator<Item = (usize, &'a symbols::Function)> {
        let all = self.image.symbols.functions.iter().enumerate();
        all.filter(|(index, it)| self.is_chosen[*index] && !it.is_stub && !it.name.contains(".cold"))
    }

    fn has_run(&self, function: &symbols::Function) -> bool {
        self.sites.range(function.start..function.end()).next().is_some()
    }

    /// The index of the chosen symbol that holds an address.
    fn symbol_at(&self, address: LinkAddress) -> Option<usize> {
        self.image.symbols.function_at(address).filter(|&symbol| self.is_chosen[symbol])
    }
}

impl<'a> Coverage<'a> {
    pub fn of(selection: &'a Selection) -> Result<Self> {
        let functions = selection.functions()?;
        let counts = selection.counts()?;
        let mut sites = vec![BTreeMap::<LinkAddress, Site>::new(); functions.images().len()];
        for (id, count) in counts.executed() {
            let instruction = selection.trace().instruction(id);
            let (image, address) = functions.link(instruction.module, instruction.address);
            let site = sites[image].entry(address).or_default();
            site.executed += count;
            site.taken += counts.taken(id).min(count);
            site.is_conditional = instruction.flow == Flow::Conditional;
        }

        let code = &selection.filter.code;
        let mut coverage = Self::default();
        for (index, (image, sites)) in functions.images().iter().zip(sites).enumerate() {
            // An image that the user named is covered even if nothing in it ran. With `--callees`, any may have.
            let is_named = code.named.as_ref().is_some_and(|named| named.has_image(index));
            let narrowing = code.named.as_ref().filter(|_| !code.callees);
            if !is_named && (narrowing.is_some() || sites.is_empty()) {
                continue;
            }
            let symbols = 0..image.symbols.functions.len();
            let is_chosen =
                symbols.map(|symbol| narrowing.is_none_or(|it| it.has_symbol(index, symbol))).collect();
            let covered = CoveredImage { image, sites, is_chosen };
            coverage.modules.push(ModuleCoverage {
                name: &image.name,
                functions: covered.functions().count() as u64,
                functions_run: covered.functions().filter(|(_, it)| covered.has_run(it)).count() as u64,
            });
            // The system's libraries would bury the user's own lines.
            if is_named || !image.has_system_source() {
                coverage.add_lines(&covered);
                coverage.add_functions(&covered);
                coverage.add_branches(&covered);
            }
        }
        Ok(coverage)
    }

    fn file(&mut self, source: &'a Source, position: Position) -> &mut FileCoverage<'a> {
        self.files.entry(&source.files[position.file as usize]).or_default()
    }

    /// A line ran as often as its busiest instruction, in each function that has a copy of it.
    fn add_lines(&mut self, covered: &CoveredImage<'a>) {
        let source = covered.image.source();
        let mut copies = FxHashMap::<(Position, usize), u64>::default();
        let mut inlined = FxHashMap::<(u32, &str), Position>::default();
        for line in &source.lines {
            let Some(symbol) = covered.symbol_at(line.start) else { continue };
            let end = LinkAddress(line.start.0.saturating_add(line.size.into()));
            let busiest = copies.entry((line.position, symbol)).or_default();
            *busiest =
                covered.sites.range(line.start..end).map(|(_, site)| site.executed).fold(*busiest, u64::max);
            if let Some(call) = source.inlined_calls(line).next() {
                let first = inlined.entry((line.position.file, &call.name)).or_insert(line.position);
                *first = line.position.min(*first);
            }
        }
        for ((_, name), first) in inlined {
            self.file(source, first).inlined.insert(demangle(name).into_owned(), first.line);
        }
        for ((position, _), count) in copies {
            *self.file(source, position).lines.entry(position.line).or_default() += count;
        }
    }

    fn add_functions(&mut self, covered: &CoveredImage<'a>) {
        let source = covered.image.source();
        for (index, function) in covered.functions() {
            let Some(line) = source.line_at(function.start) else { continue };
            self.file(source, line.position).functions.push(FunctionCoverage {
                name: covered.image.function_name(index),
                module: &covered.image.name,
                line: line.position.line,
                entries: covered.sites.get(&function.start).map_or(0, |site| site.executed),
                has_run: covered.has_run(function),
            });
        }
    }

    fn add_branches(&mut self, covered: &CoveredImage<'a>) {
        let source = covered.image.source();
        // A separate debug file has no code, and so lists no branches. Then only those that ran are known.
        let seen = covered.sites.iter().filter(|(_, site)| site.is_conditional).map(|(address, _)| address);
        let branches: BTreeSet<LinkAddress> = source.branches.iter().chain(seen).copied().collect();
        for address in branches.into_iter().filter(|&address| covered.symbol_at(address).is_some()) {
            let Some(line) = source.line_at(address) else { continue };
            let Site { executed, taken, .. } = covered.sites.get(&address).copied().unwrap_or_default();
            let branch =
                BranchCoverage { line: line.position.line, address, taken, not_taken: executed - taken };
            self.file(source, line.position).branches.push(branch);
        }
    }
}
