//! Folders whose files only their owner may read, since they hold code, syscall arguments and kernel addresses.

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, mkdirat, openat, renameat, statat, unlinkat};

use crate::owner::hand_over;

/// The flags of every `openat` below a folder: it follows no link, and no child inherits the descriptor.
const PLAIN: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC);

/// A failure, with the file or folder that it is about.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
#[allow(missing_docs)]
pub struct PathError {
    pub path: PathBuf,
    pub cause: io::Error,
}

type Result<T> = std::result::Result<T, PathError>;

/// Makes an error that is about `path`, for `map_err`.
fn at<E: Into<io::Error>>(path: &Path) -> impl FnOnce(E) -> PathError {
    |cause| PathError { path: path.to_owned(), cause: cause.into() }
}

/// An open folder to write into. No link in it is followed: under sudo, its owner must not be able to steer root.
pub struct PrivateFolder {
    folder: File,
    path: PathBuf,
}

impl PrivateFolder {
    /// Opens a folder, and first makes it and its parents if need be.
    pub fn make(path: &Path) -> Result<Self> {
        // A trailing slash would make `openat` follow a link in spite of `O_NOFOLLOW`.
        let path: PathBuf = path.components().collect();
        if let Some(parent) = path.parent().filter(|it| !it.as_os_str().is_empty() && !it.exists()) {
            Self::make(parent)?;
        }
        let folder = match DirBuilder::new().mode(0o700).create(&path) {
            Ok(()) => open_folder(CWD, &path, PLAIN).inspect(hand_over),
            // The user named this folder, so it may be a link, and it keeps its owner.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                open_folder(CWD, &path, OFlags::CLOEXEC)
            }
            Err(error) => Err(error),
        };
        Ok(Self { folder: folder.map_err(at(&path))?, path })
    }

    /// Makes a new folder in this one.
    pub fn subfolder(&self, name: &str) -> Result<Self> {
        let path = self.path(name);
        mkdirat(&self.folder, name, Mode::RWXU).map_err(at(&path))?;
        let folder = open_folder(&self.folder, name.as_ref(), PLAIN).inspect(hand_over).map_err(at(&path))?;
        Ok(Self { folder, path })
    }

    /// Makes a new file, to append to and read.
    pub fn create(&self, name: &str) -> Result<File> {
        self.open(name, OFlags::CREATE | OFlags::EXCL).inspect(hand_over)
    }

    /// Opens a file to append to and read, and makes it if need be.
    pub fn append(&self, name: &str) -> Result<File> {
        self.open(name, OFlags::empty()).or_else(|_| self.create(name))
    }

    /// Renames a file, or removes it if another has that name. Gives whether it was renamed.
    pub fn rename_or_remove(&self, from: &str, to: &str) -> Result<bool> {
        let is_new = statat(&self.folder, to, AtFlags::SYMLINK_NOFOLLOW).is_err();
        let done = if is_new {
            renameat(&self.folder, from, &self.folder, to)
        } else {
            unlinkat(&self.folder, from, AtFlags::empty())
        };
        done.map(|()| is_new).map_err(at(&self.path(to)))
    }

    /// Removes a file, to tidy up after a failure. A further failure here is not worth reporting.
    pub fn remove(&self, name: &str) {
        unlinkat(&self.folder, name, AtFlags::empty()).ok();
    }

    /// Where one of its files is, for messages.
    pub fn path(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    fn open(&self, name: &str, flags: OFlags) -> Result<File> {
        let file = openat(
            &self.folder,
            name,
            flags | PLAIN | OFlags::RDWR | OFlags::APPEND,
            Mode::RUSR | Mode::WUSR,
        );
        file.map(File::from).map_err(at(&self.path(name)))
    }
}

fn open_folder(parent: impl std::os::fd::AsFd, path: &Path, flags: OFlags) -> io::Result<File> {
    Ok(openat(parent, path, flags | OFlags::DIRECTORY, Mode::empty())?.into())
}
