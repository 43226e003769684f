//! What the observer is to do. It is settled before the command starts.

use std::collections::BTreeSet;

use perf_event::events::Software;
use ptrec_raw::Pid;

use super::tracepoints::{SampledStacks, SelectedTracepoint};
use crate::perf::{EventTarget, ParanoidLevel, PtConfig, Unavailable};

pub struct ObserverSettings {
    pub online_cpus: BTreeSet<u32>,
    /// Those whose work is recorded. What changes code is followed on all.
    pub cpus: BTreeSet<u32>,
    /// Processes that are not recorded, such as ptrec itself.
    pub left_out: BTreeSet<Pid>,
    /// How PT traces those CPUs, if instructions are recorded.
    pub pt: Option<PtConfig>,
    /// Whether threads' lives go into the recording. An engine's supervisor writes them itself.
    pub records_tasks: bool,
    /// Whether the files that processes map are copied into the recording.
    pub keeps_user_code: bool,
    pub keeps_kernel_code: bool,
    pub tracepoints: Vec<SelectedTracepoint>,
    pub stacks: SampledStacks,
    /// Whether tracepoints are printed as they arrive.
    pub is_live: bool,
    /// What `--buffer-size` says.
    pub ring_bytes: Option<u64>,
}

impl ObserverSettings {
    /// Whether the kernel's reports of threads and their mappings are needed.
    pub fn follows_tasks(&self) -> bool {
        self.records_tasks || self.stacks == SampledStacks::Both
    }

    /// Finds out whether we may watch a whole CPU, by opening an event on one.
    pub fn try_whole_cpu(&self) -> Result<(), Unavailable> {
        let cpu = self.cpus.first().copied().unwrap_or(0);
        let probe = EventTarget::Cpu(cpu).builder(Software::DUMMY).build();
        probe.map(drop).map_err(|error| Unavailable::from_open(&error, ParanoidLevel::WholeCpu))
    }
}
