//! What unwinding and naming need of a mapped ELF file.

use std::ops::Range;
use std::sync::Arc;

use framehop::{ExplicitModuleSectionInfo, Module};
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol, ReadCache, ReadRef, SymbolKind};
use ptrec_raw::{Address, Tid};

use crate::engines::observer::processes::{is_64_bit_vdso, our_vdso};
use crate::linux::Region;

/// Names are cut to this many characters, which keeps a hit within the format's limit on a frame of the log.
const LONGEST_NAME: usize = 300;

/// A section's content, which all processes that map the file share.
pub type SectionBytes = Arc<[u8]>;

/// A file's unwind tables and functions. Addresses are those that it was linked for.
pub struct UnwindInfo {
    sections: ExplicitModuleSectionInfo<SectionBytes>,
    segments: Vec<CodeSegment>,
    /// In order of address.
    functions: Vec<LinkedFunction>,
}

struct CodeSegment {
    file_offsets: Range<u64>,
    address: u64,
}

struct LinkedFunction {
    addresses: Range<u64>,
    name: String,
}

/// A file as one region maps it.
#[derive(Clone, Copy)]
pub struct LoadedUnwindInfo<'a> {
    info: &'a UnwindInfo,
    /// How far its code is from the addresses that it was linked for.
    bias: u64,
}

impl UnwindInfo {
    /// `None` if the region has no 64-bit ELF file that can be read.
    pub fn of(tid: Tid, region: &Region) -> Option<Self> {
        if is_64_bit_vdso(region) {
            return Self::parse(our_vdso()?.as_slice());
        }
        Self::parse(&ReadCache::new(region.open(tid)?))
    }

    fn parse<'a>(bytes: impl ReadRef<'a>) -> Option<Self> {
        let elf = object::File::parse(bytes).ok().filter(Object::is_64)?;
        let addresses = |name| {
            let section = elf.section_by_name(name)?;
            Some(section.address()..section.address().saturating_add(section.size()))
        };
        let content = |name| Some(SectionBytes::from(&*elf.section_by_name(name)?.uncompressed_data().ok()?));
        let sections = ExplicitModuleSectionInfo {
            base_svma: elf.segments().map(|segment| segment.address()).min()?,
            text_svma: addresses(".text"),
            got_svma: addresses(".got"),
            eh_frame_svma: addresses(".eh_frame"),
            eh_frame: content(".eh_frame"),
            eh_frame_hdr_svma: addresses(".eh_frame_hdr"),
            eh_frame_hdr: content(".eh_frame_hdr"),
            debug_frame: content(".debug_frame"),
            ..ExplicitModuleSectionInfo::default()
        };

        let mut segments = Vec::new();
        for segment in elf.segments().filter(|segment| segment.permissions().executable()) {
            let (offset, size) = segment.file_range();
            segments.push(CodeSegment {
                file_offsets: offset..offset.saturating_add(size),
                address: segment.address(),
            });
        }

        let symbols = elf.symbols().chain(elf.dynamic_symbols());
        let mut functions: Vec<_> = symbols
            .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.size() > 0)
            .filter_map(|symbol| {
                let addresses = symbol.address()..symbol.address().checked_add(symbol.size())?;
                Some(LinkedFunction { addresses, name: symbol.name().ok()?.to_owned() })
            })
            .collect();
        // Of a function's names the plainest is kept, such as `write` and not `__libc_write`.
        functions.sort_by_key(|function| {
            (function.addresses.start, function.name.starts_with('_'), function.name.len())
        });
        functions.dedup_by_key(|function| function.addresses.start);
        Some(Self { sections, segments, functions })
    }

    /// `None` if the region holds none of the file's code.
    pub fn mapped_by(&self, region: &Region) -> Option<LoadedUnwindInfo<'_>> {
        let end = region.offset.saturating_add(region.length());
        let overlaps = |offsets: &Range<u64>| offsets.start < end && region.offset < offsets.end;
        let segment = self.segments.iter().find(|segment| overlaps(&segment.file_offsets))?;
        let file_start = region.range.start.0.wrapping_sub(region.offset);
        let segment_start = file_start.wrapping_add(segment.file_offsets.start);
        Some(LoadedUnwindInfo { info: self, bias: segment_start.wrapping_sub(segment.address) })
    }
}

impl LoadedUnwindInfo<'_> {
    /// What the unwinder needs to know about the region.
    pub fn module(self, region: &Region) -> Module<SectionBytes> {
        let sections = self.info.sections.clone();
        let base = self.bias.wrapping_add(sections.base_svma);
        Module::new(String::new(), region.range.start.0..region.range.end.0, base, sections)
    }

    /// The name of the function at an address of the process.
    pub fn function(self, address: Address) -> Option<String> {
        let linked = address.0.wrapping_sub(self.bias);
        let functions = &self.info.functions;
        let before = &functions[..functions.partition_point(|function| function.addresses.start <= linked)];
        let function = before.last().filter(|function| function.addresses.contains(&linked))?;
        Some(ptrec_trace::demangle(&function.name).chars().take(LONGEST_NAME).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_c_function_whose_name_is_also_a_mangled_type_keeps_it() {
        let info = UnwindInfo {
            sections: ExplicitModuleSectionInfo::default(),
            segments: Vec::new(),
            functions: vec![LinkedFunction { addresses: 0x100..0x110, name: "f".to_owned() }],
        };
        let file = LoadedUnwindInfo { info: &info, bias: 0x5000 };
        assert_eq!(file.function(Address(0x510f)).as_deref(), Some("f"));
        assert_eq!(file.function(Address(0x5110)), None);
    }
}
