//! The whole copies of code files that a recording carries.
//!
//! A copy is named by the hash of its content, so equal files are stored once. But hashing libc again for each process
//! would be slow, so a file that has not changed since it was copied is recognised by its metadata.

use std::fs::{File, Metadata};
use std::io::{self, BufRead, BufReader, Read};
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

impl Image {
    /// Up to `most` bytes from this offset on.
    pub fn bytes(&self, offset: u64, most: usize) -> &[u8] {
        let rest = self.content.get(offset as usize..).unwrap_or_default();
        &rest[..rest.len().min(most)]
    }
}

pub struct Images {
    folder: Arc<Folder>,
    copied: Mutex<FxHashMap<FileVersion, Arc<Image>>>,
    /// The copies of what was given in memory.
    by_content: Mutex<FxHashMap<ImageId, Arc<Image>>>,
}

#[derive(PartialEq, Eq, Hash)]
pub(super) struct FileVersion {
    device: u64,
    inode: u64,
    size: u64,
    /// The inode's `ctime`, since the epoch. Unlike `mtime`, a program cannot set it.
    changed: Duration,
}

impl FileVersion {
    /// `None` if the file's time is before the epoch.
    pub fn of(metadata: &Metadata) -> Option<Self> {
        let changed =
            Duration::new(metadata.ctime().try_into().ok()?, metadata.ctime_nsec().try_into().ok()?);
        Some(Self { device: metadata.dev(), inode: metadata.ino(), size: metadata.size(), changed })
    }

    /// A name for this version, which takes no reading.
    pub fn id(&self) -> ImageId {
        let fields = [self.device.into(), self.inode.into(), self.size.into(), self.changed.as_nanos()];
        ImageId::of(fields.map(u128::to_le_bytes).as_flattened())
    }

    /// Whether any later change would make another version.
    pub fn has_settled(&self) -> bool {
        SystemTime::UNIX_EPOCH.elapsed().is_ok_and(|now| now > self.changed + SETTLING_TIME)
    }
}

impl Images {
    pub fn new(folder: Arc<Folder>) -> Self {
        Self { folder, copied: Mutex::default(), by_content: Mutex::default() }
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
        let image = if metadata.len() <= READ_BUFFER_BYTES as u64 {
            let mut content = Vec::new();
            (&file).read_to_end(&mut content).map_err(|cause| self.folder.fail(cause)).ok()?;
            self.copy(&content)?
        } else {
            self.write(BufReader::with_capacity(READ_BUFFER_BYTES, file))?
        };
        if let Some(version) = version {
            self.copied.lock().insert(version, Arc::clone(&image));
        }
        Some(image)
    }

    /// Every process brings the same vDSO, so bytes are written only if their hash is new.
    pub fn copy(&self, content: &[u8]) -> Option<Arc<Image>> {
        let id = ImageId::of(content);
        if let Some(image) = self.by_content.lock().get(&id) {
            return Some(Arc::clone(image));
        }
        let image = self.write(content)?;
        self.by_content.lock().insert(id, Arc::clone(&image));
        Some(image)
    }

    fn write(&self, content: impl BufRead) -> Option<Arc<Image>> {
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
