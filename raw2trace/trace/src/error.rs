//! Why a trace cannot be read.

use std::io;
use std::path::{Path, PathBuf};

/// Why a trace cannot be read. Each message names the file, and the remedy if there is one.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("{} has not been converted yet; run `raw2trace {}` first", .0.display(), .0.display())]
    NotConverted(PathBuf),
    #[error("{} is not a ptrec trace or recording; name a folder that ptrec wrote, or a file that raw2trace wrote", .0.display())]
    NotATrace(PathBuf),
    #[error("{} is a link, which may lead out of the recording; to follow it, name it in place of the folder", .0.display())]
    Link(PathBuf),
    #[error("{} has trace format {version}, which is newer than this ptrec; upgrade ptrec", path.display())]
    NewerFormat { path: PathBuf, version: u32 },
    #[error("{} needs section kind {kind}, which is newer than this ptrec; upgrade ptrec", path.display())]
    NewerSection { path: PathBuf, kind: u32 },
    #[error("{} is truncated, or its end is damaged; copy it again, or run raw2trace again", .0.display())]
    Truncated(PathBuf),
    #[error("{} is damaged: {what}; copy it again, or run raw2trace again", path.display())]
    Damaged { path: PathBuf, what: &'static str },
}

/// The result of reading a trace.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a part of a file cannot be parsed. It becomes an [`Error`] where the file's path is known.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ParseError {
    /// The file breaks a rule, which this phrase names.
    Damaged(&'static str),
    /// zstd got no memory. That is not the file's fault.
    OutOfMemory,
}

pub(crate) type Parsed<T> = std::result::Result<T, ParseError>;

impl From<&'static str> for ParseError {
    fn from(what: &'static str) -> Self {
        Self::Damaged(what)
    }
}

impl ParseError {
    pub fn in_file(self, path: &Path) -> Error {
        let path = path.to_owned();
        match self {
            Self::Damaged(what) => Error::Damaged { path, what },
            Self::OutOfMemory => Error::Io { path, cause: io::ErrorKind::OutOfMemory.into() },
        }
    }
}

/// Reports the damage `what` unless a rule holds.
pub(crate) fn require(holds: bool, what: &'static str) -> Parsed<()> {
    if holds { Ok(()) } else { Err(what.into()) }
}
