//! How a run was recorded, as far as that decides whether it can be compared with another.

mod description;
mod endings;
pub(crate) mod inference;

use std::time::Duration;

pub use description::{Part, Setup, Variable};
use endings::Endings;
use ptrec_raw::RecordedSettings;

use crate::section::Kind;
use crate::stored::v1;
use crate::{Result, Trace};

impl Trace {
    /// Returns how the run was recorded. This reads markers, so keep the result.
    ///
    /// # Errors
    ///
    /// This gives [`Error::Damaged`](crate::Error::Damaged) if a section that it reads is damaged, and
    /// [`Error::Io`](crate::Error::Io) if memory runs out.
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
