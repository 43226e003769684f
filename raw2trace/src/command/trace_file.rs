//! The trace's file. It is written under another name and then renamed, so that a failure leaves what was there.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ptrec_cli::partial_file;
use ptrec_raw::TRACE_FILE;
use ptrec_trace::write::MAGIC;
use tempfile::NamedTempFile;

pub struct TraceFile {
    partial: NamedTempFile,
    path: PathBuf,
}

impl TraceFile {
    /// The file that the user named, or the one that it links to.
    pub fn named(path: &Path) -> Result<Self> {
        let path = path.canonicalize().unwrap_or(path.to_owned());
        ensure!(
            may_replace(&path),
            "{} exists and is not a trace; remove it, or choose another file with -o",
            path.display()
        );
        Self::create(path)
    }

    /// A recording's own trace. A link there may be a stranger's, so it is replaced and not followed.
    pub fn in_recording(folder: &Path) -> Result<Self> {
        Self::create(folder.join(TRACE_FILE))
    }

    fn create(path: PathBuf) -> Result<Self> {
        let partial = partial_file(&path).with_context(|| cannot_write(&path))?;
        Ok(Self { partial, path })
    }

    pub fn file(&self) -> &File {
        self.partial.as_file()
    }

    /// Gives the file its name, and returns its size.
    pub fn finish(self) -> Result<u64> {
        let file = self.partial.persist(&self.path).map_err(|failed| failed.error);
        Ok(file.and_then(|file| file.metadata()).with_context(|| cannot_write(&self.path))?.len())
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}; choose another place with -o", path.display())
}

/// Whether nothing would be lost: there is no such file, or it is empty or a trace.
fn may_replace(path: &Path) -> bool {
    let mut start = Vec::new();
    let mut read = || File::open(path)?.take(MAGIC.len() as u64).read_to_end(&mut start);
    !path.exists() || (path.is_file() && read().is_ok() && MAGIC.starts_with(&start))
}
