//! The converter behind the raw2trace command.
pub mod symbols;
