//! Finds the places where a window opens and closes, in the files that a process has mapped.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use memmap2::Mmap;
use object::{Object, ObjectSection, ObjectSymbol};
use ptrec_raw::Address;
use rustc_hash::FxHashMap;

use crate::engines::Thread;
use crate::linux::Maps;
use crate::linux::elf::{self, file_offset, functions_named, nearest_functions};

/// The loaders of glibc and musl call this whenever their list of libraries changes.
const LOADER_HOOK: &str = "_dl_debug_state";
/// The section and the layout of the notes that `include/ptrec.h` writes.
const MARK_SECTION: &str = ".note.ptrec";
const MARK_LENGTH: usize = 28;
const MARK_TYPE_OFFSET: usize = 8;

type Elf<'a> = elf::Elf<'a, &'a [u8]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Landmark {
    Start,
    Stop,
    Loader,
    /// The function of `--trigger`, and a place that a call of it returns to.
    Trigger,
    Return,
}

/// Where a window opens or closes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    Address(Address),
    Function(String),
    Mark,
}

impl Place {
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

type InodeAndPath = (u64, Vec<u8>);

pub struct Finder {
    pub places: Vec<(Place, Landmark)>,
    /// File offsets, by inode and path.
    searched: FxHashMap<InodeAndPath, Vec<(u64, Landmark)>>,
    /// Names close to those that have not been found.
    similar: BTreeSet<String>,
}

impl Finder {
    pub fn new(places: Vec<(Place, Landmark)>) -> Self {
        Self { places, searched: FxHashMap::default(), similar: BTreeSet::new() }
    }

    pub fn find(&mut self, thread: Thread, maps: &Maps) -> Result<Vec<(Address, Landmark)>> {
        let mut found = Vec::new();
        for region in
            maps.read_through(thread.tid())?.iter().filter(|region| region.executable && !region.shared)
        {
            for (place, landmark) in &self.places {
                if let Place::Address(address) = place
                    && region.range.contains(address)
                {
                    found.push((*address, *landmark));
                }
            }
            let key = (region.inode, region.path.clone());
            if !self.searched.contains_key(&key) {
                let cannot_read = || format!("cannot read {}", String::from_utf8_lossy(&region.path));
                let file = region.try_open(thread.tid()).with_context(cannot_read)?;
                // A `Mmap` cannot fail halfway, as reads could, and so be taken for a file without the name.
                // SAFETY: the program runs this file's code, so a change to it now would break the program too.
                let content =
                    file.map(|file| unsafe { Mmap::map(&file) }).transpose().with_context(cannot_read)?;
                let offsets = content.and_then(|content| self.search(&content)).unwrap_or_default();
                self.searched.insert(key.clone(), offsets);
            }
            let mapped = |&(offset, landmark)| Some((region.address_of(offset)?, landmark));
            found.extend(self.searched[&key].iter().filter_map(mapped));
        }
        Ok(found)
    }

    pub fn nearest_names(&self, wanted: &str) -> Vec<&str> {
        ptrec_cli::nearest_names(wanted, self.similar.iter().map(String::as_str))
    }

    fn search(&mut self, content: &[u8]) -> Option<Vec<(u64, Landmark)>> {
        let elf = Elf::parse(content).ok()?;
        let mut found = Vec::new();
        for (place, landmark) in &self.places {
            let addresses = match place {
                Place::Address(_) => continue,
                Place::Mark => marks(&elf, *landmark),
                Place::Function(name) => {
                    functions_named(&elf, name).into_iter().map(|(address, _)| address).collect()
                }
            };
            if let (Place::Function(name), true) = (place, addresses.is_empty()) {
                self.similar.extend(nearest_functions(&elf, name));
            }
            found.extend(addresses.into_iter().map(|address| (address, *landmark)));
        }
        let hook =
            elf.dynamic_symbols().find(|symbol| symbol.is_definition() && symbol.name() == Ok(LOADER_HOOK));
        found.extend(hook.map(|symbol| (symbol.address(), Landmark::Loader)));
        Some(
            found
                .into_iter()
                .filter_map(|(address, landmark)| Some((file_offset(&elf, address)?, landmark)))
                .collect(),
        )
    }
}

fn marks(elf: &Elf, landmark: Landmark) -> Vec<u64> {
    let notes = elf.section_by_name(MARK_SECTION).and_then(|section| section.data().ok()).unwrap_or_default();
    let note_type = if landmark == Landmark::Start { 1 } else { 2 };
    let notes = notes.as_chunks::<MARK_LENGTH>().0.iter().filter(|note| note[MARK_TYPE_OFFSET] == note_type);
    notes.filter_map(|note| note.last_chunk().copied().map(u64::from_le_bytes)).collect()
}
