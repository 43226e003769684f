//! How a run was recorded, as far as that decides whether it can be compared with another.

use std::fmt;
use std::time::Duration;

use ptrec_raw::RecordedSettings;

use crate::section::Kind;
use crate::stored::v1;
use crate::{GapCause, MarkerKind, Result, Trace, inference};

/// How a run was recorded. [`Trace::setup`] gives it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setup {
    /// Whether the recorder left no description, so that this one comes from what the trace shows.
    /// That is so for imports, and for recordings of ptrec's first release. `parts` may then lack reasons.
    pub is_derived: bool,
    /// Why the trace holds only a part of a run, in a fixed order. Empty for a whole run.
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
    /// The only syscalls whose kernel code was kept, sorted, where that is known. Empty means all kernel code.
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
            Self::StartAt(place) => write!(f, "--start-at {place}"),
            Self::StopAt(place) => write!(f, "--stop-at {place}"),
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

/// How a trace's threads end.
#[derive(Default)]
pub(crate) struct Endings {
    /// A thread was let go on purpose, and ran on.
    pub on_purpose: bool,
    pub at_size_limit: bool,
}

impl Endings {
    fn of(trace: &Trace) -> Result<Self> {
        let mut endings = Self::default();
        for thread in trace.threads() {
            let Some(chunk) = trace.chunks_of(thread.id).last() else { continue };
            let markers = trace.markers(chunk)?;
            if markers.last().is_none_or(|last| last.kind != MarkerKind::ThreadEnd { exited: false }) {
                continue;
            }
            let mut at_end = markers.iter().filter(|marker| marker.position == thread.instructions);
            match at_end
                .find_map(|marker| if let MarkerKind::Gap(gap) = &marker.kind { Some(gap) } else { None })
            {
                None => endings.on_purpose = true,
                Some(gap) => endings.at_size_limit |= gap.cause == GapCause::SizeLimit,
            }
        }
        Ok(endings)
    }
}

impl Trace {
    /// How the run was recorded. This reads markers, so keep the result.
    pub fn setup(&self) -> Result<Setup> {
        let endings = Endings::of(self)?;
        match self.optional::<v1::RecordedSettings>(Kind::SETTINGS)? {
            Some(settings) => Ok(Setup::new(settings, &endings)),
            None => inference::setup(self, &endings),
        }
    }
}

impl Setup {
    fn new(mut settings: RecordedSettings, endings: &Endings) -> Self {
        settings.only_syscalls.sort_unstable();
        settings.only_syscalls.dedup();
        let variable = |(name, digest)| Variable { name, digest };
        Self {
            is_derived: false,
            parts: parts(&settings, endings),
            cpuid: settings.cpuid,
            repeatable: settings.is_repeatable,
            emulated: settings.is_emulated,
            user_code: Some(settings.has_user_code),
            kernel_code: Some(settings.has_kernel_code),
            syscalls: Some(settings.only_syscalls),
            environment: settings.environment.map(|variables| variables.into_iter().map(variable).collect()),
        }
    }
}

/// A limit that the run stayed within leaves it whole, so the endings decide whether the limits count.
fn parts(settings: &RecordedSettings, endings: &Endings) -> Vec<Part> {
    let duration = settings.duration_nanos.map(Duration::from_nanos);
    let is_meant_to_end = settings.is_attached
        || settings.is_whole_machine
        || settings.stop_at.is_some()
        || duration.is_some()
        || settings.obeys_marks;
    let parts = [
        settings.is_attached.then_some(Part::Attached),
        settings.is_whole_machine.then_some(Part::WholeMachine),
        settings.start_at.clone().map(Part::StartAt),
        settings.stop_at.clone().map(Part::StopAt),
        duration.filter(|_| endings.on_purpose).map(Part::Duration),
        settings.max_size.filter(|_| endings.at_size_limit).map(Part::MaxSize),
        settings.obeys_marks.then_some(Part::Marks),
        settings.takes_snapshots.then_some(Part::Snapshots),
        settings.only.clone().map(Part::Only),
        (endings.on_purpose && !is_meant_to_end).then_some(Part::EndsEarly),
    ];
    parts.into_iter().flatten().collect()
}
