//! Why a region has not run.

use std::io;

/// Why a region has not run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The `ptrec` command could not be run.
    #[error("cannot run ptrec: {0}; install it, or put its path in the environment variable PTREC")]
    NoCommand(#[source] io::Error),
    /// ptrec could not attach, for the reason that it gave.
    #[error("{0}")]
    NotStarted(String),
}
