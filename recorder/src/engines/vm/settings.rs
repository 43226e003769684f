//! What a guest is made of, and what it is to run.

use std::ffi::OsString;
use std::path::PathBuf;

use super::disk::FileSystem;
use crate::linux::User;

pub struct GuestSettings {
    /// Its kernel image. Without one, the newest that is installed is used.
    pub kernel: Option<PathBuf>,
    pub cpus: u8,
    pub memory_mib: u64,
    /// More options for its kernel's command line.
    pub boot_options: String,
    /// The file system of its empty disk, if it has one.
    pub disk: Option<FileSystem>,
    /// The kinds of packet that the emulated unit writes beyond its usual ones, as the plugin names them.
    pub packets: Vec<String>,
}

pub struct JobSettings {
    pub program: GuestProgram,
    /// Whose the recorded command is.
    pub user: User,
    /// The host's folder in which the program starts, and which it may write to.
    pub work_folder: PathBuf,
    /// A folder for the emulator's log of every traced address. The path is absolute.
    pub address_log: Option<PathBuf>,
    /// A socket for QEMU's monitor.
    pub monitor: Option<PathBuf>,
}

/// What the guest's init runs, as root.
pub enum GuestProgram {
    /// ptrec, with these arguments, which make it record into this folder.
    Recorder {
        folder: PathBuf,
        arguments: Vec<OsString>,
    },
    Unrecorded {
        name: OsString,
        arguments: Vec<OsString>,
    },
}
