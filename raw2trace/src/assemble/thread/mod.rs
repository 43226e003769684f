//! The state machine that turns what happened in one thread into the trace's markers.
//!
//! A [`ThreadState`] is given one [`ThreadInput`] after another, in the order of the path, and appends markers. It
//! needs no recording and no packets: what differs between sources reaches it as
//! [capabilities](crate::source::Capabilities). `tests.rs` is a table of inputs and the markers that they give. Only
//! `recorder` segments need the instructions themselves, which `assemble/chunk.rs` shows to `recorder.rs` directly.
//!
//! Its state has two parts that change independently:
//!
//! - Whether the path is being traced, and if not, why. `tracing.rs` has the states and their transitions.
//! - The stack of open kernel segments. `segments.rs` says how those are cut, and `recorder.rs` adds one special kind.
//!
//! `events.rs` says how the recording's events find their positions, and `input.rs` leads from each input to its code.

mod events;
mod input;
mod machine;
mod recorder;
mod segments;
mod state;
#[cfg(test)]
mod tests;
mod tracing;
mod unanchored;

pub use input::ThreadInput;
pub use state::{ThreadEnvironment, ThreadState};
