//! Finds the places where a window opens and closes, in the files that a process has mapped.

use std::borrow::Cow;
use std::collections::BTreeSet;

use anyhow::Result;
use object::read::elf::ElfFile64;
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol, ReadCache};
use ptrec_raw::Address;
use rustc_hash::FxHashMap;

use crate::engine::Thread;
use crate::linux::{Maps, Region};

/// The loaders of glibc and musl call this whenever their list of libraries changes.
const LOADER_HOOK: &str = "_dl_debug_state";
/// The section and the layout of the notes that `include/ptrec.h` writes.
const MARK_SECTION: &str = ".note.ptrec";
const MARK_LENGTH: usize = 28;
const MARK_TYPE_OFFSET: usize = 8;

type Elf<'a> = ElfFile64<'a, object::Endianness, &'a ReadCache<std::fs::File>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Landmark {
    Start,
    Stop,
    Loader,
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

pub struct Finder {
    pub places: Vec<(Place, Landmark)>,
    /// File offsets, by inode and path.
    searched: FxHashMap<(u64, Vec<u8>), Vec<(u64, Landmark)>>,
    /// Names close to those that have not been found.
    similar: BTreeSet<String>,
}

impl Finder {
    pub fn new(places: Vec<(Place, Landmark)>) -> Self {
        Self { places, searched: FxHashMap::default(), similar: BTreeSet::new() }
    }

    pub fn find(&mut self, thread: Thread) -> Result<Vec<(Address, Landmark)>> {
        let mut found = Vec::new();
        for region in
            Maps::open(thread.tid())?.read()?.iter().filter(|region| region.executable && !region.shared)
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
                let offsets = self.search(thread, region).unwrap_or_default();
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

    fn search(&mut self, thread: Thread, region: &Region) -> Option<Vec<(u64, Landmark)>> {
        let file = ReadCache::new(region.open(thread.tid())?);
        let elf = Elf::parse(&file).ok()?;
        let mut found = Vec::new();
        for (place, landmark) in &self.places {
            let addresses = match place {
                Place::Address(_) => continue,
                Place::Mark => marks(&elf, *landmark),
                Place::Function(name) => functions_named(&elf, name),
            };
            if let (Place::Function(name), true) = (place, addresses.is_empty()) {
                let names: Vec<_> = functions(&elf).map(|(name, _)| name).collect();
                let nearest = ptrec_cli::nearest_names(name, names);
                self.similar.extend(nearest.into_iter().map(|name| demangled(name).into_owned()));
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

fn functions<'a>(elf: &'a Elf) -> impl Iterator<Item = (&'a str, u64)> {
    // An indirect function's symbol is its resolver, which is not what a user means.
    let is_code = |kind| kind == object::elf::STT_FUNC || kind == object::elf::STT_NOTYPE;
    let defined =
        elf.symbols().chain(elf.dynamic_symbols()).filter(|symbol| symbol.section_index().is_some());
    defined
        .filter(move |symbol| is_code(symbol.elf_symbol().st_type()))
        .filter_map(|s| Some((s.name().ok()?, s.address())))
}

fn functions_named(elf: &Elf, wanted: &str) -> Vec<u64> {
    // Mangled names spell out identifiers, which spares demangling them all.
    let before_arguments = wanted.split(['(', '<']).next().unwrap_or(wanted);
    let last = before_arguments.rsplit("::").next().unwrap_or(wanted).trim();
    let is_plain = !last.starts_with("operator") && last.chars().all(|c| c.is_alphanumeric() || c == '_');
    let candidates = functions(elf).filter(|(name, _)| !is_plain || name.contains(last));
    candidates.filter(|(name, _)| is_named(name, wanted)).map(|(_, address)| address).collect()
}

/// Whether `wanted` is this symbol: as it is, or demangled, with or without its arguments and leading scopes.
fn is_named(symbol: &str, wanted: &str) -> bool {
    let (name, wanted) = (demangled(symbol).replace(' ', ""), wanted.replace(' ', ""));
    let bare = if wanted.ends_with(')') {
        &name
    } else {
        name.rsplit_once('(').map_or(name.as_str(), |(bare, _)| bare)
    };
    symbol == wanted
        || bare.strip_suffix(&wanted).is_some_and(|scopes| scopes.is_empty() || scopes.ends_with("::"))
}

fn demangled(symbol: &str) -> Cow<'_, str> {
    if symbol.starts_with('_') { addr2line::demangle_auto(symbol.into(), None) } else { symbol.into() }
}

fn file_offset(elf: &Elf, address: u64) -> Option<u64> {
    elf.segments().find_map(|segment| {
        let (distance, (offset, length)) = (address.checked_sub(segment.address())?, segment.file_range());
        offset.checked_add(distance).filter(|_| distance < length)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_are_named_as_people_write_them() {
        for wanted in
            ["_ZN3app6Server5serveEic", "app::Server::serve(int, char)", "Server::serve(int,char)", "serve"]
        {
            assert!(is_named("_ZN3app6Server5serveEic", wanted), "{wanted}");
        }
        assert!(is_named("_ZN3app4work17h0123456789abcdefE", "app::work"));
        for wanted in ["erve", "Client::serve", "serve(int)"] {
            assert!(!is_named("_ZN3app6Server5serveEic", wanted), "{wanted}");
        }
    }
}
