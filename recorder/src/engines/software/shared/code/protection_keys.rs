//! Which memory has a protection key.
//!
//! A key can forbid reading a page, and never forbids running it. Translated code reads writable code to see whether
//! it has changed, so on such a page it first asks the CPU whether it may.

use std::ops::Range;

use ptrec_raw::Address;

/// The keys that `pkey_mprotect` has given out. A range keeps its key through `mprotect`.
///
/// A range that has since been unmapped or given the default key is harmless here: at worst its code is stepped.
#[derive(Clone, Default)]
pub struct ProtectionKeys {
    /// For each key, a range that covers all memory that was given it.
    covers: [Option<Range<Address>>; 16],
}

impl ProtectionKeys {
    pub fn assign(&mut self, key: i32, range: Range<Address>) {
        // Key 0 is the default, and -1 leaves the key as it is.
        let Some(cover) =
            usize::try_from(key).ok().filter(|&key| key > 0).and_then(|key| self.covers.get_mut(key))
        else {
            return;
        };
        *cover = Some(match cover.take() {
            Some(old) => old.start.min(range.start)..old.end.max(range.end),
            None => range,
        });
    }

    /// The bits of the PKRU register that would forbid reading at `address`. Each key has two bits, of
    /// which the lower forbids all access and the higher only writing.
    pub fn bits_that_forbid_reading(&self, address: Address) -> u32 {
        let covers_address =
            |cover: &Option<Range<Address>>| cover.as_ref().is_some_and(|it| it.contains(&address));
        self.covers
            .iter()
            .zip(0..)
            .filter(|(cover, _)| covers_address(cover))
            .map(|(_, key)| 1 << (2 * key))
            .sum()
    }
}
