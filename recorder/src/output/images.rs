//! The copies of code files that a recording carries.
//!
//! A copy is named by the hash of its content, so equal files are stored once. But hashing libc again for each process
//! would be slow, so a file that has not changed since it was copied is recognised by its metadata.

use std::fs::{File, Metadata};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use memmap2::Mmap;
use parking_lot::Mutex;
use ptrec_raw::ImageId;
use rustc_hash::FxHashMap;

use super::folder::Folder;

/// File times are coarse, so a file that changed this recently may change again without showing it.
const SETTLING_TIME: Duration = Duration::from_secs(2);
const READ_BUFFER_BYTES: usize = 256 << 10;

/// A file that was copied into the recording.
pub struct Image {
    pub id: ImageId,
    pub content: Mmap,
}

/// The copy of a module, for an engine that knows which of its pages run.
pub struct ModuleCopy(pub Arc<Image>);

impl ModuleCopy {
    pub fn id(&self) -> ImageId {
        self.0.id
    }

    pub fn length(&self) -> u64 {
        self.0.content.len() as u64
    }

    pub fn content(&self) -> &[u8] {
        &self.0.content
    }

    /// Makes sure that the recording has the page at this offset, and gives the bytes that it has.
    pub fn keep_page(&self, offset: u64) -> std::borrow::Cow<'_, [u8]> {
        let rest = self.0.content.get(offset as usize..).unwrap_or_default();
        rest[..rest.len().min(ptrec_x86::PAGE_SIZE as usize)].into()
    }

    /// Fills as much of the buffer as the file has from this offset on, and returns that part.
    pub fn read_original<'a>(&self, offset: u64, buffer: &'a mut [u8]) -> &'a [u8] {
        let rest = self.0.content.get(offset as usize..).unwrap_or_default();
        let length = rest.len().min(buffer.len());
        buffer[..length].copy_from_slice(&rest[..length]);
        &buffer[..length]
    }
}

pub struct Images {
    folder: Arc<Folder>,
    copied: Mutex<FxHashMap<FileVersion, Arc<Image>>>,
}

#[derive(PartialEq, Eq, Hash)]
struct FileVersion {
    device: u64,
    inode: u64,
    size: u64,
    /// The inode's `ctime`, since the epoch. Unlike `mtime`, a program cannot set it.
    changed: Duration,
}

impl FileVersion {
    /// `None` if the file's time is before the epoch.
    fn of(metadata: &Metadata) -> Option<Self> {
        let changed =
            Duration::new(metadata.ctime().try_into().ok()?, metadata.ctime_nsec().try_into().ok()?);
        Some(Self { device: metadata.dev(), inode: metadata.ino(), size: metadata.size(), changed })
    }

    /// Whether any later change would make another version.
    fn has_settled(&self) -> bool {
        SystemTime::UNIX_EPOCH.elapsed().is_ok_and(|now| now > self.changed + SETTLING_TIME)
    }
}

impl Images {
    pub fn new(folder: Arc<Folder>) -> Self {
        Self { folder, copied: Mutex::default() }
    }

    pub fn copy_file(&self, file: File) -> Option<Arc<Image>> {
        let metadata = match file.metadata() {
            Ok(metadata) if metadata.is_file() => metadata,
            Ok(_) => return None,
            Err(cause) => {
                self.folder.fail(cause);
                return None;
            }
        };
        let version = FileVersion::of(&metadata).filter(FileVersion::has_settled);
        if let Some(version) = &version
            && let Some(image) = self.copied.lock().get(version)
        {
            return Some(Arc::clone(image));
        }
        let image = self.copy(BufReader::with_capacity(READ_BUFFER_BYTES, file))?;
        if let Some(version) = version {
            self.copied.lock().insert(version, Arc::clone(&image));
        }
        Some(image)
    }

    pub fn copy(&self, content: impl BufRead) -> Option<Arc<Image>> {
        let mut image = None;
        self.folder.write(|writer| {
            let (id, file, is_new) = writer.add_image(content)?;
            // SAFETY: the copy is private to this user, and nothing writes to it again.
            let content = unsafe { Mmap::map(&file) }.map_err(|cause| {
                self.folder.error(io::Error::new(cause.kind(), format!("cannot map a copy of code: {cause}")))
            })?;
            let added = if is_new { content.len() as u64 } else { 0 };
            image = Some(Arc::new(Image { id, content }));
            Ok(added)
        });
        image
    }
}
