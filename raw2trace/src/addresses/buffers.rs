//! Keeps the memory of one batch's words for another's.
//!
//! The allocator gives so large a buffer back to the kernel, and faulting it in again takes longer than filling it.

use std::sync::{Mutex, PoisonError};

/// Buffers that no batch is using.
pub struct WordBuffers {
    spare: Mutex<Vec<Vec<u64>>>,
    most: usize,
}

impl WordBuffers {
    /// It keeps at most this many.
    pub fn new(most: usize) -> Self {
        Self { spare: Mutex::default(), most }
    }

    /// An empty buffer.
    pub fn take(&self) -> Vec<u64> {
        self.spare.lock().unwrap_or_else(PoisonError::into_inner).pop().unwrap_or_default()
    }

    pub fn give_back(&self, mut buffer: Vec<u64>) {
        buffer.clear();
        let mut spare = self.spare.lock().unwrap_or_else(PoisonError::into_inner);
        if spare.len() < self.most {
            spare.push(buffer);
        }
    }
}
