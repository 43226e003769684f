//! The table through which indirect branches and returns find their fragments.
//!
//! It is indexed by the low sixteen bits of the target, since taking those needs no instruction that changes the flags.
//! Each entry leads to a chain of indirect entrances. One that is not the target's jumps on through its chain link, and
//! the last link leads to [`Routine::IndirectMiss`]. The chains are whole after every store.
//!
//! Only addresses that have been an indirect branch's target, or that follow a call, are entered. That keeps chains
//! short.

use ptrec_raw::Address;

use super::unit::{CacheUnit, WORD_BYTES};
use crate::engines::software::dbt::runtime::{CacheAddress, Routine};
use crate::engines::software::dbt::translate::{CHAIN_LINK, INDIRECT_ENTRANCE};

const ENTRIES: usize = 1 << 16;
/// The table is at the start of the first unit.
pub const TABLE_BYTES: usize = ENTRIES * WORD_BYTES;

/// Makes every lookup miss.
pub fn initialize(first_unit: &CacheUnit) {
    first_unit.fill_with_pointer(ENTRIES, first_unit.routine(Routine::IndirectMiss));
}

/// Puts an entrance for `target` at the head of its chain.
pub fn insert(units: &[CacheUnit], target: Address, entrance: CacheAddress) -> Option<()> {
    let (first_unit, head) = (units.first()?, head_of(units.first()?, target));
    holder(units, entrance)?.set_pointer(link_of(entrance), first_unit.pointer(head));
    first_unit.set_pointer(head, entrance);
    Some(())
}

/// Takes an entrance out of its chain. A thread that is walking the chain meanwhile misses at worst.
pub fn remove(units: &[CacheUnit], target: Address, entrance: CacheAddress) -> Option<()> {
    let miss = units.first()?.routine(Routine::IndirectMiss);
    let mut link = head_of(units.first()?, target);
    loop {
        let next = holder(units, link)?.pointer(link);
        if next == entrance {
            break;
        }
        link = (next != miss).then(|| link_of(next))?;
    }
    let unit = holder(units, entrance)?;
    holder(units, link)?.set_pointer(link, unit.pointer(link_of(entrance)));
    // Its link is not kept up to date, and might come to lead to an invalidated fragment.
    unit.set_pointer(link_of(entrance), miss);
    Some(())
}

fn head_of(first_unit: &CacheUnit, target: Address) -> CacheAddress {
    first_unit.start().plus((target.0 as usize % ENTRIES * WORD_BYTES) as u64)
}

fn link_of(entrance: CacheAddress) -> CacheAddress {
    CacheAddress(entrance.0.wrapping_sub((INDIRECT_ENTRANCE.0 - CHAIN_LINK.0).into()))
}

fn holder(units: &[CacheUnit], address: CacheAddress) -> Option<&CacheUnit> {
    units.iter().find(|unit| unit.contains(address))
}
