//! Finds the addresses that need breakpoints, in the files that a process has mapped.
//!
//! The user gives a [`LocationSpec`], such as a function's name. It stands for any number of [`Site`]s in each address
//! space, as in a debugger. Each file is searched once, however many processes map it.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use memmap2::Mmap;
use object::{Object, ObjectSection, ObjectSymbol};
use ptrec_raw::Address;
use rustc_hash::FxHashMap;

use crate::linux::elf::{self, Elf};
use crate::linux::{Maps, Region, Thread};

/// The loaders of glibc and musl call this whenever their list of libraries changes.
const LOADER_HOOK: &str = "_dl_debug_state";

/// `include/ptrec.h` writes an ELF note for each mark into this section. A note has the lengths of its name and its
/// content (4 bytes each), its type (4), the name `ptrec` (8 with padding), and the mark's address (8).
const MARK_SECTION: &str = ".note.ptrec";
const MARK_NOTE_LENGTH: usize = 28;
const MARK_TYPE_OFFSET: usize = 8;
const START_MARK_TYPE: u8 = 1;
const STOP_MARK_TYPE: u8 = 2;

/// Code as the user names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LocationSpec {
    Address(Address),
    Function(String),
    /// The program's `PTREC_START` or `PTREC_STOP` marks, whichever fit the purpose.
    Mark,
}

impl LocationSpec {
    /// An address needs its `0x`, since `add` and `face` are names too.
    pub fn parse(text: &str) -> Self {
        let text = text.trim();
        match ptrec_cli::parse_address(text) {
            Ok(address) if text.to_ascii_lowercase().starts_with("0x") => Self::Address(Address(address)),
            _ if ["PTREC_START", "PTREC_STOP"].iter().any(|mark| mark.eq_ignore_ascii_case(text)) => {
                Self::Mark
            }
            _ => Self::Function(text.to_owned()),
        }
    }
}

/// What a breakpoint is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// It opens the window.
    Start,
    /// It closes the window.
    Stop,
    /// The dynamic loader has changed the mapped files, so they must be searched again.
    LoaderHook,
    /// It is the first instruction of the function of `--trigger`.
    TriggerEntry,
    /// A call of that function returns to it.
    TriggerReturn,
}

/// A location that is to be found.
pub struct Wanted {
    pub location: LocationSpec,
    pub purpose: Purpose,
}

/// An address that may need a breakpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    pub address: Address,
    pub purpose: Purpose,
}

/// A site in a file, wherever that is mapped.
struct FileSite {
    offset: u64,
    purpose: Purpose,
}

#[derive(PartialEq, Eq, Hash)]
struct FileKey {
    inode: u64,
    path: Vec<u8>,
}

pub struct SiteFinder {
    wanted: Vec<Wanted>,
    /// The purposes for which a site has been found in any address space.
    found: Vec<Purpose>,
    searched: FxHashMap<FileKey, Vec<FileSite>>,
    /// Names close to those that have not been found.
    similar_names: BTreeSet<String>,
}

impl SiteFinder {
    pub fn new(wanted: Vec<Wanted>) -> Self {
        Self { wanted, found: Vec::new(), searched: FxHashMap::default(), similar_names: BTreeSet::new() }
    }

    pub fn location_for(&self, purpose: Purpose) -> Option<&LocationSpec> {
        self.wanted.iter().find(|wanted| wanted.purpose == purpose).map(|wanted| &wanted.location)
    }

    /// The sites in a thread's address space.
    pub fn find(&mut self, thread: Thread, maps: &Maps) -> Result<Vec<Site>> {
        let mut sites = Vec::new();
        // An `int3` in a shared mapping would reach the file, and processes that we do not trace.
        for region in
            maps.read_through(thread.tid())?.iter().filter(|region| region.executable && !region.shared)
        {
            for &Wanted { ref location, purpose } in &self.wanted {
                if let LocationSpec::Address(address) = *location
                    && region.range.contains(&address)
                {
                    sites.push(Site { address, purpose });
                }
            }
            for &FileSite { offset, purpose } in self.sites_in_file(thread, region)? {
                sites.extend(region.address_of(offset).map(|address| Site { address, purpose }));
            }
        }
        for site in &sites {
            if !self.found.contains(&site.purpose) {
                self.found.push(site.purpose);
            }
        }
        Ok(sites)
    }

