//! Under `--only`, the addresses of one address space that are recorded.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use ptrec_raw::Address;

/// The supervisor adds a mapping's ranges before its code runs, and packer threads read them afterwards.
#[derive(Clone, Default)]
pub struct OnlyRanges(Arc<Mutex<Vec<Range<Address>>>>);

impl OnlyRanges {
    /// A mapping has begun to run, and these parts of it are recorded.
    pub fn replace(&self, mapping: &Range<Address>, ranges: Vec<Range<Address>>) {
        let mut all = self.0.lock();
        all.retain(|range| range.start < mapping.start || mapping.end < range.end);
        all.extend(ranges);
    }

    pub fn range_at(&self, address: Address) -> Option<Range<Address>> {
        self.0.lock().iter().find(|range| range.contains(&address)).cloned()
    }
}
