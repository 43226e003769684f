//! The memory of cache units whose processes have ended, for the next ones.
//!
//! Making and freeing a unit's pages is a good part of what a short process costs.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::linux::SharedMemory;
use crate::linux::limits::Resource;

/// These bound the memory that is kept.
const MOST_UNITS: usize = 8;
const MOST_POPULATED_BYTES: usize = 2 << 20;

pub struct UnitMemory {
    pub words: SharedMemory<AtomicU64>,
    /// How many bytes have their pages. All others are untouched.
    pub populated: usize,
}

/// All address spaces share one.
#[derive(Clone, Default)]
pub struct SpareMemory(Rc<RefCell<Vec<UnitMemory>>>);

impl SpareMemory {
    /// Zeroed memory of this many words, which must be the same each time.
    pub fn take(&self, words: usize) -> io::Result<UnitMemory> {
        let mut spare = self.0.borrow_mut();
        // A process that has ended may not have let go of its memory yet.
        let Some(index) = spare.iter().position(|it| it.words.is_ours_alone().unwrap_or(false)) else {
            // A machine has only so many segments.
            let words = SharedMemory::new(words).or_else(|_| {
                spare.clear();
                SharedMemory::new(words)
            })?;
            return Ok(UnitMemory { words, populated: 0 });
        };
        let memory = spare.remove(index);
        memory.words[..memory.populated / size_of::<u64>()].iter().for_each(|word| word.store(0, Relaxed));
        Ok(memory)
    }

    pub fn give_back(&self, memory: UnitMemory) {
        // Under `ulimit -v`, something else may need the room.
        if memory.populated <= MOST_POPULATED_BYTES && Resource::AddressSpace.our_limit().is_none() {
            let mut spare = self.0.borrow_mut();
            if spare.len() == MOST_UNITS {
                spare.remove(0);
            }
            spare.push(memory);
        }
    }
}
