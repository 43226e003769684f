//! Resource limits: those that hold for ptrec itself, and those of a traced program.

use std::error::Error;
use std::fs;
use std::io;
use std::time::Duration;

use ptrec_cli::file_size;
use ptrec_raw::Tid;
use rustix::process::{self, Rlimit, getrlimit, setrlimit};

use super::{our_cpu_time, procfs};

/// A resource that `ulimit` limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    AddressSpace,
    CpuSeconds,
    Data,
    LockedMemory,
    OpenFiles,
    Processes,
}

impl Resource {
    pub(super) const ALL: [Self; 6] = [
        Self::AddressSpace,
        Self::CpuSeconds,
        Self::Data,
        Self::LockedMemory,
        Self::OpenFiles,
        Self::Processes,
    ];

    /// Our own soft limit, if there is one.
    pub fn our_limit(self) -> Option<u64> {
        getrlimit(self.kernel_name()).current
    }

    /// A thread's soft limit, if there is one. Unlike `prlimit`, the file answers for any user's threads.
    pub fn limit_of(self, tid: Tid) -> io::Result<Option<u64>> {
        let table = fs::read_to_string(procfs::path(tid, "limits"))?;
        let row = table.lines().find_map(|line| line.strip_prefix(self.row_name()));
        Ok(row.and_then(|row| row.split_whitespace().next()?.parse().ok()))
    }

    /// Raises our soft limit to the hard one.
    pub fn raise_ours(self) {
        let maximum = getrlimit(self.kernel_name()).maximum;
        // If this is refused, the lower limit stays, and errors that it causes name it.
        setrlimit(self.kernel_name(), Rlimit { current: maximum, maximum }).ok();
    }

    fn kernel_name(self) -> process::Resource {
        match self {
            Self::AddressSpace => process::Resource::As,
            Self::CpuSeconds => process::Resource::Cpu,
            Self::Data => process::Resource::Data,
            Self::LockedMemory => process::Resource::Memlock,
            Self::OpenFiles => process::Resource::Nofile,
            Self::Processes => process::Resource::Nproc,
        }
    }

    /// How its row in `/proc/PID/limits` begins.
    fn row_name(self) -> &'static str {
        match self {
            Self::AddressSpace => "Max address space",
            Self::CpuSeconds => "Max cpu time",
            Self::Data => "Max data size",
            Self::LockedMemory => "Max locked memory",
            Self::OpenFiles => "Max open files",
            Self::Processes => "Max processes",
        }
    }
}

/// An error's message, followed by the limit that is likely to have caused it.
pub fn explain(error: &anyhow::Error) -> String {
    with_limit(format!("{error:#}"), error.as_ref())
}

/// As [`explain`], for a message that the caller has made from the error.
pub fn with_limit(message: String, error: &(dyn Error + 'static)) -> String {
    let limit = std::iter::successors(Some(error), |error| (*error).source()).find_map(|cause| {
        match cause.downcast_ref() {
            Some(ptrec_raw::Error::Io { cause, .. }) => limit_behind(cause),
            _ => limit_behind(cause.downcast_ref()?),
        }
    });
    match limit {
        Some(limit) => format!("{message}; {limit}"),
        None => message,
    }
}

fn limit_behind(error: &io::Error) -> Option<String> {
    match error.raw_os_error()? {
        libc::EMFILE => Some(format!("`ulimit -n` allows {} open files", Resource::OpenFiles.our_limit()?)),
        libc::ENOMEM => our_memory_limit(),
        libc::EAGAIN => Some("raise `ulimit -u`, or the container's limit on processes".to_owned()),
        _ => None,
    }
}

/// The limit on our memory in words, if there is one.
pub fn our_memory_limit() -> Option<String> {
    let limits = [(Resource::AddressSpace, "-v"), (Resource::Data, "-d")];
    limits.into_iter().find_map(|(resource, flag)| {
        Some(format!("`ulimit {flag}` allows {}", file_size(resource.our_limit()?)))
    })
}

/// The CPU time that the supervisor may use before Linux kills it.
pub struct CpuBudget {
    pub limit: Duration,
}

impl CpuBudget {
    /// Letting all threads go takes time too, and so may the work in hand, such as copying a large library.
    const LARGEST_MARGIN: Duration = Duration::from_secs(10);

    /// `None` if there is no limit.
    pub fn new() -> Option<Self> {
        Resource::CpuSeconds.our_limit().map(|seconds| Self { limit: Duration::from_secs(seconds) })
    }

    /// Whether only a third of the time is left, or the largest margin if that is less.
    pub fn is_nearly_spent(&self) -> bool {
        let margin = (self.limit / 3).min(Self::LARGEST_MARGIN);
        our_cpu_time() + margin >= self.limit
    }
}
