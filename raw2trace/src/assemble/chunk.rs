//! Makes one chunk of a decoded piece.

use std::ops::Range;

use anyhow::Context as _;
use ptrec_raw::{Abi, Address};
use ptrec_trace::MarkerKind;
use ptrec_trace::write::ChunkDraft;

use super::syscalls::infer_number;
use super::thread::ThreadState;
use crate::decode::{Block, Note, NoteKind, Path};
use crate::memory::Entry;
use crate::source::Source;

/// FRED's entry code reaches the handler of an event within this many blocks.
const BLOCKS_TO_HANDLER: usize = 1024;

/// The passes of a piece, on their way into a chunk.
pub struct ChunkBuilder<'a, 's> {
    source: &'s Source,
    thread: &'a mut ThreadState<'s>,
    path: &'a Path,
    draft: &'a mut ChunkDraft,
    /// For each run, its instructions, and those of them that are the kernel's.
    sizes: Vec<[u32; 2]>,
    /// How many passes have been dealt with, and which of them are kept.
    done: usize,
    kept: Vec<Range<usize>>,
    kept_count: usize,
}

impl<'a, 's> ChunkBuilder<'a, 's> {
    pub fn new(
        source: &'s Source,
        thread: &'a mut ThreadState<'s>,
        path: &'a Path,
        draft: &'a mut ChunkDraft,
    ) -> Self {
        let size = |run| {
            path.blocks_of(run).fold([0, 0], |[all, kernel], block| {
                let length = block.encodings.len() as u32;
                [all + length, kernel + length * u32::from(block.address.is_kernel())]
            })
        };
        let sizes = path.runs.ids().map(size).collect();
        Self { source, thread, path, draft, sizes, done: 0, kept: Vec::new(), kept_count: 0 }
    }

    /// Applies the notes, and gives the passes that belong in the trace.
    pub fn build(mut self, notes: Vec<Note>) -> anyhow::Result<Vec<Range<usize>>> {
        for Note { pass, kind } in notes {
            self.advance(pass);
            self.apply(kind)?;
        }
        self.advance(self.path.passes.len());
        Ok(self.kept)
    }

    fn apply(&mut self, note: NoteKind) -> anyhow::Result<()> {
        let (path, done) = (self.path, self.done);
        let latest = done
            .checked_sub(1)
            .and_then(|pass| path.blocks_of(path.passes[pass]).next_back())
            .map(Block::last);
        match note {
            NoteKind::Exit(next) => self.exit(next),
            NoteKind::Repeat(turns) if self.thread.is_kept() => {
                let [all, kernel] =
                    self.sizes[path.passes[done].index()].map(|size| (turns - 1).checked_mul(size.into()));
                let position =
                    all.and_then(|more| self.thread.position.checked_add(more)).filter(|sum| *sum < 1 << 56);
                self.thread.position =
                    position.context("the recording is damaged: a loop's count is impossibly large")?;
                self.draft.kernel_instructions += kernel.unwrap_or(0);
                self.draft.repeats.push((self.kept_count as u32, turns));
            }
            NoteKind::Repeat(_) => {}
            NoteKind::Time(ticks) => self.thread.tick(ticks),
            NoteKind::Event(event) => self.thread.event(event),
            NoteKind::Enable(address) => {
                let address = self.fred_handler(address).unwrap_or(address);
                self.thread.enable(address, latest.is_some_and(|it| it.bytes().starts_with(&[0xc7, 0xf8])))
            }
            NoteKind::Disable => self.thread.disable(),
            NoteKind::Far { flow, after, to } => {
                let is_native =
                    latest.is_some_and(|it| it.mode.bits() == 64 && it.bytes().ends_with(&[0x0f, 0x05]));
                let abi = if is_native { Abi::X86_64 } else { Abi::I386 };
                let to = to.map(|to| self.fred_handler(to).unwrap_or(to));
                self.thread.far_branch(flow, abi, after, to, || infer_number(path, &path.passes[..done]));
                if !self.thread.is_kept() {
                    self.exit(None);
                }
            }
            NoteKind::Interrupt { from, to } => match to.and_then(|to| self.fred_handler(to)) {
                Some(handler) => self.thread.interrupt_by_fred(from, handler),
                None => self.thread.interrupt(from, to),
            },
            NoteKind::Transaction(step) => self.thread.mark(MarkerKind::Transaction(step)),
            NoteKind::PtWrite(value) => self.thread.mark(MarkerKind::PtWrite(value)),
            NoteKind::Machine(machine) => self.thread.enter_machine(machine),
            NoteKind::Guest(_) => {}
            NoteKind::Gap(gap) => self.thread.gap(gap.0),
        }
        Ok(())
    }

    /// If control comes to one of FRED's shared entry points: the handler that the next passes lead to. It stands
    /// for the entry point that the event would have had in the IDT.
    fn fred_handler(&self, address: Address) -> Option<Address> {
        if !address.is_kernel() || self.thread.entry(address) != Some(Entry::Shared) {
            return None;
        }
        let blocks = self.path.passes[self.done..].iter().flat_map(|run| self.path.blocks_of(*run));
        let later = blocks.skip(1).take(BLOCKS_TO_HANDLER).map(|block| block.address);
        // If another event or user code comes first, the reason stays unknown.
        later.take_while(|later| later.is_kernel()).find(|later| self.thread.entry(*later).is_some())
    }

    fn exit(&mut self, next: Option<Address>) {
        let pass = self.kept_count.wrapping_sub(1) as u32;
        if self.kept.last().is_some_and(|kept| kept.end == self.done)
            && self.draft.exits.last().is_none_or(|exit| exit.0 != pass)
        {
            self.draft.exits.push((pass, next));
        }
    }

    fn advance(&mut self, until: usize) {
        if self.thread.is_in_kernel()
            && self.thread.is_kept()
            && self.thread.is_in_host()
            && !self.source.kernel.recorder.is_empty()
        {
            (self.done..until).for_each(|pass| self.watch_for_recorder(pass));
        }
        self.count(until);
    }

    /// The recorder's own code lasts from the entry to one of its functions to the return from that.
    fn watch_for_recorder(&mut self, pass: usize) {
        let mut blocks = self.path.blocks_of(self.path.passes[pass]).peekable();
        let Some(address) = blocks.peek().map(|block| block.address) else { return };
        if self.thread.arrive_in_kernel(address) {
            self.count(pass);
            self.thread.close_innermost();
        }
        if self.thread.is_recorder_start(address) {
            self.count(pass);
            self.thread.open_recorder(address);
        }
        blocks.for_each(|block| self.thread.leave_kernel_block(block));
    }

    fn count(&mut self, until: usize) {
        let passes = std::mem::replace(&mut self.done, until)..until;
        if passes.is_empty() || !self.thread.is_kept() {
            return;
        }
        let sizes = self.path.passes[passes.clone()].iter().map(|run| self.sizes[run.index()]);
        let (all, kernel) =
            sizes.fold((0, 0), |sum, [all, kernel]| (sum.0 + u64::from(all), sum.1 + u64::from(kernel)));
        self.thread.position += all;
        self.draft.kernel_instructions += kernel;
        self.kept_count += passes.len();
        match self.kept.last_mut() {
            Some(last) if last.end == passes.start => last.end = passes.end,
            _ => self.kept.push(passes),
        }
    }
}
