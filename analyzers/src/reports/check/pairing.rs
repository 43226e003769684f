//! Checks that markers pair up.

use ptrec_trace::{ChunkInfo, KernelSegment, MachineId, Marker, MarkerKind, Pass, Syscall};
use rustc_hash::FxHashMap;

use super::Problems;

/// The syscall that has no result yet.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum OpenSyscall {
    /// As at a thread's start, which may be inside one, and after a gap.
    #[default]
    Unknown,
    None,
    Known(Syscall),
}

impl OpenSyscall {
    fn may_be(self, call: Syscall) -> bool {
        self == Self::Unknown || self == Self::Known(call)
    }
}

#[derive(Default)]
pub(super) struct Pairing {
    has_started: bool,
    has_ended: bool,
    segments: Vec<KernelSegment>,
    open_call: OpenSyscall,
    machine: MachineId,
    /// The open calls of the machines that are not running.
    paused_calls: FxHashMap<MachineId, OpenSyscall>,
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
        let number = pass.number;
        let is_kernel = pass.run.address.is_kernel();
        problems.require(self.has_started && !self.has_ended, number, || {
            "it is outside the thread's life".to_owned()
        });
        let is_in_segment = !self.segments.is_empty();
        problems.require(!is_kernel || is_in_segment, number, || {
            "kernel code runs outside every kernel segment".to_owned()
        });
        problems.require(is_kernel || !is_in_segment, number, || {
            "user code runs inside a kernel segment".to_owned()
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
            MarkerKind::Syscall { call, .. } => self.open_call = OpenSyscall::Known(call),
            MarkerKind::SyscallResult { call, .. } => {
                require(self.open_call.may_be(call), "a result has no syscall");
                self.open_call = OpenSyscall::None;
            }
            MarkerKind::SegmentStart(segment) => {
                if let KernelSegment::Syscall(call) = segment {
                    require(self.open_call.may_be(call), "a segment's number is not its syscall's");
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
                self.paused_calls.insert(self.machine, self.open_call);
                self.machine = machine;
                self.open_call = self.paused_calls.remove(&machine).unwrap_or_default();
            }
            MarkerKind::Snapshot(number) => require(number > 0, "a snapshot has the number 0"),
            _ if marker.kind.skips_instructions() => {
                self.open_call = OpenSyscall::Unknown;
                self.paused_calls.clear();
            }
            _ => {}
        }
    }

    pub fn finish(&self, number: u64, problems: &mut Problems) {
        problems.require(self.has_ended, number, || "the thread has no end marker".to_owned());
        problems.require(self.segments.is_empty(), number, || "a kernel segment never ends".to_owned());
    }
}
