//! Where each fragment and each of its entrances lies in the code cache, and what a thread's address in one means.

use std::ops::Index;
use std::sync::Arc;

use anyhow::{Context, Result};
use ptrec_raw::Address;

use super::unit::Occupant;
use super::units::{UnitId, Units};
use crate::engines::software::dbt::pack::{ExitTable, FragmentId, Fragments, NewFragment};
use crate::engines::software::dbt::runtime::{
    CacheAddress, ExitId, Progress, RecoveryPoint, Spilled, routines,
};
use crate::engines::software::dbt::translate::{
    Emitted, Entrances, FragmentOffset, INDIRECT_ENTRANCE, InstructionList, Link, Placement, SavedLists,
};
use crate::engines::software::shared::counters::Counters;

pub struct Fragment {
    /// The program's address.
    pub start: Address,
    pub body: CacheAddress,
    pub unit: UnitId,
    pub is_live: bool,
    first_exit: ExitId,
    /// Which of the next two it has.
    pub entrances: Entrances,
    checked_entrance: CacheAddress,
    indirect_entrance: CacheAddress,
}

impl Fragment {
    pub fn indirect_entrance(&self) -> Option<CacheAddress> {
        self.entrances.indirect.then_some(self.indirect_entrance)
    }

    /// Notes the entrances that have just been emitted.
    fn add_entrances(&mut self, placement: &Placement, emitted: &Emitted) {
        self.entrances = self.entrances.union(placement.entrances);
        if placement.entrances.checked {
            self.checked_entrance = placement.address.plus(emitted.checked_entrance.0.into());
        }
        if placement.entrances.indirect {
            self.indirect_entrance = placement.address.plus(INDIRECT_ENTRANCE.0.into());
        }
    }
}

pub struct PlacedFragments {
    pub units: Units,
    /// By [`FragmentId`].
    fragments: Vec<Fragment>,
    exit_count: usize,
    saved: SavedLists,
    emitted: Emitted,
    counters: Arc<Counters>,
}

impl PlacedFragments {
    pub fn new(units: Units, counters: Arc<Counters>) -> Self {
        Self {
            units,
            fragments: Vec::new(),
            exit_count: 0,
            saved: SavedLists::default(),
            emitted: Emitted::default(),
            counters,
        }
    }

    /// Emits a fragment into a unit, and tells the packer of it. No thread can reach it yet.
    ///
    /// `links` is filled with its direct exits, whose jumps are counted from its body.
    pub fn add(
        &mut self,
        list: &mut InstructionList,
        (unit, entrances): (UnitId, Entrances),
        exits: &ExitTable,
        links: &mut Vec<Link>,
    ) -> Result<FragmentId> {
        let (id, first_exit) = (FragmentId(self.fragments.len() as u32), ExitId::FIRST.plus(self.exit_count));
        let placement = self.placement(unit, entrances, id, first_exit).context("it has no code cache")?;
        self.emitted.emit_fragment(list, placement)?;
        let addresses = list.plan.take().map(|plan| plan.addresses);
        exits.add(NewFragment {
            instructions: list.instructions.iter().map(|listed| listed.retired),
            end: list.end_address(),
            generation: list.generation,
            exits: &self.emitted.exits,
            addresses,
        })?;
        self.exit_count += self.emitted.exits.len();
        self.saved.add(list);

        let body = self.emitted.body;
        let mut fragment = Fragment {
            start: list.start(),
            body: placement.address.plus(body.0.into()),
            unit,
            is_live: true,
            first_exit,
            entrances: Entrances::default(),
            checked_entrance: CacheAddress::default(),
            indirect_entrance: CacheAddress::default(),
        };
        fragment.add_entrances(&placement, &self.emitted);
        self.fragments.push(fragment);
        self.append(unit, Occupant::Fragment(id, entrances));
        links.clear();
        links.extend(
            self.emitted.links.iter().map(|&it| Link { jump: FragmentOffset(it.jump.0 - body.0), ..it }),
        );
        debug_assert!(
            self.emit_again(placement, Occupant::Fragment(id, entrances), &exits.fragments())
                .is_some_and(|again| again.code.bytes() == self.emitted.code.bytes())
        );
        Ok(id)
    }

