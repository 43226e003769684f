//! Installs, links and invalidates the fragments of one address space.
//!
//! A program address has at most one *live* fragment. Every direct exit to that address is patched to jump straight
//! there, so code that has run once does not come back to the supervisor.
//!
//! A fragment dies when its code changes, or when a hot path replaces it. All ways into it are then pointed elsewhere,
//! and nothing more is done: a thread that is inside runs on to an exit, and its log entry and recovery points stay
//! valid.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use ptrec_raw::Address;
use rustc_hash::FxHashMap;

use super::mapper::Mapper;
use super::page_index::PageIndex;
use super::placed::{Fragment, PlacedFragments};
use super::spare_memory::SpareMemory;
use super::unit::CacheUnit;
use super::units::{UnitId, Units};
use super::{indirect_table, syscall_classes};
use crate::engines::software::dbt::pack::{ExitTable, FragmentId};
use crate::engines::software::dbt::runtime::{CacheAddress, RecoveryPoint, Routine, SyscallClass};
use crate::engines::software::dbt::translate::{Entrances, FragmentOffset, InstructionList, Link};
use crate::engines::software::shared::counters::Counters;

pub struct CodeCache {
    fragments: PlacedFragments,
    /// Made when it is first needed, since a process that is only stepped has no use for it.
    exits: Option<Arc<ExitTable>>,
    targets: FxHashMap<Address, BranchTarget>,
    /// Those of each target form a list.
    incoming: Vec<Incoming>,
    by_page: PageIndex,
    /// The direct exits of the latest fragment.
    links: Vec<Link>,
    descriptor_syscalls: SyscallClass,
    counters: Arc<Counters>,
}

/// An address that the program goes to.
#[derive(Clone, Copy)]
struct BranchTarget {
    /// The live fragment that starts there.
    fragment: Option<FragmentId>,
    /// The first in the list of direct exits that lead there.
    incoming: IncomingId,
    /// What its fragments are known to need. With an indirect entrance, it belongs in the indirect branch table.
    entrances: Entrances,
}

impl Default for BranchTarget {
    fn default() -> Self {
        Self { fragment: None, incoming: IncomingId::NONE, entrances: Entrances::default() }
    }
}

/// A direct exit, as its target knows it.
#[derive(Clone, Copy)]
struct Incoming {
    source: FragmentId,
    /// Its displacement, counted from the source's body.
    jump: FragmentOffset,
    is_checked: bool,
    next: IncomingId,
}

/// An index into [`CodeCache::incoming`].
#[derive(Clone, Copy)]
struct IncomingId(u32);

impl IncomingId {
    const NONE: Self = Self(u32::MAX);
}

/// The addresses that a thread needs in order to run any translated code.
pub struct SharedAddresses {
    pub indirect_table: CacheAddress,
    pub syscall_classes: CacheAddress,
    pub enter: CacheAddress,
}

impl CodeCache {
    pub fn new(spare: SpareMemory, counters: Arc<Counters>) -> Self {
        Self {
            fragments: PlacedFragments::new(Units::new(spare), Arc::clone(&counters)),
            exits: None,
            targets: FxHashMap::default(),
            incoming: Vec::new(),
            by_page: PageIndex::default(),
            links: Vec::new(),
            descriptor_syscalls: SyscallClass::Ordinary,
            counters,
        }
    }

    pub fn units(&mut self) -> &mut Units {
        &mut self.fragments.units
    }

    /// Maps a unit, if the code at `address` wants one.
    pub fn ensure_unit(&mut self, mapper: &mut Mapper, address: Address) -> Result<()> {
        if self.fragment_at(address).is_some() { Ok(()) } else { self.units().ensure(mapper, address) }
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
        self.fragments[id].is_live
    }

    /// The live fragment that starts at `address`.
    #[inline]
    pub fn fragment_at(&self, address: Address) -> Option<FragmentId> {
        self.targets.get(&address)?.fragment
    }

    /// Where a thread enters a fragment from a miss. `None` if there is no room for the entrance that it needs.
    pub fn entrance(&mut self, id: FragmentId, is_checked: bool) -> Option<CacheAddress> {
        self.fragments.direct_entrance(id, is_checked)
    }

    /// Emits a fragment, and makes all ways to its start lead to it.
    ///
    /// `untranslated` is given the targets of its direct exits that have no fragment, the last first.
    pub fn install(
        &mut self,
        mut list: InstructionList,
        unit: UnitId,
        mut untranslated: impl FnMut(Address),
    ) -> Result<()> {
        let start = list.start();
        let entrances = self.targets.get(&start).map(|target| target.entrances).unwrap_or_default();
        let exits = self.exits.as_ref().context("it has no code cache")?;
        let id = self.fragments.add(&mut list, (unit, entrances), exits, &mut self.links)?;
        for &Link { target: address, jump, is_checked } in self.links.iter().rev() {
            let target = self.targets.entry(address).or_default();
            let incoming = Incoming { source: id, jump, is_checked, next: target.incoming };
            target.incoming = IncomingId(self.incoming.len() as u32);
            target.entrances.checked |= is_checked;
            self.incoming.push(incoming);
            match target.fragment {
                _ if address == start => {}
                Some(translated) => link(&mut self.fragments, incoming, Some(translated)),
                None => untranslated(address),
            }
        }
        self.by_page.add(id, &list);
        // This comes last, because running threads may enter the fragment at once.
        self.retarget(start, Some(id));
        Ok(())
    }

