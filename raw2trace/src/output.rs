//! The trace's file. It is written under another name and then renamed, so that a failure leaves what was there.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ptrec_raw::{PARTIAL_TRACE, TRACE_FILE, hand_over, is_partial_trace};
use ptrec_trace::write::MAGIC;
use tempfile::NamedTempFile;

pub struct Output {
    partial: NamedTempFile,
    path: PathBuf,
}

impl Output {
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
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        remove_abandoned(folder);
        let (prefix, suffix) = PARTIAL_TRACE;
        let partial = tempfile::Builder::new().prefix(prefix).suffix(suffix).tempfile_in(folder);
        let partial = partial.with_context(|| cannot_write(&path))?;
        hand_over(partial.as_file());
        // Some file systems have no locks. There nothing counts as abandoned either.
        partial.as_file().lock().ok();
        partial.as_file().set_len(1).with_context(|| cannot_write(&path))?;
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

/// Removes what killed conversions left. One that is running has locked its file before giving it a length.
fn remove_abandoned(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if is_partial_trace(&entry.file_name())
            && entry.metadata().is_ok_and(|about| about.is_file() && about.len() > 0)
            && File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok())
        {
            fs::remove_file(entry.path()).ok();
        }
    }
}
