//! Matches the names that users type against those in a trace.

use anyhow::{Error, Result, anyhow};
use ptrec_cli::{nearest_names, printable};
use ptrec_trace::Syscall;
use rustc_hash::FxHashSet;
use wildmatch::WildMatch;

use super::{Selection, Selectors, Space};
use crate::code::{Image, demangle};
use crate::{Function, Functions, linux};

/// A name as typed: exact, or else with `*` and `?` as wildcards.
pub(crate) struct Pattern {
    text: String,
    wildcards: WildMatch,
}

impl Pattern {
    pub fn new(text: &str) -> Self {
        Self { text: text.trim().to_owned(), wildcards: WildMatch::new(text.trim()) }
    }

    /// For names in which letter case means nothing.
    pub fn in_any_case(text: &str) -> Self {
        Self { text: text.trim().to_owned(), wildcards: WildMatch::new_case_insensitive(text.trim()) }
    }

    pub fn matches(&self, name: &str) -> bool {
        self.text == name || self.wildcards.matches(name)
    }

    /// The error for a pattern that matches none of the `known` names.
    pub fn unknown<'a>(&self, what: &str, known: impl IntoIterator<Item = &'a str>) -> Error {
        match nearest_names(&self.text, known.into_iter().filter(|name| !name.is_empty())).join(", ") {
            nearest if nearest.is_empty() => anyhow!("no {what} is named '{}'", self.text),
            nearest => {
                anyhow!("no {what} is named '{}'; the nearest names are: {}", self.text, printable(&nearest))
            }
        }
    }

    /// By path, by file name, or by that without its version: `libc` is `libc.so.6`, and `vdso` is `[vdso]`.
    pub fn matches_module(&self, image: &Image) -> bool {
        self.matches(&image.path) || self.matches_file_name(&image.name)
    }

    fn matches_file_name(&self, name: &str) -> bool {
        let stem = name.split(".so").next().unwrap_or_default();
        [name, stem, &format!("{stem}.so"), name.trim_matches(['[', ']'])]
            .iter()
            .any(|name| self.matches(name))
    }

    /// For each of an image's functions, whether any of its names matches.
    pub fn matching_symbols(&self, image: &Image) -> Vec<bool> {
        let symbols = &image.symbols;
        let by_symbol = |name: &str| self.matches(name) || self.matches_function(&demangle(name));
        let mut matching: Vec<bool> = (symbols.functions.iter().enumerate())
            .map(|(index, function)| match function.is_stub || function.name.is_empty() {
                true => self.matches(&image.function_name(index)),
                false => by_symbol(&function.name),
            })
            .collect();
        let aliases = symbols.aliases.iter().filter(|(_, name)| by_symbol(name));
        for index in aliases.filter_map(|(address, _)| symbols.function_at(*address)) {
            matching[index] |= !symbols.functions[index].is_stub;
        }
        matching
    }

    /// With or without its C++ parameters, and the suffix of a copy that the compiler specialised.
    fn matches_function(&self, name: &str) -> bool {
        let plain = without_clone_suffix(name);
        let without_parameters =
            plain.rfind(')').and_then(|_| parameters_start(plain)).map(|end| &plain[..end]);
        self.matches(name) || self.matches(plain) || without_parameters.is_some_and(|name| self.matches(name))
    }
}

/// `f` for `f.isra.0`, `f.llvm.123` and `f() [clone .part.1]`. Such suffixes change from build to build.
pub(crate) fn without_clone_suffix(name: &str) -> &str {
    const SUFFIXES: [&str; 7] =
        [" [clone ", ".isra.", ".constprop.", ".part.", ".llvm.", ".lto_priv.", ".cold"];
    &name[..SUFFIXES.iter().filter_map(|suffix| name.find(suffix)).min().unwrap_or(name.len())]
}

/// The parenthesis that the last one closes.
fn parameters_start(name: &str) -> Option<usize> {
    let mut depth = 0;
    name.rmatch_indices(['(', ')']).find_map(|(index, parenthesis)| {
        depth += if parenthesis == ")" { 1 } else { -1 };
        (depth == 0).then_some(index)
    })
}

/// The code that `--module` and `--function` name, whether or not it ran.
pub(crate) struct NamedCode {
    images: Vec<bool>,
    /// For each image, its symbols. `None` if no function was named.
    symbols: Option<Vec<Vec<bool>>>,
    /// By [`crate::FunctionId`].
    pub functions: Vec<bool>,
}

