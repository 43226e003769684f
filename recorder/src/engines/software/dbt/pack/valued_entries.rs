//! Reads the log of a thread under `--memory`, where an exit's id is followed by the values that its fragment logged.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use ptrec_raw::addresses::{DefinedPrefix, PieceWriter, PrefixKey, RecipeKey};

use super::exit_table::ExitTable;
use super::expand::prefetch;
use crate::engines::software::dbt::runtime::{ENTRY_BYTES, ExitId, syscall_record, valued_entry};

/// An entry with values takes several times as long to pack as one without.
const BATCH: usize = 128;
/// In the log's units of 32 bits, as are all lengths here.
const HEADER_LENGTH: usize = valued_entry::VALUE_BYTES / ENTRY_BYTES;

/// How far ahead the log is fetched. It is in the cache of the thread's CPU, and each header says where the next is. So
/// without this, the packer would wait for one line after another.
const PREFETCH_BYTES: usize = 16 << 10;
const LINE_BYTES: usize = ptrec_x86::LINE_BYTES as usize;

/// The values of one entry.
#[derive(Clone, Copy, Default)]
pub struct Values<'a>(&'a [AtomicU64]);

impl<'a> Values<'a> {
    /// A log that the program has not overwritten is aligned. From any other, fewer values come than are expected.
    #[inline]
    fn new(halves: &'a [AtomicU32]) -> Self {
        // SAFETY: any bits make an integer. Atomics of different sizes may overlap as long as all only read, and we write
        // to a log only while it has no entries.
        Self(unsafe { halves.align_to() }.1)
    }

    #[inline]
    pub fn iter(self) -> impl ExactSizeIterator<Item = u64> {
        self.0.iter().map(|value| value.load(Relaxed))
    }

    /// Asks the CPU for as much of the log as these take, further on.
    #[inline]
    fn prefetch_later_ones(self) {
        for offset in (0..=size_of_val(self.0)).step_by(LINE_BYTES) {
            prefetch(self.0.as_ptr().wrapping_byte_add(PREFETCH_BYTES + offset));
        }
    }
}

/// The exits at the start of some log, up to a syscall.
pub struct ValuedBatch<'a> {
    log: &'a [AtomicU32],
    /// The ids alone, as a log without values would have them.
    ids: [AtomicU32; BATCH],
    /// Where each entry begins, and then where the last one ends.
    starts: [u32; BATCH + 1],
    count: usize,
}

/// The id and the length of the entry that begins with this header.
pub fn read_header(header: &AtomicU32) -> (ExitId, usize) {
    let (id, values) = valued_entry::split_header(header.load(Relaxed));
    (id, valued_entry::bytes(values) / ENTRY_BYTES)
}

/// What follows the header at the start of this log.
pub fn values_at(log: &[AtomicU32]) -> Values<'_> {
    Values::new(log.get(HEADER_LENGTH..).unwrap_or_default())
}

impl<'a> ValuedBatch<'a> {
    /// `None` if the log ends within an entry.
    #[inline]
    pub fn new(log: &'a [AtomicU32]) -> Option<Self> {
        let mut batch =
            Self { log, ids: [const { AtomicU32::new(0) }; BATCH], starts: [0; BATCH + 1], count: 0 };
        let mut end = 0;
        while batch.count < BATCH
            && let Some((id, length)) = log.get(end).map(read_header)
            && id.0 != syscall_record::MARK
        {
            end += length;
            *batch.ids[batch.count].get_mut() = id.0;
            batch.count += 1;
            batch.starts[batch.count] = end as u32;
        }
        (batch.count > 0 && end <= log.len()).then_some(batch)
    }

    pub fn ids(&self) -> &[AtomicU32] {
        &self.ids[..self.count]
    }

    /// How much of the log it takes.
    pub fn length(&self) -> usize {
        self.starts[self.count] as usize
    }

    #[inline]
    pub fn values(&self, index: usize) -> Values<'a> {
        Values::new(&self.log[self.starts[index] as usize + HEADER_LENGTH..self.starts[index + 1] as usize])
    }

    /// Adds the values of some of its entries to a piece. `None` if they make no sense.
    #[inline(never)]
    pub fn add_values(
        &self,
        entries: std::ops::Range<usize>,
        exits: &ExitTable,
        piece: &mut PieceWriter,
    ) -> Option<()> {
        for index in entries {
            let id = ExitId(self.ids[index].load(Relaxed));
            let prefix = piece.defined(PrefixKey(id.0)).or_else(|| define(id, exits, piece))?;
            let values = self.values(index);
            values.prefetch_later_ones();
            piece.add(prefix, values.iter())?;
        }
        Some(())
    }
}

#[cold]
fn define(id: ExitId, exits: &ExitTable, piece: &mut PieceWriter) -> Option<DefinedPrefix> {
    let fragments = exits.fragments();
    let exit = fragments.exit(id)?;
    let addresses = fragments.addresses(exit.fragment)?;
    let prefix = addresses.prefix(exit.instruction_count());
    Some(piece.define(PrefixKey(id.0), prefix, RecipeKey(exit.fragment.0), addresses.recipe()))
}
