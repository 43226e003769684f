//! Functions, from symbol tables and the unwind table.
//!
//! The sources overlap and disagree: several symbols name one address, a symbol may lie inside another, hand-written
//! assembly has labels without a size, and a stripped file has only `.eh_frame`. A trace needs each address in at
//! most one function. So all become candidates, the best at each address wins, and the other names become aliases.

use addr2line::gimli::{BaseAddresses, CieOrFde, EhFrame, LittleEndian, UnwindSection};
use object::elf::SHF_EXECINSTR;
use object::{File, Object, ObjectSection, ObjectSymbol, SectionFlags, SymbolKind};
use ptrec_trace::symbols::{Function, LinkAddress, Symbols};

/// The nameless functions that the unwind table describes.
pub(super) fn from_unwind_table(file: &File) -> Vec<Function> {
    let Some(section) = file.section_by_name(".eh_frame") else { return Vec::new() };
    let mut table = EhFrame::new(section.data().unwrap_or_default(), LittleEndian);
    table.set_address_size(if file.is_64() { 8 } else { 4 });
    let bases = BaseAddresses::default().set_eh_frame(section.address());
    let mut entries = table.entries(&bases);
    let mut functions = Vec::new();
    while let Ok(Some(entry)) = entries.next() {
        if let CieOrFde::Fde(entry) = entry
            && let Ok(entry) = entry.parse(EhFrame::cie_from_offset)
        {
            let start = LinkAddress(entry.initial_address());
            functions.push(Function { start, size: entry.len(), name: String::new(), is_stub: false });
        }
    }
    functions
}

/// Merges a file's symbol tables into the functions known so far, and leaves those sorted and disjoint.
pub(super) fn add_names(symbols: &mut Symbols, file: &File) {
    let CodeSymbols { sized, labels } = read_tables(file);
    let mut candidates = std::mem::take(&mut symbols.functions);
    candidates.extend(sized);
    let bounded = choose(candidates, &mut symbols.aliases);

    // A label has no size. It names the function that begins there, or code that no function holds.
    symbols.functions = bounded;
    let usable = |mut label: Function| match symbols.function_at(label.start) {
        None => Some(label),
        Some(index) => {
            let holder = &symbols.functions[index];
            label.size = holder.size;
            (holder.start == label.start && holder.name.is_empty()).then_some(label)
        }
    };
    let mut candidates: Vec<Function> = labels.into_iter().filter_map(usable).collect();
    candidates.append(&mut symbols.functions);
    symbols.functions = choose(candidates, &mut symbols.aliases);
    symbols.aliases.sort_unstable();
    symbols.aliases.dedup();
}

/// A file's symbols that lie in executable sections.
struct CodeSymbols {
    sized: Vec<Function>,
    /// Those without a size. Each is taken to reach to its section's end.
    labels: Vec<Function>,
}

fn read_tables(file: &File) -> CodeSymbols {
    let mut sized = Vec::new();
    let mut labels = Vec::new();
    for symbol in file.symbols().chain(file.dynamic_symbols()) {
        let Some(Ok(section)) = symbol.section_index().map(|index| file.section_by_index(index)) else {
            continue;
        };
        let is_code =
            matches!(section.flags(), SectionFlags::Elf { sh_flags, .. } if sh_flags.contains(SHF_EXECINSTR));
        let name = String::from_utf8_lossy(symbol.name_bytes().unwrap_or_default());
        // A version, as in `memcpy@@GLIBC_2.14`, is no part of the name.
        let name = name.split('@').next().unwrap_or_default().to_owned();
        let rest_of_section =
            section.address().saturating_add(section.size()).saturating_sub(symbol.address());
        let may_be_code = matches!(symbol.kind(), SymbolKind::Text | SymbolKind::Unknown | SymbolKind::Label);
        if is_code && may_be_code && !name.is_empty() {
            let (list, size) = match symbol.size() {
                0 => (&mut labels, rest_of_section),
                size => (&mut sized, size),
            };
            list.push(Function { start: LinkAddress(symbol.address()), size, name, is_stub: false });
        }
    }
    CodeSymbols { sized, labels }
}

/// Keeps the best candidate at each address, and cuts each short at the next.
fn choose(mut candidates: Vec<Function>, aliases: &mut Vec<(LinkAddress, String)>) -> Vec<Function> {
    // Of `malloc`, `__libc_malloc` and `__GI___libc_malloc`, people know the plainest.
    fn rank(function: &Function) -> impl Ord {
        let Function { name, size, is_stub, .. } = function;
        let underscores = name.bytes().take_while(|&byte| byte == b'_').count();
        (!is_stub, name.is_empty(), underscores, name.len(), name, size)
    }
    candidates.retain(|function| function.size > 0);
    candidates.sort_unstable_by(|a, b| a.start.cmp(&b.start).then_with(|| rank(a).cmp(&rank(b))));
    let mut chosen: Vec<Function> = Vec::with_capacity(candidates.len());
    for candidate in candidates {
        match chosen.last_mut() {
            Some(last) if last.start == candidate.start => {
                if !candidate.name.is_empty() && candidate.name != last.name {
                    aliases.push((candidate.start, candidate.name));
                }
            }
            Some(last) if candidate.start < last.end() => {
                // An entry of the unwind table does not split a function that has a name.
                if !candidate.name.is_empty() || last.name.is_empty() {
                    last.size = candidate.start.0 - last.start.0;
                    chosen.push(candidate);
                }
            }
            _ => chosen.push(candidate),
        }
    }
    chosen
}
