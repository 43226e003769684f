//! The call that records a region, and its result.

use std::path::{Path, PathBuf};

use crate::Error;

/// A finished recording, which `raw2trace` converts.
#[derive(Debug)]
pub struct Recording {
    folder: PathBuf,
    summary: String,
    is_complete: bool,
}

impl Recording {
    /// Returns the folder that holds the recording, as it was given to [`record`].
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Returns whether ptrec recorded to the region's end. If not, what it wrote still converts, and ends in a gap.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// Returns ptrec's last line, which gives the engine, threads, size and lost data.
    ///
    /// If the recording is not complete, this is all that ptrec said, its errors included. The text is for people.
    pub fn summary(&self) -> &str {
        &self.summary
    }
}

/// Runs `region` and records it into `folder`, with Intel PT where that works and by binary translation elsewhere.
///
/// All threads of the process are recorded while the region runs. Before and after, they run natively. An earlier
/// recording in `folder` moves to `folder.old`.
///
/// This starts `ptrec` from `PATH`, or from the environment variable `PTREC`, and lets it attach to this process with
/// `PR_SET_PTRACER`. That permission ends when ptrec does. Linux keeps only one for each process, so one that the program
/// gave earlier, as to a crash handler, must be given again.
///
/// # Errors
///
/// This fails without running `region` if ptrec is not installed, or if this process cannot be traced: under a debugger,
/// under another ptrec, where Yama forbids it, or on another system than Linux for x86-64. The message names the cause.
/// A later failure, such as a full disk, leaves the region's result intact and shows in [`Recording::is_complete`].
///
/// # Panics
///
/// If `region` panics, the recording is finished, and the panic goes on.
pub fn record<T>(folder: impl AsRef<Path>, region: impl FnOnce() -> T) -> Result<(T, Recording), Error> {
    record_into(folder.as_ref(), region)
}

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn record_into<T>(folder: &Path, region: impl FnOnce() -> T) -> Result<(T, Recording), Error> {
    use crate::ptrec::{Outcome, Ptrec, region_begins};

    let mut ptrec = Ptrec::attach(folder)?;
    region_begins();
    let value = region();
    let Outcome { succeeded, summary } = ptrec.finish();
    Ok((value, Recording { folder: folder.to_owned(), summary, is_complete: succeeded }))
}

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
fn record_into<T>(_folder: &Path, _region: impl FnOnce() -> T) -> Result<(T, Recording), Error> {
    Err(Error::NotStarted("ptrec records only on Linux for x86-64".to_owned()))
}
