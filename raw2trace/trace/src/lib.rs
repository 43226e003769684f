//! Reads and writes ptrec's instruction traces.
pub mod symbols;
