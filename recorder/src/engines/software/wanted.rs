//! Under `--only`, the addresses of one address space that are recorded.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use ptrec_raw::Address;

use crate::output::lock;

/// The translator adds to it before the code runs, and packers read it afterwards.
#[derive(Clone, Default)]
pub struct Wanted(Arc<Mutex<Vec<Range<Address>>>>);

impl Wanted {
    /// A mapping has begun to run, and these parts of it are wanted.
    pub fn replace(&self, mapping: &Range<Address>, ranges: Vec<Range<Address>>) {
        let mut all = lock(&self.0);
        all.retain(|range| range.start < mapping.start || mapping.end < range.end);
        all.extend(ranges);
    }

    pub fn range_at(&self, address: Address) -> Option<Range<Address>> {
        lock(&self.0).iter().find(|range| range.contains(&address)).cloned()
    }
}
