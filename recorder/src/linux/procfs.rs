//! Small facts from `/proc`.

use std::fs;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use ptrec_raw::{Pid, Tid};

/// Makes sure that an id means the same process in `/proc` as in our syscalls.
pub fn check_namespace() -> anyhow::Result<()> {
    let status = fs::File::open("/proc/self/status").and_then(Status::read).context(
        "cannot read /proc/self/status; ptrec needs a /proc of its own pid namespace (mount -t proc proc /proc)",
    )?;
    // The list has our id in the namespace of that /proc, and then in each one nested in it.
    ensure!(
        status.words("NSpid").count() <= 1 && status.number("Pid") == std::process::id().cast_signed(),
        "/proc belongs to another pid namespace, so its ids would name other processes; \
         mount one for this namespace, as `unshare --fork --pid --mount-proc` does"
    );
    Ok(())
}

pub fn path(tid: Tid, file: &str) -> PathBuf {
    format!("/proc/{tid}/{file}").into()
}

/// The thread's `comm`, or nothing if it is gone.
pub fn name(tid: Tid) -> Vec<u8> {
    try_name(tid).unwrap_or_default()
}

pub fn try_name(tid: Tid) -> io::Result<Vec<u8>> {
    let mut name = super::retry_shortage(|| fs::read(path(tid, "comm")))?;
    // The file ends in a newline.
    name.pop();
    Ok(name)
}

/// The path of the thread's program, or nothing if that is hidden.
pub fn program(tid: Tid) -> Vec<u8> {
    super::as_user_of(tid, || fs::read_link(path(tid, "exe"))).unwrap_or_default().into_os_string().into_vec()
}

/// The process that an id given by the user belongs to.
pub fn process_of(tid: Tid) -> anyhow::Result<Pid> {
    match Status::of(tid) {
        Ok(status) => Ok(Pid(status.number("Tgid"))),
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => bail!("there is no process {tid}"),
        Err(error) => Err(error).with_context(|| format!("cannot look at process {tid}")),
    }
}

pub fn processes() -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid)).collect()
}

pub fn threads(pid: Pid) -> io::Result<Vec<Tid>> {
    let entries = fs::read_dir(path(Tid(pid.0), "task"))?.collect::<io::Result<Vec<_>>>()?;
    Ok(entries.iter().filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Tid)).collect())
}

/// An entry of the auxiliary vector that the kernel gave the thread's program.
pub fn auxiliary(tid: Tid, key: u64) -> io::Result<Option<u64>> {
    let vector = super::as_user_of(tid, || fs::read(path(tid, "auxv")))?;
    let mut entries = vector.as_chunks::<8>().0.chunks_exact(2);
    Ok(entries.find(|entry| u64::from_le_bytes(entry[0]) == key).map(|entry| u64::from_le_bytes(entry[1])))
}

/// Yama's restriction on attaching, from 0 (none) to 3 (no tracing at all).
pub fn ptrace_scope() -> u8 {
    fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope")
        .ok()
        .and_then(|text| text.trim().parse().ok())
        .unwrap_or(0)
}

/// A thread's `status` file. A key that it lacks reads as empty, since kernels differ in which they have.
pub struct Status(String);

impl Status {
    /// Fails with ESRCH if the thread is gone, as ptrace would.
    pub fn of(tid: Tid) -> io::Result<Self> {
        match fs::File::open(path(tid, "status")).and_then(Self::read) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(super::gone()),
            result => result,
        }
    }

    pub(super) fn read(mut file: fs::File) -> io::Result<Self> {
        let mut bytes = Vec::with_capacity(2 << 10);
        file.read_to_end(&mut bytes)?;
        Ok(Self(String::from_utf8_lossy(&bytes).into_owned()))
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

    /// The first word after `key:`, or 0.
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

    pub fn has_other_seccomp_filters_than(&self, other: &Self) -> bool {
        ["Seccomp", "Seccomp_filters"].iter().any(|key| self.number(key) != other.number(key))
    }

    /// Whether the thread will never run again.
    pub fn is_ending(&self) -> bool {
        self.is_zombie() || self.number("CoreDumping") != 0
    }

    pub fn is_zombie(&self) -> bool {
        matches!(self.words("State").next(), Some("Z" | "X"))
    }
}
