//! Looks up what `-e` and `--filter` name, in tracefs.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use ptrec_events::{Condition, Filter, Tracepoint, names_tracepoint, unknown_tracepoint};

use crate::perf::{Unavailable, access, read_tracefs};

/// An `-e`, with the filters that follow it.
#[derive(Clone, Debug)]
pub struct EventRequest {
    pub names: String,
    pub filters: Vec<String>,
}

/// A tracepoint that is to be recorded.
pub struct SelectedTracepoint {
    pub tracepoint: Tracepoint,
    /// The text of its `format` file.
    pub format: String,
    /// In the kernel's language.
    pub filter: Option<String>,
}

/// A tracepoint that several requests name is recorded once, where any of them wants it.
pub fn choose(requests: &[EventRequest]) -> Result<Vec<SelectedTracepoint>> {
    if requests.is_empty() {
        return Ok(Vec::new());
    }
    let listed = read_tracefs("available_events").map_err(|error| {
        let fix = "use sudo, with tracefs mounted on /sys/kernel/tracing, or use --engine vm";
        Unavailable::new(format!("-e: the kernel's tracepoints cannot be listed: {error}"), fix)
    })?;
    access::tracepoint_permission().context("-e")?;
    // By name: each tracepoint, and the condition of every request that names it.
    let mut wanted = BTreeMap::new();
    for request in requests {
        let named = named(&request.names, &listed)?.into_iter().map(load).collect::<Result<Vec<_>>>()?;
        let conditions = conditions(&named, &request.filters)?;
        for (one, condition) in named.into_iter().zip(conditions) {
            let (_, alternatives) = wanted.entry(one.tracepoint.name.clone()).or_insert((one, Vec::new()));
            alternatives.push(condition);
        }
    }
    let mut selected = Vec::new();
    for (mut one, alternatives) in wanted.into_values() {
        let condition = Condition::any(alternatives);
        if condition == Condition::NEVER {
            continue;
        }
        if condition != Condition::ALWAYS {
            one.filter = Some(one.tracepoint.kernel_filter(condition));
        }
        selected.push(one);
    }
    ensure!(!selected.is_empty(), "--filter can hold for no event, because none has all of its fields");
    Ok(selected)
}

/// The lines of `available_events` that a list of names with wildcards stands for.
fn named<'a>(names: &str, listed: &'a str) -> Result<Vec<&'a str>> {
    let mut found = Vec::new();
    for typed in names.split(',') {
        let before = found.len();
        found.extend(listed.lines().filter(|name| names_tracepoint(typed, name)));
        ensure!(found.len() > before, unknown_tracepoint("tracepoint", typed, listed.lines()).context("-e"));
    }
    Ok(found)
}

fn load(name: &str) -> Result<SelectedTracepoint> {
    let format = read_tracefs(&format!("events/{}/format", name.replacen(':', "/", 1)));
    let format = format.with_context(|| format!("cannot read the format of {name}"))?;
    Ok(SelectedTracepoint { tracepoint: Tracepoint::parse(name, &format)?, format, filter: None })
}

/// For each tracepoint, what must hold for it to pass all filters.
fn conditions(named: &[SelectedTracepoint], filters: &[String]) -> Result<Vec<Condition>> {
    let kinds: Vec<_> = named.iter().map(|selected| selected.tracepoint.filter_fields()).collect();
    let bind = |text: &String| Filter::parse(text)?.bind(&kinds);
    let bound = filters.iter().map(bind).collect::<Result<Vec<_>>>().context("--filter")?;
    Ok((0..named.len()).map(|kind| Condition::all(bound.iter().map(|each| each[kind].clone()))).collect())
}
