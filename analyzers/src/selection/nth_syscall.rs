//! `--syscall NAME:N`, which chooses one call, from its `syscall` instruction to its result.

use anyhow::{Context, Result, anyhow, ensure};
use ptrec_cli::{counted, parse_count};
use ptrec_trace::{MachineId, Marker, MarkerKind, Syscall, Thread, ThreadId, Time};
use rustc_hash::FxHashMap;

use crate::context::ThreadContext;
use crate::filter::{TraceFilter, Windows, find_syscalls};
use crate::walk::{self, Analyzer, Needs};

/// The syscalls that `--syscall` names, and the N of `NAME:N`.
pub(super) fn parse_syscalls(values: &[String]) -> Result<(Vec<Syscall>, Option<u64>)> {
    let mut syscalls = Vec::new();
    let mut nth = None;
    for text in values {
        let Some((name, number)) = text.split_once(':') else {
            syscalls.extend(find_syscalls(text)?);
            continue;
        };
        syscalls.extend(find_syscalls(name)?);
        ensure!(values.len() == 1, "--syscall NAME:N picks one call, so it cannot stand in a list");
        nth = Some(parse_count(number).map_err(|why| anyhow!("--syscall {text}: {why}"))?);
    }
    Ok((syscalls, nth))
}

/// The instructions of the Nth call that the filter selects. Calls are counted from 1, in order of time.
pub(super) fn window(filter: &TraceFilter, nth: u64) -> Result<Windows> {
    let mut calls = Vec::new();
    let begin = |thread: &Thread| {
        Ok(CallFinder { window_end: filter.windows.of(thread.id).end, ..CallFinder::default() })
    };
    walk::in_parallel(filter, Needs::Markers, begin, |finder| {
        calls.extend(finder.calls);
        Ok(())
    })?;
    calls.sort_unstable();
    let call = nth.checked_sub(1).and_then(|index| calls.get(index as usize)).with_context(|| {
        let all = counted(calls.len() as u64, "call");
        format!("--syscall: there is no call {nth} among the {all}, counted from 1")
    })?;
    Ok(Windows::only(filter.trace, call.thread, call.start..call.end))
}

/// Calls sort by the order of these fields.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct FoundCall {
    time: Time,
    thread: ThreadId,
    /// The numbers of its `syscall` instruction, and of the first instruction after it returned.
    start: u64,
    end: u64,
}

/// Finds one thread's selected calls.
#[derive(Default)]
struct CallFinder {
    calls: Vec<FoundCall>,
    /// For each machine, the index of its call that has not ended.
    open: FxHashMap<MachineId, usize>,
    machine: MachineId,
    window_end: u64,
}

impl CallFinder {
    fn end_call(&mut self, number: u64) {
        if let Some(index) = self.open.remove(&self.machine) {
            self.calls[index].end = self.window_end.min(number);
        }
    }
}

impl Analyzer for CallFinder {
    fn marker(&mut self, marker: &Marker, context: &ThreadContext) -> Result<()> {
        self.machine = context.machine;
        self.unselected_marker(marker);
        if let MarkerKind::Syscall { .. } = marker.kind
            && let Some(start) = marker.position.checked_sub(1)
        {
            self.open.insert(context.machine, self.calls.len());
            self.calls.push(FoundCall {
                time: marker.time,
                thread: context.thread.id,
                start,
                end: self.window_end,
            });
        }
        Ok(())
    }

    fn unselected_marker(&mut self, marker: &Marker) {
        match marker.kind {
            MarkerKind::Machine(machine) => self.machine = machine,
            // Where results are not recorded, a call lasts until the next one's instruction.
            MarkerKind::Syscall { .. } => self.end_call(marker.position.saturating_sub(1)),
            MarkerKind::SyscallResult { .. } => self.end_call(marker.position),
            _ => {}
        }
    }
}
