//! Partial copies: some pages of a file of code, in place of all of it.
//!
//! Most of a large program never runs, and copying it would cost more than recording what does. So an engine that knows
//! which pages it has fetched keeps only those, and the pages with the tables that name the code. The two kinds are in
//! separate files, since they are written by different threads and read at different times.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use crate::error::AtPath;
use crate::frame::{self, Frame, Frames, Next};
use crate::stored::{Stored, v2};
use crate::{COPIED_PAGE_SIZE, Error, LARGEST_IMAGE, PageList, Result};

/// zstd's faster levels hardly shorten machine code.
const LEVEL: i32 = 1;

pub(crate) fn encode(list: &PageList, pages: &[u8]) -> io::Result<Vec<u8>> {
    let mut content = postcard::to_stdvec(&v2::PageList::store(list)).map_err(io::Error::other)?;
    content.extend(pages);
    frame::encode_at(LEVEL, &content, content.len(), 0)
}

/// One file of a partial copy, read in order.
pub struct PagesFile {
    pub(crate) path: PathBuf,
    pub(crate) frames: Frames<File>,
    /// Whether the recorder may have stopped in the middle of the last frame.
    pub(crate) may_be_cut: bool,
    pub(crate) file_length: Option<u64>,
}

impl PagesFile {
    /// The next frame's list and the bytes of its pages. They lie inside the file, whose length is the same in all.
    pub fn read(&mut self) -> Result<Option<(PageList, Vec<u8>)>> {
        let parsed = match self.frames.next().at(&self.path)? {
            None => return Ok(None),
            Some(Next::Frame(frame)) => parse(&frame).at(&self.path)?,
            Some(Next::Damage) if self.may_be_cut && self.frames.next().at(&self.path)?.is_none() => {
                return Ok(None);
            }
            Some(Next::Damage) => None,
        };
        match parsed {
            Some((list, pages)) if *self.file_length.get_or_insert(list.file_length) == list.file_length => {
                Ok(Some((list, pages)))
            }
            _ => Err(Error::Damaged { path: self.path.clone(), what: "some of its pages cannot be read" }),
        }
    }
}

/// Gives `None` for damage.
fn parse(frame: &Frame) -> io::Result<Option<(PageList, Vec<u8>)>> {
    if frame.content_length > frame.longest_table() {
        return Ok(None);
    }
    Ok(frame.content()?.and_then(|mut content| {
        // The count is checked before anything is allocated for it.
        let (_, count): (u64, usize) = postcard::from_bytes(&content).ok()?;
        let length = count.checked_mul(COPIED_PAGE_SIZE).filter(|&length| length <= content.len())?;
        let (list, pages) = postcard::take_from_bytes::<v2::PageList>(&content).ok()?;
        let list = list.load();
        let pages_in_file = list.file_length.div_ceil(COPIED_PAGE_SIZE as u64);
        let is_sound = pages.len() == length
            && list.file_length <= LARGEST_IMAGE
            && list.numbers.iter().all(|&number| number < pages_in_file);
        content.drain(..content.len() - length);
        is_sound.then_some((list, content))
    }))
}
