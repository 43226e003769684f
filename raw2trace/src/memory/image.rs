//! Files of code.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

/// LayerBytes that are mapped or in memory.
pub type Content = Arc<dyn AsRef<[u8]> + Send + Sync>;

type Found = anyhow::Result<(PathBuf, Content)>;

/// A file that is looked for when it is first needed.
pub struct CodeImage {
    find: Box<dyn Fn() -> Found + Send + Sync>,
    found: OnceLock<Found>,
}

impl CodeImage {
    /// `find` gives where the file is, and its bytes.
    pub fn new(find: impl Fn() -> Found + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { find: Box::new(find), found: OnceLock::new() })
    }

    pub fn open(path: &Path) -> io::Result<Arc<Self>> {
        let found = (path.to_owned(), map_file(path)?);
        Ok(Self::new(move || Ok(found.clone())))
    }

    /// Code that we know of and do not have, for this reason.
    pub fn absent(reason: &'static str) -> Arc<Self> {
        Self::new(move || Err(anyhow::anyhow!(reason)))
    }

    pub fn content(&self) -> Result<&[u8], &anyhow::Error> {
        self.found().map(|(_, content)| (**content).as_ref())
    }

    pub fn file(&self) -> Option<&Path> {
        self.found().ok().map(|(file, _)| file.as_path())
    }

    fn found(&self) -> Result<&(PathBuf, Content), &anyhow::Error> {
        self.found.get_or_init(&self.find).as_ref()
    }
}

/// Maps a plain file. Opening a device or a pipe could have effects, or block forever.
#[allow(unsafe_code)]
pub fn map_file(path: &Path) -> io::Result<Content> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a plain file"));
    }
    // SAFETY: the bytes are only read. As for any tool that maps its input, nothing may rewrite it meanwhile.
    Ok(Arc::new(unsafe { memmap2::Mmap::map(&File::open(path)?) }?))
}
