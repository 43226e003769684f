//! What draining finds that concerns more than the one stream.

use std::io;

use ptrec_raw::perf::SampleId;
use ptrec_raw::{Pid, SpaceId, Tid};

use crate::linux::Region;
use crate::perf::clock::Nanos;

pub const UNEXPECTED_SAMPLE_WARNING: &str = "this kernel's syscall tracepoints differ from their formats, \
    so syscalls lack their arguments and results";

/// The sideband of all streams, collected as they are drained. The drainer takes from the lists what it has handled.
#[derive(Default)]
pub struct Sideband {
    /// From `PERF_RECORD_MMAP2`.
    pub mappings: Vec<MappingChange>,
    pub missed_mappings: Vec<MissedMappings>,
    /// The new threads of `PERF_RECORD_FORK`.
    pub children: Vec<Tid>,
    /// From `PERF_RECORD_COMM`.
    pub renames: Vec<Rename>,
    /// From `PERF_RECORD_ITRACE_START`: who had a CPU when tracing of that whole CPU began.
    pub itrace_starts: Vec<SampleId>,
    /// Whether a syscall may have loaded code into the kernel.
    pub kernel_may_have_new_code: bool,
    pub status: DrainStatus,
}

/// A range was mapped, or its protection changed.
pub struct MappingChange {
    pub time: Nanos,
    pub space: SpaceId,
    pub tid: Tid,
    pub region: Region,
}

/// A thread's data ring was full, so changes to its address space may have gone unreported.
pub struct MissedMappings {
    pub since: Nanos,
    pub space: SpaceId,
    pub tid: Tid,
}

/// A thread got a new name. The kernel reports that to the thread that set it, which may be another.
pub struct Rename {
    pub id: SampleId,
    pub pid: Pid,
    /// The id with which the renamed thread's stream began, if `is_own`, and otherwise its present id.
    pub tid: Tid,
    /// Whether the thread renamed itself.
    pub is_own: bool,
    pub name: Vec<u8>,
}

/// How draining has gone since the recording began, for warnings and for `--stats`.
#[derive(Default)]
pub struct DrainStatus {
    /// How often a PT event's rings were emptied.
    pub drains: u64,
    /// The packets taken from AUX areas, in bytes.
    pub aux_bytes: u64,
    /// The records taken from PT events' data rings.
    pub records: u64,
    /// How often an AUX area was found full.
    pub truncations: u64,
    /// The number of `PERF_RECORD_LOST`, each of which stands for one record or more.
    pub record_losses: u64,
    pub vmx_was_on: bool,
    /// Whether a syscall's sample was not as its tracepoint's format says.
    pub saw_unexpected_sample: bool,
    /// The first error from disabling or enabling a PT event. Its stream has a gap there.
    pub ioctl_failure: Option<io::Error>,
}

impl DrainStatus {
    /// Warnings about what the kernel did not do as it should.
    pub fn kernel_warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.saw_unexpected_sample {
            warnings.push(UNEXPECTED_SAMPLE_WARNING.to_owned());
        }
        if let Some(error) = &self.ioctl_failure {
            warnings.push(format!(
                "tracing could not be stopped or started again, so the trace has gaps: {error}"
            ));
        }
        warnings
    }

    /// The counts, under their names in `--stats`.
    pub fn counts(&self) -> [(&'static str, u64); 5] {
        [
            ("aux-drains", self.drains),
            ("aux-bytes", self.aux_bytes),
            ("aux-truncations", self.truncations),
            ("perf-records", self.records),
            ("perf-record-losses", self.record_losses),
        ]
    }
}
