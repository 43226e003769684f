//! One module a report, and what several of them say about a trace.

pub mod branches;
pub mod calls;
pub mod check;
pub mod coverage;
pub mod crash;
pub mod diff;
pub mod ending;
pub mod events;
pub mod gaps;
pub mod gate;
pub mod grep;
pub mod html;
pub mod isa;
pub mod latency;
pub mod opcode_mix;
pub mod outdated;
pub mod profile;
pub mod summary;
pub mod syscall_mix;
pub mod view;

use std::collections::BTreeMap;

use ptrec_trace::Trace;
use serde_json::Value;

use crate::output::Column;

/// One of the facts that the recorder noted.
fn fact<'t>(trace: &'t Trace, name: &str) -> Option<&'t str> {
    trace.info().facts.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
}

/// All of them, as a JSON object. A fact with several values has one a line.
pub(crate) fn facts(trace: &Trace) -> Value {
    let mut facts = BTreeMap::<&str, Vec<&str>>::new();
    trace.info().facts.iter().for_each(|(key, value)| facts.entry(key).or_default().push(value));
    facts.into_iter().map(|(key, values)| (key, values.join("\n"))).collect()
}

pub(crate) fn is_emulated(trace: &Trace) -> bool {
    trace.info().engine == "vm" || fact(trace, "emulated").is_some()
}

/// Why a trace has no kernel instructions, and how to get them. `None` if it has some.
pub(crate) fn why_no_kernel_code(trace: &Trace) -> Option<String> {
    let why = fact(trace, "no-kernel-code").unwrap_or("for that, record with `ptrec --engine vm --kernel`");
    let has_none = trace.chunks().iter().all(|chunk| chunk.kernel_instructions == 0);
    has_none.then(|| format!("this trace has no kernel code: {why}"))
}

/// The text shows it only where guests ran.
fn machine_column(trace: &Trace) -> Column {
    Column::text("machine").in_text_if(!trace.info().guests.is_empty())
}

/// A row of a table: the items of a JSON array, and then more.
fn row(first: Value, more: impl IntoIterator<Item = Value>) -> Value {
    let Value::Array(first) = first else { return first };
    first.into_iter().chain(more).collect()
}

pub(crate) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
