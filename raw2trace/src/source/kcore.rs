//! A folder with copies of a kernel's `/proc/kcore`, `/proc/kallsyms` and `/proc/modules`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use object::{Object, ObjectSegment};
use ptrec_raw::{Address, Generation};
use ptrec_symbols::KERNEL_IMAGE;

use crate::memory::{CodeImage, KERNEL_HALF, KernelSymbols, Layer, LayerBytes};

/// The kernel's symbols, and its code with each module under its name.
pub fn read(folder: &Path) -> Result<(KernelSymbols, Vec<Layer>)> {
    let named = |name: &str| folder.join(name).display().to_string();
    let (image, mapped) = CodeImage::open(&folder.join("kcore")).with_context(|| named("kcore"))?;
    let symbols =
        KernelSymbols::parse(&fs::read(folder.join("kallsyms")).with_context(|| named("kallsyms"))?);
    let modules = fs::read_to_string(folder.join("modules")).unwrap_or_default();
    let modules = modules.lines().filter_map(|line| {
        let [name, size, _, _, _, address, ..] = line.split_ascii_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let start = ptrec_cli::parse_address(address).ok()?;
        Some((start..start.saturating_add(size.parse().ok()?), format!("[{name}]").into_bytes()))
    });
    let mut modules: Vec<_> = modules.collect();
    // From Linux 6.4 on, a module's size includes data that lies elsewhere, so its range may reach into the next
    // module's. In order of address, that one's layers come later and so lie on top.
    modules.sort_by_key(|(range, _)| range.start);
    modules.insert(0, (KERNEL_HALF.0..u64::MAX, KERNEL_IMAGE.to_vec()));

    let content = (*mapped).as_ref();
    let elf = object::File::parse(content).with_context(|| format!("{} is no ELF file", named("kcore")))?;
    let mut layers = Vec::new();
    for (range, name) in modules {
        for segment in elf.segments() {
            let address = segment.address();
            let (offset, length) = segment.file_range();
            let start = range.start.max(address);
            let end = range.end.min(address.saturating_add(length));
            if start < end {
                let offset = offset.saturating_add(start - address);
                let bytes = LayerBytes::File { image: image.clone(), offset, path: name.clone() };
                layers.push(Layer::new(Address(start), end - start, Generation(0), bytes));
            }
        }
    }
    Ok((symbols, layers))
}
