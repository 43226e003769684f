//! A thread's memory in the traced process: slots that GS points at, and a ring of log chunks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use ptrec_raw::{Address, Ticks};

use crate::linux::{PAGE, SharedMemory, futex_wake};

/// An eight-byte place in the area, by its offset.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Slot(pub u32);

impl Slot {
    /// The program's value of a general register, while the register holds something of ours.
    pub const fn register(number: u8) -> Self {
        Self(8 * number as u32)
    }

    /// The log's write position, while R11 holds something else.
    pub const LOG: Self = Self(128);
    /// Minus the position at which the current chunk is full.
    pub const MINUS_LIMIT: Self = Self(136);
    pub const PROGRAM_GS: Self = Self(144);
    /// The program's next address, while no register holds it.
    pub const TARGET: Self = Self(152);
    /// The address that `rt_sigreturn` was about to restore.
    pub const RESUMED: Self = Self(160);
    /// The class of the latest syscall.
    pub const CLASS: Self = Self(168);
    /// The address of the current chunk's descriptor.
    pub const CHUNK: Self = Self(176);
    /// Nonzero from when the supervisor enters translated code until the thread first runs.
    pub const PARKED: Self = Self(184);
    /// The address of the table of indirect targets, divided by eight.
    pub const TABLE: Self = Self(192);
    pub const CLASSES: Self = Self(200);
    pub const BELL: Self = Self(208);
    pub const FLAG: Self = Self(216);
    pub const PASSWORD: Self = Self(224);
    /// How often to look for an answer before sleeping.
    pub const SPINS: Self = Self(232);
    /// The area's own address.
    pub const AREA: Self = Self(240);
    /// One of [`syscall_state`].
    pub const SYSCALL_STATE: Self = Self(248);
    /// What the thread is waiting for the supervisor to do, or 0. It is a futex.
    pub const REQUEST: Self = Self(256);
    pub const ASLEEP: Self = Self(264);
    pub const ANSWER: Self = Self(272);
}

/// Whether a thread is in a syscall of the program's. The thread and the supervisor both change this atomically, so
/// the supervisor can stop a thread with no risk of cutting such a syscall short.
pub mod syscall_state {
    pub const OUTSIDE: u64 = 0;
    pub const INSIDE: u64 = 1;
    /// Outside, and the thread must ask to be stepped over its next one.
    pub const HELD_BACK: u64 = 2;
}

/// A chunk's descriptor, by offset.
pub mod chunk {
    /// The address after its last entry once it is full, and 0 while the thread may write to it.
    pub const END: u32 = 0;
    pub const TIME: u32 = 8;
    pub const NEXT: u32 = 16;
    pub const START: u32 = 24;
    pub const MINUS_LIMIT: u32 = 32;
}

pub const CHUNKS: usize = 16;
pub const CHUNK_BYTES: usize = 64 << 10;
/// Translated code looks at the limit at least this often: see `emit`.
pub const OVERRUN_BYTES: usize = 20 << 10;
const DESCRIPTORS: usize = 512;
const DESCRIPTOR_BYTES: usize = 64;

pub const AREA_BYTES: usize = PAGE as usize + CHUNKS * (CHUNK_BYTES + OVERRUN_BYTES);

#[derive(Clone)]
pub struct Area {
    pub memory: Arc<SharedMemory>,
    pub offset: usize,
    /// Where the traced process has it.
    pub address: Address,
}

impl Area {
    pub fn get(&self, slot: Slot) -> u64 {
        self.word(slot.0 as usize).load(Ordering::Acquire)
    }

    pub fn set(&self, slot: Slot, value: u64) {
        self.word(slot.0 as usize).store(value, Ordering::Release);
    }

    /// Sets a slot if it has the expected value, and returns whether it had.
    pub fn replace(&self, slot: Slot, expected: u64, new: u64) -> bool {
        self.word(slot.0 as usize).compare_exchange(expected, new, Ordering::SeqCst, Ordering::SeqCst).is_ok()
    }

    /// Lets a thread that has asked for something go on. Returns whether it was still awake.
    pub fn release(&self) -> bool {
        let request = &self.memory.u32s()[(self.offset + Slot::REQUEST.0 as usize) / 4];
        request.store(0, Ordering::SeqCst);
        let is_awake = self.word(Slot::ASLEEP.0 as usize).load(Ordering::SeqCst) == 0;
        if !is_awake {
            futex_wake(request);
        }
        is_awake
    }

    /// Empties the log of a thread that is not running, and returns its write position.
    pub fn reset_log(&self) -> Address {
        for index in 0..CHUNKS {
            let field = |field| Self::descriptor(index, field);
            self.set(field(chunk::END), 0);
            self.set(
                field(chunk::NEXT),
                self.address.0 + u64::from(Self::descriptor((index + 1) % CHUNKS, 0).0),
            );
            self.set(field(chunk::START), self.chunk_start(index).0);
            self.set(
                field(chunk::MINUS_LIMIT),
                (self.chunk_start(index).0 + CHUNK_BYTES as u64).wrapping_neg(),
            );
        }
        self.set(Slot::CHUNK, self.address.0 + DESCRIPTORS as u64);
        self.set(Slot::MINUS_LIMIT, self.get(Self::descriptor(0, chunk::MINUS_LIMIT)));
        self.chunk_start(0)
    }

    /// Where a chunk ends and when it was filled, if it is full.
    pub fn filled(&self, index: usize) -> Option<(Address, Ticks)> {
        let end = Some(self.get(Self::descriptor(index, chunk::END))).filter(|&end| end != 0)?;
        Some((Address(end), Ticks(self.get(Self::descriptor(index, chunk::TIME)))))
    }

    pub fn free(&self, index: usize) {
        self.set(Self::descriptor(index, chunk::END), 0);
    }

    /// A chunk's entries up to `end`, if that lies in it.
    pub fn entries(&self, index: usize, end: Address) -> Option<&[AtomicU32]> {
        let length = end.0.checked_sub(self.chunk_start(index).0)? as usize;
        (length < CHUNK_BYTES + OVERRUN_BYTES).then(|| self.words_at(self.chunk_start(index), length / 4))?
    }

    /// Part of the area, by the traced process's address for it.
    pub fn words_at(&self, address: Address, count: usize) -> Option<&[AtomicU32]> {
        let start = usize::try_from(address.0.checked_sub(self.address.0)?).ok()? / 4;
        self.memory.u32s()[self.offset / 4..][..AREA_BYTES / 4].get(start..)?.get(..count)
    }

    /// Puts bytes in the log of a stopped thread, which is empty, and returns their address.
    pub fn lend(&self, bytes: &[u8]) -> Option<Address> {
        (bytes.len() <= CHUNK_BYTES).then(|| self.memory.write(self.offset + PAGE as usize, bytes))?;
        Some(self.chunk_start(0))
    }

    fn chunk_start(&self, index: usize) -> Address {
        self.address.plus(PAGE + (index * (CHUNK_BYTES + OVERRUN_BYTES)) as u64)
    }

    fn descriptor(index: usize, field: u32) -> Slot {
        Slot((DESCRIPTORS + index * DESCRIPTOR_BYTES) as u32 + field)
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        &self.memory.u64s()[(self.offset + offset) / 8]
    }
}
