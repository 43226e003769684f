//! `--only`: which parts of a mapped file are to be recorded.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::io;
use std::ops::Range;

use ptrec_raw::{Address, ImageId};
use rustc_hash::FxHashMap;

use crate::linux::Region;
use crate::linux::elf::{self, Elf};
use crate::output::ModuleCopy;

/// A function or a module, as the user named it. It remembers whether any file had it, for the message at the end.
pub struct Only {
    name: String,
    was_found: Cell<bool>,
    /// Names close to it, from the files that were searched in vain.
    similar_names: RefCell<BTreeSet<String>>,
    searched: RefCell<FxHashMap<ImageId, Vec<Function>>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Function {
    file_offset: u64,
    size: u64,
}

impl Only {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.trim().to_owned(),
            was_found: Cell::new(false),
            similar_names: RefCell::default(),
            searched: RefCell::default(),
        }
    }

    /// The wanted addresses, in order, in an executable mapping of the file with this content.
    pub fn ranges(&self, region: &Region, content: &[u8]) -> Vec<Range<Address>> {
        self.whole_module(region).unwrap_or_else(|| self.in_mapping(region, &self.search(region, content)))
    }

    /// The same for a module that the recording has a copy of. Its tables are read only once, however often it is mapped.
    pub fn ranges_in_copy(&self, region: &Region, copy: &ModuleCopy) -> io::Result<Vec<Range<Address>>> {
        if let Some(whole) = self.whole_module(region) {
            return Ok(whole);
        }
        let mut searched = self.searched.borrow_mut();
        let functions = match searched.entry(copy.id()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(copy.with_tables(|tables| self.search(region, tables))?),
        };
        Ok(self.in_mapping(region, functions))
    }

    fn whole_module(&self, region: &Region) -> Option<Vec<Range<Address>>> {
        names_module(&self.name, &String::from_utf8_lossy(&region.path)).then(|| {
            self.was_found.set(true);
            vec![region.range.clone()]
        })
    }

    /// Where in the file the functions of that name are, in order.
    fn search(&self, region: &Region, content: &[u8]) -> Vec<Function> {
        let Ok(elf) = Elf::parse(content) else { return Vec::new() };
        let named = elf::functions_named(&elf, &self.name).into_iter().filter(|it| it.size > 0);
        let mut functions: Vec<_> = named
            .filter_map(|it| {
                Some(Function { file_offset: elf::file_offset(&elf, it.link_address)?, size: it.size })
            })
            .collect();
        // A function may be in both symbol tables.
        functions.sort_unstable();
        functions.dedup();
        if !self.was_found.get() {
            let mut similar_names = self.similar_names.borrow_mut();
            similar_names.extend(elf::nearest_functions(&elf, &self.name));
            similar_names.insert(file_name(&String::from_utf8_lossy(&region.path)).to_owned());
        }
        functions
    }

    fn in_mapping(&self, region: &Region, functions: &[Function]) -> Vec<Range<Address>> {
        let range_of =
            |it: &Function| region.address_of(it.file_offset).map(|start| start..start.plus(it.size));
        let ranges: Vec<_> = functions.iter().filter_map(range_of).collect();
        if !ranges.is_empty() {
            self.was_found.set(true);
        }
        ranges
    }

    /// What to say if the name was never found.
    pub fn miss(&self) -> Option<String> {
        if self.was_found.get() {
            return None;
        }
        let name = &self.name;
        let similar_names = self.similar_names.borrow();
        let nearest = ptrec_cli::nearest_names(name, similar_names.iter().map(String::as_str)).join(", ");
        Some(format!(
            "--only: the program has no module, or function with a size, named {name:?}; the nearest are {nearest}"
        ))
    }
}

/// Whether a user who types `name` means the module with this path.
fn names_module(name: &str, path: &str) -> bool {
    let file = file_name(path);
    let stem = file.split(".so").next().unwrap_or_default();
    [path, file, stem, &format!("{stem}.so"), file.trim_matches(['[', ']'])].contains(&name)
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_is_named_with_or_without_its_folder_and_version() {
        for name in ["/lib/libc.so.6", "libc.so.6", "libc.so", "libc"] {
            assert!(names_module(name, "/lib/libc.so.6"), "{name}");
        }
        assert!(names_module("vdso", "[vdso]"));
        assert!(!names_module("lib", "/lib/libc.so.6"));
    }
}
