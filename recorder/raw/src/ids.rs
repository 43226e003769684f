//! Numbers that must not be mixed up.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty), $format:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

number!(
    /// A virtual address in the traced program or its kernel.
    Address(u64), "{:#x}"
);
number!(
    /// A process id.
    Pid(i32), "{}"
);
number!(
    /// A thread id. The kernel reuses them, so a [`StreamId`] identifies a thread.
    Tid(i32), "{}"
);
number!(
    /// One thread's stream. Streams are numbered from 0 in the order in which they began.
    StreamId(u32), "{}"
);
number!(
    /// A position in a stream's packet bytes.
    StreamOffset(u64), "{}"
);
number!(
    /// An address space. Every exec and fork makes a new one.
    SpaceId(u32), "{}"
);
number!(
    /// A version of an address space's code. The first is 0, and replacing code begins the next.
    Generation(u32), "{}"
);
number!(
    /// A reading of the recording's clock, which clock records relate to nanoseconds.
    Ticks(u64), "{}"
);
number!(
    /// A copied file. A whole copy is named by its content: the first 128 bits of its BLAKE3 hash.
    ImageId(u128), "{:032x}"
);

impl SpaceId {
    /// The kernel's code, which all threads share.
    pub const KERNEL: Self = Self(u32::MAX);
}

impl Address {
    /// Returns the address `bytes` further on, wrapping as the CPU does.
    #[must_use]
    pub const fn plus(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }

    /// Returns whether the address is in the kernel's half of the address space.
    pub const fn is_kernel(self) -> bool {
        self.0 >> 63 == 1
    }
}

impl ImageId {
    /// The name of an image with this content.
    pub fn of(content: &[u8]) -> Self {
        Self::from_hash(&blake3::hash(content))
    }

    pub(crate) fn from_hash(hash: &blake3::Hash) -> Self {
        let mut first = [0; 16];
        first.copy_from_slice(&hash.as_bytes()[..16]);
        Self(u128::from_be_bytes(first))
    }
}
