//! PLT stubs, named by the relocation of the slot that each jumps through.

use iced_x86::{Code, Decoder, DecoderOptions};
use object::elf::{R_X86_64_GLOB_DAT, R_X86_64_IRELATIVE, R_X86_64_JUMP_SLOT, STT_GNU_IFUNC};
use object::read::elf::{ElfFile64, Rela, SectionHeader};
use object::{Object, ObjectSection, ObjectSymbol, SymbolIndex};
use ptrec_trace::symbols::{Function, LinkAddress};
use rustc_hash::FxHashMap;

use crate::bytes::{ElfBytes, File};

/// The stubs of a 64-bit file. Each reaches to its section's end, until the next one cuts it short.
pub(super) fn find(file: &File) -> Vec<Function> {
    let File::Elf64(elf) = file else { return Vec::new() };
    let slots = slot_names(elf);
    let mut stubs = Vec::new();
    for name in [".plt", ".plt.sec", ".plt.got", ".iplt"] {
        let Some(section) = file.section_by_name(name) else { continue };
        let code = section.data().unwrap_or_default();
        let end = section.address().wrapping_add(code.len() as u64);
        let stub = |start: u64, name: String| Function {
            start: LinkAddress(start),
            size: end.saturating_sub(start),
            name,
            is_stub: true,
        };
        let first = stubs.len();
        // With CET, a stub begins at the `endbr64` before its jump.
        let mut landing_pad = None;
        for instruction in Decoder::with_ip(64, code, section.address(), DecoderOptions::NONE) {
            if instruction.code() == Code::Jmp_rm64
                && instruction.is_ip_rel_memory_operand()
                && let Some(target) = slots.get(&instruction.ip_rel_memory_address())
            {
                stubs.push(stub(landing_pad.unwrap_or(instruction.ip()), target.clone()));
            }
            landing_pad = (instruction.code() == Code::Endbr64).then_some(instruction.ip());
        }
        // What comes before the first stub calls the loader to bind it.
        if stubs.get(first).is_none_or(|first| first.start.0 != section.address()) {
            stubs.push(stub(section.address(), "lazy-binding".to_owned()));
        }
    }
    stubs
}

/// The function that each slot of the global offset table will hold.
fn slot_names<'a>(elf: &ElfFile64<'a, object::Endianness, ElfBytes<'a>>) -> FxHashMap<u64, String> {
    let endian = elf.endian();
    let resolvers: FxHashMap<u64, &[u8]> = (elf.symbols().chain(elf.dynamic_symbols()))
        .filter(|symbol| symbol.elf_symbol().st_type() == STT_GNU_IFUNC)
        .filter_map(|symbol| Some((symbol.address(), symbol.name_bytes().ok()?)))
        .collect();
    let imports = elf.elf_dynamic_symbol_table();
    let relocations = [".rela.plt", ".rela.iplt", ".rela.dyn"]
        .into_iter()
        .filter_map(|name| elf.section_by_name(name)?.elf_section_header().rela(endian, elf.data()).ok()?)
        .flat_map(|(relocations, _)| relocations);
    let named = relocations.filter_map(|relocation| {
        let name = match relocation.r_type(endian, false) {
            R_X86_64_JUMP_SLOT | R_X86_64_GLOB_DAT => {
                let symbol = imports.symbol(SymbolIndex(relocation.r_sym(endian, false) as usize)).ok()?;
                imports.symbol_name(endian, symbol).ok()?
            }
            R_X86_64_IRELATIVE => {
                resolvers.get(&relocation.r_addend(endian).cast_unsigned()).copied().unwrap_or(b"ifunc")
            }
            _ => return None,
        };
        Some((relocation.r_offset(endian), String::from_utf8_lossy(name).into_owned()))
    });
    named.collect()
}
