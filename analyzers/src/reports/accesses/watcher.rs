//! Finds one thread's accesses to the watched bytes.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result};
use iced_x86::{Decoder, DecoderOptions};
use ptrec_trace::operand::{ADDRESSES_LOST, OperandTable};
use ptrec_trace::{
    AccessKind, AccessSummary, Address, FatalSignal, Marker, MarkerKind, Pid, Thread, ThreadId,
};

use super::line::{Hit, LineWriter};
use super::target::Target;
use crate::analysis::marker_text::{describe, unretired_text};
use crate::analysis::memory::{
    Buffer, CallSites, FinishedSyscall, SyscallInstructions, SyscallPairer, ThreadPoint,
    any_operand_overlaps, overlaps,
};
use crate::{Analyzer, Selection, StackChange, Stretch, ThreadContext};

/// What the notes must know about a thread.
#[derive(Default)]
pub struct Seen {
    pub pid: Pid,
    pub has_lines: bool,
    /// Whether instructions were left out on request.
    pub is_partial: bool,
    /// The calls whose buffers are unknown.
    pub unseen_syscalls: BTreeSet<&'static str>,
    /// What to say if it died in an instruction that had done a part of its work.
    pub unfinished: Option<String>,
}

pub struct Watcher<'a, 't, 'o> {
    selection: &'a Selection<'t>,
    operands: &'t OperandTable,
    thread: ThreadId,
    target: &'a Target,
    /// The watched bytes at any time of the thread's life.
    all_places: Vec<Range<Address>>,
    only_writes: bool,
    /// Present if stacks are wanted.
    call_sites: Option<CallSites<'a>>,
    syscalls: SyscallPairer,
    syscall_instructions: SyscallInstructions<'t>,
    /// Whether a gap of lost addresses has been listed.
    has_listed_loss: bool,
    lines: LineWriter<'a, 'o>,
    pub seen: Seen,
}

impl<'a, 't, 'o> Watcher<'a, 't, 'o> {
    pub fn new(
        selection: &'a Selection<'t>,
        thread: &Thread,
        target: &'a Target,
        only_writes: bool,
        has_stacks: bool,
        lines: LineWriter<'a, 'o>,
    ) -> Result<Self> {
        let trace = selection.trace();
        let functions = selection.functions()?;
        Ok(Self {
            selection,
            operands: trace.operands()?.context("the trace has no memory accesses")?,
            thread: thread.id,
            target,
            all_places: target.places_of(thread.id),
            only_writes,
            call_sites: has_stacks.then(|| CallSites::new(trace, functions)),
            syscalls: SyscallPairer::default(),
            syscall_instructions: SyscallInstructions::default(),
            has_listed_loss: false,
            lines,
            seen: Seen { pid: thread.pid, ..Seen::default() },
        })
    }

    fn wants(&self, kind: AccessKind) -> bool {
        !self.only_writes || kind == AccessKind::Write
    }

    #[inline]
    fn touches(&self, stretch: &Stretch, mut words: &[u64], place: &Range<Address>) -> bool {
        while !words.is_empty() {
            let left = words.len();
            let overlaps = |ids| any_operand_overlaps(self.operands.of_range(ids), &mut words, place);
            if stretch.slices().map(|slice| slice.ids).any(overlaps) {
                return true;
            }
            if words.len() == left {
                break;
            }
        }
        false
    }

    fn list(&mut self, hit: Hit, places: &[Range<Address>], context: &ThreadContext) -> Result<()> {
        let Buffer { kind, bytes, .. } = &hit.access;
        let Some(place) = places.iter().find(|place| overlaps(place, bytes)) else { return Ok(()) };
        if !self.wants(*kind) {
            return Ok(());
        }
        self.seen.has_lines = true;
        let stack = self.call_sites.as_ref().map(|sites| sites.stack(context, hit.instruction));
        self.lines.access(&hit, place.start, stack.as_deref(), context)
    }

