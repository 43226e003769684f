//! Goes through one path: feeds its notes to the thread's state machine, and counts the passes between them.
//!
//! The state machine knows nothing of passes and blocks. What it needs to know about the code around a note is worked
//! out here, and given to it as part of its input. It in turn says whether the passes that follow belong in the trace.

use std::ops::Range;

use anyhow::{Context as _, Result};
use ptrec_raw::{Abi, Address};
use ptrec_trace::Flow;
use ptrec_trace::write::ChunkDraft;

use super::syscall_number::infer_number;
use super::thread::{ThreadInput, ThreadState};
use crate::decode::{Bodies, Body, DecodedPath, Note, NoteKind, PathSizes};
use crate::memory::KernelEntry;

/// FRED's entry code reaches the handler of an event within this many blocks.
const BLOCKS_TO_HANDLER: usize = 1024;
/// No real thread runs this many instructions. Refusing more keeps later sums from overflowing.
const MOST_INSTRUCTIONS: u64 = 1 << 56;

/// The passes of a path, on their way into a chunk.
pub struct ChunkBuilder<'a, 's> {
    thread: &'a mut ThreadState<'s>,
    path: &'a DecodedPath,
    draft: &'a mut ChunkDraft,
    sizes: &'a PathSizes,
    bodies: &'a Bodies,
    /// How many passes have been dealt with.
    done: usize,
    /// Which of those belong in the trace, and how many that makes.
    kept: Vec<Range<usize>>,
    kept_count: usize,
}

impl<'a, 's> ChunkBuilder<'a, 's> {
    pub fn new(
        thread: &'a mut ThreadState<'s>,
        path: &'a DecodedPath,
        sizes: &'a PathSizes,
        bodies: &'a Bodies,
        draft: &'a mut ChunkDraft,
    ) -> Self {
        Self { thread, path, draft, sizes, bodies, done: 0, kept: Vec::new(), kept_count: 0 }
    }

    /// Applies the notes, and gives the passes that belong in the trace.
    pub fn build(mut self, notes: Vec<Note>) -> Result<Vec<Range<usize>>> {
        for Note { pass, kind } in notes {
            self.advance(pass);
            self.apply(kind)?;
        }
        self.advance(self.path.passes.len());
        Ok(self.kept)
    }

    fn apply(&mut self, note: NoteKind) -> Result<()> {
        match note {
            NoteKind::Exit(next) => self.exit(next),
            NoteKind::Repeat(iterations) => self.repeat(iterations)?,
            NoteKind::Time(ticks) => self.thread.take(ThreadInput::Time(ticks)),
            NoteKind::Event(event) => self.thread.take(ThreadInput::Event(event)),
            NoteKind::Enable(address) => {
                let address = self.fred_handler(address).unwrap_or(address);
                let follows_xbegin = self.latest_body().is_some_and(Body::ends_in_xbegin);
                self.thread.take(ThreadInput::Enable { address, follows_xbegin });
            }
            NoteKind::Disable => self.thread.take(ThreadInput::Disable),
            NoteKind::Far { flow, after, to } => self.far_branch(flow, after, to),
            NoteKind::Async { from, to } => self.thread.take(match to.and_then(|to| self.fred_handler(to)) {
                Some(handler) => ThreadInput::FredEvent { from, handler },
                None => ThreadInput::Async { from, to },
            }),
            NoteKind::Transaction(step) => self.thread.take(ThreadInput::Transaction(step)),
            NoteKind::PtWrite(value) => self.thread.take(ThreadInput::PtWrite(value)),
            NoteKind::Machine(machine) => self.thread.take(ThreadInput::Machine(machine)),
            NoteKind::Guest(_) => {}
            NoteKind::Gap(gap) => self.thread.take(ThreadInput::Gap(gap.gap)),
        }
        Ok(())
    }

