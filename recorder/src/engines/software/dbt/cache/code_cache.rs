//! Installs, links and invalidates the fragments of one address space.
//!
//! A program address has at most one *live* fragment. Every direct exit to that address is patched to jump straight
//! there, so code that has run once does not come back to the supervisor.
//!
//! A fragment dies when its code changes, or when a hot path replaces it. All ways into it are then pointed elsewhere,
//! and nothing more is done: a thread that is inside runs on to an exit, and its log entry and recovery points stay
//! valid.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use ptrec_raw::Address;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::indirect_table::IndirectTable;
use super::syscall_classes;
use super::unit::{CacheUnit, Occupant};
use super::units::{UnitId, Units};
use crate::engines::software::dbt::pack::{ExitTable, FragmentId};
use crate::engines::software::dbt::runtime::{
    CacheAddress, Progress, RecoveryPoint, Routine, Spilled, SyscallClass, routines,
};
use crate::engines::software::dbt::translate::{self, Emitted, FragmentOffset, InstructionList, Placement};
use crate::engines::software::shared::code::page_of;
use crate::engines::software::shared::counters::Counters;

pub struct CodeCache {
    pub units: Units,
    /// Made when it is first needed, since a process that is only stepped has no use for it.
    exits: Option<Arc<ExitTable>>,
    /// By [`FragmentId`].
    fragments: Vec<Fragment>,
    points: Vec<(FragmentOffset, RecoveryPoint)>,
    targets: FxHashMap<Address, BranchTarget>,
    indirect_table: IndirectTable,
    /// The fragments with code on each of the program's pages. Dead ones are dropped when a page is next looked at.
    by_page: BTreeMap<Address, Vec<FragmentId>>,
    descriptor_syscalls: SyscallClass,
    counters: Arc<Counters>,
}

struct Fragment {
    /// The program's address.
    start: Address,
    unit: UnitId,
    address: CacheAddress,
    entry: FragmentOffset,
    /// Its part of [`CodeCache::points`].
    points: Range<u32>,
    is_live: bool,
}

impl Fragment {
    fn at(&self, offset: FragmentOffset) -> CacheAddress {
        self.address.plus(offset.0.into())
    }
}

/// An address that the program goes to.
#[derive(Default)]
struct BranchTarget {
    /// The live fragment that starts there.
    fragment: Option<FragmentId>,
    /// The direct exits that lead there, each with the displacement of its jump.
    incoming: SmallVec<[(FragmentId, FragmentOffset); 2]>,
    /// Whether it belongs in the indirect branch table.
    is_indirect: bool,
}

/// The addresses that a thread needs in order to run any translated code.
pub struct SharedAddresses {
    pub indirect_table: CacheAddress,
    pub syscall_classes: CacheAddress,
    pub enter: CacheAddress,
}

impl CodeCache {
    pub fn new(counters: Arc<Counters>) -> Self {
        Self {
            units: Units::default(),
            exits: None,
            fragments: Vec::new(),
            points: Vec::new(),
            targets: FxHashMap::default(),
            indirect_table: IndirectTable::default(),
            by_page: BTreeMap::new(),
            descriptor_syscalls: SyscallClass::Ordinary,
            counters,
        }
    }

    /// Fails until the first unit has been mapped.
    pub fn shared_addresses(&self) -> Result<SharedAddresses> {
        let first = self.first_unit().context("it has no code cache")?;
        Ok(SharedAddresses {
            indirect_table: first.start(),
            syscall_classes: syscall_classes::address(first),
            enter: first.routine(Routine::Enter),
        })
    }

    /// Where the first unit is, which is where our other memory should be too.
    pub fn start(&self) -> Option<Address> {
        self.first_unit().map(|unit| Address(unit.start().0))
    }

    pub fn exits(&mut self) -> Result<&Arc<ExitTable>> {
        Ok(match &mut self.exits {
            Some(exits) => exits,
            none => none.insert(Arc::new(ExitTable::new().context("there is no memory for the translator")?)),
        })
    }

    /// Sets how translated code treats the syscalls that can rename a thread. It has no effect before the first unit.
    pub fn set_descriptor_syscalls(&mut self, class: SyscallClass) {
        if let Some(first) = self.first_unit().filter(|_| class != self.descriptor_syscalls) {
            syscall_classes::set_descriptor_syscalls(first, class);
            self.descriptor_syscalls = class;
        }
    }

    pub fn is_live(&self, id: FragmentId) -> bool {
        self.fragment(id).is_live
    }

    /// Where the translation of `address` is entered, if it has one.
    pub fn entry(&self, address: Address) -> Option<CacheAddress> {
        let fragment = self.fragment(self.targets.get(&address)?.fragment?);
        Some(fragment.at(fragment.entry))
    }

    /// Emits a fragment, and makes all ways to its start lead to it. Returns its direct exits' targets.
    pub fn install(
        &mut self,
        list: &InstructionList,
        unit: UnitId,
    ) -> Result<impl DoubleEndedIterator<Item = Address> + use<>> {
        let address = self.units[unit].next_address();
        let indirect_table = self.shared_addresses()?.indirect_table;
        let placement = Placement { address, routines: self.units[unit].routines(), indirect_table };
        let emitted = translate::emit(list, placement, self.exits()?);
        // The exit table has given out an id even if emitting has failed, and this list must stay in step with the ids.
        let start = list.start();
        self.fragments.push(Fragment {
            start,
            unit,
            address,
            entry: FragmentOffset(0),
            points: 0..0,
            is_live: false,
        });
        let Emitted { fragment: id, bytes, entry, points, links } = emitted?;

        self.units[unit].append(Occupant::Fragment(id), &bytes);
        self.counters.code_cache_bytes.add(bytes.len());
        let first_point = self.points.len() as u32;
        self.points.extend(points);
        let points = first_point..self.points.len() as u32;
        self.fragments[id.0 as usize] = Fragment { start, unit, address, entry, points, is_live: true };
        self.link_exits(id, &links);
        self.note_pages(id, list);
        // This comes last, because running threads may enter the fragment at once.
        self.retarget(start, Some(id));
        Ok(links.into_iter().map(|(target, _)| target))
    }

