//! What earlier processes of the same program have run, so that later ones need not ask for it piece by piece.
//!
//! Scripts and builds run the same few programs again and again, and each time they take much the same way. So when a
//! process ends, the starts of its fragments are noted by module and offset, in the order in which they first ran. When a
//! later process misses at a noted place, those that followed it are translated too. As with reading ahead in a file,
//! their number grows while the misses keep to that order.
//!
//! Only places are shared. Each process's code is still read from its own memory, so a wrong guess costs only time.

use std::cell::RefCell;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::rc::Rc;

use ptrec_raw::{Address, ImageId};
use rustc_hash::FxHashMap;

use super::translate::Entrances;
use crate::engines::software::shared::code::Mappings;

/// How many places are taken from a miss on. The most bounds the time for which no other request is served.
const FEWEST_PLACES: usize = 16;
const MOST_PLACES: usize = 512;
const GROWTH: usize = 4;
/// These bound the memory. Beyond either, all histories are forgotten.
const MOST_STARTS: usize = 1 << 21;
const MOST_PROGRAMS: usize = 256;

/// The histories of all programs in a recording, by the paths that they were run under.
#[derive(Default)]
pub struct Histories(FxHashMap<Vec<u8>, Rc<Program>>);

#[derive(Default)]
struct Program {
    from_start: RefCell<History>,
    /// A child that has not exec'd runs other code than the program begins with.
    after_fork: RefCell<History>,
}

#[derive(Default)]
struct History {
    modules: FxHashMap<ImageId, ModuleIndex>,
    /// No place comes twice.
    starts: Vec<Start>,
    /// Where each place is in `starts`.
    positions: FxHashMap<Place, u32>,
    /// Those of the latest process. They join the others only when a process needs them, which often none does.
    new_starts: Vec<Start>,
}

/// A history numbers its modules in the order in which it meets them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct ModuleIndex(u16);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Place {
    module: ModuleIndex,
    file_offset: u32,
}

/// Where a fragment started, and the entrances that it needed.
#[derive(Clone, Copy)]
struct Start {
    place: Place,
    entrances: Entrances,
}

/// One address space's part in its program's history.
#[derive(Default)]
pub struct ProgramHistory {
    program: Rc<Program>,
    is_fork: bool,
    /// For each module in which this space has missed, the address that its offset 0 would have.
    bases: FxHashMap<ModuleIndex, Address>,
    /// The starts that were last asked for.
    window: Range<usize>,
}

impl Histories {
    pub fn of_program(&mut self, path: &[u8]) -> ProgramHistory {
        let histories = self.0.values().flat_map(|program| [&program.from_start, &program.after_fork]);
        let starts: usize =
            histories.map(RefCell::borrow).map(|it| it.starts.len() + it.new_starts.len()).sum();
        if self.0.len() >= MOST_PROGRAMS || starts >= MOST_STARTS {
            self.0.clear();
        }
        ProgramHistory { program: Rc::clone(self.0.entry(path.to_vec()).or_default()), ..Default::default() }
    }
}

impl ProgramHistory {
    pub fn for_child(&self) -> Self {
        Self { program: Rc::clone(&self.program), is_fork: true, ..Self::default() }
    }

    /// Notes what this space has run, as it ends.
    pub fn remember(&self, mappings: &Mappings, ran: impl Iterator<Item = (Address, Entrances)>) {
        let mut history = self.program.history(self.is_fork).borrow_mut();
        history.merge_new_starts();
        let mut latest: Option<Module> = None;
        for (address, entrances) in ran.take(MOST_STARTS.saturating_sub(history.starts.len())) {
            if latest.as_ref().is_none_or(|module| !module.range.contains(&address)) {
                latest = history.module_at(mappings, address);
            }
            let place = latest.as_ref().and_then(|module| module.place_of(address));
            history.new_starts.extend(place.map(|place| Start { place, entrances }));
        }
    }

    /// What earlier processes ran from `address` on, as far as that is in modules that have run here.
    pub fn expected_from(
        &mut self,
        mappings: &Mappings,
        address: Address,
    ) -> Option<Vec<(Address, Entrances)>> {
        let mut history = self.program.history(self.is_fork).borrow_mut();
        if history.modules.is_empty() {
            return None;
        }
        history.merge_new_starts();
        let module = history.module_at(mappings, address)?;
        self.bases.insert(module.index, module.base);
        let first = *history.positions.get(&module.place_of(address)?)? as usize;

        let keeps_order = (self.window.start..self.window.end + FEWEST_PLACES).contains(&first);
        let length = if keeps_order { GROWTH * self.window.len() } else { 0 };
        self.window = first..first + length.clamp(FEWEST_PLACES, MOST_PLACES);
        let expected = |start: &Start| {
            Some((self.bases.get(&start.place.module)?.plus(start.place.file_offset.into()), start.entrances))
        };
        Some(history.starts[first..].iter().take(self.window.len()).map_while(expected).collect())
    }
}

impl Program {
    fn history(&self, is_fork: bool) -> &RefCell<History> {
        if is_fork { &self.after_fork } else { &self.from_start }
    }
}

/// A mapping of a module in one address space.
struct Module {
    index: ModuleIndex,
    range: Range<Address>,
    /// The address that the file's offset 0 would have.
    base: Address,
}

impl Module {
    fn place_of(&self, address: Address) -> Option<Place> {
        Some(Place { module: self.index, file_offset: address.0.wrapping_sub(self.base.0).try_into().ok()? })
    }
}

impl History {
    fn module_at(&mut self, mappings: &Mappings, address: Address) -> Option<Module> {
        let (region, copy) = mappings.at(address)?.module()?;
        let next = ModuleIndex(self.modules.len().try_into().ok()?);
        let index = *self.modules.entry(copy.id()).or_insert(next);
        let base = Address(region.range.start.0.wrapping_sub(region.offset));
        Some(Module { index, range: region.range.clone(), base })
    }

    fn merge_new_starts(&mut self) {
        for start in std::mem::take(&mut self.new_starts) {
            match self.positions.entry(start.place) {
                Entry::Occupied(known) => {
                    let known = &mut self.starts[*known.get() as usize];
                    known.entrances = known.entrances.union(start.entrances);
                }
                Entry::Vacant(new) => {
                    new.insert(self.starts.len() as u32);
                    self.starts.push(start);
                }
            }
        }
    }
}
