//! Finds functions in ELF files, by the names that people type.

use object::read::elf::ElfFile64;
use object::{Object, ObjectSegment, ObjectSymbol};
use ptrec_trace::demangle;

pub type Elf<'d> = ElfFile64<'d, object::Endianness>;

pub struct FunctionSymbol<'d> {
    /// As the file has it, and so perhaps mangled.
    name: &'d str,
    /// Its address as the linker gave it, before the file is loaded anywhere.
    pub link_address: u64,
    pub size: u64,
}

fn functions<'d>(elf: &Elf<'d>) -> impl Iterator<Item = FunctionSymbol<'d>> {
    // An indirect function's symbol is its resolver, which is not what a user means.
    let is_code = |kind| kind == object::elf::STT_FUNC || kind == object::elf::STT_NOTYPE;
    let defined =
        elf.symbols().chain(elf.dynamic_symbols()).filter(|symbol| symbol.section_index().is_some());
    defined.filter(move |symbol| is_code(symbol.elf_symbol().st_type())).filter_map(|symbol| {
        Some(FunctionSymbol {
            name: symbol.name().ok()?,
            link_address: symbol.address(),
            size: symbol.size(),
        })
    })
}

/// The names to suggest for one that the file lacks.
pub fn nearest_functions(elf: &Elf, wanted: &str) -> Vec<String> {
    let nearest = ptrec_cli::nearest_names(wanted, functions(elf).map(|function| function.name));
    nearest.into_iter().map(|name| demangle(name).into_owned()).collect()
}

/// All that have this name. Overloads and static functions may share one.
pub fn functions_named<'d>(elf: &Elf<'d>, wanted: &str) -> Vec<FunctionSymbol<'d>> {
    // Demangling every symbol would be slow. A mangled name spells out plain identifiers, so most can be ruled out first.
    let before_arguments = wanted.split(['(', '<']).next().unwrap_or(wanted);
    let identifier = before_arguments.rsplit("::").next().unwrap_or(wanted).trim();
    let is_spelled_out =
        !identifier.starts_with("operator") && identifier.chars().all(|c| c.is_alphanumeric() || c == '_');
    let candidates = functions(elf).filter(|function| !is_spelled_out || function.name.contains(identifier));
    candidates.filter(|function| is_named(function.name, wanted)).collect()
}

/// Whether `wanted` is this symbol: as it is, or demangled, with or without its arguments and leading scopes.
fn is_named(symbol: &str, wanted: &str) -> bool {
    let name = demangle(symbol).replace(' ', "");
    let wanted = wanted.replace(' ', "");
    let bare = if wanted.ends_with(')') {
        &name
    } else {
        name.rsplit_once('(').map_or(name.as_str(), |(bare, _)| bare)
    };
    symbol == wanted
        || bare.strip_suffix(&wanted).is_some_and(|scopes| scopes.is_empty() || scopes.ends_with("::"))
}

/// Where in the file the byte with this link address is.
pub fn file_offset(elf: &Elf, link_address: u64) -> Option<u64> {
    elf.segments().find_map(|segment| {
        let distance = link_address.checked_sub(segment.address())?;
        let (offset, length) = segment.file_range();
        offset.checked_add(distance).filter(|_| distance < length)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_are_named_as_people_write_them() {
        for wanted in
            ["_ZN3app6Server5serveEic", "app::Server::serve(int, char)", "Server::serve(int,char)", "serve"]
        {
            assert!(is_named("_ZN3app6Server5serveEic", wanted), "{wanted}");
        }
        assert!(is_named("_ZN3app4work17h0123456789abcdefE", "app::work"));
        for wanted in ["erve", "Client::serve", "serve(int)"] {
            assert!(!is_named("_ZN3app6Server5serveEic", wanted), "{wanted}");
        }
    }
}
