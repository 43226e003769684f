//! Writes the pages of code that the engine has fetched.
//!
//! They wait in memory, so that many are compressed together. A worker writes them when they are enough, and whoever
//! is about to write packets writes the rest.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use ptrec_raw::{COPIED_PAGE_SIZE, CopyPart, ImageId, PageList};

use super::folder::Folder;

/// zstd gains little from more at once.
pub const PAGES_PER_FRAME: usize = 128;

/// A page of a file. The last one may be short.
pub type Page = Arc<[u8]>;

/// What each frame of a partial copy repeats.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct CopiedFile {
    pub id: ImageId,
    pub length: u64,
}

pub struct UnwrittenPages {
    folder: Arc<Folder>,
    /// By file and number, since neighbours compress best.
    waiting: Mutex<BTreeMap<(CopiedFile, u64), Page>>,
    /// Held from taking pages until they are on disk, so that no other thread's packets can overtake them.
    writing: Mutex<()>,
}

impl UnwrittenPages {
    pub fn new(folder: Arc<Folder>) -> Self {
        Self { folder, waiting: Mutex::default(), writing: Mutex::default() }
    }

    /// Returns whether this page is the one that makes them enough to write.
    pub fn add(&self, file: CopiedFile, number: u64, page: Page) -> bool {
        let mut waiting = self.waiting.lock();
        waiting.insert((file, number), page);
        waiting.len() == PAGES_PER_FRAME
    }

    /// When this returns, all pages that were added before are on disk, or the recording has failed.
    pub fn write(&self) {
        let _writing = self.writing.lock();
        let waiting = std::mem::take(&mut *self.waiting.lock());
        let waiting = Vec::from_iter(waiting);
        let of_one_file = waiting.chunk_by(|((a, _), _), ((b, _), _)| a == b);
        for pages in of_one_file.flat_map(|pages| pages.chunks(PAGES_PER_FRAME)) {
            let ((file, _), _) = pages[0];
            let mut list = PageList { file_length: file.length, ..PageList::default() };
            let mut bytes = Vec::with_capacity(pages.len() * COPIED_PAGE_SIZE);
            for ((_, number), page) in pages {
                list.numbers.push(*number);
                bytes.extend_from_slice(page);
                bytes.resize(list.numbers.len() * COPIED_PAGE_SIZE, 0);
            }
            self.folder.write(|writer| writer.append_pages(file.id, CopyPart::Pages, &list, &bytes));
        }
    }
}
