//! The recording's folder, which takes no more writes after the first one that fails.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ptrec_raw::{Header, RecordingWriter, StreamId, StreamWriter};

pub struct Folder {
    path: PathBuf,
    writer: RecordingWriter,
    failure: OnceLock<ptrec_raw::Error>,
    bytes: AtomicU64,
}

impl Folder {
    pub fn create(path: &Path, header: &Header) -> ptrec_raw::Result<Self> {
        Ok(Self {
            path: path.to_owned(),
            writer: RecordingWriter::create(path, header)?,
            failure: OnceLock::new(),
            bytes: AtomicU64::new(0),
        })
    }

    /// Runs `write`, which returns how many bytes it has added, unless the recording has failed.
    pub fn write(&self, write: impl FnOnce(&RecordingWriter) -> ptrec_raw::Result<u64>) {
        if self.failure().is_some() {
            return;
        }
        match write(&self.writer) {
            Ok(bytes) => {
                self.bytes.fetch_add(bytes, Relaxed);
            }
            Err(error) => self.keep_first(error),
        }
    }

    /// A stream's writer. Use it only inside [`Self::write`].
    pub fn stream_writer(&self, id: StreamId) -> StreamWriter {
        self.writer.stream(id)
    }

    pub fn fail(&self, cause: io::Error) {
        self.keep_first(self.error(cause));
    }

    /// An error that names the folder.
    pub fn error(&self, cause: io::Error) -> ptrec_raw::Error {
        ptrec_raw::Error::Io { path: self.path.clone(), cause }
    }

    pub fn failure(&self) -> Option<&ptrec_raw::Error> {
        self.failure.get()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Later failures are likely to follow from the first, so that is the one to tell the user.
    fn keep_first(&self, error: ptrec_raw::Error) {
        self.failure.set(error).ok();
    }
}
