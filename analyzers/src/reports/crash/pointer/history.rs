//! What a thread's markers say about when its instructions ran, and about writes that are no instructions.

use std::ops::Range;

use anyhow::Result;
use ptrec_trace::{MarkerKind, ThreadId, Time, Trace};

use crate::analysis::memory::{FinishedSyscall, SyscallPairer};

/// A part of a thread whose writes are unknown.
pub struct BlindSpot {
    /// It is empty where the instructions are missing too.
    pub numbers: Range<u64>,
    /// What to say of the thread.
    pub what: &'static str,
}

#[derive(Default)]
pub struct History {
    /// Each clock reading, with the number of the instruction after it. Both ascend.
    readings: Vec<(u64, Time)>,
    /// Those that touch memory, in order.
    syscalls: Vec<FinishedSyscall>,
    pub blind_spots: Vec<BlindSpot>,
}

impl History {
    pub fn read(trace: &Trace, thread: ThreadId) -> Result<Self> {
        let mut history = Self::default();
        let mut pairer = SyscallPairer::default();
        for chunk in trace.chunks_of(thread) {
            for marker in trace.markers(chunk)? {
                if marker.time > history.readings.last().map_or(Time(0), |(_, time)| *time) {
                    history.readings.push((marker.position, marker.time));
                }
                history.syscalls.extend(pairer.follow(&marker).filter(|call| {
                    let changes_pages = call.replaced().or(call.unmapped()).is_some();
                    changes_pages || call.buffer().is_some() || call.unseen_buffers().is_some()
                }));
                let (end, what) = match &marker.kind {
                    MarkerKind::Gap(gap) if gap.lacks_only_addresses() => {
                        (chunk.range().end, "has lost addresses")
                    }
                    MarkerKind::Gap(_) => (marker.position, "has a gap"),
                    MarkerKind::Filtered => (marker.position, "has instructions that were left out"),
                    MarkerKind::ThreadEnd { exited: false } => (marker.position, "was no longer recorded"),
                    _ => continue,
                };
                history.blind_spots.push(BlindSpot { numbers: marker.position..end, what });
            }
        }
        Ok(history)
    }

    /// The readings on both sides of an instruction.
    pub fn times_of(&self, number: u64) -> Range<Time> {
        let next = self.readings.partition_point(|(position, _)| *position <= number);
        let before = self.readings[..next].last().map_or(Time(0), |(_, time)| *time);
        before..self.readings.get(next).map_or(Time(u64::MAX), |(_, time)| *time)
    }

    pub fn times_of_spot(&self, spot: &BlindSpot) -> Range<Time> {
        let start = spot.numbers.start.checked_sub(1).map_or(Time(0), |number| self.times_of(number).start);
        start..self.times_of(spot.numbers.end).end
    }

    /// The instructions that may have run between two times, and a syscall that was under way at the first.
    pub fn numbers_during(&self, times: &Range<Time>) -> Range<u64> {
        let first = self.readings.partition_point(|(_, time)| *time <= times.start);
        let last = self.readings.partition_point(|(_, time)| *time < times.end);
        let start = self.readings[..first].last().map_or(0, |(position, _)| position.saturating_sub(1));
        start..self.readings.get(last).map_or(u64::MAX, |(position, _)| *position).max(start)
    }

    pub fn syscalls_in(&self, numbers: &Range<u64>) -> &[FinishedSyscall] {
        let later = &self.syscalls[self.syscalls.partition_point(|call| call.number < numbers.start)..];
        &later[..later.partition_point(|call| call.number < numbers.end)]
    }
}
