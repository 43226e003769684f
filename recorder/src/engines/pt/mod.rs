//! The `pt` engine: Intel PT hardware, through Linux's perf interface. `docs/hardware.md` describes it.
//!
//! Each thread has a PT event with two rings. Three threads of ours form a pipeline: the drainer empties the rings,
//! the copier keeps the code that they mention, and the writer compresses and writes.

mod address_filter;
mod copier;
mod drainer;
mod engine;

use anyhow::Result;

use crate::engines::only::Only;
use crate::perf::{PtConfig, SyscallTracepoints};
use address_filter::AddressFilter;
pub use engine::Pt;

/// All that is settled before the program starts.
pub struct PtSettings {
    pub config: PtConfig,
    pub syscalls: Option<SyscallTracepoints>,
    /// The size of each ring, if the user has chosen one.
    pub ring_bytes: Option<u64>,
    filter: Option<AddressFilter>,
}

impl PtSettings {
    /// Fails if `only` is given and the unit has no address filters.
    pub fn new(
        config: PtConfig,
        syscalls: Option<SyscallTracepoints>,
        ring_bytes: Option<u64>,
        only: Option<Only>,
    ) -> Result<Self> {
        let filter = only.map(|only| AddressFilter::new(only, config.pmu.address_ranges)).transpose()?;
        Ok(Self { config, syscalls, ring_bytes, filter })
    }
}
