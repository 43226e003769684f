//! The settings that all PT events of a recording share.

use std::io;

use perf_event::Counter;
use perf_event::events::Software;

use super::open::EventTarget;
use super::pmu::{Pmu, PtTerms};
use super::syscalls::SyscallTracepoints;

/// What PT is to trace, and how: what `-e intel_pt/TERMS/uk` says to perf.
#[derive(Clone, Debug)]
pub struct PtConfig {
    pub pmu: Pmu,
    pub terms: PtTerms,
    /// Whether user code is traced.
    pub user: bool,
    /// Whether kernel code is traced.
    pub kernel: bool,
    /// The tracepoints that give syscalls their arguments and results, if those are recorded beside the packets.
    pub syscalls: Option<SyscallTracepoints>,
}

impl PtConfig {
    /// Opens a PT event. It is disabled, because the driver can start only once it has an AUX area.
    pub fn open(&self, target: EventTarget, aux_bytes: u64) -> io::Result<Counter> {
        // The builder has no constructor for a PMU's own type, so that of a dummy event is overwritten.
        let mut builder = target.builder(Software::DUMMY);
        builder.attrs_mut().type_ = self.pmu.event_type;
        builder.attrs_mut().config = self.pmu.config(self.terms, aux_bytes);
        builder.enabled(false).exclude_user(!self.user).exclude_kernel(!self.kernel);
        // The drainer is woken at a quarter, which leaves the rest for the time that it takes to come.
        builder.sample_period(1).aux_watermark((aux_bytes / 4) as u32).build()
    }
}
