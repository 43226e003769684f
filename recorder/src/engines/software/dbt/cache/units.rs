//! Decides which unit of the code cache takes which code.
//!
//! A module's code reaches its data relative to RIP. If its fragments lie within 2 GiB of that data, such an
//! instruction needs only a new displacement, and otherwise a borrowed register. So modules that are far from every
//! unit get a new one. Any unit will do for generated code, and for modules so low that their data has 32-bit absolute
//! addresses.

use std::ops::{Index, IndexMut};

use anyhow::{Context, Result};
use ptrec_raw::Address;
use rustc_hash::FxHashSet;

use super::indirect_table;
use super::mapper::{Mapper, NoRoom, Protection};
use super::spare_memory::SpareMemory;
use super::syscall_classes;
use super::unit::{CacheUnit, Occupant, WORD_BYTES};
use crate::engines::software::dbt::runtime::CacheAddress;
use crate::engines::software::shared::code::ProgramCode;

/// Only what is used takes memory, but all of it counts against `ulimit -v`.
const UNIT_BYTES: usize = 32 << 20;
/// A unit takes no more fragments when it has less room than this. The rest is for its last fragment, and for
/// entrances and trampolines.
const RESERVE_BYTES: usize = 2 << 20;
/// A unit is near to code within this distance. Of a displacement's 2 GiB, that leaves a quarter for the way to the
/// data.
const NEAR: u64 = 3 << 29;

#[derive(Clone, Copy)]
pub struct UnitId(u16);

pub struct Units {
    /// The first also holds the two tables.
    all: Vec<CacheUnit>,
    /// The gibibytes of address space for whose code no near unit could be had, by their numbers.
    crowded: FxHashSet<u64>,
    spare: SpareMemory,
}

/// Whether the code at `address` runs faster from a unit that is near to it.
fn needs_near_unit(code: &ProgramCode, address: Address) -> bool {
    code.mappings().is_in_file(address) && i32::try_from(address.0).is_err()
}

impl Units {
    pub fn new(spare: SpareMemory) -> Self {
        Self { all: Vec::new(), crowded: FxHashSet::default(), spare }
    }

    pub fn all(&self) -> &[CacheUnit] {
        &self.all
    }

    /// What holds `address`, with its unit and its start.
    pub fn occupant_at(&self, address: CacheAddress) -> Option<(UnitId, CacheAddress, Occupant)> {
        let index = self.all.iter().position(|unit| unit.contains(address))?;
        let (start, occupant) = self.all[index].occupant_at(address)?;
        Some((UnitId(index as u16), start, occupant))
    }

    /// The unit for code at `address`. `None` means that a new one is wanted.
    pub fn choose(&self, code: &ProgramCode, address: Address) -> Option<UnitId> {
        let must_be_near = needs_near_unit(code, address) && !self.crowded.contains(&gibibyte_of(address));
        self.all
            .iter()
            .position(|unit| has_room(unit) && (!must_be_near || is_near(unit, address)))
            .map(|index| UnitId(index as u16))
    }

    /// A unit with room for an entrance to a fragment of `own`, which is the best.
    pub fn choose_for_entrance(&self, own: UnitId) -> Option<UnitId> {
        let others = (0..self.all.len() as u16).rev().map(UnitId);
        [own].into_iter().chain(others).find(|&id| self[id].room() > RESERVE_BYTES / 2)
    }

    /// Maps a unit, unless there is one for the code at `address`.
    pub fn ensure(&mut self, mapper: &mut Mapper, address: Address) -> Result<()> {
        let tid = mapper.tid();
        let code = &mut mapper.space.code;
        code.refresh(tid, address)?;
        if self.choose(code, address).is_some() {
            return Ok(());
        }
        // If any unit will do, it goes near the vDSO, and so near the libraries, which will want one anyway.
        let near_libraries = match self.all.first() {
            Some(first) => Address(first.start().0),
            None => code.syscall_instruction(tid)?,
        };
        let neighbour = if needs_near_unit(code, address) { address } else { near_libraries };
        match self.add(mapper, address, neighbour) {
            Err(error) if error.is::<NoRoom>() && self.all.iter().any(has_room) => {
                self.give_up_on_near_unit(address);
                Ok(())
            }
            added => added,
        }
    }

    /// Lets the code around `address` go into any unit.
    fn give_up_on_near_unit(&mut self, address: Address) {
        self.crowded.insert(gibibyte_of(address));
    }

    /// Maps a unit for code at `address`, as near to `neighbour` as is wise.
    fn add(&mut self, mapper: &mut Mapper, address: Address, neighbour: Address) -> Result<()> {
        let memory = self
            .spare
            .take(UNIT_BYTES / WORD_BYTES)
            .context("there is no shared memory for translated code")?;
        let start = CacheAddress(mapper.map(&memory.words, neighbour, Protection::Execute)?.0);
        let is_first = self.all.is_empty();
        let reserved = if is_first { indirect_table::TABLE_BYTES + syscall_classes::TABLE_BYTES } else { 0 };
        let unit = CacheUnit::new(memory, start, reserved);
        if is_first {
            indirect_table::initialize(&unit);
            syscall_classes::initialize(&unit, mapper.settings());
        }
        if !is_near(&unit, address) {
            self.give_up_on_near_unit(address);
        }
        self.all.push(unit);
        Ok(())
    }
}

impl Drop for Units {
    fn drop(&mut self) {
        for unit in self.all.drain(..) {
            self.spare.give_back(unit.into_memory());
        }
    }
}

impl Index<UnitId> for Units {
    type Output = CacheUnit;

    fn index(&self, id: UnitId) -> &CacheUnit {
        &self.all[usize::from(id.0)]
    }
}

impl IndexMut<UnitId> for Units {
    fn index_mut(&mut self, id: UnitId) -> &mut CacheUnit {
        &mut self.all[usize::from(id.0)]
    }
}

fn has_room(unit: &CacheUnit) -> bool {
    unit.room() > RESERVE_BYTES
}

fn is_near(unit: &CacheUnit, address: Address) -> bool {
    unit.start().0.abs_diff(address.0) < NEAR
}

fn gibibyte_of(address: Address) -> u64 {
    address.0 >> 30
}
