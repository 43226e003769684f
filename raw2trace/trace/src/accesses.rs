//! The ways to read a trace's memory accesses.

use crate::addresses::WordReader;
use crate::operand::OperandTable;
use crate::section::Kind;
use crate::stored::addresses::load_operands;
use crate::{Access, AccessSummary, Chunk, ChunkInfo, Entry, Executed, Result, Trace};

/// A chunk's memory accesses. [`Trace::accesses`] gives them.
pub struct ChunkAccesses<'c> {
    chunk: &'c Chunk<'c>,
    operands: &'c OperandTable,
    words: Vec<u64>,
}

impl ChunkAccesses<'_> {
    /// Returns each access in order, with the instruction that made it.
    pub fn iter(&self) -> impl Iterator<Item = (Executed<'_>, Access)> {
        let mut words = self.words.as_slice();
        let instructions = self.chunk.entries().filter_map(|entry| match entry {
            Entry::Instruction(executed) => Some(executed),
            Entry::Marker(_) => None,
        });
        instructions.flat_map(move |executed| {
            self.operands.accesses(executed.id, &mut words).map(move |access| (executed, access))
        })
    }
}

impl Trace {
    /// Returns whether the trace has memory accesses, as it does after `ptrec --memory`.
    ///
    /// Even so, a chunk may lack its own. It then begins with a gap of which [`Gap::lacks_only_addresses`] holds.
    ///
    /// [`Gap::lacks_only_addresses`]: crate::Gap::lacks_only_addresses
    pub fn has_accesses(&self) -> bool {
        self.listed(Kind::OPERANDS).is_some()
    }

    /// Returns how many accesses a chunk has and roughly where, which is much quicker than [`Self::accesses`].
    /// This is `None` if the trace has no accesses, or if this chunk's were lost.
    ///
    /// # Errors
    ///
    /// This gives [`Error::Damaged`](crate::Error::Damaged) if the summary is damaged.
    pub fn access_summary(&self, chunk: &ChunkInfo) -> Result<Option<AccessSummary>> {
        let Some(sections) = chunk.addresses else {
            return Ok((self.has_accesses() && chunk.has_addresses()).then(AccessSummary::default));
        };
        self.parse(sections.summary, |section| AccessSummary::parse(&section.content(Kind::SUMMARY)?))
            .map(Some)
    }

    /// Decompresses a chunk's accesses. This is `None` if the trace has none, or if this chunk's were lost.
    ///
    /// # Errors
    ///
    /// This gives [`Error::Damaged`](crate::Error::Damaged) if they are damaged.
    ///
    /// # Panics
    ///
    /// This may panic if the chunk belongs to another trace.
    pub fn accesses<'c>(&'c self, chunk: &'c Chunk) -> Result<Option<ChunkAccesses<'c>>> {
        let Some(operands) = self.operands()? else { return Ok(None) };
        let mut words = Vec::new();
        Ok(self.read_words(chunk, &mut words)?.then_some(ChunkAccesses { chunk, operands, words }))
    }

    /// The operands of the instructions, if the trace has accesses. The first call reads them.
    #[doc(hidden)]
    pub fn operands(&self) -> Result<Option<&OperandTable>> {
        if let Some(table) = self.operands.get() {
            return Ok(Some(table));
        }
        let Some(offset) = self.listed(Kind::OPERANDS) else { return Ok(None) };
        let table = self.parse(offset, |section| {
            let of_encodings = load_operands(&section.content(Kind::OPERANDS)?, self.encodings().len())?;
            OperandTable::new(&of_encodings, self.instructions())
        })?;
        Ok(Some(self.operands.get_or_init(|| table)))
    }

    /// A reader of a chunk's address words, if it has them.
    #[doc(hidden)]
    pub fn word_reader<'c>(&self, chunk: &'c Chunk) -> Result<Option<WordReader<'c>>> {
        let Some(operands) = self.operands()?.filter(|_| chunk.info.has_addresses()) else { return Ok(None) };
        let reader = match chunk.info.addresses {
            Some(sections) => {
                self.parse_and_release(sections.words, |it| WordReader::new(chunk, operands, Some(it)))
            }
            None => WordReader::new(chunk, operands, None).map_err(|error| error.in_file(self.path())),
        };
        reader.map(Some)
    }

    /// Replaces `words` by all of a chunk's address words. Gives whether the chunk has them.
    #[doc(hidden)]
    pub fn read_words(&self, chunk: &Chunk, words: &mut Vec<u64>) -> Result<bool> {
        words.clear();
        let Some(mut reader) = self.word_reader(chunk)? else { return Ok(false) };
        words.reserve(reader.word_count());
        while reader.next_passes(words).is_some() {}
        Ok(true)
    }
}
