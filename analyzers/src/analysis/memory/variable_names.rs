//! Matches the names that users type against those of variables.

use std::borrow::Cow;

use ptrec_trace::{DataSymbol, demangle};

/// Splits `FILE:NAME` at a colon that is no part of `::` or of an ABI tag. The name loses its spaces.
pub fn split_file(typed: &str) -> (Option<&str>, String) {
    let split = typed.split_once(':').filter(|(file, name)| !name.starts_with(':') && !file.contains('['));
    let (file, name) = split.map_or((None, typed), |(file, name)| (Some(file), name));
    (file, name.replace(' ', "").trim_start_matches("::").to_owned())
}

pub fn fits_symbol(typed: &str, symbol: &DataSymbol) -> Option<bool> {
    // Rust's `thread_local!` hides the real variable in a closure of the one that the source names.
    let declared = || fits(typed, demangle(&symbol.name).split_once("::{")?.0);
    fits(typed, &symbol.name).or_else(|| symbol.is_thread_local.then(declared)?)
}

/// Whether a typed name is all of a symbol's name, or only its last parts. `None` if it is neither.
fn fits(typed: &str, symbol: &str) -> Option<bool> {
    let spellings = [symbol.into(), demangle(symbol), source_name(symbol)].map(|it| it.replace(' ', ""));
    if spellings.iter().any(|name| name == typed) {
        return Some(true);
    }
    // Clang calls a C function's static `function.name`.
    let namespace = spellings[2].strip_suffix(typed)?;
    (namespace.ends_with("::") || namespace.ends_with('.')).then_some(false)
}

/// The name without what compilers add: the suffix of `count.0` and `count.llvm.123`, and `[abi:cxx11]`.
pub fn source_name(symbol: &str) -> Cow<'_, str> {
    let mut plain = symbol;
    while let Some((rest, last)) = plain.rsplit_once('.')
        && (last.bytes().all(|byte| byte.is_ascii_digit()) || matches!(last, "llvm" | "lto_priv"))
    {
        plain = rest;
    }
    let mut name = demangle(plain);
    while let Some((before, after)) = name.split_once("[abi:")
        && let Some((_, after)) = after.split_once(']')
    {
        name = format!("{before}{after}").into();
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_needs_neither_its_namespaces_nor_what_the_compiler_added() {
        for (typed, symbol, expected) in [
            ("count", "count.0", Some(true)),
            ("count.0", "count.0", Some(true)),
            ("count", "next_id.count", Some(false)),
            ("count", "account", None),
            ("app::title", "_ZN3app5titleB5cxx11E", Some(true)),
            ("title", "_ZN3app5titleB5cxx11E", Some(false)),
            ("HITS", "_ZN3app4HITS17h0123456789abcdefE.0", Some(false)),
            ("app::HITS", "_RNvCs1234_3app4HITS.llvm.42", Some(true)),
            ("f(int,int)::seen", "_ZZ1fiiE4seen", Some(true)),
        ] {
            assert_eq!(fits(typed, symbol), expected, "{typed} for {symbol}");
        }
    }

    #[test]
    fn only_a_single_colon_ends_a_file() {
        assert_eq!(split_file("a.cc: ns::x"), (Some("a.cc"), "ns::x".into()));
        assert_eq!(split_file("::ns::x"), (None, "ns::x".into()));
        assert_eq!(split_file("x[abi:cxx11]"), (None, "x[abi:cxx11]".into()));
    }
}
