//! The recorder behind the `ptrec` command.
//!
//! This crate is internal to ptrec and promises no stable interface. `docs/architecture.md` explains its parts.

mod check;
mod engines;
mod front;
mod linux;
mod machine;
mod messages;
mod options;
mod output;
mod panic_point;
mod perf;
mod session;
mod statistics;
mod supervisor;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use engines::vm;
#[allow(unused_imports)] // TEMPORARY
use {engines::only, linux::elf, messages::say, messages::say_once, output::jit_files};

/// ptrec's status for its own failures, as `env` and `timeout` have it.
const FAILED: u8 = 125;

/// The definition of the command line, for the manual.
pub fn definition() -> clap::Command {
    options::Options::command()
}

/// Runs the `ptrec` command.
pub fn main() -> ExitCode {
    if vm::guest::is_init() {
        return exit_status(vm::guest::run()).into();
    }
    let mut options = match options::Options::try_parse() {
        Ok(options) => options,
        Err(error) => {
            error.print().ok();
            return if error.use_stderr() { FAILED } else { 0 }.into();
        }
    };
    if options.run_as.is_none() && !options.as_root {
        options.run_as = linux::User::behind_sudo();
    }
    let run = match options.engine {
        _ if options.check => check::check,
        _ if options.self_test => check::self_test,
        options::EngineName::Vm if options.vm.vm_inside.is_none() => vm::run,
        _ => front::run,
    };
    exit_status(run(&options)).into()
}

fn exit_status(result: anyhow::Result<u8>) -> u8 {
    result.unwrap_or_else(|error| {
        say(format_args!("error: {}", linux::limits::explain(&error)));
        error.downcast_ref::<linux::CannotRun>().map_or(FAILED, linux::CannotRun::status)
    })
}