    /// Gives the fragments for `address` these entrances, now or from the next one on.
    ///
    /// With an indirect one, indirect branches find them.
    pub fn require_entrances(&mut self, address: Address, entrances: Entrances) {
        let target = self.targets.entry(address).or_default();
        let is_newly_indirect = entrances.indirect && !target.entrances.indirect;
        target.entrances = target.entrances.union(entrances);
        if let Some(id) = target.fragment.filter(|_| is_newly_indirect) {
            self.enter_in_indirect_table(address, id);
        }
    }

    /// The starts of the fragments that have run, in the order in which they first did, with the entrances that they
    /// have needed. Some come several times, and under `--only` there are none.
    pub fn take_starts_that_ran(&self) -> impl Iterator<Item = (Address, Entrances)> {
        let ids = self.exits.iter().flat_map(|exits| exits.take_fragments_that_ran());
        ids.map(|id| (self.fragments[id].start, self.fragments[id].entrances))
    }

    /// Invalidates the fragments that hold any byte of this range.
    pub fn invalidate(&mut self, range: Range<Address>) {
        let Some(exits) = self.exits.as_ref().filter(|_| !range.is_empty()) else { return };
        let mut outdated = self.by_page.near(&range, |id| self.fragments[id].is_live);
        let fragments = exits.fragments();
        outdated.retain(|&id| {
            fragments.instructions(id).iter().any(|it| it.address() < range.end && range.start < it.end())
        });
        drop(fragments);
        for id in outdated {
            self.invalidate_fragment(id);
        }
    }

    pub fn invalidate_fragment(&mut self, id: FragmentId) {
        let Fragment { start, is_live, .. } = self.fragments[id];
        if is_live {
            self.counters.fragments_invalidated.increment();
            self.retarget(start, None);
        }
    }

    /// The state at an address, and the fragment that it belongs to. `None` unless the address is in translated code.
    pub fn recovery_point_at(&self, address: CacheAddress) -> Option<(RecoveryPoint, Option<FragmentId>)> {
        self.fragments.recovery_point_at(address, &self.exits.as_ref()?.fragments())
    }

    fn first_unit(&self) -> Option<&CacheUnit> {
        self.fragments.units.all().first()
    }

    /// Makes all ways to `address` lead to this fragment, or else to the supervisor. The one that was there dies.
    fn retarget(&mut self, address: Address, new: Option<FragmentId>) {
        let target = self.targets.entry(address).or_default();
        let old = std::mem::replace(&mut target.fragment, new);
        if let Some(old) = old {
            self.fragments.mark_as_dead(old);
        }
        let mut next = std::mem::replace(&mut target.incoming, IncomingId::NONE);
        while let Some(incoming) = self.incoming.get_mut(next.0 as usize) {
            // A dead fragment's exit is forgotten here, and a thread may still take it. So it must not stay linked.
            let is_live = self.fragments[incoming.source].is_live;
            link(&mut self.fragments, *incoming, new.filter(|_| is_live));
            let this = std::mem::replace(&mut next, incoming.next);
            if is_live {
                incoming.next = std::mem::replace(&mut target.incoming, this);
            }
        }
        if let Some(new) = new.filter(|_| target.entrances.indirect) {
            self.enter_in_indirect_table(address, new);
        }
        if let Some(entrance) = old.and_then(|old| self.fragments[old].indirect_entrance()) {
            indirect_table::remove(self.fragments.units.all(), address, entrance);
        }
    }

    /// Without room for an entrance, each indirect branch to the fragment costs a request, which is slow and right.
    fn enter_in_indirect_table(&mut self, address: Address, id: FragmentId) {
        if let Some(entrance) = self.fragments.ensure_indirect_entrance(id) {
            indirect_table::insert(self.fragments.units.all(), address, entrance);
        }
    }
}

/// Points a direct exit at a fragment, or else at the supervisor.
fn link(fragments: &mut PlacedFragments, exit: Incoming, target: Option<FragmentId>) {
    let Fragment { body, unit, .. } = fragments[exit.source];
    let displacement = body.plus(exit.jump.0.into());
    match target.and_then(|target| fragments.direct_entrance(target, exit.is_checked)) {
        Some(entrance) => fragments.units[unit].link(displacement, entrance),
        None => fragments.units[unit].unlink(displacement),
    }
}