    /// Lets indirect branches find the translation of `address`, now and after any retranslation.
    pub fn add_indirect_target(&mut self, address: Address) {
        let target = self.targets.entry(address).or_default();
        if !target.is_indirect {
            target.is_indirect = true;
            let fragment = target.fragment;
            self.replace_in_indirect_table(address, None, fragment);
        }
    }

    /// Invalidates the fragments that hold any byte of this range.
    pub fn invalidate(&mut self, range: Range<Address>) {
        let Some(exits) = self.exits.as_ref().filter(|_| !range.is_empty()) else { return };
        let fragments = exits.fragments();
        let overlaps = |id: &&FragmentId| {
            fragments.instructions(**id).iter().any(|it| it.address < range.end && range.start < it.end())
        };
        let mut outdated = Vec::new();
        for (_, ids) in self.by_page.range_mut(page_of(range.start)..range.end) {
            ids.retain(|id| self.fragments[id.0 as usize].is_live);
            outdated.extend(ids.iter().filter(overlaps));
        }
        drop(fragments);
        for id in outdated {
            self.invalidate_fragment(id);
        }
    }

    pub fn invalidate_fragment(&mut self, id: FragmentId) {
        let Fragment { start, is_live, .. } = *self.fragment(id);
        if is_live {
            self.counters.fragments_invalidated.increment();
            self.retarget(start, None);
        }
    }

    /// The state at an address, and the fragment that it belongs to. `None` unless the address is in translated code.
    pub fn recovery_point_at(&self, address: CacheAddress) -> Option<(RecoveryPoint, Option<FragmentId>)> {
        let (start, occupant) = self.units.all().iter().find_map(|unit| unit.occupant_at(address))?;
        let offset = address.0 - start.0;
        match occupant {
            Occupant::Routines => Some((routines::recovery_point_at(offset)?, None)),
            Occupant::Trampoline => {
                let point = RecoveryPoint {
                    progress: Progress::AtLastExitTarget,
                    spilled: Spilled::BETWEEN_FRAGMENTS,
                };
                Some((point, None))
            }
            Occupant::Fragment(id) => {
                let Range { start, end } = self.fragment(id).points;
                let points = &self.points[start as usize..end as usize];
                let (_, point) = points.iter().rfind(|(at, _)| u64::from(at.0) <= offset)?;
                Some((*point, Some(id)))
            }
        }
    }

    fn first_unit(&self) -> Option<&CacheUnit> {
        self.units.all().first()
    }

    fn fragment(&self, id: FragmentId) -> &Fragment {
        &self.fragments[id.0 as usize]
    }

    /// Links a new fragment's exits to the targets that are translated, and registers them with all targets.
    fn link_exits(&mut self, id: FragmentId, links: &[(Address, FragmentOffset)]) {
        let source = &self.fragments[id.0 as usize];
        for &(address, jump) in links {
            let target = self.targets.entry(address).or_default();
            target.incoming.push((id, jump));
            if let Some(translated) = target.fragment {
                let translated = &self.fragments[translated.0 as usize];
                self.units[source.unit].link(source.at(jump), translated.at(translated.entry));
            }
        }
    }

    fn note_pages(&mut self, id: FragmentId, list: &InstructionList) {
        let ends = list.instructions.iter().flat_map(|it| [it.decoded.address(), it.decoded.last_byte()]);
        let mut previous = None;
        for page in ends.map(page_of) {
            // Most instructions are on the page of the one before, and need no lookup.
            if previous.replace(page) != Some(page) {
                let ids = self.by_page.entry(page).or_default();
                if ids.last() != Some(&id) {
                    ids.push(id);
                }
            }
        }
    }

    /// Makes all ways to `address` lead to this fragment, or else to the supervisor. The one that was there dies.
    fn retarget(&mut self, address: Address, new: Option<FragmentId>) {
        let target = self.targets.entry(address).or_default();
        let old = std::mem::replace(&mut target.fragment, new);
        if let Some(old) = old {
            self.fragments[old.0 as usize].is_live = false;
        }
        let entry = new.map(|id| &self.fragments[id.0 as usize]).map(|fragment| fragment.at(fragment.entry));
        target.incoming.retain(|(source, jump)| {
            let source = &self.fragments[source.0 as usize];
            match entry {
                Some(entry) if source.is_live => self.units[source.unit].link(source.at(*jump), entry),
                // A dead fragment's exit is forgotten here, and a thread may still take it. So it must not stay linked.
                _ => self.units[source.unit].unlink(source.at(*jump)),
            }
            source.is_live
        });
        if target.is_indirect {
            self.replace_in_indirect_table(address, old, new);
        }
    }

    fn replace_in_indirect_table(
        &mut self,
        target: Address,
        old: Option<FragmentId>,
        new: Option<FragmentId>,
    ) {
        let [old, new] = [old, new].map(|id| Some(self.fragment(id?).address));
        self.indirect_table.replace(self.units.all(), target, old, new);
    }
}
