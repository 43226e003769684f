//! The trace's modules, with the symbols of the code that ran.

use std::io::{self, Write};
use std::sync::Arc;

use ptrec_raw::{Address, Generation};
use ptrec_trace::symbols::Symbols;
use ptrec_trace::write::{CodeTables, EncodedSymbols, Writer};
use ptrec_trace::{Module, ModuleKind};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::memory::{KERNEL_GENERATED, Origin, OriginId};
use crate::source::Source;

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
        return ptrec_symbols::from_elf(image.content().unwrap_or_default(), ran);
    }
    if origin.kind == ModuleKind::Kernel {
        return kernel_symbols(source, origin, ran);
    }
    let given = source.names.get(&origin.space).into_iter().flatten();
    Symbols::from_names(
        given.map(|(range, name)| (range.start.0, range.end.0 - range.start.0, name.as_slice())),
    )
}

/// The names of the functions that ran in the kernel's image, in one of its modules, or in code that it generated.
fn kernel_symbols(source: &Source, origin: &Origin, ran: &[u64]) -> Symbols {
    let kallsyms = source.symbols(origin.machine);
    // Symbols have no sizes, so a module's last one seems to reach over whatever code was put after it.
    let begins_here = |start: Address| {
        let holder = source.memory.origin_at(origin.space, Generation(0), start);
        origin.path != KERNEL_GENERATED
            || holder.is_some_and(|id| source.memory.origins[id.0 as usize].path == origin.path)
    };
    let listed =
        ran.iter().filter_map(|at| kallsyms.around(Address(*at))).filter(|(start, ..)| begins_here(*start));
    let listed = listed.map(|(start, length, name)| (start.0, length, name.as_bytes()));

    // Names that were given later are those of BPF programs, and after a tab those of one module.
    let given = source.names.get(&origin.space).into_iter().flatten().filter_map(|(range, text)| {
        let mut parts = text.split(|byte| *byte == b'\t');
        let name = parts.next()?;
        let has_run =
            ran.get(ran.partition_point(|at| *at < range.start.0)).is_some_and(|at| *at < range.end.0);
        let is_own = has_run && parts.next().is_none_or(|module| module == origin.path);
        is_own.then(|| (range.start.0, range.end.0 - range.start.0, name))
    });
    let mut symbols = Symbols::from_names(listed.chain(given));
    if origin.path == ptrec_symbols::KERNEL_IMAGE {
        symbols.build_id.clone_from(&kallsyms.build_id);
    }
    symbols
}
