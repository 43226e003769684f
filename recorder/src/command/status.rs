//! ptrec's exit status.

use anyhow::Result;

use crate::linux::{CannotRun, limits};
use crate::messages::say;

/// ptrec's status for its own failures, as `env` and `timeout` have it.
pub const FAILED: u8 = 125;

/// The status to exit with. An error is printed first.
pub fn exit_status(result: Result<u8>) -> u8 {
    result.unwrap_or_else(|error| {
        say(format_args!("error: {}", limits::explain(&error)));
        error.downcast_ref::<CannotRun>().map_or(FAILED, CannotRun::status)
    })
}
