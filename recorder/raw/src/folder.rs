//! The names of a recording's files, and making room for a new recording.
//!
//! An earlier recording in the way is kept as `FOLDER.old`, which replaces the one before that. ptrec deletes only what
//! it wrote itself: if either folder holds anything else that would be lost, or is in use, nothing is moved.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use ptrec_files::{PrivateFolder, is_partial};

use crate::error::AtPath;
use crate::{CopyPart, Error, ImageId, Result, StreamId};

/// The version of the recording format that this crate writes. It reads every version up to this one.
pub const FORMAT_VERSION: u32 = 2;
/// Where raw2trace puts the trace, inside the recording's folder.
pub const TRACE_FILE: &str = "trace.itr";

pub(crate) const MAGIC: &[u8; 8] = b"PTRECRAW";
pub(crate) const LOG: &str = "recording";
pub(crate) const STREAMS: &str = "threads";
pub(crate) const IMAGES: &str = "code";

pub(crate) fn stream_name(id: StreamId) -> String {
    format!("{id}.raw")
}

pub(crate) fn addresses_name(id: StreamId) -> String {
    format!("{id}.mem")
}

pub(crate) fn part_name(id: ImageId, part: CopyPart) -> String {
    match part {
        CopyPart::Pages => format!("{id}.pages"),
        CopyPart::Tables => format!("{id}.tables"),
    }
}

pub(crate) fn image_path(folder: &Path, id: ImageId) -> PathBuf {
    folder.join(IMAGES).join(id.to_string())
}

/// Whether ptrec recorded into this folder. One that cannot be read does not count.
pub fn is_recording(folder: &Path) -> bool {
    try_is_recording(folder).unwrap_or(false)
}

/// Whether ptrec recorded into this folder, or why that cannot be found out.
pub fn try_is_recording(folder: &Path) -> io::Result<bool> {
    let log = folder.join(LOG);
    match log.metadata() {
        Ok(about) if about.is_file() => {
            let mut start = Vec::new();
            File::open(log)?.take(MAGIC.len() as u64).read_to_end(&mut start)?;
            Ok(start == MAGIC)
        }
        Ok(_) => Ok(false),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(false),
        Err(error) => Err(error),
    }
}

pub(crate) fn is_empty(folder: &Path) -> Result<bool> {
    Ok(fs::read_dir(folder).at(folder)?.next().is_none())
}

/// Whether `folder` holds a finished recording. Anything else that is in the way is an error.
fn holds_recording(folder: &Path) -> Result<bool> {
    match is_empty(folder) {
        Ok(true) => Ok(false),
        Ok(false) if try_is_recording(folder).at(folder)? => {
            match File::open(folder.join(LOG)).at(folder)?.try_lock() {
                Err(TryLockError::WouldBlock) => Err(Error::InUse(folder.to_owned())),
                _ => Ok(true),
            }
        }
        Ok(false) => Err(Error::ForeignFolder(folder.to_owned())),
        Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::NotFound => Ok(false),
        Err(error) => Err(error),
    }
}

/// The rename that keeps an earlier recording.
pub(crate) struct Rotation {
    current: PathBuf,
    old: PathBuf,
}

/// The rename that `folder` needs, if it holds a recording. This makes all checks, and changes nothing.
pub(crate) fn plan_rotation(folder: &Path) -> Result<Option<Rotation>> {
    if !holds_recording(folder)? {
        return Ok(None);
    }
    // Resolving drops a trailing slash or dot, and moves a symlink's target instead of the link.
    let current = folder.canonicalize().at(folder)?;
    let mut old = current.clone().into_os_string();
    old.push(".old");
    let old = PathBuf::from(old);
    if holds_recording(&old)? {
        for entry in fs::read_dir(&old).at(&old)? {
            let name = entry.at(&old)?.file_name();
            if ![LOG, STREAMS, IMAGES, TRACE_FILE].iter().any(|ours| name == *ours) && !is_partial(&name) {
                return Err(Error::OwnFilesInOld { old, name: name.into() });
            }
        }
    }
    Ok(Some(Rotation { current, old }))
}

/// Moves an earlier recording in `folder` to `folder.old`. Gives the resolved path that it had, if there was one.
fn rotate(folder: &Path) -> Result<Option<PathBuf>> {
    let Some(Rotation { current, old }) = plan_rotation(folder)? else { return Ok(None) };
    if old.exists() {
        fs::remove_dir_all(&old).at(&old)?;
    }
    fs::rename(&current, &old).at(folder)?;
    Ok(Some(current))
}

/// Moves an earlier recording in `folder` to `folder.old`, and gives the path to record into.
pub(crate) fn make_room(folder: &Path) -> Result<PathBuf> {
    match rotate(folder)? {
        Some(resolved) => Ok(resolved),
        None => std::path::absolute(folder).at(folder),
    }
}

/// Moves an earlier recording in `folder` to `folder.old`, so that `folder` can be recorded into later.
pub(crate) fn set_aside(folder: &Path) -> Result<()> {
    let Some(resolved) = rotate(folder)? else { return Ok(()) };
    // A link to the folder would now lead nowhere, and nothing can be created through such a link.
    let without_trailing_slash: PathBuf = folder.components().collect();
    if without_trailing_slash.is_symlink() {
        PrivateFolder::make(&resolved)?;
    }
    Ok(())
}
