//! Turns the names in symbol tables back into those of the source.

use std::borrow::Cow;

/// Gives a Rust or C++ symbol's name as its source spells it. A Rust name loses its hash.
///
/// Any other name, and one that is malformed, comes back unchanged. All of ptrec's commands name functions this way.
///
/// ```
/// use ptrec_trace::demangle;
///
/// assert_eq!(demangle("_ZN3app6Server5serveEic"), "app::Server::serve(int, char)");
/// assert_eq!(demangle("main"), "main");
/// ```
pub fn demangle(name: &str) -> Cow<'_, str> {
    // The C++ demangler also reads bare types, so it would turn a C function named `f` into `float`.
    if !name.starts_with("_Z") && !name.starts_with("_R") {
        return name.into();
    }
    // Rust's older scheme is valid C++ too, so Rust goes first.
    if let Ok(rust) = rustc_demangle::try_demangle(name) {
        return format!("{rust:#}").into();
    }
    demangle_cpp(name).map_or(name.into(), Cow::Owned)
}

fn demangle_cpp(name: &str) -> Option<String> {
    let symbol = cpp_demangle::Symbol::new(name).ok()?;
    symbol.demangle_with_options(&cpp_demangle::DemangleOptions::default()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rust_names_of_both_schemes_lose_their_hashes() {
        assert_eq!(demangle("_ZN3app4work17h0123456789abcdefE"), "app::work");
        assert_eq!(demangle("_RNvCs1234_3app4work"), "app::work");
    }

    #[test]
    fn other_names_stay_as_they_are() {
        for name in ["", "f", "ZN3app4workE", "_start", "_Z", "_ZN3app", "_Run", "_GLOBAL__I_main"] {
            assert_eq!(demangle(name), name);
        }
    }
}
