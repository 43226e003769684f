//! The kernel's lines, from its `vmlinux`.
//!
//! A trace names the kernel's functions at the addresses where they ran, and KASLR moves all of those by one amount
//! from where `vmlinux` has them. The names that both know give that amount.

use object::{Object, ObjectSymbol};
use ptrec_trace::symbols::Symbols;
use rustc_hash::FxHashMap;

use crate::bytes::File;

/// The path of the module that holds the kernel's own code, without its loadable modules.
pub const KERNEL_IMAGE: &[u8] = b"[kernel]";

/// How far the kernel ran from its link addresses. `None` if the file names none of the functions.
pub(super) fn slide(symbols: &Symbols, vmlinux: &File) -> Option<u64> {
    let ran_at: FxHashMap<&[u8], u64> =
        symbols.functions.iter().map(|function| (function.name.as_bytes(), function.start.0)).collect();
    // Static functions may share a name, so the amount is the one on which most names agree.
    let mut votes = FxHashMap::<u64, usize>::default();
    for symbol in vmlinux.symbols() {
        if let Some(address) = symbol.name_bytes().ok().and_then(|name| ran_at.get(name)) {
            *votes.entry(address.wrapping_sub(symbol.address())).or_default() += 1;
        }
    }
    votes.into_iter().max_by_key(|&(slide, count)| (count, slide)).map(|(slide, _)| slide)
}
