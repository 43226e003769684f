//! Writing a recording. Files only grow, by whole frames, so any prefix can be read.

use std::fs::{DirBuilder, File};
use std::io::{self, BufRead, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::Serialize;
use tempfile::NamedTempFile;

use crate::error::AtPath;
use crate::folder::{self, FORMAT_VERSION, IMAGES, LOG, MAGIC, STREAMS};
use crate::{Event, Header, ImageId, Record, Result, StreamId, StreamOffset, frame};

/// Writes a recording's log and its copies of code.
pub struct RecordingWriter {
    folder: PathBuf,
    log: File,
}

impl RecordingWriter {
    /// Fails as [`Self::create`] would for what is in `folder` now, and changes nothing.
    pub fn check_folder(folder: &Path) -> Result<()> {
        folder::plan_rotation(folder).map(drop)
    }

    /// Makes an empty folder to record into, and gives its path. An earlier recording there moves to `folder.old`.
    pub fn make_folder(folder: &Path) -> Result<PathBuf> {
        let folder = folder::make_room(folder)?;
        DirBuilder::new().recursive(true).mode(0o700).create(&folder).at(&folder)?;
        Ok(folder)
    }

    /// Starts a recording in `folder`. An earlier recording there moves to `folder.old`.
    pub fn create(folder: &Path, header: &Header) -> Result<Self> {
        let folder = Self::make_folder(folder)?;
        let path = folder.join(LOG);
        let mut log = create_private(&path).at(&path)?;
        // The lock keeps another ptrec from moving this folder. Some file systems have no locks.
        log.try_lock().ok();
        let start =
            [MAGIC.as_slice(), &FORMAT_VERSION.to_le_bytes(), &encode(header, &[]).at(&path)?].concat();
        log.write_all(&start).at(&path)?;
        for name in [STREAMS, IMAGES] {
            DirBuilder::new().mode(0o700).create(folder.join(name)).at(&folder)?;
        }
        Ok(Self { folder, log })
    }

    /// Appends records to the log, and gives the bytes that they took.
    pub fn append(&self, records: &[Record]) -> Result<u64> {
        let written = encode(&records, &[]).and_then(|frame| write_frame(&self.log, &frame));
        written.at(&self.folder.join(LOG))
    }

    /// Keeps a copy of a file's content. Gives its id, the copy, and whether the recording lacked it before.
    pub fn add_image(&self, mut content: impl BufRead) -> Result<(ImageId, File, bool)> {
        let images = self.folder.join(IMAGES);
        let mut copy = NamedTempFile::new_in(&images).at(&images)?;
        let mut hasher = blake3::Hasher::new();
        loop {
            let bytes = content.fill_buf().at(&images)?;
            let length = bytes.len();
            if length == 0 {
                break;
            }
            hasher.update(bytes);
            copy.as_file_mut().write_all(bytes).at(&images)?;
            content.consume(length);
        }
        let id = ImageId::from_hash(&hasher.finalize());
        let path = folder::image_path(&self.folder, id);
        match copy.persist_noclobber(&path) {
            Ok(file) => Ok((id, file, true)),
            Err(failed) if failed.error.kind() == ErrorKind::AlreadyExists => {
                Ok((id, File::open(&path).at(&path)?, false))
            }
            Err(failed) => Err(failed.error).at(&path),
        }
    }

    /// A writer for a stream. The log must announce it with [`Record::Stream`].
    pub fn stream(&self, id: StreamId) -> StreamWriter {
        StreamWriter { path: folder::stream_path(&self.folder, id), length: StreamOffset(0) }
    }
}

/// Writes one thread's packets and events. It holds no descriptor, so threads need not be few.
pub struct StreamWriter {
    path: PathBuf,
    length: StreamOffset,
}

impl StreamWriter {
    /// Appends the next packets with their events, and gives the bytes that they took.
    pub fn append(&mut self, packets: &[u8], events: &[Event]) -> Result<u64> {
        let frame = encode(&(self.length, events), packets).at(&self.path)?;
        let file = File::options().append(true).create(true).mode(0o600).open(&self.path).at(&self.path)?;
        self.length.0 += packets.len() as u64;
        write_frame(&file, &frame).at(&self.path)
    }
}

/// Recordings hold code, syscall arguments and kernel addresses, so only their owner may read them.
fn create_private(path: &Path) -> io::Result<File> {
    File::options().append(true).create_new(true).mode(0o600).open(path)
}

fn encode(value: &impl Serialize, tail: &[u8]) -> io::Result<Vec<u8>> {
    let mut content = postcard::to_stdvec(value).map_err(io::Error::other)?;
    content.extend(tail);
    frame::encode(&content, content.len() - tail.len())
}

fn write_frame(mut file: &File, frame: &[u8]) -> io::Result<u64> {
    file.write_all(frame).map(|()| frame.len() as u64)
}