impl NamedCode {
    pub fn find(all: &Functions, modules: &[String], names: &[String]) -> Result<Self> {
        let mut images = vec![modules.is_empty(); all.images().len()];
        for pattern in modules.iter().map(|text| Pattern::new(text)) {
            let matching = all.images().iter().map(|image| pattern.matches_module(image));
            if !include(&mut images, matching) {
                return Err(
                    pattern.unknown("module in this trace", all.images().iter().map(|image| &*image.name))
                );
            }
        }
        let mut symbols: Vec<_> =
            all.images().iter().map(|image| vec![false; image.symbols.functions.len()]).collect();
        let mut functions = vec![names.is_empty(); all.all().len()];
        for pattern in names.iter().map(|text| Pattern::new(text)) {
            let unnamed = |function: &Function| function.symbol.is_none() && pattern.matches(&function.name);
            let mut found = include(&mut functions, all.all().iter().map(unnamed));
            for (index, image) in all.images().iter().enumerate().filter(|(index, _)| images[*index]) {
                found |= include(&mut symbols[index], pattern.matching_symbols(image));
            }
            if !found {
                let known = all.all().iter().filter(|function| images[function.image]);
                return Err(pattern.unknown("function in this trace", known.map(|function| &*function.name)));
            }
        }
        for (function, chosen) in all.all().iter().zip(&mut functions) {
            let is_named = function.symbol.is_some_and(|symbol| symbols[function.image][symbol]);
            *chosen = images[function.image] && (*chosen || is_named);
        }
        Ok(Self { images, symbols: (!names.is_empty()).then_some(symbols), functions })
    }

    pub fn names_functions(&self) -> bool {
        self.symbols.is_some()
    }

    pub fn has_image(&self, image: usize) -> bool {
        self.images[image] && self.symbols.as_ref().is_none_or(|symbols| symbols[image].contains(&true))
    }

    pub fn has_symbol(&self, image: usize, symbol: usize) -> bool {
        self.images[image] && self.symbols.as_ref().is_none_or(|symbols| symbols[image][symbol])
    }
}

/// `--module`, `--function` and `--space`, for the rows of a saved profile.
///
/// A row has only one name of its function, and the file name of its module. A trace of the same program knows the
/// other names by which a selector may mean them: aliases, mangled names and paths.
pub(crate) struct RowFilter<'a> {
    space: Space,
    modules: Vec<Pattern>,
    functions: Vec<Pattern>,
    /// What the patterns match in the trace.
    known_modules: FxHashSet<&'a str>,
    known_functions: FxHashSet<&'a str>,
}

impl<'a> RowFilter<'a> {
    /// The options that it can apply.
    pub const OPTIONS: [&'static str; 3] = ["module", "function", "space"];

    pub fn new(selectors: &Selectors, selection: &'a Selection) -> Result<Self> {
        let all = selection.functions()?;
        let patterns = |texts: &[String]| texts.iter().map(|text| Pattern::new(text)).collect::<Vec<_>>();
        let modules = patterns(&selectors.module);
        let images = all.images().iter().filter(|image| modules.iter().any(|it| it.matches_module(image)));
        let known_modules = images.map(|image| &*image.name).collect();
        let chosen = all.all().iter().filter(|function| selection.has_function(function.id));
        Ok(Self {
            space: selectors.space,
            modules,
            functions: patterns(&selectors.function),
            known_modules,
            known_functions: chosen.map(|function| &*function.name).collect(),
        })
    }

    pub fn accepts(&self, function: &str, module: &str, is_kernel: bool) -> bool {
        let is_in_space = self.space == Space::All || is_kernel == (self.space == Space::Kernel);
        let is_in_module = self.modules.is_empty()
            || self.known_modules.contains(module)
            || self.modules.iter().any(|pattern| pattern.matches_file_name(module));
        let is_named = self.functions.is_empty()
            || self.known_functions.contains(function)
            || self.functions.iter().any(|pattern| pattern.matches_function(function));
        is_in_space && is_in_module && is_named
    }
}

/// Sets the flags for which `matching` is true, and says whether there were any.
fn include(flags: &mut [bool], matching: impl IntoIterator<Item = bool>) -> bool {
    flags.iter_mut().zip(matching).filter(|(_, matches)| *matches).map(|(flag, _)| *flag = true).count() > 0
}

/// The syscalls that a name, a pattern or a number stands for.
pub(crate) fn find_syscalls(text: &str) -> Result<Vec<Syscall>> {
    if let Ok(number) = text.trim().trim_start_matches("syscall_").parse() {
        return Ok(vec![Syscall { abi: ptrec_trace::Abi::X86_64, number: Some(number) }]);
    }
    let pattern = Pattern::in_any_case(text);
    let matching = linux::syscalls().filter(|(_, _, name)| pattern.matches(name));
    let found: Vec<_> = matching.map(|(abi, number, _)| Syscall { abi, number: Some(number) }).collect();
    if found.is_empty() {
        Err(pattern.unknown("syscall", linux::syscalls().map(|it| it.2)))
    } else {
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_needs_neither_its_parameters_nor_its_clone_suffix() {
        for name in ["ns::f", "ns::f(int, void (*)(int)) const", "ns::f() [clone .isra.0]", "ns::f.part.0"] {
            assert!(Pattern::new("ns::f").matches_function(name), "{name}");
        }
        assert!(!Pattern::new("ns::f").matches_function("ns::f2(int)"));
    }
}
