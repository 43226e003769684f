//! Files of code.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use ptrec_raw::{ImageId, Recording};
use ptrec_symbols::ElfBytes;

use super::partial::{LostTables, PartialImage};

/// Bytes that are mapped or in memory.
pub type Content = Arc<dyn AsRef<[u8]> + Send + Sync>;

type Found = anyhow::Result<(PathBuf, Content)>;

/// A file that is looked for when it is first needed.
pub enum CodeImage {
    Whole(WholeImage),
    Partial(PartialImage),
}

pub struct WholeImage {
    find: Box<dyn Fn() -> Found + Send + Sync>,
    found: OnceLock<Found>,
}

impl WholeImage {
    fn found(&self) -> Result<(&Path, &[u8]), &anyhow::Error> {
        let (file, content) = self.found.get_or_init(&self.find).as_ref()?;
        Ok((file, (**content).as_ref()))
    }
}

impl CodeImage {
    /// `find` gives where the file is, and its bytes.
    pub fn new(find: impl Fn() -> Found + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self::Whole(WholeImage { find: Box::new(find), found: OnceLock::new() }))
    }

    /// A file, and its bytes.
    pub fn open(path: &Path) -> io::Result<(Arc<Self>, Content)> {
        let content = map_file(path)?;
        let found = (path.to_owned(), Arc::clone(&content));
        Ok((Self::new(move || Ok(found.clone())), content))
    }

    /// A recording's copy of a file. If the recording `may_be_cut`, so may the copy.
    pub fn copied(recording: Arc<Recording>, id: ImageId, may_be_cut: bool) -> Arc<Self> {
        if recording.is_partial_copy(id) {
            return Arc::new(Self::Partial(PartialImage::new(recording, id, may_be_cut)));
        }
        Self::new(move || Ok((recording.image_path(id), map(&recording.open_image(id)?)?)))
    }

    /// Code that we know of and do not have, for this reason.
    pub fn absent(reason: &'static str) -> Arc<Self> {
        Self::new(move || Err(anyhow::anyhow!(reason)))
    }

    /// The code that we have of it.
    pub fn code(&self) -> Result<ElfBytes<'_>, &anyhow::Error> {
        match self {
            Self::Whole(whole) => Ok(ElfBytes::whole(whole.found()?.1)),
            Self::Partial(partial) => Ok(partial.code()?.bytes()),
        }
    }

    /// Its code for other decoders, in few pieces, each after its offset in the file. Code that is missing has none.
    pub fn pieces(&self) -> anyhow::Result<Vec<(u64, &[u8])>> {
        Ok(match self {
            Self::Whole(whole) => whole.found().map(|(_, bytes)| (0, bytes)).into_iter().collect(),
            Self::Partial(partial) if partial.code().is_err() => Vec::new(),
            Self::Partial(partial) => {
                partial.filled().map_err(|error| anyhow::anyhow!("{error:#}"))?.parts().collect()
            }
        })
    }

    /// A file that has [`Self::pieces`]. That of a partial copy lasts only as long as this process.
    pub fn file(&self) -> Option<&Path> {
        match self {
            Self::Whole(whole) => Some(whole.found().ok()?.0),
            Self::Partial(partial) => partial.temporary_file(),
        }
    }

    /// Shows `work` its headers and tables. A file that is missing altogether is empty.
    pub fn with_tables<T>(&self, work: impl FnOnce(ElfBytes) -> T) -> io::Result<Result<T, LostTables>> {
        match self {
            Self::Whole(whole) => {
                Ok(Ok(work(ElfBytes::whole(whole.found().map_or(&[], |(_, bytes)| bytes)))))
            }
            Self::Partial(partial) => Ok(partial.tables()?.map(|tables| work(tables.bytes()))),
        }
    }
}

/// Maps a plain file. Opening a device or a pipe could have effects, or block forever.
pub fn map_file(path: &Path) -> io::Result<Content> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a plain file"));
    }
    map(&File::open(path)?)
}

#[allow(unsafe_code)]
fn map(file: &File) -> io::Result<Content> {
    // SAFETY: the bytes are only read. As for any tool that maps its input, nothing may rewrite it meanwhile.
    Ok(Arc::new(unsafe { memmap2::Mmap::map(file) }?))
}
