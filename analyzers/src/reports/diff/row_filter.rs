//! Narrows a saved profile by selectors that choose whole functions.

use anyhow::Result;
use rustc_hash::FxHashSet;

use crate::filter::Pattern;
use crate::selectors::SelectorFlag;
use crate::{Selection, Selectors, Space};

/// `--module`, `--function` and `--space`, for the rows of a saved profile.
///
/// A row has only one name of its function, and the file name of its module. A trace of the same program knows the
/// other names by which a selector may mean them: aliases, mangled names and paths.
pub struct RowFilter<'a> {
    space: Space,
    modules: Vec<Pattern>,
    functions: Vec<Pattern>,
    /// What the patterns match in the trace.
    known_modules: FxHashSet<&'a str>,
    known_functions: FxHashSet<&'a str>,
}

impl<'a> RowFilter<'a> {
    /// The flags that it can apply.
    pub const FLAGS: [SelectorFlag; 3] = [SelectorFlag::Module, SelectorFlag::Function, SelectorFlag::Space];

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
        let is_in_space = self.space.includes(is_kernel);
        let is_in_module = self.modules.is_empty()
            || self.known_modules.contains(module)
            || self.modules.iter().any(|pattern| pattern.matches_file_name(module));
        let is_named = self.functions.is_empty()
            || self.known_functions.contains(function)
            || self.functions.iter().any(|pattern| pattern.matches_function(function));
        is_in_space && is_in_module && is_named
    }
}
