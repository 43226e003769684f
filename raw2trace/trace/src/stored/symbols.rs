//! A section of symbols.

use ptrec_raw::stored::{Stored, store_all};
use serde::Serialize;

use super::v1;
use crate::symbols::Symbols;

/// Twice zstd's window at its fast levels, so that parts compress nearly as well as their whole.
const PART_LENGTH: usize = 1 << 20;

fn append(bytes: Vec<u8>, value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, bytes).expect("writing to memory cannot fail")
}

impl Symbols {
    /// The form in which a trace stores them.
    #[doc(hidden)]
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let names = self.functions.iter().map(|function| function.name.as_str());
        self.write_with_names(names, |part| bytes.extend_from_slice(part));
        bytes
    }

    /// Gives `take` the stored form in parts, with these names in place of the functions' own.
    ///
    /// This writes the fields of [`v1::Symbols`] one by one, so that no copy of all names is ever in memory.
    pub(crate) fn write_with_names<'a>(
        &self,
        names: impl Iterator<Item = &'a str>,
        mut take: impl FnMut(&[u8]),
    ) {
        let segments = store_all::<v1::ElfSegment>(&self.segments);
        let mut part = append(Vec::new(), &(&self.build_id, &self.debug_link, self.entry, segments));
        part = append(part, &self.functions.len());
        for (function, name) in self.functions.iter().zip(names.chain(std::iter::repeat(""))) {
            part = append(part, &(function.start, function.size, name, function.is_stub));
            if part.len() >= PART_LENGTH {
                take(&part);
                part.clear();
            }
        }
        take(&append(part, &(&self.aliases, v1::Source::store(&self.source))));
    }

    /// The reverse of [`Self::to_bytes`], or `None` if the bytes are damaged.
    #[doc(hidden)]
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let symbols = postcard::from_bytes::<v1::Symbols>(bytes).ok()?.load();
        symbols.source.indexes_are_valid().then_some(symbols)
    }
}
