//! The last write to some bytes before a load, by any thread of the process.
//!
//! Within a thread the order is exact. Between threads, all that is known of an instruction is that it ran between two
//! clock readings. So each thread offers its last write that may have come before the load, and its last that surely
//! did. A write is ruled out only if another surely came between it and the load. If several remain, all are reported.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::Result;
use ptrec_cli::counted;
use ptrec_trace::operand::OperandTable;
use ptrec_trace::{AccessKind, Address, ThreadId, Time, Trace};

use super::writes::{PastWrite, Writes, by_syscall, common, written_by};
use crate::analysis::memory::{AddressSpaces, FinishedSyscall, SpaceId, SyscallInstructions, ThreadPoint};

/// No more of the writes that the clock cannot order are reported, and no more doubts.
const MOST_LISTED: usize = 4;

#[derive(Default)]
pub struct LastWrite {
    /// Each of these may be the last. The one that began latest comes first.
    pub writes: Vec<PastWrite>,
    /// Why the first may not be the last.
    pub doubts: Vec<String>,
}

pub struct WriteSearch<'t> {
    trace: &'t Trace,
    spaces: &'t AddressSpaces,
    writes: Writes<'t>,
    /// The threads of the space that is being searched, with their instructions there.
    threads: Vec<(ThreadId, Range<u64>)>,
}

impl<'t> WriteSearch<'t> {
    pub fn new(
        trace: &'t Trace,
        operands: &'t OperandTable,
        spaces: &'t AddressSpaces,
        space: SpaceId,
    ) -> Result<Self> {
        let mut search = Self { trace, spaces, writes: Writes::new(trace, operands), threads: Vec::new() };
        search.enter(space)?;
        Ok(search)
    }

    fn enter(&mut self, space: SpaceId) -> Result<()> {
        self.threads = self.spaces.threads_of(space).collect();
        self.threads.iter().try_for_each(|(thread, _)| self.writes.add_thread(*thread))
    }

