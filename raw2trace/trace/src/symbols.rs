//! A module's functions and source lines.
//!
//! The tables use link-time addresses, the ones that `objdump` and `addr2line` show.
//! Names are stored as the compiler wrote them, so they may be mangled; see [`demangle()`].

use std::collections::{BTreeMap, HashMap};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::demangle;

/// Another name for [`ElfSegment`].
pub use self::ElfSegment as Segment;

/// An address as the linker assigned it, before the module was loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LinkAddress(pub u64);

/// The tables that name one file's code. [`Trace::symbols`](crate::Trace::symbols) gives them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Symbols {
    /// The GNU build-id. It is empty if the file has none.
    pub build_id: Vec<u8>,
    /// The name and CRC-32 of the separate debug file.
    pub debug_link: Option<(Vec<u8>, u32)>,
    /// The file's entry point.
    pub entry: LinkAddress,
    /// The file's loadable segments. Without any, an offset is its own link address.
    pub segments: Vec<ElfSegment>,
    /// The functions, whether or not they ran. They are sorted by address and do not overlap.
    pub functions: Vec<Function>,
    /// Further names of the functions that begin at these addresses.
    pub aliases: Vec<(LinkAddress, String)>,
    /// The source lines. There are none unless the file has debug information.
    pub source: Source,
}

/// A part of a file that is loaded in one piece: one of ELF's `PT_LOAD` segments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename = "Segment")]
pub struct ElfSegment {
    /// Its offset in the file.
    pub offset: u64,
    /// Its size in the file.
    pub size: u64,
    /// Its first address.
    pub address: LinkAddress,
}

/// A range of addresses with one name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Function {
    /// Its first address.
    pub start: LinkAddress,
    /// Its length in bytes.
    pub size: u64,
    /// Its name, which may be mangled. It is empty if only the unwind table knows of the function.
    pub name: String,
    /// Whether it is a PLT stub. A stub has the name of the function that it leads to.
    pub is_stub: bool,
}

/// What a module's debug information says.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// The paths that [`Position::file`] indexes.
    pub files: Vec<String>,
    /// The lines, whether or not they ran. They are sorted by address and do not overlap.
    pub lines: Vec<Line>,
    /// The inlined calls in functions that ran. A caller comes before its callees.
    pub inlined: Vec<InlinedCall>,
    /// Every conditional branch that has a line, sorted. Empty if the debug file came without the code.
    pub branches: Vec<LinkAddress>,
}

/// A line of a source file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Position {
    /// An index into [`Source::files`].
    pub file: u32,
    /// The line's number, counted from 1.
    pub line: u32,
}

/// A range of addresses whose code comes from one source line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Line {
    /// Its first address.
    pub start: LinkAddress,
    /// Its length in bytes.
    pub size: u32,
    /// The file and the line.
    pub position: Position,
    /// The innermost call that it was inlined by, as an index into [`Source::inlined`].
    pub inlined: Option<u32>,
}

/// A call that the compiler replaced with the callee's code.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct InlinedCall {
    /// The callee's name, which may be mangled.
    pub name: String,
    /// The line on which the call stands.
    pub position: Option<Position>,
    /// The inlined call that holds this one, as an index into [`Source::inlined`].
    pub caller: Option<u32>,
}

impl Function {
    /// Returns the address after the function's last byte.
    pub fn end(&self) -> LinkAddress {
        LinkAddress(self.start.0.saturating_add(self.size))
    }

    /// What ptrec's commands call the function. `file_name` is the last part of its module's path.
    #[doc(hidden)]
    pub fn display_name(&self, file_name: &str) -> String {
        if self.name.is_empty() {
            format!("{file_name}@{:#x}", self.start.0)
        } else if self.is_stub {
            format!("{}@plt", demangle(&self.name))
        } else {
            demangle(&self.name).into_owned()
        }
    }
}

impl Symbols {
    /// Symbols from a list of offset, length and name, such as kallsyms or a perf map.
    ///
    /// A later name replaces those that it overlaps. A length of 0 reaches to the next name.
    #[doc(hidden)]
    pub fn from_names<'a>(names: impl IntoIterator<Item = (u64, u64, &'a [u8])>) -> Self {
        // Each name's length and bytes, by its start. They never overlap.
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

    /// For the index of each function such as `name.cold`, that of the function `name`, if there is one.
    /// A compiler moves a function's unlikely paths into such a part.
    #[doc(hidden)]
    pub fn owners_of_cold_parts(&self) -> HashMap<usize, usize> {
        let names = || self.functions.iter().map(|function| function.name.as_str()).enumerate();
        let cold_parts = || names().filter_map(|(index, name)| Some((index, name.split_once(".cold")?.0)));
        let mut owners: FxHashMap<&str, Option<usize>> = cold_parts().map(|(_, name)| (name, None)).collect();
        for (index, name) in names() {
            if let Some(owner) = owners.get_mut(name) {
                *owner = Some(index);
            }
        }
        cold_parts().filter_map(|(index, name)| Some((index, owners[name]?))).collect()
    }

    /// Returns the link address of an offset in the file, such as [`Module::offset_of`](crate::Module::offset_of) gives.
    pub fn link_address(&self, offset: u64) -> LinkAddress {
        let linked = self.segments.iter().find_map(|segment| {
            let within = offset.checked_sub(segment.offset).filter(|&within| within < segment.size)?;
            Some(segment.address.0.wrapping_add(within))
        });
        LinkAddress(linked.unwrap_or(offset))
    }

    /// Returns the index in [`Self::functions`] of the function that holds an address.
    pub fn function_at(&self, address: LinkAddress) -> Option<usize> {
        let index = self.functions.partition_point(|function| function.start <= address).checked_sub(1)?;
        (address < self.functions[index].end()).then_some(index)
    }
}

impl Source {
    /// Returns the line that holds an address.
    pub fn line_at(&self, address: LinkAddress) -> Option<&Line> {
        let line = self.lines[..self.lines.partition_point(|line| line.start <= address)].last()?;
        (address.0.wrapping_sub(line.start.0) < line.size.into()).then_some(line)
    }

    /// Returns the calls that a line was inlined by, innermost first.
    pub fn inlined_calls(&self, line: &Line) -> impl Iterator<Item = &InlinedCall> {
        let call = |index: Option<u32>| self.inlined.get(index? as usize);
        std::iter::successors(call(line.inlined), move |inner| call(inner.caller))
    }

    /// Whether every file exists and every caller precedes its callee, so that following callers comes to an end.
    pub(crate) fn indexes_are_valid(&self) -> bool {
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
