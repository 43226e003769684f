use std::io;
use std::path::{Path, PathBuf};

/// Why a trace cannot be read.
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

/// The rule that a file breaks, before its path is known.
pub(crate) type Parsed<T> = std::result::Result<T, &'static str>;

/// Stands in a [`Parsed`] for the one failure that is not the file's fault.
pub(crate) const OUT_OF_MEMORY: &str = "out of memory";

impl Error {
    /// The error for a failure to parse the file at `path`.
    pub(crate) fn of_parsing(path: &Path, what: &'static str) -> Self {
        let path = path.to_owned();
        match what {
            OUT_OF_MEMORY => Self::Io { path, cause: io::ErrorKind::OutOfMemory.into() },
            what => Self::Damaged { path, what },
        }
    }
}

pub(crate) fn require(holds: bool, what: &'static str) -> Parsed<()> {
    if holds { Ok(()) } else { Err(what) }
}
