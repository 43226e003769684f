//! One thread's writes to some bytes, by its instructions and by its syscalls.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use ptrec_trace::operand::OperandTable;
use ptrec_trace::{
    Access, AccessKind, Address, Chunk, ChunkInfo, InstructionId, Item, ThreadId, Time, Trace,
};
use rustc_hash::FxHashSet;

use super::history::History;
use crate::analysis::memory::{FinishedSyscall, ThreadPoint, any_operand_overlaps, overlaps};

pub struct PastWrite {
    pub point: ThreadPoint,
    pub instruction: Option<InstructionId>,
    pub bytes: Range<Address>,
    pub inexact: bool,
    pub syscall: Option<FinishedSyscall>,
    /// It happened between these.
    pub times: Range<Time>,
}

pub struct Writes<'t> {
    trace: &'t Trace,
    operands: &'t OperandTable,
    histories: BTreeMap<ThreadId, History>,
    /// Chunks, by thread and first instruction, that are known not to write to some bytes.
    without_writes: FxHashSet<(ThreadId, u64, Range<Address>)>,
}

impl<'t> Writes<'t> {
    pub fn new(trace: &'t Trace, operands: &'t OperandTable) -> Self {
        Self { trace, operands, histories: BTreeMap::new(), without_writes: FxHashSet::default() }
    }

    /// A thread must be added before anything is asked about it.
    pub fn add_thread(&mut self, thread: ThreadId) -> Result<()> {
        if !self.histories.contains_key(&thread) {
            self.histories.insert(thread, History::read(self.trace, thread)?);
        }
        Ok(())
    }

    pub fn history(&self, thread: ThreadId) -> &History {
        &self.histories[&thread]
    }

    /// The last write by these instructions of one thread, or by their syscalls.
    pub fn last_in(
        &mut self,
        thread: ThreadId,
        mut numbers: Range<u64>,
        bytes: &Range<Address>,
    ) -> Result<Option<PastWrite>> {
        let history = &self.histories[&thread];
        let of_syscall = history.syscalls_in(&numbers).iter().rev().find_map(|call| {
            let (written, inexact) = written_by(call, bytes)?;
            Some(by_syscall(thread, call, written, inexact))
        });
        numbers.start = of_syscall.as_ref().map_or(numbers.start, |write| write.point.number);
        let chunks = self.trace.chunks_from(thread, numbers.start);
        let chunks = &chunks[..chunks.partition_point(|chunk| chunk.first_instruction < numbers.end)];
        for info in chunks.iter().rev().filter(|chunk| !common(&chunk.range(), &numbers).is_empty()) {
            if let Some((number, id, access)) = self.last_in_chunk(info, &numbers, bytes)? {
                return Ok(Some(PastWrite {
                    point: ThreadPoint { thread, number },
                    instruction: Some(id),
                    bytes: access.range(),
                    inexact: access.inexact,
                    syscall: None,
                    times: self.histories[&thread].times_of(number),
                }));
            }
        }
        Ok(of_syscall)
    }

    fn last_in_chunk(
        &mut self,
        info: &'t ChunkInfo,
        numbers: &Range<u64>,
        bytes: &Range<Address>,
    ) -> Result<Option<(u64, InstructionId, Access)>> {
        let key = (info.thread, info.first_instruction, bytes.clone());
        if self.without_writes.contains(&key) {
            return Ok(None);
        }
        let (mut last, mut has_writes) = (None, false);
        if self.trace.access_summary(info)?.is_some_and(|summary| summary.may_write(bytes.clone())) {
            self.for_each_write(&self.trace.read(info)?, bytes, |number, id, access| {
                has_writes = true;
                if numbers.contains(&number) {
                    last = Some((number, id, access));
                }
            })?;
        }
        if !has_writes {
            self.without_writes.insert(key);
        }
        Ok(last)
    }

    fn for_each_write(
        &self,
        chunk: &Chunk,
        bytes: &Range<Address>,
        mut visit: impl FnMut(u64, InstructionId, Access),
    ) -> Result<()> {
        let mut words = Vec::new();
        self.trace.read_words(chunk, &mut words)?;
        let mut words = &words[..];
        for item in chunk.items() {
            let Item::Pass(pass) = item else { continue };
            let (mut number, words_before) = (pass.number, words.len());
            for _ in 0..pass.times {
                for step in chunk.steps(pass.run) {
                    let first = self.trace.block_start(step.block).0;
                    let ids = first..first + self.trace.block(step.block).len() as u32;
                    let mut own = words;
                    if any_operand_overlaps(self.operands.of_range(ids.clone()), &mut words, bytes) {
                        for (id, number) in ids.clone().map(InstructionId).zip(number..) {
                            let is_hit =
                                |it: &Access| it.kind == AccessKind::Write && overlaps(&it.range(), bytes);
                            self.operands
                                .accesses(id, &mut own)
                                .filter(is_hit)
                                .for_each(|it| visit(number, id, it));
                        }
                    }
                    number += ids.len() as u64;
                }
                // A cycle without accesses may have billions of turns.
                if words.len() == words_before {
                    break;
                }
            }
        }
        Ok(())
    }
}

pub fn common(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// What a syscall filled or mapped anew, if that holds some of the bytes, and whether it is inexact.
pub fn written_by(call: &FinishedSyscall, bytes: &Range<Address>) -> Option<(Range<Address>, bool)> {
    let buffer = call.buffer().filter(|buffer| buffer.kind == AccessKind::Write);
    let written = buffer.map(|it| (it.bytes, it.inexact)).or(call.replaced().map(|pages| (pages, false)));
    written.filter(|(written, _)| overlaps(written, bytes))
}

pub fn by_syscall(
    thread: ThreadId,
    call: &FinishedSyscall,
    bytes: Range<Address>,
    inexact: bool,
) -> PastWrite {
    PastWrite {
        point: ThreadPoint { thread, number: call.number },
        instruction: None,
        bytes,
        inexact,
        syscall: Some(call.clone()),
        times: call.times.clone(),
    }
}
