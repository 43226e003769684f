//! Reading little-endian fields from the front of a slice.

use crate::{Pid, Tid};

/// Bytes that are read from the front. Each method gives `None` if too few are left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    /// Takes this many bytes.
    pub fn bytes(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    /// Takes `count` items of `size` bytes each.
    pub fn items(&mut self, count: u64, size: u64) -> Option<&'a [u8]> {
        self.bytes(count.checked_mul(size)?.try_into().ok()?)
    }

    /// Takes a 64-bit count, and then that many items of `size` bytes each.
    pub fn counted(&mut self, size: u64) -> Option<&'a [u8]> {
        let count = self.u64()?;
        self.items(count, size)
    }

    /// Passes over this many bytes.
    pub fn skip(&mut self, length: usize) -> Option<&mut Self> {
        self.bytes(length).map(|_| self)
    }

    /// Takes a 16-bit number.
    pub fn u16(&mut self) -> Option<u16> {
        Some(u16::from_le_bytes(*self.bytes(2)?.first_chunk()?))
    }

    /// Takes a 32-bit number.
    pub fn u32(&mut self) -> Option<u32> {
        Some(u32::from_le_bytes(*self.bytes(4)?.first_chunk()?))
    }

    /// Takes a 64-bit number.
    pub fn u64(&mut self) -> Option<u64> {
        self.words().map(|[word]| word)
    }

    /// Takes `N` 64-bit numbers.
    pub fn words<const N: usize>(&mut self) -> Option<[u64; N]> {
        Some(self.bytes(8 * N)?.as_chunks().0.first_chunk()?.map(u64::from_le_bytes))
    }

    /// Takes a process id.
    pub fn pid(&mut self) -> Option<Pid> {
        Some(Pid(self.u32()?.cast_signed()))
    }

    /// Takes a thread id.
    pub fn tid(&mut self) -> Option<Tid> {
        Some(Tid(self.u32()?.cast_signed()))
    }

    /// The bytes up to the first zero, or all of them. It takes nothing.
    pub fn text(&self) -> &'a [u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }
}
