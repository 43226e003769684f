//! A guest's code from QEMU's `dump-guest-memory`.
//!
//! The dump holds physical memory. Its executable pages are found by walking the four-level page tables that the
//! packets name, as they were when the dump was taken.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use object::Endianness;
use object::elf::{ET_CORE, FileHeader64, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};
use ptrec_raw::{Address, Generation, SpaceId};
use ptrec_symbols::KERNEL_IMAGE;
use ptrec_x86::PAGE_SIZE;

use crate::memory::{CodeImage, DUMPED_PATH, Layer, LayerBytes, Memory, SpaceDraft};

const PAGE_BITS: u32 = PAGE_SIZE.ilog2();
/// A page table has this many entries, and so each level translates 9 bits of an address.
const ENTRIES: usize = 512;
/// The level of the table that CR3 points to. The entries of level 0 map 4 KiB pages.
const TOP_LEVEL: u32 = 3;
/// The bits above those that the tables translate, which are all set in the kernel's half.
const SIGN_EXTENSION: u64 = u64::MAX << 48;
// The bits of an entry.
const PRESENT: u64 = 1;
const IS_LARGE: u64 = 1 << 7;
const NO_EXECUTE: u64 = 1 << 63;
const FRAME: u64 = 0x000f_ffff_ffff_f000;
/// A stale page table can lead anywhere, also back to itself. A real one needs far fewer tables.
const MOST_TABLES: usize = 1 << 16;
const MOST_EXTENTS: usize = 1 << 16;

/// Space `n` is the user's half of `page_tables[n]`. The kernel's space is whichever of their upper halves has the
/// most code, because under page-table isolation some tables map little of the kernel.
pub fn read(path: &Path, page_tables: &[u64]) -> Result<Memory> {
    let (image, mapped) = CodeImage::open(path)?;
    let file = (*mapped).as_ref();
    let header =
        FileHeader64::<Endianness>::parse(file).ok().filter(|it| it.e_type(Endianness::Little) == ET_CORE);
    let header = header
        .context("it is no ELF memory dump; write one with QEMU's dump-guest-memory, without -z, -l or -s")?;
    let little = Endianness::Little;
    let loaded = header.program_headers(little, file)?.iter().filter(|part| part.p_type(little) == PT_LOAD);
    let mut parts: Vec<_> = loaded
        .map(|it| Extent {
            address: it.p_paddr(little),
            length: it.p_filesz(little),
            offset: it.p_offset(little),
        })
        .collect();
    ensure!(!parts.is_empty(), "the dump holds no memory");
    parts.sort_unstable();

    let dump = Dump { image: &image, file, parts };
    let mut memory = Memory::default();
    let mut kernel = Vec::new();
    for (&table, id) in page_tables.iter().zip(0..) {
        let layers = dump.code(table, 0..ENTRIES / 2, DUMPED_PATH);
        memory.add(SpaceId(id), SpaceDraft { layers, changes: Vec::new() });
        let other = dump.code(table, ENTRIES / 2..ENTRIES, KERNEL_IMAGE);
        kernel = std::cmp::max_by_key(other, kernel, |layers| {
            layers.iter().map(|it| it.range.end.0 - it.range.start.0).sum::<u64>()
        });
    }
    memory.add(SpaceId::KERNEL, SpaceDraft { layers: kernel, changes: Vec::new() });
    Ok(memory)
}

struct Dump<'a> {
    image: &'a Arc<CodeImage>,
    file: &'a [u8],
    /// The physical memory that it holds, in order of address.
    parts: Vec<Extent>,
}

/// Memory at consecutive addresses, and where it is in the file.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Extent {
    address: u64,
    length: u64,
    offset: u64,
}

/// How far a walk through the tables has come.
struct TableWalk {
    /// The executable memory so far, by virtual address.
    found: Vec<Extent>,
    /// 0 once the walk has been given up.
    tables_left: usize,
}

impl TableWalk {
    fn add(&mut self, page: Extent) {
        match self.found.last_mut() {
            Some(last)
                if last.address.wrapping_add(last.length) == page.address
                    && last.offset.wrapping_add(last.length) == page.offset =>
            {
                last.length += page.length
            }
            _ => self.found.push(page),
        }
    }
}

impl Dump<'_> {
    fn offset_of(&self, physical: u64, length: u64) -> Option<u64> {
        let part = self.parts[..self.parts.partition_point(|part| part.address <= physical)].last()?;
        let start = physical - part.address;
        if start + length <= part.length { part.offset.checked_add(start) } else { None }
    }

    /// The code that these entries of a top-level table map. A table that exceeds the limits has none.
    fn code(&self, cr3: u64, entries: Range<usize>, path: &[u8]) -> Vec<Layer> {
        let mut walk = TableWalk { found: Vec::new(), tables_left: MOST_TABLES };
        let start = if entries.start == 0 { 0 } else { SIGN_EXTENSION };
        self.walk(cr3 & FRAME, TOP_LEVEL, start, entries, &mut walk);
        if walk.tables_left == 0 {
            return Vec::new();
        }
        let layer = |Extent { address, length, offset }| {
            let bytes = LayerBytes::File { image: self.image.clone(), offset, path: path.to_vec() };
            Layer::new(Address(address), length, Generation(0), bytes)
        };
        walk.found.into_iter().map(layer).collect()
    }

    fn table(&self, physical: u64) -> Option<&[[u8; 8]]> {
        let offset = self.offset_of(physical, PAGE_SIZE)?.try_into().ok()?;
        self.file.get(offset..)?.as_chunks().0.get(..ENTRIES)
    }

    /// Walks the table at a physical address, whose first entry maps the virtual address `start`.
    fn walk(&self, table: u64, level: u32, start: u64, entries: Range<usize>, walk: &mut TableWalk) {
        if walk.found.len() > MOST_EXTENTS {
            walk.tables_left = 0;
        }
        let Some(tables_left) = walk.tables_left.checked_sub(1) else { return };
        walk.tables_left = tables_left;
        let Some(table) = self.table(table) else { return };
        let span = 1 << (PAGE_BITS + ENTRIES.ilog2() * level);
        for index in entries {
            let entry = u64::from_le_bytes(table[index]);
            let address = start | (index as u64 * span);
            if entry & (PRESENT | NO_EXECUTE) != PRESENT {
                continue;
            }
            if level > 0 && entry & IS_LARGE == 0 {
                self.walk(entry & FRAME, level - 1, address, 0..ENTRIES, walk);
            } else if let Some(offset) = self.offset_of(entry & FRAME & !(span - 1), span) {
                walk.add(Extent { address, length: span, offset });
            }
        }
    }
}
