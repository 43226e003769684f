//! The public description of how a run was recorded.

use std::fmt;
use std::time::Duration;

/// How a run was recorded. [`Trace::setup`](crate::Trace::setup) gives it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setup {
    /// Whether the recorder left no description, so that this one comes from what the trace shows.
    /// That is so for imports, and for recordings of ptrec's first release. `parts` may then lack reasons.
    pub is_derived: bool,
    /// Why the trace holds only a part of a run, in a fixed order. It is empty for a whole run.
    pub parts: Vec<Part>,
    /// The level of features that `cpuid` showed the program, if they were limited.
    pub cpuid: Option<String>,
    /// Whether `--repeatable` was given.
    pub repeatable: bool,
    /// Whether the program ran in the vm engine's guest.
    pub emulated: bool,
    /// Whether user code was recorded, where that is known.
    pub user_code: Option<bool>,
    /// Whether kernel code was recorded, where that is known.
    pub kernel_code: Option<bool>,
    /// The only syscalls whose kernel code was kept, sorted, where that is known. An empty list means all kernel code.
    pub syscalls: Option<Vec<u32>>,
    /// The command's environment, sorted by name, where that is known.
    pub environment: Option<Vec<Variable>>,
}

/// An environment variable. Its value may be a secret, and is not kept.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Variable {
    /// Its name.
    pub name: Vec<u8>,
    /// A hash of its name and value, which is too short to give the value away.
    /// One change of value in 65,536 leaves it the same.
    pub digest: u16,
}

/// A reason why a trace holds only a part of a run. Its `Display` is a short phrase that stays the same.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    /// ptrec attached to a running process.
    Attached,
    /// Whole CPUs were recorded, whatever ran on them.
    WholeMachine,
    /// Recording began at this function or address.
    StartAt(String),
    /// Recording was to end at this function or address.
    StopAt(String),
    /// Recording ended early, and had this limit on time.
    Duration(Duration),
    /// Recording ended at this limit on size.
    MaxSize(u64),
    /// The program's own marks chose what was recorded.
    Marks,
    /// Only each thread's last instructions before each snapshot were kept.
    Snapshots,
    /// Only this function or module was recorded.
    Only(String),
    /// A thread ran on after the recording ended, and no known option says why.
    EndsEarly,
    /// In a derived description: the trace does not begin at a program's entry point.
    BeginsLate,
    /// In a derived description: instructions were left out on request.
    Filtered,
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Attached => f.write_str("attached with -p"),
            Self::WholeMachine => f.write_str("whole CPUs"),
            Self::StartAt(location) => write!(f, "--start-at {location}"),
            Self::StopAt(location) => write!(f, "--stop-at {location}"),
            Self::Duration(duration) => write!(f, "--duration {}s", duration.as_secs_f64()),
            Self::MaxSize(bytes) => write!(f, "--max-size {bytes}"),
            Self::Marks => f.write_str("PTREC_START marks"),
            Self::Snapshots => f.write_str("--snapshot"),
            Self::Only(code) => write!(f, "--only {code}"),
            Self::EndsEarly => f.write_str("ended before the program"),
            Self::BeginsLate => f.write_str("began after the program"),
            Self::Filtered => f.write_str("code left out on request"),
        }
    }
}