    fn list_syscall(&mut self, call: &FinishedSyscall, context: &ThreadContext) -> Result<()> {
        let point = ThreadPoint { thread: self.thread, number: call.number };
        let places = self.target.places_at(point);
        if call.unseen_buffers().is_some_and(|kind| self.wants(kind)) && !places.is_empty() {
            self.seen.unseen_syscalls.insert(call.name);
        }
        let is_watched = |buffer: &Buffer| places.iter().any(|place| overlaps(place, &buffer.bytes));
        let Some(access) = call.buffer().filter(is_watched) else { return Ok(()) };
        let instruction = self.syscall_instructions.at(self.selection.trace(), point)?;
        self.list(Hit { number: call.number, instruction, access, syscall: Some(call) }, places, context)
    }
}

impl Analyzer for Watcher<'_, '_, '_> {
    fn wants_history(&self) -> bool {
        false
    }

    fn wants_accesses(&self) -> bool {
        true
    }

    fn wants_addresses(&self, summary: &AccessSummary) -> bool {
        self.all_places.iter().any(|place| {
            if self.only_writes { summary.may_write(place.clone()) } else { summary.may_touch(place.clone()) }
        })
    }

    fn instructions(&mut self, stretch: &Stretch, context: &ThreadContext) -> Result<()> {
        if let Some(call_sites) = &mut self.call_sites {
            call_sites.follow(stretch);
            if !self.selection.filter.code.counts_function(stretch.known_function()) {
                return Ok(());
            }
        }
        let first = stretch.numbers().start;
        // The selection may begin after the gap's marker.
        if stretch.lacks_addresses() && !std::mem::replace(&mut self.has_listed_loss, true) {
            return self.lines.gap(first, &format!("gap: {ADDRESSES_LOST}"), context);
        }
        let Some(words) = stretch.words() else { return Ok(()) };
        let places = self.target.places_at(ThreadPoint { thread: self.thread, number: first });
        if !places.iter().any(|place| self.touches(stretch, words, place)) {
            return Ok(());
        }
        for (retired, access) in stretch.accesses() {
            let access = Buffer { kind: access.kind, bytes: access.range(), inexact: access.inexact };
            let hit = Hit { number: retired.number, instruction: Some(retired.id), access, syscall: None };
            self.list(hit, places, context)?;
        }
        Ok(())
    }

    fn marker(&mut self, marker: &Marker, context: &ThreadContext) -> Result<()> {
        self.seen.is_partial |= marker.kind == MarkerKind::Filtered;
        if let MarkerKind::FatalSignal(fatal) = &marker.kind
            && works_in_parts(fatal)
            && !self.all_places.is_empty()
        {
            self.seen.unfinished = Some(format!(
                "thread {} died in `{}`, which may have touched these bytes before it stopped; an instruction that does not retire has no accesses in the trace",
                context.thread.tid,
                unretired_text(fatal).unwrap_or_default()
            ));
        }
        if let MarkerKind::Gap(gap) = &marker.kind {
            self.has_listed_loss |= gap.lacks_only_addresses();
            let text = describe(self.selection, marker, context, |_| None).text;
            return self.lines.gap(marker.position, &text, context);
        }
        self.syscalls.follow(marker).map_or(Ok(()), |call| self.list_syscall(&call, context))
    }

    fn stack_changed(&mut self, change: StackChange, number: u64) -> Result<()> {
        if let Some(call_sites) = &mut self.call_sites {
            call_sites.change(change, number);
        }
        Ok(())
    }
}

/// A `rep`, a gather and a scatter keep what they did before they fault, as a runaway `memset` does.
fn works_in_parts(fatal: &FatalSignal) -> bool {
    let instruction = Decoder::new(64, &fatal.instruction, DecoderOptions::NONE).decode();
    let repeats = instruction.has_rep_prefix() || instruction.has_repne_prefix();
    (instruction.is_string_instruction() && repeats) || instruction.is_vsib()
}
