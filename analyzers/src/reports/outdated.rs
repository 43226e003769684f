//! Whether a trace is still that of the recording beside it.
//!
//! Files' times cannot tell, since copying a folder or restoring it from a cache changes them in any order.
//! So this compares what the trace says with what the recording's log says now.

use std::fs;

use ptrec_cli::shell_word;
use ptrec_raw::{Record, Recording};
use ptrec_trace::{TRACE_FILE, Trace};
use rustc_hash::FxHashSet;

/// The name of a recording's log, as `docs/recording-format.md` fixes it.
const LOG_FILE: &str = "recording";

/// A larger log is read only by gates, or if it is newer than the trace.
const LARGEST_CHEAP_FILE: u64 = 4 << 20;

/// Why the trace in a recording's folder does not stand for that recording, with the remedy.
pub fn explain(trace: &Trace) -> Option<String> {
    let path = std::path::absolute(trace.path()).ok()?;
    let folder = path.parent().filter(|_| path.ends_with(TRACE_FILE))?;
    // A trace needs no recording, so one that is missing or cannot be read says nothing against it.
    let recording = Recording::open(folder).ok()?;
    let reason = if is_of_another_run(trace, &recording) {
        "is of another run than the recording beside it"
    } else if was_converted_early(trace, &recording) {
        "was converted before its recording had ended"
    } else {
        return None;
    };
    let typed_folder = trace.path().parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(folder);
    let typed_folder = typed_folder.to_string_lossy();
    Some(format!("{} {reason}; run `raw2trace {}` again", trace.path().display(), shell_word(&typed_folder)))
}

/// As [`explain`], for reports that judge nothing. A log can be long, so they leave a large one unread.
pub fn explain_if_cheap(trace: &Trace) -> Option<String> {
    let own_time = trace.path().metadata().and_then(|about| about.modified()).ok()?;
    let folder = std::path::absolute(trace.path()).ok()?.parent()?.to_owned();
    let log = fs::metadata(folder.join(LOG_FILE)).ok()?;
    let is_newer = log.modified().is_ok_and(|time| time > own_time);
    if is_newer || log.len() <= LARGEST_CHEAP_FILE { explain(trace) } else { None }
}

fn is_of_another_run(trace: &Trace, recording: &Recording) -> bool {
    let mut readings = recording.records.iter().filter_map(|record| match record {
        Record::Clock { unix_nanos, .. } => Some(*unix_nanos),
        _ => None,
    });
    let end = trace.chunks().iter().map(|chunk| chunk.end_time.0).max().filter(|&time| time > 0);
    let ended_before = end.zip(readings.next()).is_some_and(|(end, start)| end < start);

    let recorded_tids: FxHashSet<_> = (recording.records.iter())
        .filter_map(|record| match record {
            Record::Stream { tid, .. } => Some(*tid),
            _ => None,
        })
        .collect();
    let has_other_threads = !recorded_tids.is_empty()
        && !trace.threads().is_empty()
        && !trace.threads().iter().any(|thread| recorded_tids.contains(&thread.tid));
    trace.info().command != recording.header.command || ended_before || has_other_threads
}

/// The exit status is the last thing that ptrec writes.
fn was_converted_early(trace: &Trace, recording: &Recording) -> bool {
    let status = recording.records.iter().rev().find_map(|record| match record {
        Record::End { status } => *status,
        _ => None,
    });
    status.is_some() && status != trace.info().status
}
