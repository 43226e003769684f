//! A guest's code from QEMU's `dump-guest-memory`, read through its page tables.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use object::Endianness;
use object::elf::{ET_CORE, FileHeader64, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};
use ptrec_raw::{Address, Generation, SpaceId};

use crate::memory::{Bytes, DUMPED, Image, Layer, Memory, SpaceDraft};

const PAGE_BITS: u32 = 12;
const ENTRIES: usize = 512;
const TOP_LEVEL: u32 = 3;
const PRESENT: u64 = 1;
const IS_LARGE: u64 = 1 << 7;
const NO_EXECUTE: u64 = 1 << 63;
const FRAME: u64 = 0x000f_ffff_ffff_f000;
/// A stale page table can lead anywhere, also back to itself. A real one needs far fewer tables.
const MOST_TABLES: usize = 1 << 16;
const MOST_STRETCHES: usize = 1 << 16;

/// Space `n` is the user's half of `page_tables[n]`. The kernel's is the fullest of their other halves.
pub fn read(path: &Path, page_tables: &[u64]) -> Result<Memory> {
    let image = Image::open(path)?;
    let file = image.content().map_err(|error| anyhow!("{error}"))?;
    let header =
        FileHeader64::<Endianness>::parse(file).ok().filter(|it| it.e_type(Endianness::Little) == ET_CORE);
    let header = header
        .context("it is no ELF memory dump; write one with QEMU's dump-guest-memory, without -z, -l or -s")?;
    let little = Endianness::Little;
    let loaded = header.program_headers(little, file)?.iter().filter(|part| part.p_type(little) == PT_LOAD);
    let mut parts: Vec<_> =
        loaded.map(|it| (it.p_paddr(little), it.p_filesz(little), it.p_offset(little))).collect();
    ensure!(!parts.is_empty(), "the dump holds no memory");
    parts.sort_unstable();

    let dump = Dump { image: &image, file, parts };
    let (mut memory, mut kernel) = (Memory::default(), Vec::new());
    for (&table, id) in page_tables.iter().zip(0..) {
        let layers = dump.code(table, 0..ENTRIES / 2, DUMPED);
        memory.add(SpaceId(id), SpaceDraft { layers, changes: Vec::new() });
        let other = dump.code(table, ENTRIES / 2..ENTRIES, b"[kernel]");
        kernel = std::cmp::max_by_key(other, kernel, |layers| {
            layers.iter().map(|it| it.range.end.0 - it.range.start.0).sum::<u64>()
        });
    }
    memory.add(SpaceId::KERNEL, SpaceDraft { layers: kernel, changes: Vec::new() });
    Ok(memory)
}

struct Dump<'a> {
    image: &'a Arc<Image>,
    file: &'a [u8],
    /// Each part's physical address, length and offset in the file.
    parts: Vec<(u64, u64, u64)>,
}

/// Executable memory: its address, length and offset in the file.
type Stretch = (u64, u64, u64);

impl Dump<'_> {
    fn offset_of(&self, physical: u64, length: u64) -> Option<u64> {
        let &(start, size, offset) =
            self.parts[..self.parts.partition_point(|part| part.0 <= physical)].last()?;
        (physical - start + length <= size).then(|| offset.checked_add(physical - start))?
    }

    fn code(&self, table: u64, entries: std::ops::Range<usize>, path: &[u8]) -> Vec<Layer> {
        let (mut found, mut tables_left) = (Vec::new(), MOST_TABLES);
        let start = if entries.start == 0 { 0 } else { u64::MAX << 48 };
        self.walk(table & FRAME, TOP_LEVEL, start, entries, &mut found, &mut tables_left);
        let layer = |(address, length, offset)| {
            Layer::new(
                Address(address),
                length,
                Generation(0),
                Bytes::File { image: self.image.clone(), offset, path: path.to_vec() },
            )
        };
        found.into_iter().filter(|_| tables_left > 0).map(layer).collect()
    }

    fn walk(
        &self,
        table: u64,
        level: u32,
        start: u64,
        entries: std::ops::Range<usize>,
        found: &mut Vec<Stretch>,
        tables_left: &mut usize,
    ) -> Option<()> {
        *tables_left = if found.len() > MOST_STRETCHES { 0 } else { tables_left.checked_sub(1)? };
        let table = self
            .file
            .get(self.offset_of(table, 1 << PAGE_BITS)?.try_into().ok()?..)?
            .as_chunks()
            .0
            .get(..ENTRIES)?;
        let span = 1 << (PAGE_BITS + 9 * level);
        for index in entries {
            let (entry, address) = (u64::from_le_bytes(table[index]), start | (index as u64 * span));
            if entry & (PRESENT | NO_EXECUTE) != PRESENT {
                continue;
            }
            if level > 0 && entry & IS_LARGE == 0 {
                self.walk(entry & FRAME, level - 1, address, 0..ENTRIES, found, tables_left);
            } else if let Some(offset) = self.offset_of(entry & FRAME & !(span - 1), span) {
                match found.last_mut() {
                    Some((first, length, at))
                        if (first.wrapping_add(*length), at.wrapping_add(*length)) == (address, offset) =>
                    {
                        *length += span
                    }
                    _ => found.push((address, span, offset)),
                }
            }
        }
        Some(())
    }
}
