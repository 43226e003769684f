//! Global and static variables, from symbol tables.

use object::elf::{SHF_ALLOC, SHF_EXECINSTR};
use object::{Object, ObjectSection, ObjectSymbol, SectionFlags, SymbolKind};
use ptrec_trace::DataSymbol;
use ptrec_trace::symbols::LinkAddress;

use crate::bytes::{ElfBytes, File};

/// The variables of an ELF file or of its debug file, in order of address.
pub fn variables(elf: ElfBytes) -> Vec<DataSymbol> {
    let Ok(file) = File::parse(elf) else { return Vec::new() };
    let mut found = Vec::new();
    let mut source_file = "";
    for symbol in file.symbols().chain(file.dynamic_symbols()) {
        // Each source file's name comes before its local symbols.
        if symbol.kind() == SymbolKind::File {
            source_file = symbol.name().unwrap_or_default();
        }
        let Some(Ok(section)) = symbol.section_index().map(|index| file.section_by_index(index)) else {
            continue;
        };
        let SectionFlags::Elf { sh_flags, .. } = section.flags() else { continue };
        let is_variable = match symbol.kind() {
            SymbolKind::Data | SymbolKind::Tls => true,
            SymbolKind::Unknown | SymbolKind::Label => !sh_flags.contains(SHF_EXECINSTR),
            _ => false,
        };
        let name = String::from_utf8_lossy(symbol.name_bytes().unwrap_or_default());
        // A version, as in `stdout@GLIBC_2.2.5`, is no part of the name.
        let name = name.split('@').next().unwrap_or_default();
        if !is_variable || !sh_flags.contains(SHF_ALLOC) || name.is_empty() {
            continue;
        }
        let is_thread_local = symbol.kind() == SymbolKind::Tls;
        let is_label = symbol.size() == 0 && !is_thread_local;
        let end_of_section = section.address().saturating_add(section.size());
        found.push(DataSymbol {
            start: LinkAddress(symbol.address()),
            size: if is_label { end_of_section.saturating_sub(symbol.address()) } else { symbol.size() },
            name: name.to_owned(),
            source_file: if symbol.is_local() { source_file.to_owned() } else { String::new() },
            is_label,
            is_thread_local,
        });
    }
    found.sort_unstable();
    found.dedup();
    end_labels_at_next_symbol(&mut found);
    found
}

fn end_labels_at_next_symbol(symbols: &mut Vec<DataSymbol>) {
    let starts: Vec<LinkAddress> =
        symbols.iter().filter(|it| !it.is_thread_local).map(|it| it.start).collect();
    for label in symbols.iter_mut().filter(|it| it.is_label) {
        if let Some(next) = starts.get(starts.partition_point(|start| *start <= label.start)) {
            label.size = label.size.min(next.0 - label.start.0);
        }
    }
    // These only mark a section's end, as `_edata` does.
    symbols.retain(|symbol| symbol.size > 0);
}
