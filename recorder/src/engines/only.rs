//! `--only`: which parts of a mapped file are to be recorded.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ops::Range;

use ptrec_raw::Address;

use crate::linux::Region;
use crate::linux::elf::{self, Elf};

/// A function or a module, as the user named it. It remembers whether any file had it, for the message at the end.
pub struct Only {
    name: String,
    was_found: Cell<bool>,
    /// Names close to it, from the files that were searched in vain.
    similar_names: RefCell<BTreeSet<String>>,
}

impl Only {
    pub fn new(name: &str) -> Self {
        Self { name: name.trim().to_owned(), was_found: Cell::new(false), similar_names: RefCell::default() }
    }

    /// The wanted addresses, in order, in an executable mapping of the file with this content.
    pub fn ranges(&self, region: &Region, content: &[u8]) -> Vec<Range<Address>> {
        let path = String::from_utf8_lossy(&region.path);
        let mut ranges = Vec::new();
        if names_module(&self.name, &path) {
            ranges.push(region.range.clone());
        } else if let Ok(elf) = Elf::parse(content) {
            for function in elf::functions_named(&elf, &self.name) {
                if let Some(offset) = elf::file_offset(&elf, function.link_address)
                    && let Some(start) = region.address_of(offset)
                    && function.size > 0
                {
                    ranges.push(start..start.plus(function.size));
                }
            }
            if !self.was_found.get() {
                let mut similar_names = self.similar_names.borrow_mut();
                similar_names.extend(elf::nearest_functions(&elf, &self.name));
                similar_names.insert(file_name(&path).to_owned());
            }
        }
        // A function may be in both symbol tables.
        ranges.sort_by_key(|range| range.start);
        ranges.dedup();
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
