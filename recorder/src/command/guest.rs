//! `--engine vm`, outside the guest.
//!
//! This ptrec records nothing, and so has no session. It hands its own command line to a second ptrec inside the
//! guest, which resolves it to the `pt` engine or the observer, and runs the same session as on a real machine.

use anyhow::{Context, Result};

use super::check;
use super::resolve::GuestRun;
use crate::engines::vm::GuestRunner;
use crate::messages::say;

/// Runs the job in a guest, and returns its exit status.
pub fn run(run: GuestRun) -> Result<u8> {
    let runner = GuestRunner::find(&run.guest)?;
    // The plugin relies on QEMU's internals, so a version that we do not know has to pass the self-test.
    if let Some(arguments) = &run.self_test_arguments
        && !runner.is_known_to_work()?
    {
        let version = runner.qemu_version();
        say(format_args!("QEMU {version} has not been tested with ptrec, so a self-test comes first"));
        check::compare_with_step(arguments).with_context(|| {
            format!("QEMU {version} does not work with the vm engine; QEMU 7.2, 10.0 and 11.1 do")
        })?;
        runner.remember_that_it_works();
    }
    runner.run(run.job)
}