    pub fn mark_as_dead(&mut self, id: FragmentId) {
        self.fragments[id.0 as usize].is_live = false;
    }

    /// Where a direct exit enters a fragment. `None` if there is no room for the entrance that it needs.
    #[inline]
    pub fn direct_entrance(&mut self, id: FragmentId, is_checked: bool) -> Option<CacheAddress> {
        if is_checked && !self[id].entrances.checked {
            self.add_entrance(id, Entrances::CHECKED)?;
        }
        Some(if is_checked { self[id].checked_entrance } else { self[id].body })
    }

    /// `None` if there is no room for it.
    pub fn ensure_indirect_entrance(&mut self, id: FragmentId) -> Option<CacheAddress> {
        if !self[id].entrances.indirect {
            self.add_entrance(id, Entrances::INDIRECT)?;
        }
        self[id].indirect_entrance()
    }

    /// The state at an address, and the fragment that it belongs to. `None` unless the address is in translated code.
    pub fn recovery_point_at(
        &self,
        address: CacheAddress,
        fragments: &Fragments,
    ) -> Option<(RecoveryPoint, Option<FragmentId>)> {
        let (unit, start, occupant) = self.units.occupant_at(address)?;
        let offset = address.0 - start.0;
        match occupant {
            Occupant::Routines => Some((routines::recovery_point_at(offset)?, None)),
            Occupant::Trampoline => {
                let spilled = Spilled::BETWEEN_FRAGMENTS;
                Some((RecoveryPoint { progress: Progress::AtLastExitTarget, spilled }, None))
            }
            Occupant::Fragment(id, entrances) | Occupant::Entrance(id, entrances) => {
                let placement = self.placement(unit, entrances, id, self[id].first_exit)?;
                let again =
                    self.emit_again(Placement { address: start, ..placement }, occupant, fragments)?;
                Some((again.recovery_point_at(FragmentOffset(offset as u32))?, Some(id)))
            }
        }
    }

    fn add_entrance(&mut self, id: FragmentId, entrance: Entrances) -> Option<()> {
        let Fragment { start, body, unit, first_exit, .. } = self[id];
        let unit = self.units.choose_for_entrance(unit)?;
        let placement = self.placement(unit, entrance, id, first_exit)?;
        self.emitted.emit_entrances(start, body, placement);
        self.fragments[id.0 as usize].add_entrances(&placement, &self.emitted);
        self.append(unit, Occupant::Entrance(id, entrance));
        Some(())
    }

    fn emit_again(&self, placement: Placement, occupant: Occupant, fragments: &Fragments) -> Option<Emitted> {
        let (id, mut again) = (placement.fragment, Emitted::with_points());
        match occupant {
            Occupant::Entrance(..) => again.emit_entrances(self[id].start, self[id].body, placement),
            _ => again.emit_fragment(&self.saved.restore(id, fragments)?, placement).ok()?,
        }
        Some(again)
    }

    fn append(&mut self, unit: UnitId, occupant: Occupant) {
        self.units[unit].append(occupant, self.emitted.code.bytes());
        self.counters.code_cache_bytes.add(self.emitted.code.bytes().len());
    }

    /// For what a unit takes next.
    fn placement(
        &self,
        unit: UnitId,
        entrances: Entrances,
        fragment: FragmentId,
        first_exit: ExitId,
    ) -> Option<Placement> {
        let (address, routines) = (self.units[unit].next_address(), self.units[unit].routines());
        let indirect_table = self.units.all().first()?.start();
        Some(Placement { address, routines, indirect_table, entrances, fragment, first_exit })
    }
}

impl Index<FragmentId> for PlacedFragments {
    type Output = Fragment;

    fn index(&self, id: FragmentId) -> &Fragment {
        &self.fragments[id.0 as usize]
    }
}
