//! What a recording came to.

use crate::statistics::Statistics;

/// What there is to tell the user at the end.
#[derive(Default)]
pub struct ObserverReport {
    /// How many threads were recorded.
    pub threads: u64,
    /// How often the kernel's records were lost.
    pub losses: u64,
    pub warnings: Vec<String>,
    pub statistics: Statistics,
}
