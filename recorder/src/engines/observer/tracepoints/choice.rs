//! Looks up what `-e` and `--filter` name, in tracefs.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use ptrec_events::{Condition, Filter, Tracepoint, names_tracepoint, unknown_tracepoint};

use super::Chosen;
use crate::engines::observer::options::EventRequest;
use crate::perf::Obstacle;
use crate::perf::events::read_tracefs;
use crate::perf::open_kernel_dummy;

/// A tracepoint that several requests name is recorded once, where any of them wants it.
pub fn choose(requests: &[EventRequest]) -> Result<Vec<Chosen>> {
    if requests.is_empty() {
        return Ok(Vec::new());
    }
    let listed = read_tracefs("available_events").map_err(|error| {
        let fix = "use sudo, with tracefs mounted on /sys/kernel/tracing, or use --engine vm";
        Obstacle::new(format!("-e: the kernel's tracepoints cannot be listed: {error}"), fix)
    })?;
    open_kernel_dummy().map_err(|error| Obstacle::from_open(&error, 1)).context("-e")?;
    let mut wanted = BTreeMap::new();
    for request in requests {
        let named = named(&request.names, &listed)?.into_iter().map(load).collect::<Result<Vec<_>>>()?;
        let conditions = conditions(&named, &request.filters)?;
        for (chosen, condition) in named.into_iter().zip(conditions) {
            wanted.entry(chosen.tracepoint.name.clone()).or_insert((chosen, Vec::new())).1.push(condition);
        }
    }
    let filtered = |(mut chosen, alternatives): (Chosen, _)| {
        let condition = Some(Condition::any(alternatives)).filter(|it| *it != Condition::NEVER)?;
        chosen.filter = (condition != Condition::ALWAYS).then(|| chosen.tracepoint.kernel_filter(condition));
        Some(chosen)
    };
    let chosen: Vec<_> = wanted.into_values().filter_map(filtered).collect();
    ensure!(!chosen.is_empty(), "--filter can hold for no event, because none has all of its fields");
    Ok(chosen)
}

fn named<'a>(names: &str, listed: &'a str) -> Result<Vec<&'a str>> {
    let mut found = Vec::new();
    for typed in names.split(',') {
        let before = found.len();
        found.extend(listed.lines().filter(|name| names_tracepoint(typed, name)));
        ensure!(found.len() > before, unknown_tracepoint("tracepoint", typed, listed.lines()).context("-e"));
    }
    Ok(found)
}

fn load(name: &str) -> Result<Chosen> {
    let format = read_tracefs(&format!("events/{}/format", name.replacen(':', "/", 1)));
    let format = format.with_context(|| format!("cannot read the format of {name}"))?;
    Ok(Chosen { tracepoint: Tracepoint::parse(name, &format)?, format, filter: None })
}

/// For each tracepoint, what must hold for it to pass all filters.
fn conditions(named: &[Chosen], filters: &[String]) -> Result<Vec<Condition>> {
    let kinds: Vec<_> = named.iter().map(|chosen| chosen.tracepoint.filter_fields()).collect();
    let bind = |text: &String| Filter::parse(text)?.bind(&kinds);
    let bound = filters.iter().map(bind).collect::<Result<Vec<_>>>().context("--filter")?;
    Ok((0..named.len()).map(|kind| Condition::all(bound.iter().map(|each| each[kind].clone()))).collect())
}
