//! Finds functions in ELF files, by the names that people type.

use std::borrow::Cow;

use object::read::elf::ElfFile64;
use object::{Object, ObjectSegment, ObjectSymbol, ReadRef};

pub type Elf<'d, R> = ElfFile64<'d, object::Endianness, R>;

/// Each function's name, address and size.
fn functions<'d, R: ReadRef<'d>>(elf: &Elf<'d, R>) -> impl Iterator<Item = (&'d str, u64, u64)> {
    // An indirect function's symbol is its resolver, which is not what a user means.
    let is_code = |kind| kind == object::elf::STT_FUNC || kind == object::elf::STT_NOTYPE;
    let defined =
        elf.symbols().chain(elf.dynamic_symbols()).filter(|symbol| symbol.section_index().is_some());
    defined
        .filter(move |symbol| is_code(symbol.elf_symbol().st_type()))
        .filter_map(|s| Some((s.name().ok()?, s.address(), s.size())))
}

pub fn nearest_functions<'d, R: ReadRef<'d>>(elf: &Elf<'d, R>, wanted: &str) -> impl Iterator<Item = String> {
    let nearest = ptrec_cli::nearest_names(wanted, functions(elf).map(|(name, ..)| name));
    nearest.into_iter().map(|name| demangled(name).into_owned())
}

/// The address and size of each.
pub fn functions_named<'d, R: ReadRef<'d>>(elf: &Elf<'d, R>, wanted: &str) -> Vec<(u64, u64)> {
    // Mangled names spell out identifiers, which spares demangling them all.
    let before_arguments = wanted.split(['(', '<']).next().unwrap_or(wanted);
    let last = before_arguments.rsplit("::").next().unwrap_or(wanted).trim();
    let is_plain = !last.starts_with("operator") && last.chars().all(|c| c.is_alphanumeric() || c == '_');
    let candidates = functions(elf).filter(|(name, ..)| !is_plain || name.contains(last));
    candidates.filter(|(name, ..)| is_named(name, wanted)).map(|(_, address, size)| (address, size)).collect()
}

/// Whether `wanted` is this symbol: as it is, or demangled, with or without its arguments and leading scopes.
fn is_named(symbol: &str, wanted: &str) -> bool {
    let (name, wanted) = (demangled(symbol).replace(' ', ""), wanted.replace(' ', ""));
    let bare = if wanted.ends_with(')') {
        &name
    } else {
        name.rsplit_once('(').map_or(name.as_str(), |(bare, _)| bare)
    };
    symbol == wanted
        || bare.strip_suffix(&wanted).is_some_and(|scopes| scopes.is_empty() || scopes.ends_with("::"))
}

fn demangled(symbol: &str) -> Cow<'_, str> {
    if symbol.starts_with('_') { addr2line::demangle_auto(symbol.into(), None) } else { symbol.into() }
}

pub fn file_offset<'d, R: ReadRef<'d>>(elf: &Elf<'d, R>, address: u64) -> Option<u64> {
    elf.segments().find_map(|segment| {
        let (distance, (offset, length)) = (address.checked_sub(segment.address())?, segment.file_range());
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
