//! Checks that markers pair up.

use ptrec_trace::{ChunkInfo, MachineId, Marker, MarkerKind, Pass, Segment, Syscall};
use rustc_hash::FxHashMap;

use super::Problems;

#[derive(Default)]
pub(super) struct Pairing {
    has_started: bool,
    has_ended: bool,
    segments: Vec<Segment>,
    /// The syscall without a result yet. Unknown at a thread's start, which may be inside one, and after a gap.
    awaited: Option<Option<Syscall>>,
    machine: MachineId,
    /// The same for the machines that are not running.
    awaited_elsewhere: FxHashMap<MachineId, Option<Option<Syscall>>>,
    guests: usize,
}

impl Pairing {
    pub fn new(guests: usize) -> Self {
        Self { guests, ..Self::default() }
    }

    pub fn begin_chunk(&self, chunk: &ChunkInfo, problems: &mut Problems) {
        let agrees = chunk.start.segments == self.segments;
        problems.require(agrees, chunk.first_instruction, || {
            "the index has other kernel segments open".to_owned()
        });
        problems.require(chunk.start.machine == self.machine, chunk.first_instruction, || {
            "the index has another machine running".to_owned()
        });
    }

    #[inline]
    pub fn pass(&self, pass: &Pass, problems: &mut Problems) {
        let (number, is_kernel) = (pass.number, pass.run.address.is_kernel());
        problems.require(self.has_started && !self.has_ended, number, || {
            "it is outside the thread's life".to_owned()
        });
        problems.require(is_kernel != self.segments.is_empty(), number, || match is_kernel {
            true => "kernel code runs outside every kernel segment".to_owned(),
            false => "user code runs inside a kernel segment".to_owned(),
        });
    }

    pub fn marker(&mut self, marker: &Marker, problems: &mut Problems) {
        let mut require = |holds, what: &str| problems.require(holds, marker.position, || what.to_owned());
        let is_first = !std::mem::replace(&mut self.has_started, true);
        require(
            is_first == (marker.kind == MarkerKind::ThreadStart),
            "the thread's start is not its first marker",
        );
        require(!self.has_ended, "a marker follows the thread's end");
        match marker.kind {
            MarkerKind::ThreadEnd { .. } => self.has_ended = true,
            MarkerKind::Syscall { call, .. } => self.awaited = Some(Some(call)),
            MarkerKind::SyscallResult { call, .. } => {
                require(
                    self.awaited.replace(None).is_none_or(|it| it == Some(call)),
                    "a result has no syscall",
                );
            }
            MarkerKind::SegmentStart(segment) => {
                if let Segment::Syscall(call) = segment {
                    require(
                        self.awaited.is_none_or(|it| it == Some(call)),
                        "a segment's number is not its syscall's",
                    );
                }
                self.segments.push(segment);
            }
            MarkerKind::SegmentEnd(segment) => {
                require(
                    self.segments.pop() == Some(segment),
                    "a kernel segment ends that is not the innermost",
                );
            }
            MarkerKind::Machine(machine) => {
                require(machine.index() <= self.guests, "a machine runs that the trace does not list");
                require(self.segments.is_empty(), "a kernel segment is open when another machine takes over");
                self.awaited_elsewhere.insert(std::mem::replace(&mut self.machine, machine), self.awaited);
                self.awaited = self.awaited_elsewhere.remove(&machine).flatten();
            }
            MarkerKind::Snapshot(number) => require(number > 0, "a snapshot has the number 0"),
            MarkerKind::Gap(_) | MarkerKind::Filtered => {
                self.awaited = None;
                self.awaited_elsewhere.clear();
            }
            _ => {}
        }
    }

    pub fn finish(&self, number: u64, problems: &mut Problems) {
        problems.require(self.has_ended, number, || "the thread has no end marker".to_owned());
        problems.require(self.segments.is_empty(), number, || "a kernel segment never ends".to_owned());
    }
}
