//! The selectors that choose instruction numbers.

use anyhow::{Context, Result, anyhow, bail, ensure};
use ptrec_cli::parse_count;
use ptrec_trace::{InstructionId, MachineId, Marker, MarkerKind, Syscall, Thread, ThreadId, Time};
use rustc_hash::FxHashMap;

use super::{NamedCode, Selection, Selectors, find_syscalls, snapshots};
use crate::output::counted;
use crate::time::{Timeline, origin};
use crate::{Analyzer, Needs, Place};

/// The syscalls that `--syscall` names, and the N of `NAME:N`.
pub(super) fn parse_syscalls(names: &[String]) -> Result<(Vec<Syscall>, Option<u64>)> {
    let (mut syscalls, mut nth) = (Vec::new(), None);
    for text in names {
        let (name, number) =
            text.split_once(':').map_or((&**text, None), |(name, number)| (name, Some(number)));
        syscalls.extend(find_syscalls(name)?);
        if let Some(number) = number {
            ensure!(names.len() == 1, "--syscall NAME:N picks one call, so it cannot stand in a list");
            nth = Some(parse_count(number).map_err(|why| anyhow!("--syscall {text}: {why}"))?);
        }
    }
    Ok((syscalls, nth))
}

impl Selection<'_> {
    pub(super) fn narrow_windows(&mut self, selectors: &Selectors) -> Result<()> {
        if let Some(number) = selectors.snapshot {
            self.narrow_to_snapshot(number)?;
        }
        if let Some(times) = &selectors.time {
            let origin = origin(self.trace)?;
            ensure!(origin.0 > 0, "this trace has no clock; select with --skip and --limit");
            let [from, to] = [times.start, times.end].map(|time| Time(origin.0.saturating_add(time)));
            for thread in self.threads().collect::<Vec<_>>() {
                let mut timeline = Timeline::read(self.trace, thread.id)?;
                let [start, end] = [from, to].map(|time| timeline.number_at(time, thread.instructions));
                let before = self.window(thread.id);
                let window = start.max(before.start)..end.min(before.end);
                self.windows[thread.id.index()] = Some(window).filter(|window| !window.is_empty());
            }
        }
        if let Some(name) = &selectors.from {
            self.begin_at(name)?;
        }
        for slot in &mut self.windows {
            let Some(window) = slot.as_mut().filter(|window| !window.is_empty()) else { continue };
            window.start = window.end.min(window.start.saturating_add(selectors.skip.unwrap_or(0)));
            window.end = window.end.min(window.start.saturating_add(selectors.limit.unwrap_or(u64::MAX)));
            window.start = window.start.max(window.end.saturating_sub(selectors.last.unwrap_or(u64::MAX)));
            slot.take_if(|window| window.is_empty());
        }
        if self.threads().next().is_none() && !self.trace.threads().is_empty() {
            let longest = self.trace.threads().iter().map(|thread| thread.instructions).max().unwrap_or(0);
            self.notes.push(format!(
                "the selection is empty; the longest thread has {}",
                counted(longest, "instruction")
            ));
        }
        Ok(())
    }

    fn narrow_to_snapshot(&mut self, number: u32) -> Result<()> {
        let mut snapshots = snapshots(self.trace)?;
        let (first, last) = (snapshots.keys().next().copied(), snapshots.keys().next_back().copied());
        let Some(snapshot) = snapshots.remove(&number) else {
            match first.zip(last) {
                None => bail!("this trace has no snapshots; `ptrec --snapshot SIZE` takes them"),
                Some((first, last)) => {
                    bail!("there is no snapshot {number}; the first is {first}, and the last {last}")
                }
            }
        };
        let chosen = std::mem::take(&mut self.windows);
        self.windows = vec![None; chosen.len()];
        for (thread, numbers) in snapshot.threads.into_iter().filter(|(id, _)| chosen[id.index()].is_some()) {
            self.windows[thread.index()] = Some(numbers);
        }
        self.snapshot_windows = Some(self.windows.clone());
        Ok(())
    }

    fn begin_at(&mut self, name: &str) -> Result<()> {
        let functions = self.functions()?;
        let named = NamedCode::find(functions, &[], &[name.to_owned()])?;
        let ids = (0..self.trace.instructions().len() as u32).map(InstructionId);
        let keys: Vec<_> = ids.map(|id| named.functions[functions.of(id).index()].then_some(0)).collect();
        let mut windows = vec![None; self.windows.len()];
        for first in self.first_uses(&keys, 1)? {
            windows[first.thread.index()] = Some(first.number..self.window(first.thread).end);
        }
        ensure!(windows.iter().any(Option::is_some), "--from {name}: it never ran in the selected threads");
        self.windows = windows;
        Ok(())
    }

    /// Narrows to one call, from its `syscall` instruction to its result. Calls are counted in order of time.
    pub(super) fn narrow_to_call(&mut self, nth: u64) -> Result<()> {
        let mut calls = Vec::new();
        // A call is chosen whatever `--segment` then keeps of it.
        let segments = std::mem::take(&mut self.context.segments);
        let begin =
            |thread: &Thread| Ok(CallFinder { end: self.window(thread.id).end, ..CallFinder::default() });
        let found = self.analyze(Needs::Markers, begin, |finder| {
            calls.extend(finder.calls);
            Ok(())
        });
        self.context.segments = segments;
        found?;
        calls.sort_unstable();
        let &(_, thread, start, end) =
            nth.checked_sub(1).and_then(|index| calls.get(index as usize)).with_context(|| {
                format!(
                    "--syscall: there is no call {nth} among the {}, counted from 1",
                    counted(calls.len() as u64, "call")
                )
            })?;
        self.windows.fill(None);
        self.windows[thread.index()] = Some(start..end);
        Ok(())
    }
}

/// Finds when each selected call was made, its thread, and the numbers at which it begins and ends.
#[derive(Default)]
struct CallFinder {
    calls: Vec<(Time, ThreadId, u64, u64)>,
    /// Each machine's call that has not ended.
    open: FxHashMap<MachineId, usize>,
    machine: MachineId,
    end: u64,
}

impl Analyzer for CallFinder {
    fn marker(&mut self, marker: &Marker, place: &Place) -> Result<()> {
        self.machine = place.machine;
        self.unselected_marker(marker);
        if let (MarkerKind::Syscall { .. }, Some(before)) = (&marker.kind, marker.position.checked_sub(1)) {
            self.open.insert(place.machine, self.calls.len());
            self.calls.push((marker.time, place.thread.id, before, self.end));
        }
        Ok(())
    }

    fn unselected_marker(&mut self, marker: &Marker) {
        let end = match marker.kind {
            MarkerKind::Machine(machine) => return self.machine = machine,
            MarkerKind::Syscall { .. } => marker.position.saturating_sub(1),
            MarkerKind::SyscallResult { .. } => marker.position,
            _ => return,
        };
        if let Some(index) = self.open.remove(&self.machine) {
            self.calls[index].3 = self.end.min(end);
        }
    }
}
