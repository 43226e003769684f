//! The per-thread memory that has been mapped into a process, and the doorbell's mapping there.
//!
//! A machine has only a few thousand System V segments. So each new segment holds as many threads as all before it, and
//! the memory of a thread that has ended goes to the next one.

use anyhow::{Context, Result};
use ptrec_raw::Address;

use super::mapper::{Mapper, Protection};
use crate::engines::software::dbt::runtime::{ThreadMemory, ThreadMemoryLayout};
use crate::linux::{Doorbell, SharedMemory};

/// A thread's memory is about 1.3 MiB, so this bounds the address space that is mapped and never used.
const MAX_THREADS_PER_SEGMENT: usize = 64;

#[derive(Default)]
pub struct ThreadMemoryPool {
    doorbell: Option<Address>,
    free: Vec<ThreadMemory>,
    total: usize,
}

impl ThreadMemoryPool {
    /// Memory for one thread, and where its process has the doorbell. `None` until [`Self::grow`] has added some.
    pub fn take(&mut self) -> Option<(ThreadMemory, Address)> {
        let doorbell = self.doorbell?;
        Some((self.free.pop()?, doorbell))
    }

    pub fn give_back(&mut self, memory: ThreadMemory) {
        self.free.push(memory);
    }

    pub fn grow(&mut self, mapper: &mut Mapper, doorbell: &Doorbell, neighbour: Address) -> Result<()> {
        if self.doorbell.is_none() {
            self.doorbell = Some(mapper.map(doorbell.memory(), neighbour, Protection::Write)?);
        }
        // While it is being mapped, it counts against the program's limit on locked memory.
        let count =
            if mapper.locks_new_mappings() { 1 } else { self.total.clamp(1, MAX_THREADS_PER_SEGMENT) };
        let segment = SharedMemory::<ThreadMemoryLayout>::new(count)
            .context("there is no shared memory for its log")?;
        let start = mapper.map(&segment, neighbour, Protection::Write)?;
        self.free.extend(ThreadMemory::parts_of(segment, start));
        self.total += count;
        Ok(())
    }
}
