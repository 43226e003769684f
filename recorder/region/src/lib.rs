//! Records every instruction of one region of a Rust program.
//!
//! ```no_run
//! let (sum, recording) = ptrec_region::record("out", || (1..=1000u64).sum::<u64>())?;
//! println!("{sum}; next: raw2trace {}", recording.folder().display());
//! # Ok::<(), ptrec_region::Error>(())
//! ```

use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

/// A finished recording, which `raw2trace` converts.
#[derive(Debug)]
pub struct Recording {
    folder: PathBuf,
    summary: String,
    is_complete: bool,
}

impl Recording {
    /// Where it is.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Whether ptrec recorded to the region's end. If not, what it wrote converts, and ends in a gap.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// ptrec's error, or else its last line: the engine, threads, size and lost data.
    pub fn summary(&self) -> &str {
        &self.summary
    }
}

/// Why a region has not run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The `ptrec` command could not be run.
    #[error("cannot run ptrec: {0}; install it, or put its path in the environment variable PTREC")]
    NoCommand(#[source] io::Error),
    /// ptrec could not attach, for the reason that it gave.
    #[error("{0}")]
    NotStarted(String),
}

/// Runs `region` and records it into `folder`, with Intel PT where that works and by binary translation elsewhere.
///
/// All threads of the process are recorded while the region runs. Before and after, they run natively. An earlier
/// recording in `folder` moves to `folder.old`. If the region panics, the recording is finished first.
///
/// This starts `ptrec` from `PATH`, or from the environment variable `PTREC`, and lets it attach to this process.
///
/// # Errors
///
/// Fails if ptrec is not installed, or if this process cannot be traced: under a debugger, under another ptrec, or
/// where Yama forbids it. The message names the cause. A later failure, such as a full disk, leaves the region's
/// result intact and shows in [`Recording::is_complete`].
pub fn record<T>(folder: impl AsRef<Path>, region: impl FnOnce() -> T) -> Result<(T, Recording), Error> {
    let mut recorder = Recorder::start(folder.as_ref())?;
    region_begins();
    let value = region();
    let (is_complete, summary) = recorder.finish();
    Ok((value, Recording { folder: folder.as_ref().to_owned(), summary, is_complete }))
}

struct Recorder(Option<Child>);

impl Recorder {
    fn start(folder: &Path) -> Result<Self, Error> {
        let address = |function: extern "C" fn()| format!("{:#x}", function as usize);
        let mut child = Command::new(std::env::var_os("PTREC").unwrap_or("ptrec".into()))
            .args(["--handshake", "--pid", &std::process::id().to_string()])
            .args(["--start-at", &address(region_begins), "--stop-at", &address(region_ends)])
            .arg([std::ffi::OsStr::new("--output="), folder.as_os_str()].join("".as_ref()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .map_err(Error::NoCommand)?;
        // SAFETY: the call touches no memory. It fails where there is no Yama, which then forbids nothing.
        unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::c_ulong::from(child.id())) };
        let mut answer = String::new();
        if let (Some(mut input), Some(output)) = (child.stdin.take(), child.stdout.take()) {
            // If either fails, ptrec has ended and said why.
            input.write_all(b"go\n").and_then(|()| BufReader::new(output).read_line(&mut answer)).ok();
        }
        let mut recorder = Self(Some(child));
        if answer.is_empty() { Err(Error::NotStarted(recorder.finish().1)) } else { Ok(recorder) }
    }

    /// Ends the region. Returns whether ptrec succeeded, and its errors or else its last line.
    fn finish(&mut self) -> (bool, String) {
        region_ends();
        match self.0.take().map(Child::wait_with_output) {
            Some(Ok(output)) => {
                let said = String::from_utf8_lossy(&output.stderr);
                let line = said.lines().find(|line| line.contains("error:")).or(said.lines().last());
                (output.status.success(), line.unwrap_or_default().to_owned())
            }
            Some(Err(error)) => (false, format!("cannot wait for ptrec: {error}")),
            None => (true, String::new()),
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.finish();
    }
}

// ptrec waits for a thread to reach these. Their bodies differ, so that no linker merges them.

#[inline(never)]
extern "C" fn region_begins() {
    // SAFETY: it does nothing.
    unsafe { std::arch::asm!("nop dword ptr [rax + 0x70747231]") };
}

#[inline(never)]
extern "C" fn region_ends() {
    // SAFETY: it does nothing.
    unsafe { std::arch::asm!("nop dword ptr [rax + 0x70747232]") };
}
