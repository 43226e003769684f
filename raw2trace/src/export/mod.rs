//! What is written from a source without decoding it.

pub mod extract;
pub mod packets;
pub mod perf_data;
mod streams;
