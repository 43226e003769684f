//! The disk of `--vm-disk`: a temporary file on the host, which the guest sees as a virtio block device.

use std::fs::File;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::qemu::{find_tool, path_of};

pub const MOUNT_POINT: &str = "/mnt";
/// The guest's name for its only virtio block device.
pub const DEVICE: &str = "/dev/vda";
/// The file is sparse, so it takes only the space that is written.
const SIZE: u64 = 4 << 30;

/// What the disk can be formatted with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum FileSystem {
    Ext4,
    Xfs,
}

impl FileSystem {
    /// The name that `mount`, `mkfs` and its kernel module all use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ext4 => "ext4",
            Self::Xfs => "xfs",
        }
    }

    pub fn mount_options(self) -> &'static str {
        match self {
            // A new ext4 would clear its inode tables in the background, beside the recorded program.
            Self::Ext4 => "noinit_itable",
            Self::Xfs => "",
        }
    }

    fn find_mkfs(self) -> Result<PathBuf> {
        let package = match self {
            Self::Ext4 => "e2fsprogs",
            Self::Xfs => "xfsprogs",
        };
        let program = format!("mkfs.{}", self.name());
        find_tool(&program)
            .with_context(|| format!("{program} is not installed. Install the package {package}"))
    }
}

/// A disk with an empty file system. Its file has no name, so it leaves nothing behind.
pub struct Disk {
    pub file_system: FileSystem,
    pub file: File,
}

impl Disk {
    pub fn make(file_system: FileSystem) -> Result<Self> {
        let mkfs = file_system.find_mkfs()?;
        let cannot_make = || format!("cannot make the guest's disk in {}", std::env::temp_dir().display());
        let file = tempfile::tempfile().with_context(cannot_make)?;
        file.set_len(SIZE).with_context(cannot_make)?;
        let output = Command::new(&mkfs).arg("-q").arg(path_of(&file)).stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot run {}", mkfs.display()))?;
        ensure!(
            output.status.success(),
            "{}: {} failed with {}: {}",
            cannot_make(),
            mkfs.display(),
            output.status,
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(Self { file_system, file })
    }
}
