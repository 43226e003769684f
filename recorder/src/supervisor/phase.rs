//! The phases of the window.

use ptrec_raw::GapCause;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Threads are followed, and run natively.
    Waiting,
    Open,
    /// Threads are let go, leaving a gap if there is a cause.
    Closed(Option<GapCause>),
}
