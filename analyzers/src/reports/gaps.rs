//! What a trace lacks. Every report shows all of it, whatever is selected.

use std::collections::BTreeMap;

use anyhow::Result;
use ptrec_trace::operand::ADDRESSES_LOST;
use ptrec_trace::{MarkerKind, Trace};
use serde_json::json;

use crate::facts::gap_count;
use crate::output::{Column, Table, counted};

/// Each gap, in a table.
pub fn table(trace: &Trace) -> Result<Table> {
    let mut rows = Vec::new();
    for chunk in trace.chunks().iter().filter(|chunk| chunk.gaps > 0) {
        for marker in trace.markers(chunk)? {
            if let MarkerKind::Gap(gap) = marker.kind {
                let tid = trace.threads()[chunk.thread.index()].tid.0;
                let address = gap.address.map(|it| it.to_string());
                rows.push(json!([tid, marker.position, address, gap.cause.to_string()]));
            }
        }
    }
    let columns = [
        Column::id("tid"),
        Column::id("n").titled("before instruction"),
        Column::text("address"),
        Column::name("cause"),
    ];
    Ok(Table::new(columns, rows).keyed("gap_list").titled("Gaps"))
}

pub fn warning(trace: &Trace) -> Option<String> {
    let gaps = gap_count(trace);
    if gaps == 0 {
        return None;
    }
    let mut causes = BTreeMap::<String, u64>::new();
    for chunk in trace.chunks().iter().filter(|chunk| chunk.gaps > 0) {
        // The index has the number of gaps, so a damaged chunk costs only their causes.
        for marker in trace.markers(chunk).unwrap_or_default() {
            if let MarkerKind::Gap(gap) = marker.kind {
                *causes.entry(gap.cause.to_string()).or_default() += 1;
            }
        }
    }
    let lacks_only_addresses = causes.get(ADDRESSES_LOST) == Some(&gaps);
    let causes: Vec<String> = causes.iter().map(|(cause, count)| format!("{cause}: {count}")).collect();
    Some(format!(
        "warning: the trace has {} ({}), so {} that it lacks",
        counted(gaps, "gap"),
        causes.join(", "),
        if lacks_only_addresses { "accesses were made" } else { "instructions ran" }
    ))
}

/// The loss that no gap marks, in phrases. Only the first release's raw2trace left any.
pub fn unmarked(trace: &Trace) -> Result<Vec<String>> {
    if !trace.setup()?.is_derived {
        return Ok(Vec::new());
    }
    Ok(trace.unmarked_loss()?.iter().map(ToString::to_string).collect())
}

pub fn unmarked_warning(losses: &[String]) -> Option<String> {
    let first = losses.first()?;
    Some(format!(
        "warning: instructions are missing in {} that no gap marks ({first}); run raw2trace again to mark them",
        counted(losses.len() as u64, "place")
    ))
}
