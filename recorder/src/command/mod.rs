//! The `ptrec` command: from its arguments to its exit status.
//!
//! `flags` holds the arguments as they were typed. `resolve` turns them into settings, once, and refuses what cannot
//! work. Nothing outside this module sees a flag, so the layers below need not ask whether options fit together.

mod check;
mod flags;
mod front;
mod guest;
mod resolve;
mod status;

use std::process::ExitCode;

use anyhow::Result;
use clap::CommandFactory;
use ptrec_raw::RecordingWriter;

use crate::engines::vm;
use flags::Flags;
use resolve::WayToRecord;
use status::{FAILED, exit_status};

/// The definition of the command line, for the manual.
pub fn definition() -> clap::Command {
    Flags::command()
}

/// Runs the `ptrec` command.
pub fn main() -> ExitCode {
    if vm::guest::is_init() {
        return exit_status(vm::guest::run()).into();
    }
    match Flags::from_command_line() {
        Ok(flags) => exit_status(run(&flags)).into(),
        Err(error) => {
            // clap gives the help and the version as errors too, and prints those on standard output.
            error.print().ok();
            if error.use_stderr() { FAILED.into() } else { ExitCode::SUCCESS }
        }
    }
}

fn run(flags: &Flags) -> Result<u8> {
    if flags.check {
        return check::check(flags);
    }
    if flags.self_test {
        return check::self_test(flags);
    }
    // This comes before all that can fail, so that a script's next step cannot take an earlier run for this one.
    if flags.writes_recording() {
        RecordingWriter::set_aside(&flags.output)?;
    }
    match resolve::way_to_record(flags)? {
        WayToRecord::Here(session) => front::run(*session),
        WayToRecord::InGuest(run) => guest::run(*run),
    }
}
