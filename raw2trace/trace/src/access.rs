//! A load or store.

use std::fmt;
use std::ops::Range;

use crate::Address;

/// What an instruction did with memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum AccessKind {
    /// A load.
    Read,
    /// A store.
    Write,
    /// A `prefetch` instruction. Its address need not be mapped.
    Prefetch,
    /// `clflush`, `clflushopt`, `clwb` or `cldemote`.
    Flush,
}

impl AccessKind {
    /// Returns `read`, `write`, `prefetch` or `flush`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Prefetch => "prefetch",
            Self::Flush => "flush",
        }
    }
}

impl fmt::Display for AccessKind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// Consecutive bytes that a retired instruction touched.
///
/// An instruction's reads come before its writes. A read-modify-write is a read and then a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Access {
    /// What was done with the bytes.
    pub kind: AccessKind,
    /// The lowest byte's linear address, with any segment base added.
    pub address: Address,
    /// How many bytes there are, which is at least 1. A prefetch or flush has only the byte that it names.
    pub size: u64,
    /// The size of one element. It is less than `size` for several turns of a `rep`, and for adjacent elements of a
    /// masked vector.
    pub element_size: u32,
    /// Whether a `rep` went from the highest element to the lowest.
    pub descending: bool,
    /// Whether these are only the bytes that may have been touched, as for `xsave`.
    pub inexact: bool,
}

impl Access {
    /// Returns the addresses of its bytes.
    #[inline]
    pub fn range(&self) -> Range<Address> {
        self.address..Address(self.address.0.saturating_add(self.size))
    }
}
