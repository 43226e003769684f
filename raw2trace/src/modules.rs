//! The trace's modules, with the symbols of the code that ran.

use std::io::{self, Write};
use std::sync::Arc;

use ptrec_raw::Address;
use ptrec_trace::symbols::Symbols;
use ptrec_trace::write::{CodeTables, EncodedSymbols, Writer};
use ptrec_trace::{Module, ModuleKind};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::memory::{Origin, OriginId};
use crate::source::Source;
use crate::symbols;

/// Writes one set of symbols for each file, and one for each module without a file.
pub fn write<W: Write>(
    writer: &mut Writer<W>,
    source: &Source,
    modules: &[OriginId],
    code: &CodeTables,
) -> io::Result<Vec<Module>> {
    let origins: Vec<&Origin> =
        modules.iter().map(|origin| &source.memory.origins[origin.0 as usize]).collect();
    let (mut sets, mut set_of_image) = (Vec::<(&Origin, Vec<u64>)>::new(), FxHashMap::default());
    let mut set_of_module = Vec::new();
    for &origin in &origins {
        let set = origin
            .image
            .as_ref()
            .map_or(sets.len(), |image| *set_of_image.entry(Arc::as_ptr(image)).or_insert(sets.len()));
        if set == sets.len() {
            sets.push((origin, Vec::new()));
        }
        set_of_module.push(set);
    }
    for (module, address, length) in code.extents() {
        let offset = address.0.wrapping_sub(origins[module.index()].bias);
        sets[set_of_module[module.index()]].1.extend([offset, offset.wrapping_add(length - 1)]);
    }
    let encode = |(origin, mut ran): (&Origin, Vec<u64>)| {
        ran.sort_unstable();
        ran.dedup();
        EncodedSymbols::new(&symbols_of(source, origin, &ran))
    };
    let encoded: Vec<EncodedSymbols> = sets.into_par_iter().map(encode).collect::<io::Result<_>>()?;
    let ids = encoded.iter().map(|symbols| writer.add_symbols(symbols)).collect::<io::Result<Vec<_>>>()?;
    let module = |(origin, set): (&Origin, usize)| {
        let mut module = Module::default();
        (module.path, module.kind, module.machine) = (origin.path.clone(), origin.kind, origin.machine);
        (module.bias, module.symbols) = (origin.bias, Some(ids[set]));
        module
    };
    Ok(origins.into_iter().zip(set_of_module).map(module).collect())
}

fn symbols_of(source: &Source, origin: &Origin, ran: &[u64]) -> Symbols {
    if let Some(image) = &origin.image {
        return symbols::from_elf(image.content().unwrap_or_default(), ran);
    }
    let kernel = ran
        .iter()
        .filter(|_| origin.kind == ModuleKind::Kernel)
        .filter_map(|at| source.symbols(origin.machine).around(Address(*at)));
    let kernel = kernel.map(|(start, length, name)| (start.0, length, name.as_bytes()));
    let given = source.names.get(&origin.space).into_iter().flatten();
    Symbols::from_names(
        kernel
            .chain(given.map(|(range, name)| (range.start.0, range.end.0 - range.start.0, name.as_slice()))),
    )
}
