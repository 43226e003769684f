//! Files of which a recording has only the pages that code was fetched from, and the tables.

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use memmap2::{Advice, MmapMut, MmapOptions};
use ptrec_raw::{COPIED_PAGE_SIZE, CopyPart, Error, ImageId, Recording};
use ptrec_symbols::ElfBytes;

const PAGE: u64 = COPIED_PAGE_SIZE as u64;
/// Other decoders get this in place of code that never ran. No 64-bit instruction begins with it, as one does with 0.
const INVALID_OPCODE: u8 = 0x06;
/// At most this many bytes are filled in for each one that is held, which bounds the memory that a recording can ask for.
const MOST_FILLING: u64 = 16;
/// No more temporary files than this stay open. Other decoders read the remaining copies more slowly.
const MOST_TEMPORARY_FILES: usize = 64;
static TEMPORARY_FILES: AtomicUsize = AtomicUsize::new(0);

/// Some pages of a file, each at its offset. The others take no memory, and are never given out.
pub struct SparseFile {
    bytes: MmapMut,
    length: u64,
    /// In order, and not touching.
    held: Vec<Range<u64>>,
    has_last_frame: bool,
}

impl SparseFile {
    fn read(recording: &Recording, id: ImageId, part: CopyPart, may_be_cut: bool) -> Result<Self> {
        let mut file = recording.pages(id, part, may_be_cut)?;
        let mut next = file.read()?;
        let length = next.as_ref().map_or(0, |(list, _)| list.file_length);
        let mut bytes = reserve(length)?;
        let mut offsets = Vec::new();
        let mut has_last_frame = false;
        while let Some((list, pages)) = next {
            for (number, page) in list.numbers.iter().zip(pages.chunks(COPIED_PAGE_SIZE)) {
                bytes[(number * PAGE) as usize..][..page.len()].copy_from_slice(page);
                offsets.push(number * PAGE);
            }
            has_last_frame |= list.is_last;
            next = file.read()?;
        }
        offsets.sort_unstable();
        let runs = offsets.chunk_by(|a, b| b - a <= PAGE);
        let held = runs.map(|run| run[0]..length.min(run[run.len() - 1] + PAGE)).collect();
        Ok(Self { bytes, length, held, has_last_frame })
    }

    pub fn bytes(&self) -> ElfBytes<'_> {
        ElfBytes::partial(&self.bytes[..self.length as usize], &self.held)
    }

    /// A copy in which the smallest holes hold invalid instructions.
    fn filled(&self) -> Result<Self> {
        let mut holes: Vec<Range<u64>> =
            self.held.windows(2).map(|pair| pair[0].end..pair[1].start).collect();
        holes.sort_by_key(|hole| hole.end - hole.start);
        let mut room = MOST_FILLING * self.held.iter().map(|range| range.end - range.start).sum::<u64>();
        let mut bytes = reserve(self.length)?;
        let mut ranges = self.held.clone();
        for hole in holes {
            let Some(left) = room.checked_sub(hole.end - hole.start) else { break };
            room = left;
            bytes[hole.start as usize..hole.end as usize].fill(INVALID_OPCODE);
            ranges.push(hole);
        }
        for (offset, part) in self.parts() {
            bytes[offset as usize..][..part.len()].copy_from_slice(part);
        }
        ranges.sort_unstable_by_key(|range| range.start);
        let held = ranges
            .chunk_by(|a, b| a.end == b.start)
            .map(|run| run[0].start..run[run.len() - 1].end)
            .collect();
        Ok(Self { bytes, held, ..*self })
    }

    /// Each run of pages, after its offset.
    pub fn parts(&self) -> impl Iterator<Item = (u64, &[u8])> {
        self.held.iter().map(|range| (range.start, &self.bytes[range.start as usize..range.end as usize]))
    }

    fn write_to(&self, file: &File) -> io::Result<()> {
        self.parts().try_for_each(|(offset, bytes)| file.write_all_at(bytes, offset))
    }
}

