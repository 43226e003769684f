//! A module's functions and source lines.
//!
//! The tables use link-time addresses, the ones that `objdump` and `addr2line` show.
//! Names are stored as the compiler wrote them, so they may be mangled.

use std::collections::BTreeMap;

use ptrec_raw::stored::Stored;
use serde::{Deserialize, Serialize};

use crate::stored::v1;

/// Another name for [`ElfSegment`].
pub use self::ElfSegment as Segment;

/// An address as the linker assigned it, before the module was loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LinkAddress(pub u64);

/// All that names one module's code.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Symbols {
    /// The GNU build-id, or nothing.
    pub build_id: Vec<u8>,
    /// The name and CRC-32 of the separate debug file.
    pub debug_link: Option<(Vec<u8>, u32)>,
    /// Where a program begins.
    pub entry: LinkAddress,
    /// Where the file's parts were linked. Without any, an offset is its own link address.
    pub segments: Vec<ElfSegment>,
    /// Sorted and disjoint.
    pub functions: Vec<Function>,
    /// Further names of the functions that begin at these addresses.
    pub aliases: Vec<(LinkAddress, String)>,
    /// Empty unless the module has debug information.
    pub source: Source,
}

/// A part of a file that is loaded in one piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename = "Segment")]
pub struct ElfSegment {
    /// Its position in the file.
    pub offset: u64,
    /// Its size in the file.
    pub size: u64,
    /// Its first address.
    pub address: LinkAddress,
}

/// A stretch of code with one name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Function {
    /// Its first address.
    pub start: LinkAddress,
    /// Its length in bytes.
    pub size: u64,
    /// Empty if only the unwind table knows of it.
    pub name: String,
    /// Whether it is a PLT stub. A stub has the name of the function that it leads to.
    pub is_stub: bool,
}

/// What a module's debug information says.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// The paths that [`Position::file`] indexes.
    pub files: Vec<String>,
    /// Sorted and disjoint. They cover code that never ran, too.
    pub lines: Vec<Line>,
    /// The inlined calls in functions that ran. A caller comes before its callees.
    pub inlined: Vec<InlinedCall>,
    /// Every conditional branch that has a line, sorted. Empty if the debug file came without the code.
    pub branches: Vec<LinkAddress>,
}

/// A place in the source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Position {
    /// An index into [`Source::files`].
    pub file: u32,
    /// Counted from 1.
    pub line: u32,
}

/// A stretch of code from one source line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Line {
    /// Its first address.
    pub start: LinkAddress,
    /// Its length in bytes.
    pub size: u32,
    /// The line.
    pub position: Position,
    /// The innermost call that it was inlined by, as an index into [`Source::inlined`].
    pub inlined: Option<u32>,
}

/// A call that the compiler replaced with the callee's code.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct InlinedCall {
    /// The callee.
    pub name: String,
    /// Where the call stands.
    pub position: Option<Position>,
    /// The inlined call that holds this one.
    pub caller: Option<u32>,
}

impl Function {
    /// The address after its last byte.
    pub fn end(&self) -> LinkAddress {
        LinkAddress(self.start.0.saturating_add(self.size))
    }
}

impl Symbols {
    /// Symbols from a list of offset, length and name, such as kallsyms or a perf map.
    ///
    /// A later name replaces those that it overlaps. A length of 0 reaches to the next name.
    #[doc(hidden)]
    pub fn from_names<'a>(names: impl IntoIterator<Item = (u64, u64, &'a [u8])>) -> Self {
        let mut kept: BTreeMap<u64, (u64, &[u8])> = BTreeMap::new();
        for (start, length, name) in names {
            let last = start.saturating_add(length.max(1) - 1);
            while let Some((&other, &(other_length, _))) = kept.range(..=last).next_back()
                && other.saturating_add(other_length.max(1) - 1) >= start
            {
                kept.remove(&other);
            }
            kept.insert(start, (length, name));
        }
        let next_starts = kept.keys().skip(1).chain([&u64::MAX]);
        let functions = kept.iter().zip(next_starts).map(|((&start, &(length, name)), next)| Function {
            start: LinkAddress(start),
            size: if length == 0 { next - start } else { length },
            name: String::from_utf8_lossy(name).into_owned(),
            is_stub: false,
        });
        Self { functions: functions.collect(), ..Self::default() }
    }

    /// The form in which a trace stores them.
    #[doc(hidden)]
    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_stdvec(&v1::Symbols::store(self)).expect("writing to memory cannot fail")
    }

    /// The reverse of [`Self::to_bytes`], or `None` if the bytes are damaged.
    #[doc(hidden)]
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let symbols = postcard::from_bytes::<v1::Symbols>(bytes).ok()?.load();
        symbols.source.indexes_are_valid().then_some(symbols)
    }

    /// The link address of an offset in the module.
    pub fn link_address(&self, offset: u64) -> LinkAddress {
        let linked = self.segments.iter().find_map(|segment| {
            let within = offset.checked_sub(segment.offset).filter(|&within| within < segment.size)?;
            Some(segment.address.0.wrapping_add(within))
        });
        LinkAddress(linked.unwrap_or(offset))
    }

    /// The index of the function that holds an address.
    pub fn function_at(&self, address: LinkAddress) -> Option<usize> {
        let index = self.functions.partition_point(|function| function.start <= address).checked_sub(1)?;
        (address < self.functions[index].end()).then_some(index)
    }
}

impl Source {
    /// The line that holds an address.
    pub fn line_at(&self, address: LinkAddress) -> Option<&Line> {
        let line = self.lines[..self.lines.partition_point(|line| line.start <= address)].last()?;
        (address.0.wrapping_sub(line.start.0) < line.size.into()).then_some(line)
    }

    /// The calls that a line was inlined by, innermost first.
    pub fn inlined_calls(&self, line: &Line) -> impl Iterator<Item = &InlinedCall> {
        let call = |index: Option<u32>| self.inlined.get(index? as usize);
        std::iter::successors(call(line.inlined), move |inner| call(inner.caller))
    }

    fn indexes_are_valid(&self) -> bool {
        let has_file = |position: Position| (position.file as usize) < self.files.len();
        let is_sound = |(index, call): (usize, &InlinedCall)| {
            call.position.is_none_or(has_file) && call.caller.is_none_or(|caller| (caller as usize) < index)
        };
        self.lines.iter().all(|line| has_file(line.position)) && self.inlined.iter().enumerate().all(is_sound)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_name_replaces_what_it_overlaps() {
        let names = [(0x10, 0x10, "old"), (0x20, 0x10, "kept"), (0x18, 8, "new"), (0x40, 0, "open")];
        let names = names.into_iter().chain([(0x60, 4, "last")]);
        let symbols =
            Symbols::from_names(names.map(|(start, length, name)| (start, length, name.as_bytes())));
        let name_at = |address| Some(&*symbols.functions[symbols.function_at(LinkAddress(address))?].name);
        assert_eq!(
            [0x10, 0x18, 0x2f, 0x30, 0x5f, 0x64].map(name_at),
            [None, Some("new"), Some("kept"), None, Some("open"), None]
        );
        assert_eq!(Symbols::from_bytes(&symbols.to_bytes()).as_ref(), Some(&symbols));
    }

    #[test]
    fn a_call_inlined_into_itself_is_damage() {
        let inlined = vec![InlinedCall { name: "f".into(), position: None, caller: Some(0) }];
        let symbols = Symbols { source: Source { inlined, ..Source::default() }, ..Symbols::default() };
        assert_eq!(Symbols::from_bytes(&symbols.to_bytes()), None);
    }
}
