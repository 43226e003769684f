//! Why a recording cannot be read or written.

use std::io;
use std::path::{Path, PathBuf};

use ptrec_files::PathError;

/// Why a recording cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("{} is empty; record into it with `ptrec -o DIR -- COMMAND`", .0.display())]
    EmptyFolder(PathBuf),
    #[error("{} is not a ptrec recording; name a folder that ptrec wrote", .0.display())]
    NotARecording(PathBuf),
    #[error("{} is not empty and is not a ptrec recording; choose another folder with -o", .0.display())]
    ForeignFolder(PathBuf),
    #[error("replacing {} would delete {}, which ptrec did not write; move it, or choose another folder with -o", old.display(), name.display())]
    OwnFilesInOld { old: PathBuf, name: PathBuf },
    #[error("another ptrec is recording into {}, or raw2trace is reading it; choose another folder with -o", .0.display())]
    InUse(PathBuf),
    #[error("{} has recording format {version}, which is newer than this ptrec; upgrade ptrec", path.display())]
    NewerFormat { path: PathBuf, version: u32 },
    #[error("{} has more than the {} threads that a recording may have; record a shorter window", .0.display(), crate::MOST_THREADS)]
    TooManyThreads(PathBuf),
    #[error("{} is damaged: {what}", path.display())]
    Damaged { path: PathBuf, what: &'static str },
}

/// The result of reading or writing a recording.
pub type Result<T> = std::result::Result<T, Error>;

impl From<PathError> for Error {
    fn from(PathError { path, cause }: PathError) -> Self {
        Self::Io { path, cause }
    }
}

/// Adds the path that an I/O error is about.
pub(crate) trait AtPath<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> AtPath<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::Io { path: path.to_owned(), cause })
    }
}
