//! `--only`: which parts of a mapped file are to be recorded.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ops::Range;

use ptrec_raw::Address;

use crate::linux::{Region, elf};

/// A function or a module, as the user named it.
pub struct Only {
    name: String,
    was_found: Cell<bool>,
    similar: RefCell<BTreeSet<String>>,
}

impl Only {
    pub fn new(name: &str) -> Self {
        Self { name: name.trim().to_owned(), was_found: Cell::new(false), similar: RefCell::default() }
    }

    /// The wanted addresses in an executable mapping of the file with this content.
    pub fn ranges(&self, region: &Region, content: &[u8]) -> Vec<Range<Address>> {
        let path = String::from_utf8_lossy(&region.path);
        let file = path.rsplit('/').next().unwrap_or_default();
        let stem = file.split(".so").next().unwrap_or_default();
        let mut ranges = Vec::new();
        if [&*path, file, stem, format!("{stem}.so").as_str(), file.trim_matches(['[', ']'])]
            .contains(&self.name.as_str())
        {
            ranges.push(region.range.clone());
        } else if let Ok(elf) = elf::Elf::parse(content) {
            let mapped = |(start, size)| {
                let start = region.address_of(elf::file_offset(&elf, start)?)?;
                (size > 0).then(|| start..start.plus(size))
            };
            ranges.extend(elf::functions_named(&elf, &self.name).into_iter().filter_map(mapped));
            if !self.was_found.get() {
                self.similar
                    .borrow_mut()
                    .extend(elf::nearest_functions(&elf, &self.name).chain([file.to_owned()]));
            }
        }
        ranges.sort_by_key(|range| range.start);
        ranges.dedup();
        self.was_found.set(self.was_found.get() || !ranges.is_empty());
        ranges
    }

    /// What to say if the name was never found.
    pub fn miss(&self) -> Option<String> {
        let similar = self.similar.borrow();
        let nearest = ptrec_cli::nearest_names(&self.name, similar.iter().map(String::as_str)).join(", ");
        let name = &self.name;
        (!self.was_found.get()).then(|| format!("--only: the program has no module, or function with a size, named {name:?}; the nearest are {nearest}"))
    }
}