    /// Whether no syscall and no other thread may have written the bytes between two instructions of a thread.
    pub fn is_undisturbed(
        &mut self,
        thread: ThreadId,
        numbers: Range<u64>,
        bytes: &Range<Address>,
    ) -> Result<bool> {
        let history = self.writes.history(thread);
        let disturbs = |call: &FinishedSyscall| {
            written_by(call, bytes).is_some() || call.unseen_buffers() == Some(AccessKind::Write)
        };
        if history.syscalls_in(&numbers).iter().any(disturbs) {
            return Ok(false);
        }
        let times = history.times_of(numbers.start).start..history.times_of(numbers.end).end;
        for index in 0..self.threads.len() {
            let (other, in_space) = self.threads[index].clone();
            if other != thread {
                let numbers = common(&in_space, &self.writes.history(other).numbers_during(&times));
                if self.writes.last_in(other, numbers, bytes)?.is_some_and(|it| it.times.end > times.start) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// A process that has not written the bytes has them from its parent, where the search goes on.
    pub fn last_write(&mut self, mut load: ThreadPoint, bytes: &Range<Address>) -> Result<LastWrite> {
        let mut found = LastWrite::default();
        if self.spaces.was_shared(self.spaces.at(load), bytes) {
            found
                .doubts
                .push("the place is in a shared mapping, which another process may have written".to_owned());
        }
        loop {
            let space = self.spaces.at(load);
            self.enter(space)?;
            found.writes = self.candidates(load, bytes)?;
            found.doubts.extend(self.doubts(&found.writes, load));
            match self.spaces.forked_at(space) {
                Some(fork) if found.writes.is_empty() => load = fork,
                _ => break,
            }
        }
        found.writes.truncate(MOST_LISTED);
        if found.doubts.len() > MOST_LISTED {
            let more = found.doubts.split_off(MOST_LISTED).len();
            found.doubts.push(format!("{} of this kind", counted(more as u64, "more reason")));
        }
        for write in found.writes.iter_mut().filter(|write| write.syscall.is_some()) {
            write.instruction = SyscallInstructions::default().at(self.trace, write.point)?;
        }
        Ok(found)
    }

    /// The syscall that unmapped an address, unless it was mapped again before the fault.
    pub fn unmapping(&mut self, fault: ThreadPoint, address: Address) -> Result<Option<PastWrite>> {
        self.enter(self.spaces.at(fault))?;
        let end = self.writes.history(fault.thread).times_of(fault.number).end;
        let holds = |pages: &Range<Address>| pages.contains(&address);
        let calls = self.threads.iter().flat_map(|(thread, numbers)| {
            self.writes.history(*thread).syscalls_in(numbers).iter().map(|call| (*thread, call))
        });
        let concerns = |call: &FinishedSyscall| call.unmapped().iter().chain(&call.replaced()).any(holds);
        let latest = calls.filter(|(_, call)| call.times.start < end && concerns(call));
        let Some((thread, call)) = latest.max_by_key(|(_, call)| call.times.end) else { return Ok(None) };
        let Some(pages) = call.unmapped().filter(holds) else { return Ok(None) };
        let write = by_syscall(thread, call, pages, false);
        Ok(Some(PastWrite {
            instruction: SyscallInstructions::default().at(self.trace, write.point)?,
            ..write
        }))
    }

    fn candidates(&mut self, load: ThreadPoint, bytes: &Range<Address>) -> Result<Vec<PastWrite>> {
        let load_times = self.writes.history(load.thread).times_of(load.number);
        let is_before =
            |write: &PastWrite| write.point.thread == load.thread || write.times.end <= load_times.start;
        let mut threads = self.threads.clone();
        threads.sort_by_key(|(thread, _)| *thread != load.thread);
        let mut found = Vec::new();
        // What ended before this time was surely overwritten.
        let mut floor = Time(0);
        for (thread, in_space) in threads {
            let history = self.writes.history(thread);
            let (mut numbers, sure_end) = if thread == load.thread {
                (in_space.start..load.number, load.number)
            } else {
                let possible = history.numbers_during(&(floor..load_times.end));
                (common(&in_space, &possible), history.numbers_during(&load_times).start + 1)
            };
            for _ in 0..2 {
                let Some(write) = self.writes.last_in(thread, numbers.clone(), bytes)? else { break };
                let is_sure = is_before(&write) && !write.inexact;
                numbers.end = write.point.number.min(sure_end);
                floor = if is_sure { floor.max(write.times.start) } else { floor };
                found.push(write);
                if is_sure {
                    break;
                }
            }
        }
        found.retain(|write| write.times.end > floor || write.times.start == floor);
        found.sort_by_key(|write| std::cmp::Reverse(write.times.start));
        Ok(found)
    }

    /// What else may have written the bytes between the first of the candidates and the load.
    fn doubts(&self, candidates: &[PastWrite], load: ThreadPoint) -> Vec<String> {
        let write = candidates.first();
        let load_times = self.writes.history(load.thread).times_of(load.number);
        let lies_between = |thread: ThreadId, numbers: Range<u64>, times: Range<Time>| {
            let follows = |it: &PastWrite| {
                if it.point.thread == thread {
                    numbers.end > it.point.number
                } else {
                    times.end > it.times.start
                }
            };
            let precedes = if thread == load.thread {
                numbers.start <= load.number
            } else {
                times.start < load_times.end
            };
            precedes && write.is_none_or(follows)
        };
        let mut doubts = Vec::new();
        if write.is_some_and(|it| it.inexact) {
            doubts.push("it is known only that this may have written there".to_owned());
        }
        if write.is_some_and(|it| it.point.thread != load.thread && it.times.end > load_times.start) {
            doubts.push("the clock readings are too coarse to show that it came before the load".to_owned());
        } else if candidates.iter().any(|it| it.point.thread != candidates[0].point.thread) {
            doubts
                .push("the clock readings are too coarse to order it with another thread's write".to_owned());
        }
        for (thread, in_space) in &self.threads {
            let (history, tid) = (self.writes.history(*thread), self.trace.threads()[thread.index()].tid);
            let spots = history.blind_spots.iter().filter(|spot| {
                (in_space.start..=in_space.end).contains(&spot.numbers.start)
                    && lies_between(*thread, spot.numbers.clone(), history.times_of_spot(spot))
            });
            let spots: BTreeSet<&str> = spots.map(|spot| spot.what).collect();
            doubts.extend(spots.iter().map(|what| format!("thread {tid} {what} where a write may lie")));
            let calls = history.syscalls_in(in_space).iter().filter(|call| {
                call.unseen_buffers() == Some(AccessKind::Write)
                    && lies_between(*thread, call.number..call.number, call.times.clone())
            });
            let calls: BTreeSet<&str> = calls.map(|call| call.name).collect();
            doubts.extend(
                calls
                    .iter()
                    .map(|name| format!("thread {tid} called {name}, whose buffers a trace does not hold")),
            );
        }
        doubts
    }
}
