//! Small facts from `/proc`.

use std::fs;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use ptrec_raw::{Pid, Tid};

pub fn path(tid: Tid, file: &str) -> PathBuf {
    format!("/proc/{tid}/{file}").into()
}

/// The thread's `comm`, or nothing if it is gone.
pub fn name(tid: Tid) -> Vec<u8> {
    let mut name = fs::read(path(tid, "comm")).unwrap_or_default();
    name.pop();
    name
}

/// The path of the thread's program, or nothing if that is hidden.
pub fn program(tid: Tid) -> Vec<u8> {
    fs::read_link(path(tid, "exe")).unwrap_or_default().into_os_string().into_vec()
}

pub fn processes() -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid)).collect()
}

pub fn threads(pid: Pid) -> io::Result<Vec<Tid>> {
    let entries = fs::read_dir(path(Tid(pid.0), "task"))?;
    Ok(entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Tid)).collect())
}

/// An entry of the auxiliary vector that the kernel gave the thread's program.
pub fn auxiliary(tid: Tid, key: u64) -> Option<u64> {
    let vector = fs::read(path(tid, "auxv")).ok()?;
    let entry =
        vector.as_chunks::<8>().0.chunks_exact(2).find(|entry| u64::from_le_bytes(entry[0]) == key)?;
    Some(u64::from_le_bytes(entry[1]))
}

/// Yama's restriction on attaching, from 0 (none) to 3 (no tracing at all).
pub fn ptrace_scope() -> u8 {
    fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope")
        .ok()
        .and_then(|text| text.trim().parse().ok())
        .unwrap_or(0)
}

/// A thread's `status` file.
pub struct Status(String);

impl Status {
    pub fn of(tid: Tid) -> io::Result<Self> {
        match fs::read(path(tid, "status")) {
            Ok(bytes) => Ok(Self(String::from_utf8_lossy(&bytes).into_owned())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(super::gone()),
            Err(error) => Err(error),
        }
    }

    pub fn ours() -> io::Result<Self> {
        Self::of(Tid(std::process::id().cast_signed()))
    }

    /// The words after `key:`.
    pub fn words(&self, key: &str) -> impl Iterator<Item = &str> {
        self.0
            .lines()
            .find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))
            .unwrap_or_default()
            .split_whitespace()
    }

    pub fn number(&self, key: &str) -> i32 {
        self.words(key).next().and_then(|word| word.parse().ok()).unwrap_or(0)
    }

    /// The effective id, of `Uid` or `Gid`.
    pub fn effective(&self, key: &str) -> u32 {
        self.words(key).nth(1).and_then(|word| word.parse().ok()).unwrap_or(u32::MAX)
    }

    /// A set of signals or capabilities.
    pub fn mask(&self, key: &str) -> u64 {
        self.words(key).next().and_then(|word| u64::from_str_radix(word, 16).ok()).unwrap_or(0)
    }

    pub fn may_trace_anyone(&self) -> bool {
        const CAP_SYS_PTRACE: u64 = 1 << 19;
        self.mask("CapEff") & CAP_SYS_PTRACE != 0
    }

    pub fn is_zombie(&self) -> bool {
        matches!(self.words("State").next(), Some("Z" | "X"))
    }
}

/// Whether running this file would give the thread another user or group, which Linux withholds under our tracing.
pub fn would_lose_privilege(tid: Tid, program: &std::path::Path) -> bool {
    let Ok(file) = fs::metadata(program) else { return false };
    let (sets_user, sets_group) = (file.mode() & libc::S_ISUID != 0, file.mode() & libc::S_ISGID != 0);
    (sets_user || sets_group)
        && Status::ours().is_ok_and(|ours| !ours.may_trace_anyone())
        && Status::of(tid).is_ok_and(|status| {
            let changes = (sets_user && file.uid() != status.effective("Uid"))
                || (sets_group && file.gid() != status.effective("Gid"));
            changes && status.number("NoNewPrivs") == 0
        })
}
