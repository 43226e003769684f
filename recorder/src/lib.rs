//! The recorder behind the `ptrec` command.
//!
//! This crate is internal to ptrec and promises no stable interface. `docs/architecture.md` explains its parts.

mod engine;
mod front;
mod linux;
mod machine;
mod options;
mod output;
mod session;
mod software;
mod supervisor;

use std::fmt::Display;
use std::process::ExitCode;

use clap::Parser;

/// ptrec's status for its own failures, as `env` and `timeout` have it.
const FAILED: u8 = 125;

/// Runs the `ptrec` command.
pub fn main() -> ExitCode {
    let options = match options::Options::try_parse() {
        Ok(options) => options,
        Err(error) => {
            error.print().ok();
            return if error.use_stderr() { FAILED } else { 0 }.into();
        }
    };
    exit_status(front::run(&options)).into()
}

fn exit_status(result: anyhow::Result<u8>) -> u8 {
    result.unwrap_or_else(|error| {
        ptrec_cli::report_error("ptrec", &error);
        error.downcast_ref::<linux::CannotRun>().map_or(FAILED, linux::CannotRun::status)
    })
}

fn say(message: impl Display) {
    ptrec_cli::say("ptrec", message);
}
