//! Files of which a recording has only the pages that code was fetched from, and the tables.

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use memmap2::{Advice, MmapMut, MmapOptions};
use ptrec_raw::{COPIED_PAGE_SIZE, CopyPart, Error, ImageId, Recording};
use ptrec_symbols::ElfBytes;

const PAGE: u64 = COPIED_PAGE_SIZE as u64;
/// Other decoders get this in place of code that never ran. No 64-bit instruction begins with it, as one does with 0.
const INVALID_OPCODE: u8 = 0x06;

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

    fn parts(&self) -> impl Iterator<Item = (u64, &[u8])> {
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
    filled: OnceLock<Result<MmapMut>>,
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

    /// The offset of the first page of code, and all bytes from there to the end of the last, with invalid instructions
    /// for what is not held. Other decoders are slow with thousands of separate pieces.
    pub fn filled(&self) -> Result<(u64, &[u8]), &anyhow::Error> {
        let code = self.code()?;
        let start = code.held.first().map_or(0, |range| range.start);
        let length = code.held.last().map_or(0, |range| range.end) - start;
        let fill = || {
            let mut filled = reserve(length)?;
            filled.fill(INVALID_OPCODE);
            for (offset, bytes) in code.parts() {
                filled[(offset - start) as usize..][..bytes.len()].copy_from_slice(bytes);
            }
            Ok(filled)
        };
        Ok((start, &self.filled.get_or_init(fill).as_ref()?[..length as usize]))
    }

    /// A file without a name that has [`Self::filled`] at its offset, if one can be made.
    pub fn temporary_file(&self) -> Option<&Path> {
        let make = || {
            let ((offset, bytes), file) = (self.filled().ok()?, tempfile::tempfile().ok()?);
            file.write_all_at(bytes, offset).ok()?;
            let path = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
            path.exists().then_some((file, path))
        };
        self.temporary.get_or_init(make).as_ref().map(|(_, path)| path.as_path())
    }

    /// Writes an ELF file with [`Self::filled`] and the tables, from which another tool can read code and symbols.
    pub fn write_elf(&self, file: &File) -> Result<()> {
        let describe = |error| anyhow::anyhow!("{error:#}");
        let ((offset, bytes), code) = (self.filled().map_err(describe)?, self.code().map_err(describe)?);
        file.set_len(code.length)?;
        file.write_all_at(bytes, offset)?;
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
