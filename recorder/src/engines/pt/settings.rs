//! What the `pt` engine is to do. It is settled before the program starts.

use anyhow::Result;

use super::address_filter::OnlyFilter;
use crate::engines::only::Only;
use crate::perf::PtConfig;

pub struct PtSettings {
    pub config: PtConfig,
    /// The size of each AUX area, if the user has chosen one.
    pub ring_bytes: Option<u64>,
    pub(super) filter: Option<OnlyFilter>,
}

impl PtSettings {
    /// Fails if `only` is given and the unit has no address filters.
    pub fn new(config: PtConfig, ring_bytes: Option<u64>, only: Option<Only>) -> Result<Self> {
        let filter = only.map(|only| OnlyFilter::new(only, config.pmu.address_ranges)).transpose()?;
        Ok(Self { config, ring_bytes, filter })
    }
}
