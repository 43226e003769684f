//! Finds the paths that the program really takes through its hot code, so that each can become one long fragment.
//!
//! A first translation ends at every call, return and taken branch, and each such end costs the program a log entry and
//! the packer a template. A *hot path* (DynamoRIO would say a trace) runs on through all of these, and logs once.
//!
//! The log is an exact profile that costs nothing, so no counters are emitted. Now and then a full chunk is taken as a
//! *sample*, and each entry in it is a *visit* to a fragment. [`selector`] decides which fragments are hot, and
//! [`growth`] works out which way most visits to such a fragment go on. The result replaces that fragment. A hot path
//! is sampled like any other fragment, so it can be replaced in turn when the program's habits change.
//!
//! Nothing here affects what is recorded. A poor choice costs only time.

mod growth;
mod sample;
mod selector;
#[cfg(test)]
mod tests;

pub use growth::HotPath;
pub use selector::HotPathSelector;
