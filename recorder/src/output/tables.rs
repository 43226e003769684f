//! Reads the pages of a module's file that hold its headers, symbols, unwind tables and debug information.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use memmap2::MmapMut;
use ptrec_raw::{COPIED_PAGE_SIZE, CopyPart, ImageId, PageList};

use super::folder::Folder;
use super::pages::PAGES_PER_FRAME;

const PAGE: u64 = COPIED_PAGE_SIZE as u64;

pub struct Tables<'a> {
    file: &'a File,
    /// The file as it was when it was found mapped.
    about: &'a Metadata,
    /// The numbers of the pages, in order.
    runs: Vec<Range<u64>>,
}

/// The file was rewritten or truncated while it was read.
pub struct Changed;

/// Reads a file that other threads read too, and so leaves the position of its descriptor alone.
struct OwnPosition<'a> {
    file: &'a File,
    position: u64,
}

impl Read for OwnPosition<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read_at(buffer, self.position)?;
        self.position += length as u64;
        Ok(length)
    }
}

impl Seek for OwnPosition<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = match to {
            SeekFrom::Start(offset) => offset,
            SeekFrom::Current(distance) => self.position.saturating_add_signed(distance),
            SeekFrom::End(distance) => self.file.metadata()?.len().saturating_add_signed(distance),
        };
        Ok(self.position)
    }
}

impl<'a> Tables<'a> {
    pub fn find(file: &'a File, about: &'a Metadata) -> Self {
        let mut needed =
            ptrec_symbols::needed_ranges(&object::ReadCache::new(OwnPosition { file, position: 0 }));
        needed.sort_unstable_by_key(|range| range.start);
        let mut runs: Vec<Range<u64>> = Vec::new();
        for range in
            needed.into_iter().map(|it| it.start..it.end.min(about.len())).filter(|it| !it.is_empty())
        {
            let pages = range.start / PAGE..range.end.div_ceil(PAGE);
            match runs.last_mut() {
                Some(last) if pages.start <= last.end => last.end = last.end.max(pages.end),
                _ => runs.push(pages),
            }
        }
        Self { file, about, runs }
    }

    /// A name that all files with this length and these tables share.
    pub fn hash(&self) -> io::Result<Result<ImageId, Changed>> {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&self.about.len().to_le_bytes());
        let read = self.read(|_, bytes| {
            hasher.update(bytes);
        })?;
        Ok(read.map(|()| ImageId::of(hasher.finalize().as_bytes())))
    }

    pub fn store(&self, id: ImageId, folder: &Folder) -> io::Result<Result<(), Changed>> {
        self.read(|list, bytes| folder.write(|writer| writer.append_pages(id, CopyPart::Tables, list, bytes)))
    }

    /// The tables at their offsets, in memory that is as long as the file. The rest of that takes no room.
    pub fn load(&self) -> io::Result<Result<MmapMut, Changed>> {
        let mut content = MmapMut::map_anon(self.about.len().next_multiple_of(PAGE) as usize)?;
        let read = self.read(|list, bytes| {
            for (number, page) in list.numbers.iter().zip(bytes.chunks(COPIED_PAGE_SIZE)) {
                content[(number * PAGE) as usize..][..page.len()].copy_from_slice(page);
            }
        })?;
        Ok(read.map(|()| content))
    }

    /// Gives the pages to `take`, a frame's worth at a time, for as long as the file stays as it was.
    fn read(&self, mut take: impl FnMut(&PageList, &[u8])) -> io::Result<Result<(), Changed>> {
        let file_length = self.about.len();
        let mut numbers = self.runs.iter().cloned().flatten().peekable();
        let mut bytes = Vec::new();
        while numbers.peek().is_some() {
            let some: Vec<u64> = numbers.by_ref().take(PAGES_PER_FRAME).collect();
            bytes.resize(some.len() * COPIED_PAGE_SIZE, 0);
            let mut rest = bytes.as_mut_slice();
            for run in some.chunk_by(|a, b| a + 1 == *b) {
                let pages;
                (pages, rest) = rest.split_at_mut(run.len() * COPIED_PAGE_SIZE);
                let (in_file, padding) =
                    pages.split_at_mut(pages.len().min((file_length - run[0] * PAGE) as usize));
                padding.fill(0);
                match self.file.read_exact_at(in_file, run[0] * PAGE) {
                    Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(Err(Changed)),
                    read => read?,
                }
            }
            // A write sets the time before it changes any byte. `ctime` would also count deleting the file.
            let now = self.file.metadata()?;
            if (now.len(), now.modified().ok()) != (file_length, self.about.modified().ok()) {
                return Ok(Err(Changed));
            }
            take(&PageList { file_length, numbers: some, is_last: numbers.peek().is_none() }, &bytes);
        }
        Ok(Ok(()))
    }
}