/// Room for a file, which takes memory only where it is written to.
fn reserve(length: u64) -> Result<MmapMut> {
    let room = MmapOptions::new().len(length.next_multiple_of(PAGE) as usize).no_reserve_swap().map_anon();
    let room = room.context("not enough memory for a copy of code")?;
    // A huge page would take 2 MiB for each page that is held. Without them the advice fails, and is not needed.
    room.advise(Advice::NoHugePage).ok();
    Ok(room)
}

/// Why the recording lacks the tables of a file. Failing to read tables that it has is an error instead.
pub struct LostTables(pub String);

/// A partial copy. Each form of it is made when it is first needed.
pub struct PartialImage {
    recording: Arc<Recording>,
    id: ImageId,
    may_be_cut: bool,
    code: OnceLock<Result<SparseFile>>,
    filled: OnceLock<Result<SparseFile>>,
    temporary: OnceLock<Option<(File, PathBuf)>>,
}

impl PartialImage {
    /// If the recording `may_be_cut`, half a frame at the end of a file is no damage.
    pub fn new(recording: Arc<Recording>, id: ImageId, may_be_cut: bool) -> Self {
        let (code, filled, temporary) = Default::default();
        Self { recording, id, may_be_cut, code, filled, temporary }
    }

    pub fn id(&self) -> ImageId {
        self.id
    }

    pub fn code(&self) -> Result<&SparseFile, &anyhow::Error> {
        self.code.get_or_init(|| self.read(CopyPart::Pages)).as_ref()
    }

    /// These are large and are used once, so they are not kept.
    pub fn tables(&self) -> io::Result<Result<SparseFile, LostTables>> {
        let lost = |cause: &dyn Display| Ok(Err(LostTables(cause.to_string())));
        match self.read(CopyPart::Tables) {
            Ok(tables) if tables.has_last_frame => Ok(Ok(tables)),
            Ok(_) => lost(&"the recording has only a part of its tables"),
            Err(error) => match error.downcast_ref() {
                Some(Error::Damaged { .. }) => lost(&error),
                Some(Error::Io { cause, .. }) if cause.kind() == io::ErrorKind::NotFound => lost(&error),
                _ => Err(io::Error::other(format!("{error:#}"))),
            },
        }
    }

    pub fn hash_of_tables(&self) -> Option<ImageId> {
        self.recording.hash_of_tables(self.id).ok()
    }

    /// The code, with invalid instructions between pages that lie near each other. Other decoders are slow with
    /// thousands of separate pieces.
    pub fn filled(&self) -> Result<&SparseFile, &anyhow::Error> {
        let code = self.code()?;
        self.filled.get_or_init(|| code.filled()).as_ref()
    }

    /// A file without a name that has [`Self::filled`], if one can be made.
    pub fn temporary_file(&self) -> Option<&Path> {
        let make = || {
            (TEMPORARY_FILES.fetch_add(1, Relaxed) < MOST_TEMPORARY_FILES).then_some(())?;
            let file = tempfile::tempfile().ok()?;
            self.filled().ok()?.write_to(&file).ok()?;
            let path = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
            path.exists().then_some((file, path))
        };
        self.temporary.get_or_init(make).as_ref().map(|(_, path)| path.as_path())
    }

    /// Writes an ELF file with [`Self::filled`] and the tables, from which another tool can read code and symbols.
    pub fn write_elf(&self, file: &File) -> Result<()> {
        let describe = |error| anyhow::anyhow!("{error:#}");
        let (filled, code) = (self.filled().map_err(describe)?, self.code().map_err(describe)?);
        file.set_len(code.length)?;
        filled.write_to(file)?;
        // Converting has warned of lost tables. They cost only names.
        if let Ok(tables) = self.tables()? {
            tables.write_to(file)?;
        }
        Ok(code.write_to(file)?)
    }

    fn read(&self, part: CopyPart) -> Result<SparseFile> {
        SparseFile::read(&self.recording, self.id, part, self.may_be_cut)
    }
}
