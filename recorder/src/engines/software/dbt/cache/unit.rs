//! One block of the code cache.
//!
//! The traced process has it as read-only code, and the supervisor writes through its own mapping. Nothing in it is
//! ever moved or reused, and what threads may be running is changed only by single aligned stores. So no thread has to
//! be stopped for a change, and an address in it keeps its meaning for recovery.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::spare_memory::UnitMemory;
use crate::engines::software::dbt::pack::FragmentId;
use crate::engines::software::dbt::runtime::{CacheAddress, Routine, routines};
use crate::engines::software::dbt::translate::{CodeWriter, Entrances};
use crate::linux::SharedMemory;

pub const WORD_BYTES: usize = size_of::<u64>();
/// Pages are made this far ahead of the code, which takes far fewer page faults in both processes.
const POPULATED_AHEAD: usize = 64 << 10;

/// What lies in a unit.
#[derive(Clone, Copy)]
pub enum Occupant {
    Routines,
    Fragment(FragmentId, Entrances),
    /// An entrance that the fragment was found to need after it had been emitted.
    Entrance(FragmentId, Entrances),
    /// A far jump, through which an exit reaches a fragment in a distant unit.
    Trampoline,
}

pub struct CacheUnit {
    memory: SharedMemory<AtomicU64>,
    start: CacheAddress,
    routines: CacheAddress,
    /// A multiple of [`WORD_BYTES`].
    used: usize,
    /// How many bytes have their pages.
    populated: usize,
    /// In ascending order.
    occupants: Vec<(CacheAddress, Occupant)>,
}

impl CacheUnit {
    /// The traced process has the memory at `start`. Its first `reserved` bytes are for tables.
    pub fn new(
        UnitMemory { words: memory, populated }: UnitMemory,
        start: CacheAddress,
        reserved: usize,
    ) -> Self {
        let routines = start.plus(reserved as u64);
        let mut unit = Self { memory, start, routines, used: reserved, populated, occupants: Vec::new() };
        unit.append(Occupant::Routines, routines::code());
        unit
    }

    pub fn into_memory(self) -> UnitMemory {
        UnitMemory { words: self.memory, populated: self.populated }
    }

    pub fn start(&self) -> CacheAddress {
        self.start
    }

    /// The start of its copy of the shared routines.
    pub fn routines(&self) -> CacheAddress {
        self.routines
    }

    pub fn routine(&self, routine: Routine) -> CacheAddress {
        routine.address(self.routines)
    }

    pub fn next_address(&self) -> CacheAddress {
        self.start.plus(self.used as u64)
    }

    pub fn room(&self) -> usize {
        self.memory.byte_length() - self.used
    }

    pub fn contains(&self, address: CacheAddress) -> bool {
        (self.start..self.next_address()).contains(&address)
    }

    /// Adds code that fits. No thread can reach it until a later store links it.
    pub fn append(&mut self, occupant: Occupant, bytes: &[u8]) {
        if self.used + bytes.len() > self.populated {
            let end = (self.used + bytes.len()).next_multiple_of(POPULATED_AHEAD);
            self.memory.populate(std::mem::replace(&mut self.populated, end)..end);
        }
        self.occupants.push((self.next_address(), occupant));
        let words = &self.memory[self.used / WORD_BYTES..][..bytes.len().div_ceil(WORD_BYTES)];
        let (whole, rest) = bytes.as_chunks();
        for (word, bytes) in words.iter().zip(whole) {
            word.store(u64::from_le_bytes(*bytes), Relaxed);
        }
        if let Some(last) = words.get(whole.len()) {
            last.store(rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)), Relaxed);
        }
        self.used += words.len() * WORD_BYTES;
    }

    /// What holds `address`, and where that begins.
    pub fn occupant_at(&self, address: CacheAddress) -> Option<(CacheAddress, Occupant)> {
        let after = self.occupants.partition_point(|(start, _)| *start <= address);
        self.occupants[..after].last().copied().filter(|_| address < self.next_address())
    }

    /// Makes this many words at the unit's start point to `destination`.
    pub fn fill_with_pointer(&self, words: usize, destination: CacheAddress) {
        self.memory[..words].iter().for_each(|word| word.store(destination.0, Relaxed));
    }

    pub fn pointer(&self, pointer: CacheAddress) -> CacheAddress {
        CacheAddress(self.memory[self.offset_of(pointer) / WORD_BYTES].load(Relaxed))
    }

    /// Changes an aligned word that threads may jump through.
    pub fn set_pointer(&self, pointer: CacheAddress, destination: CacheAddress) {
        self.memory[self.offset_of(pointer) / WORD_BYTES].store(destination.0, Release);
    }

    /// Changes bytes that lie within one aligned word, all at once. Only the supervisor's thread writes to a unit.
    pub fn patch<const N: usize>(&self, address: CacheAddress, new: [u8; N]) {
        let offset = self.offset_of(address);
        let word = &self.memory[offset / WORD_BYTES];
        debug_assert!(offset % WORD_BYTES + N <= WORD_BYTES);
        let in_place = |bytes: [u8; N]| {
            bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)) << (8 * (offset % WORD_BYTES))
        };
        word.store(word.load(Relaxed) & !in_place([u8::MAX; N]) | in_place(new), Release);
    }

    /// Points an exit's jump at `destination`. The jump is named by the address of its displacement.
    pub fn link(&mut self, displacement: CacheAddress, destination: CacheAddress) {
        if self.redirect(displacement, destination) {
            return;
        }
        let start = self.next_address();
        let mut trampoline = CodeWriter::default();
        trampoline.restart(start);
        trampoline.jump_anywhere(destination);
        if self.room() >= trampoline.bytes().len() {
            self.append(Occupant::Trampoline, trampoline.bytes());
            self.redirect(displacement, start);
        } else {
            // The exit then costs a request each time, which is slow and right.
            self.unlink(displacement);
        }
    }

    /// Points an exit's jump at the supervisor.
    pub fn unlink(&self, displacement: CacheAddress) {
        self.redirect(displacement, self.routine(Routine::DirectMiss));
    }

    /// Returns false if the destination is out of reach, which none in this unit is.
    fn redirect(&self, displacement: CacheAddress, destination: CacheAddress) -> bool {
        let end_of_jump = displacement.plus(size_of::<i32>() as u64);
        let Ok(distance) = i32::try_from(destination.0.wrapping_sub(end_of_jump.0).cast_signed()) else {
            return false;
        };
        self.patch(displacement, distance.to_le_bytes());
        true
    }

    fn offset_of(&self, address: CacheAddress) -> usize {
        (address.0 - self.start.0) as usize
    }
}
