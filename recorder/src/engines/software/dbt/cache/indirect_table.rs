//! The table through which indirect branches and returns find their fragments.
//!
//! It is indexed by the low sixteen bits of the target, since taking those needs no instruction that changes the flags.
//! Each entry leads to a chain of fragments' indirect entries. A fragment that is not the target jumps on through its
//! chain link, and the last link leads to [`Routine::IndirectMiss`].
//!
//! Only addresses that have been an indirect branch's target, or that follow a call, are entered. That keeps chains
//! short.

use ptrec_raw::Address;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::unit::{CacheUnit, WORD_BYTES};
use crate::engines::software::dbt::runtime::{CacheAddress, Routine};
use crate::engines::software::dbt::translate::{CHAIN_LINK, INDIRECT_ENTRY};

const ENTRIES: usize = 1 << 16;
/// The table is at the start of the first unit.
pub const TABLE_BYTES: usize = ENTRIES * WORD_BYTES;

/// The supervisor's copy of the chains. Each has its fragments' addresses, oldest first.
#[derive(Default)]
pub struct IndirectTable(FxHashMap<u16, SmallVec<[CacheAddress; 2]>>);

impl IndirectTable {
    /// Makes every lookup miss.
    pub fn initialize(first_unit: &CacheUnit) {
        let miss = first_unit.routine(Routine::IndirectMiss);
        for key in 0..=u16::MAX {
            first_unit.set_pointer(entry(first_unit, key), miss);
        }
    }

    /// Replaces the fragment for `target`. A thread that is walking the chain meanwhile misses at worst.
    pub fn replace(
        &mut self,
        units: &[CacheUnit],
        target: Address,
        old: Option<CacheAddress>,
        new: Option<CacheAddress>,
    ) {
        let Some(first_unit) = units.first() else { return };
        let miss = first_unit.routine(Routine::IndirectMiss);
        let set_link = |fragment: CacheAddress, next| {
            if let Some(unit) = units.iter().find(|unit| unit.contains(fragment)) {
                unit.set_pointer(fragment.plus(CHAIN_LINK.0.into()), next);
            }
        };
        let key = target.0 as u16;
        let chain = self.0.entry(key).or_default();
        chain.retain(|fragment| Some(*fragment) != old);
        chain.extend(new);
        // The chain is linked from its far end, so that it is whole after every store. The newest fragment is tried
        // first.
        let mut next = miss;
        for &fragment in chain.iter() {
            set_link(fragment, next);
            next = fragment.plus(INDIRECT_ENTRY.0.into());
        }
        first_unit.set_pointer(entry(first_unit, key), next);
        // The old fragment's link is not kept up to date, and might come to lead to an invalidated fragment.
        if let Some(old) = old {
            set_link(old, miss);
        }
    }
}

fn entry(first_unit: &CacheUnit, key: u16) -> CacheAddress {
    first_unit.start().plus((usize::from(key) * WORD_BYTES) as u64)
}