    pub fn never_found(&self) -> impl Iterator<Item = &Wanted> {
        self.wanted.iter().filter(|wanted| !self.found.contains(&wanted.purpose))
    }

    pub fn nearest_names(&self, wanted: &str) -> Vec<&str> {
        ptrec_cli::nearest_names(wanted, self.similar_names.iter().map(String::as_str))
    }

    fn sites_in_file(&mut self, thread: Thread, region: &Region) -> Result<&[FileSite]> {
        let key = FileKey { inode: region.inode, path: region.path.clone() };
        if self.searched.contains_key(&key) {
            return Ok(&self.searched[&key]);
        }
        let cannot_read = || format!("cannot read {}", String::from_utf8_lossy(&region.path));
        let mut sites = Vec::new();
        if let Some(file) = region.try_open(thread.tid()).with_context(cannot_read)? {
            // A `Mmap` cannot fail halfway, as reads could, and so be taken for a file without the name.
            // SAFETY: the program runs this file's code, so a change to it now would break the program too.
            let content = unsafe { Mmap::map(&file) }.with_context(cannot_read)?;
            if let Ok(elf) = Elf::parse(&content) {
                sites = self.search(&elf);
            }
        }
        Ok(self.searched.entry(key).or_insert(sites))
    }

    fn search(&mut self, elf: &Elf) -> Vec<FileSite> {
        let mut sites = Vec::new();
        let mut add = |link_address, purpose| {
            sites.extend(elf::file_offset(elf, link_address).map(|offset| FileSite { offset, purpose }));
        };
        for Wanted { location, purpose } in &self.wanted {
            match location {
                LocationSpec::Address(_) => {}
                LocationSpec::Mark => {
                    for link_address in marks(elf, *purpose) {
                        add(link_address, *purpose);
                    }
                }
                LocationSpec::Function(name) => {
                    let functions = elf::functions_named(elf, name);
                    if functions.is_empty() {
                        self.similar_names.extend(elf::nearest_functions(elf, name));
                    }
                    for function in functions {
                        add(function.link_address, *purpose);
                    }
                }
            }
        }
        if let Some(hook) =
            elf.dynamic_symbols().find(|symbol| symbol.is_definition() && symbol.name() == Ok(LOADER_HOOK))
        {
            add(hook.address(), Purpose::LoaderHook);
        }
        sites
    }
}

/// The link addresses of the file's `PTREC_START` marks for the window's start, and otherwise of its `PTREC_STOP` marks.
fn marks(elf: &Elf, purpose: Purpose) -> Vec<u64> {
    let section =
        elf.section_by_name(MARK_SECTION).and_then(|section| section.data().ok()).unwrap_or_default();
    let mark_type = if purpose == Purpose::Start { START_MARK_TYPE } else { STOP_MARK_TYPE };
    let notes =
        section.as_chunks::<MARK_NOTE_LENGTH>().0.iter().filter(|note| note[MARK_TYPE_OFFSET] == mark_type);
    notes.filter_map(|note| note.last_chunk().copied().map(u64::from_le_bytes)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_number_with_0x_is_an_address() {
        assert_eq!(LocationSpec::parse(" 0X4010aF "), LocationSpec::Address(Address(0x40_10af)));
        assert_eq!(LocationSpec::parse("add"), LocationSpec::Function("add".to_owned()));
        assert_eq!(LocationSpec::parse("ptrec_start"), LocationSpec::Mark);
    }
}
