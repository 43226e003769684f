//! A chunk's addresses: its words, and the summary by which a search skips it.
//!
//! `stored/addresses.rs` explains how words are stored, and `write/addresses/` is the reverse of `words`.

pub(crate) mod sites;
mod summary;
mod words;

pub use summary::AccessSummary;
pub(crate) use summary::{LARGEST_SMALL_ACCESS, SummaryBuilder};
pub use words::WordReader;
