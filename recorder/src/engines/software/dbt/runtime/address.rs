//! Addresses of our own memory in a traced process. A plain `Address` is one of the program's.

/// An address in the code cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CacheAddress(pub u64);

impl CacheAddress {
    #[must_use]
    pub fn plus(self, bytes: u64) -> Self {
        Self(self.0 + bytes)
    }
}

/// An address in a thread's log. The program can overwrite the places where these are kept, so each use checks it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogPosition(pub u64);
