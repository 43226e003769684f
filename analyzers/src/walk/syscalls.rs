//! Puts each syscall together from its markers.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use ptrec_trace::{MachineId, Marker, MarkerKind, Segment, Syscall, Time};

use super::{Analyzer, Place};
use crate::Selection;
use crate::time::{Cost, Stopwatch};

/// One call, with as much as the trace knows of it.
pub(crate) struct MadeCall {
    pub call: Syscall,
    pub machine: MachineId,
    /// The number of the instruction that made it.
    pub number: u64,
    pub time: Time,
    pub arguments: Option<[u64; 6]>,
    pub inferred: bool,
    pub result: Option<i64>,
    pub cost: Cost,
    /// Of its own segment, which a gap or a guest can cut in pieces.
    pub kernel_instructions: Option<u64>,
}

pub(crate) trait CallSink {
    fn add(&mut self, made: MadeCall) -> Result<()>;
}

impl<F: FnMut(MadeCall) -> Result<()>> CallSink for &mut F {
    fn add(&mut self, made: MadeCall) -> Result<()> {
        self(made)
    }
}

/// Hands one thread's selected calls to a sink.
pub(crate) struct SyscallFollower<S> {
    sink: S,
    /// Those on which any call, selected or not, shows that results were recorded.
    pub machines_with_results: BTreeSet<MachineId>,
    stopwatch: Stopwatch,
    machine: MachineId,
    /// Each machine's call that is under way, and the stopwatch at its start. A guest runs inside a call of the host.
    open: BTreeMap<MachineId, (MadeCall, Cost)>,
    /// Calls that are over, and that the sink has not had.
    ended: Vec<MadeCall>,
}

impl<S: CallSink> SyscallFollower<S> {
    pub fn new(selection: &Selection, sink: S) -> Self {
        Self {
            sink,
            machines_with_results: BTreeSet::new(),
            stopwatch: Stopwatch::new(selection),
            machine: MachineId::default(),
            open: BTreeMap::new(),
            ended: Vec::new(),
        }
    }

    /// Hands over the calls that never returned.
    pub fn finish(mut self) -> Result<S> {
        let open = self.open.into_values().map(|(made, _)| made);
        self.ended.into_iter().chain(open).try_for_each(|made| self.sink.add(made))?;
        Ok(self.sink)
    }

    fn close(&mut self) {
        self.ended.extend(self.open.remove(&self.machine).map(|(made, _)| made));
    }
}

impl<S: CallSink> Analyzer for SyscallFollower<S> {
    fn marker(&mut self, marker: &Marker, place: &Place) -> Result<()> {
        self.machine = place.machine;
        self.unselected_marker(marker);
        let (now, machine) = (self.stopwatch.reading, place.machine);
        match (&marker.kind, self.open.get_mut(&machine)) {
            (&MarkerKind::Syscall { call, arguments, inferred }, _) => {
                let made = MadeCall {
                    call,
                    machine,
                    number: marker.position.saturating_sub(1),
                    time: marker.time,
                    arguments,
                    inferred,
                    result: None,
                    cost: Cost::default(),
                    kernel_instructions: None,
                };
                self.open.insert(machine, (made, now));
            }
            (MarkerKind::SegmentEnd(Segment::Syscall(_)), Some((made, start))) => {
                *made.kernel_instructions.get_or_insert(0) += place.segment_instructions();
                made.cost = now - *start;
            }
            (&MarkerKind::SyscallResult { value, .. }, Some((made, start))) => {
                (made.result, made.cost) = (Some(value), now - *start);
                self.close();
            }
            _ => {}
        }
        self.ended.drain(..).try_for_each(|made| self.sink.add(made))
    }

    fn unselected_marker(&mut self, marker: &Marker) {
        self.stopwatch.advance(marker);
        match marker.kind {
            MarkerKind::Machine(machine) => self.machine = machine,
            MarkerKind::Syscall { arguments, .. } => {
                self.machines_with_results.extend(arguments.map(|_| self.machine));
                self.close();
            }
            MarkerKind::SyscallResult { .. } => _ = self.machines_with_results.insert(self.machine),
            _ => {}
        }
    }
}
