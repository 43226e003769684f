//! One block of the code cache.
//!
//! The traced process has it as read-only code, and the supervisor writes through its own mapping. Nothing in it is
//! ever moved or reused, and what threads may be running is changed only by single aligned stores. So no thread has to
//! be stopped for a change, and an address in it keeps its meaning for recovery.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::engines::software::dbt::pack::FragmentId;
use crate::engines::software::dbt::runtime::{CacheAddress, Routine, routines};
use crate::engines::software::dbt::translate::CodeWriter;
use crate::linux::SharedMemory;

pub const WORD_BYTES: usize = size_of::<u64>();

/// What lies in a unit.
#[derive(Clone, Copy)]
pub enum Occupant {
    Routines,
    Fragment(FragmentId),
    /// A far jump, through which an exit reaches a fragment in a distant unit.
    Trampoline,
}

pub struct CacheUnit {
    memory: SharedMemory<AtomicU64>,
    start: CacheAddress,
    routines: CacheAddress,
    /// A multiple of [`WORD_BYTES`].
    used: usize,
    /// In ascending order.
    occupants: Vec<(CacheAddress, Occupant)>,
}

impl CacheUnit {
    /// The traced process has the memory at `start`. Its first `reserved` bytes are for tables.
    pub fn new(memory: SharedMemory<AtomicU64>, start: CacheAddress, reserved: usize) -> Self {
        let routines = start.plus(reserved as u64);
        let mut unit = Self { memory, start, routines, used: reserved, occupants: Vec::new() };
        unit.append(Occupant::Routines, routines::code());
        unit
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
        self.occupants.push((self.next_address(), occupant));
        let words = &self.memory[self.used / WORD_BYTES..][..bytes.len().div_ceil(WORD_BYTES)];
        let (whole, rest) = bytes.as_chunks();
        let mut last = [0; WORD_BYTES];
        last[..rest.len()].copy_from_slice(rest);
        for (word, bytes) in words.iter().zip(whole.iter().chain([&last])) {
            word.store(u64::from_le_bytes(*bytes), Relaxed);
        }
        self.used += words.len() * WORD_BYTES;
    }

    /// What holds `address`, and where that begins.
    pub fn occupant_at(&self, address: CacheAddress) -> Option<(CacheAddress, Occupant)> {
        let after = self.occupants.partition_point(|(start, _)| *start <= address);
        self.occupants[..after].last().copied().filter(|_| address < self.next_address())
    }

    /// Changes an aligned word that threads may jump through.
    pub fn set_pointer(&self, pointer: CacheAddress, destination: CacheAddress) {
        self.memory[self.offset_of(pointer) / WORD_BYTES].store(destination.0, Release);
    }

    /// Changes bytes that lie within one aligned word, all at once. Only the supervisor's thread writes to a unit.
    pub fn patch<const N: usize>(&self, address: CacheAddress, new: [u8; N]) {
        let offset = self.offset_of(address);
        let word = &self.memory[offset / WORD_BYTES];
        let mut bytes = word.load(Relaxed).to_le_bytes();
        bytes[offset % WORD_BYTES..][..N].copy_from_slice(&new);
        word.store(u64::from_le_bytes(bytes), Release);
    }

    /// Points an exit's jump at `destination`. The jump is named by the address of its displacement.
    pub fn link(&mut self, displacement: CacheAddress, destination: CacheAddress) {
        if self.redirect(displacement, destination) {
            return;
        }
        let start = self.next_address();
        let mut trampoline = CodeWriter::new(start);
        trampoline.far_jump_to(destination);
        let trampoline = trampoline.into_bytes();
        if self.room() >= trampoline.len() {
            self.append(Occupant::Trampoline, &trampoline);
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
