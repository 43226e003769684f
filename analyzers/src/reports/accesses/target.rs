//! The bytes to watch, which for a variable differ from one process to the next.

use std::ops::Range;
use std::slice;

use anyhow::Result;
use ptrec_cli::{parse_address, parse_size};
use ptrec_trace::{Address, ThreadId};
use rustc_hash::FxHashMap;

use crate::Selection;
use crate::analysis::memory::{AddressSpaces, SpaceId, ThreadPoint, Variables};

pub enum Target {
    Address(Range<Address>),
    Variable { spaces: AddressSpaces, places: FxHashMap<SpaceId, Vec<Range<Address>>>, notes: Vec<String> },
}

impl Target {
    pub fn variable(selection: &Selection, name: &str) -> Result<Self> {
        let trace = selection.trace();
        let spaces = AddressSpaces::of(trace)?;
        let selected: Vec<SpaceId> =
            selection.threads().flat_map(|thread| spaces.of_thread(thread.id)).collect();
        let located =
            Variables::load(trace, selection.functions()?, &spaces)?.locate(name.trim(), &selected)?;
        Ok(Self::Variable { spaces, places: located.places, notes: Vec::from_iter(located.notes) })
    }

    #[inline]
    pub fn places_at(&self, point: ThreadPoint) -> &[Range<Address>] {
        match self {
            Self::Address(bytes) => slice::from_ref(bytes),
            Self::Variable { spaces, places, .. } => places.get(&spaces.at(point)).map_or(&[], Vec::as_slice),
        }
    }

    /// The places in all the programs that a thread ran.
    pub fn places_of(&self, thread: ThreadId) -> Vec<Range<Address>> {
        match self {
            Self::Address(bytes) => vec![bytes.clone()],
            Self::Variable { spaces, places, .. } => {
                spaces.of_thread(thread).filter_map(|space| places.get(&space)).flatten().cloned().collect()
            }
        }
    }

    pub fn notes(&self, selection: &Selection) -> Result<Vec<String>> {
        let bytes = match self {
            Self::Address(bytes) => bytes,
            Self::Variable { notes, .. } => return Ok(notes.clone()),
        };
        let spaces = AddressSpaces::of(selection.trace())?;
        let mut selected = selection.threads().flat_map(|thread| spaces.of_thread(thread.id));
        let is_shared = selected.any(|space| spaces.was_shared(space, bytes));
        let note = "the bytes lie in a shared mapping, and accesses to it at other addresses, or by processes that were not recorded, are not listed";
        Ok(Vec::from_iter(is_shared.then(|| note.to_owned())))
    }

    /// Where the variable is, if that is the same in all processes.
    pub fn remark(&self) -> Option<String> {
        let Self::Variable { places, .. } = self else { return None };
        let mut all = places.values().flatten();
        let first = all.next()?;
        let size = first.end.0 - first.start.0;
        all.all(|other| other == first).then(|| format!("the variable is at {}+{size}", first.start))
    }
}

/// `0x4040a0`, `4040A0+8`, `0x4040a0+0x10` or `0x7f0000 + 4K`.
pub fn parse_bytes(text: &str) -> Result<Range<Address>, String> {
    let (address, size) = text.split_once('+').unwrap_or((text, "1"));
    let start = parse_address(address)?;
    let is_hex = size.trim().to_ascii_lowercase().starts_with("0x");
    let size = if is_hex { parse_address(size) } else { parse_size(size) };
    let size =
        size.ok().filter(|&size| size > 0).ok_or("expected a size after the +, such as 8, 0x40 or 4K")?;
    let end = start.checked_add(size).ok_or("the bytes reach past the highest address")?;
    Ok(Address(start)..Address(end))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_read_the_same_however_they_are_typed() {
        for text in ["0x40a0+1024", "40A0 + 1K", " 0X40a0+0x400", "0x40a0+1KiB"] {
            assert_eq!(parse_bytes(text), Ok(Address(0x40a0)..Address(0x44a0)), "{text}");
        }
        assert_eq!(parse_bytes("0x40a0"), Ok(Address(0x40a0)..Address(0x40a1)));
        for text in ["", "counter", "0x10+", "0x10+0", "0x10+-1", "0xffffffffffffffff+2"] {
            assert!(parse_bytes(text).is_err(), "{text}");
        }
    }
}
