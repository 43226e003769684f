//! Events as lines of text, the same while recording and in a report.

use std::borrow::Cow;

use ptrec_cli::printable;
use ptrec_raw::{StackFrame, Tid};

/// The line for an event, this many nanoseconds into the recording.
pub fn event(nanos: u64, tid: Tid, comm: &str, text: &str) -> String {
    format!("{:>11.6}  {:>7} {:15}  {}", nanos as f64 / 1e9, tid.0, printable(comm), printable(text))
}

/// The line for a call in the stack under an event.
pub fn call(function: &str, module: &str) -> String {
    format!("{:16}{} ({})", "", printable(function), printable(module))
}

/// What to call a sampled frame's function and module.
pub fn names(StackFrame { address, function, module }: &StackFrame) -> (Cow<'_, str>, &str) {
    let function = if function.is_empty() { address.to_string().into() } else { function.into() };
    (function, if module.is_empty() { "unknown" } else { module })
}
