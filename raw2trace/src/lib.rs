//! The converter behind the raw2trace command.
//!
//! This crate is internal to ptrec and promises no stable interface. `docs/converter.md` describes how it works.
#![deny(unsafe_code)]

mod assemble;
mod command;
mod convert;
mod decode;
mod extract;
mod memory;
mod modules;
mod output;
mod packets;
mod perf_export;
mod pipeline;
mod source;

pub use command::{Options, main, run};
pub use perf_export::export_perf;

const COMMAND: &str = "raw2trace";

fn warn(message: impl std::fmt::Display) {
    ptrec_cli::say(COMMAND, format_args!("warning: {message}"));
}