    fn latest_body(&self) -> Option<&'a Body> {
        let block = self.path.blocks_of(self.path.passes[self.done.checked_sub(1)?]).next_back()?;
        Some(self.bodies.get(block.body))
    }

    fn far_branch(&mut self, flow: Flow, after: Address, to: Option<Address>) {
        let to = to.map(|to| self.fred_handler(to).unwrap_or(to));
        if flow == Flow::Syscall {
            let is_native = self.latest_body().is_some_and(Body::ends_in_native_syscall);
            let abi = if is_native { Abi::X86_64 } else { Abi::I386 };
            let infer_number = &|| infer_number(self.path, self.bodies, &self.path.passes[..self.done]);
            self.thread.take(ThreadInput::Syscall { abi, after, to, infer_number });
        } else {
            self.thread.take(ThreadInput::FarBranch { flow, after, to });
        }
        // A reader takes a branch's target from the next pass, which is wrong if that pass is left out.
        if !self.thread.is_kept() {
            self.exit(None);
        }
    }

    /// The next pass stands for this many. It is counted once like any other, so the rest are added here.
    fn repeat(&mut self, iterations: u64) -> Result<()> {
        if !self.thread.is_kept() {
            return Ok(());
        }
        let size = self.sizes.of_passes(&self.path.passes, self.done..self.done + 1);
        let more = |size| (iterations - 1).checked_mul(size);
        let position = more(size.all).and_then(|more| self.thread.position.checked_add(more));
        self.thread.position = position
            .filter(|position| *position < MOST_INSTRUCTIONS)
            .context("the recording is damaged: a loop's count is impossibly large")?;
        self.draft.kernel_instructions += more(size.kernel).unwrap_or(0);
        self.draft.repeats.push((self.kept_count as u32, iterations));
        Ok(())
    }

    /// If control comes to one of FRED's shared entry points: the handler that the next passes lead to. It stands
    /// for the entry point that the event would have had in the IDT.
    fn fred_handler(&self, address: Address) -> Option<Address> {
        if !address.is_kernel() || self.thread.kernel_entry(address) != Some(KernelEntry::Shared) {
            return None;
        }
        let blocks = self.path.passes[self.done..].iter().flat_map(|run| self.path.blocks_of(*run));
        let later = blocks.skip(1).take(BLOCKS_TO_HANDLER).map(|block| block.address);
        // If another event or user code comes first, the reason stays unknown.
        later.take_while(|later| later.is_kernel()).find(|later| self.thread.kernel_entry(*later).is_some())
    }

    /// Records where the latest pass sent control, unless that pass is left out or has such a record already.
    fn exit(&mut self, next: Option<Address>) {
        let pass = self.kept_count.wrapping_sub(1) as u32;
        if self.kept.last().is_some_and(|kept| kept.end == self.done)
            && self.draft.exits.last().is_none_or(|exit| exit.0 != pass)
        {
            self.draft.exits.push((pass, next));
        }
    }

    /// Deals with the passes up to this one.
    fn advance(&mut self, until: usize) {
        if self.thread.may_run_recorder_code() {
            for pass in self.done..until {
                self.watch_for_recorder(pass);
            }
        }
        self.count(until);
    }

    /// Begins and ends `recorder` segments, which no note announces. Their markers need the passes before them counted.
    fn watch_for_recorder(&mut self, pass: usize) {
        let mut blocks = self.path.blocks_of(self.path.passes[pass]).peekable();
        let Some(address) = blocks.peek().map(|block| block.address) else { return };
        if self.thread.returns_from_recorder(address) {
            self.count(pass);
            self.thread.close_innermost();
        }
        if self.thread.is_recorder_start(address) {
            self.count(pass);
            self.thread.open_recorder(address);
        }
        for block in blocks {
            self.thread.track_call_or_return(block);
        }
    }

    /// Adds the instructions of the passes up to this one to the thread, if they belong in the trace.
    fn count(&mut self, until: usize) {
        let passes = std::mem::replace(&mut self.done, until)..until;
        if passes.is_empty() || !self.thread.is_kept() {
            return;
        }
        let size = self.sizes.of_passes(&self.path.passes, passes.clone());
        self.thread.position += size.all;
        self.draft.kernel_instructions += size.kernel;
        self.kept_count += passes.len();
        match self.kept.last_mut() {
            Some(last) if last.end == passes.start => last.end = passes.end,
            _ => self.kept.push(passes),
        }
    }
}
