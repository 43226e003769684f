//! Output files. They are written whole or not at all, and are private to their owner.
//!
//! Output is written under a hidden name beside its target, and renamed when it is whole. So a failure leaves the earlier
//! file as it was, and a reader that has mapped that file is not disturbed.
//!
//! A killed command cannot remove its hidden output, so the next one that writes into that folder does. To tell such
//! leftovers from the work of a command that still runs, each writer holds a lock on its own.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use ptrec_files::{PARTIAL_PREFIX, PARTIAL_SUFFIX, hand_over, is_partial};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use tempfile::{NamedTempFile, TempDir};

/// How much is gathered for one write.
const BUFFER_SIZE: usize = 1 << 16;
/// The name of a new folder inside its hidden one.
const NEW: &str = "new";

/// Writes to a file, a device, or standard output if the path is `-`.
pub fn write_file(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let stream: Box<dyn Write> = if path == Path::new("-") {
        Box::new(io::stdout().lock())
    } else if path.exists() && !path.is_file() {
        Box::new(File::options().write(true).open(path).with_context(|| cannot_write(path))?)
    } else {
        return replace_file(path, |out| write(out));
    };
    let mut out = BufWriter::with_capacity(BUFFER_SIZE, stream);
    write(&mut out).and_then(|()| Ok(out.flush()?)).map_err(|error| explain_lack_of_room(error, path))
}

/// Fills a new file, which then takes the path.
pub fn replace_file(path: &Path, write: impl FnOnce(&mut BufWriter<File>) -> Result<()>) -> Result<()> {
    let (target, _) = resolve(path)?;
    let (file, temporary) = partial_file(&target).with_context(|| cannot_write(path))?.into_parts();
    let mut out = BufWriter::with_capacity(BUFFER_SIZE, file);
    write(&mut out).map_err(|error| explain_lack_of_room(error, path))?;
    out.flush().with_context(|| cannot_write(path))?;
    temporary.persist(target).with_context(|| cannot_write(path))
}

/// A hidden file beside `target`, to be given that name when it is whole.
pub fn partial_file(target: &Path) -> io::Result<NamedTempFile> {
    let folder = target.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    remove_abandoned(folder);
    loop {
        let file = partial_name().tempfile_in(folder)?;
        if claim(file.as_file(), file.path()) {
            hand_over(file.as_file());
            return Ok(file);
        }
    }
}

/// A hidden folder in `parent`, and the open file that holds its lock.
fn partial_folder(parent: &Path) -> io::Result<(TempDir, File)> {
    remove_abandoned(parent);
    loop {
        let folder = partial_name().permissions(Permissions::from_mode(0o700)).tempdir_in(parent)?;
        match File::open(folder.path()) {
            Ok(lock) if claim(&lock, folder.path()) => return Ok((folder, lock)),
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                // Dropping the folder would list it, which needs the descriptor that we may just have been refused.
                fs::remove_dir(folder.path()).ok();
                return Err(error);
            }
            _ => {}
        }
    }
}

/// Fills a new folder, which then takes the path. An earlier one may hold only files whose names `is_ours`.
pub fn replace_folder(
    path: &Path,
    is_ours: impl Fn(&str) -> bool,
    fill: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let (target, parent) = resolve(path)?;
    if target.exists() {
        for entry in fs::read_dir(&target).with_context(|| cannot_write(path))? {
            let is_ours = is_ours(&entry?.file_name().to_string_lossy());
            ensure!(is_ours, "{} holds other files; name a new or empty folder", path.display());
        }
    }
    let (temporary, lock) = partial_folder(&parent).with_context(|| cannot_write(path))?;
    // One level down, so that a pattern such as `*/counts.parquet` never finds what a killed export left.
    let new = temporary.path().join(NEW);
    fs::create_dir(&new).with_context(|| cannot_write(path))?;
    fs::set_permissions(&new, Permissions::from_mode(0o700))?;
    if let Err(error) = fill(&new) {
        // If descriptors ran out, this frees the one that it takes to remove one level at a time.
        drop(lock);
        fs::remove_dir_all(&new).ok();
        return Err(explain_lack_of_room(error, path));
    }
    hand_over(&File::open(&new)?);
    // After the exchange, the earlier folder is inside the hidden one, and is removed with it.
    if renameat_with(CWD, &new, CWD, &target, RenameFlags::EXCHANGE).is_ok() {
        return Ok(());
    }
    // There is no earlier folder, or the filesystem cannot exchange two.
    if target.exists() {
        fs::rename(&target, temporary.path().join("old")).with_context(|| cannot_write(path))?;
    }
    fs::rename(&new, &target).with_context(|| cannot_write(path))
}

/// A new file for [`replace_folder`].
pub fn create_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path).inspect(hand_over)
}

fn partial_name() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(PARTIAL_PREFIX).suffix(PARTIAL_SUFFIX);
    builder
}

/// Locks new output, and says whether it is still there.
///
/// Until it is locked, another run may take it for abandoned and remove it. The caller then makes a new one.
fn claim(output: &File, path: &Path) -> bool {
    // Where there are no locks, nothing counts as abandoned either.
    output.lock().ok();
    !matches!(path.try_exists(), Ok(false))
}

/// Removes the unfinished output that killed runs left in a folder. A running one holds a lock on its own.
fn remove_abandoned(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let path = entry.path();
        if is_partial(&entry.file_name())
            && let Ok(kind) = entry.file_type()
            && (kind.is_file() || kind.is_dir())
            && let Ok(lock) = File::open(&path)
            && lock.try_lock().is_ok()
        {
            // What cannot be removed, such as another user's, is in nobody's way.
            if kind.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) }.ok();
        }
    }
}

/// Each format's library wraps a full disk in words of its own. This gives one message, which names the output.
fn explain_lack_of_room(error: anyhow::Error, path: &Path) -> anyhow::Error {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    match causes.find(|cause| matches!(cause.kind(), StorageFull | QuotaExceeded | FileTooLarge)) {
        Some(cause) => anyhow!("{}: {cause}", cannot_write(path)),
        None => error,
    }
}

/// Where a path leads, and the folder that holds that.
fn resolve(path: &Path) -> Result<(PathBuf, PathBuf)> {
    let target =
        path.canonicalize().or_else(|_| std::path::absolute(path)).with_context(|| cannot_write(path))?;
    let parent = target.parent().unwrap_or(&target).to_owned();
    Ok((target, parent))
}

fn cannot_write(path: &Path) -> String {
    if path == Path::new("-") {
        return "cannot write to standard output".to_owned();
    }
    format!("cannot write {}", path.display())
}
