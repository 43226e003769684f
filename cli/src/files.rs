//! Output files. They are written whole or not at all, and are private to their owner.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ptrec_raw::{PARTIAL, hand_over, is_partial};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use tempfile::NamedTempFile;

const BUFFER_SIZE: usize = 1 << 16;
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
    write(&mut out)?;
    Ok(out.flush()?)
}

/// Fills a new file, which then takes the path.
pub fn replace_file(path: &Path, write: impl FnOnce(&mut BufWriter<File>) -> Result<()>) -> Result<()> {
    let (target, _) = resolve(path)?;
    let (file, temporary) = partial_file(&target).with_context(|| cannot_write(path))?.into_parts();
    let mut out = BufWriter::with_capacity(BUFFER_SIZE, file);
    write(&mut out)?;
    out.flush().with_context(|| cannot_write(path))?;
    temporary.persist(target).with_context(|| cannot_write(path))
}

/// A hidden file beside `target`, to be given that name when it is whole.
pub fn partial_file(target: &Path) -> io::Result<NamedTempFile> {
    let folder = target.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let file = partial(folder).tempfile_in(folder)?;
    file.as_file().lock().ok();
    hand_over(file.as_file());
    Ok(file)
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
    let temporary = partial(&parent).permissions(Permissions::from_mode(0o700)).tempdir_in(parent);
    let temporary = temporary.with_context(|| cannot_write(path))?;
    let in_use = File::open(temporary.path())?;
    in_use.lock().ok();
    // One level down, so that a pattern such as `*/counts.parquet` never finds what a killed export left.
    let new = temporary.path().join(NEW);
    fs::create_dir(&new)?;
    fs::set_permissions(&new, Permissions::from_mode(0o700))?;
    fill(&new)?;
    hand_over(&File::open(&new)?);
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

/// Names unfinished output in a folder, and removes what killed runs left there.
///
/// A running one locks its output before it writes to it, so an empty one stays.
/// Where there are no locks, nothing counts as abandoned.
fn partial(folder: &Path) -> tempfile::Builder<'static, 'static> {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let path = entry.path();
        let is_unlocked = || File::open(&path).is_ok_and(|file| file.try_lock().is_ok());
        match is_partial(&entry.file_name()).then(|| entry.metadata()) {
            Some(Ok(it)) if it.is_file() && it.len() > 0 && is_unlocked() => _ = fs::remove_file(&path),
            Some(Ok(it)) if it.is_dir() && path.join(NEW).exists() && is_unlocked() => {
                _ = fs::remove_dir_all(&path)
            }
            _ => {}
        }
    }
    let mut builder = tempfile::Builder::new();
    builder.prefix(PARTIAL.0).suffix(PARTIAL.1);
    builder
}

/// Where a path leads, and the folder that holds that.
fn resolve(path: &Path) -> Result<(PathBuf, PathBuf)> {
    let target =
        path.canonicalize().or_else(|_| std::path::absolute(path)).with_context(|| cannot_write(path))?;
    let parent = target.parent().unwrap_or(&target).to_owned();
    Ok((target, parent))
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
