//! Writes a thread's selected user code to a stream.

use anyhow::Result;
use ptrec_trace::{Chunk, InstructionId, Marker, MarkerKind, Thread};

use super::frames::StackUse;
use crate::parallel::Progress;
use crate::reports::diverge::code::{Code, Token};
use crate::reports::diverge::stream::Sink;
use crate::{Analyzer, Needs, Selection, Stretch, ThreadContext};

/// Any thread uses its stack within this many instructions.
const STACK_SEARCH: u64 = 4096;

pub fn thread<'t>(
    selection: &Selection<'t>,
    thread: &'t Thread,
    progress: &Progress,
    sink: &mut Sink,
) -> Result<()> {
    let has_kernel_code =
        selection.trace().chunks_of(thread.id).iter().any(|chunk| chunk.kernel_instructions > 0);
    let mut gatherer = ThreadGatherer { thread, sink, has_kernel_code };
    crate::walk::one_thread(&selection.filter, thread, Needs::Threads, &mut gatherer, progress)
}

struct ThreadGatherer<'a, 's> {
    thread: &'a Thread,
    sink: &'a mut Sink<'s>,
    has_kernel_code: bool,
}

impl Analyzer for ThreadGatherer<'_, '_> {
    fn wants_accesses(&self) -> bool {
        self.sink.wants_accesses()
    }

    fn begin_chunk(&mut self, _: &Chunk, parts: usize) {
        self.sink.begin_chunk(parts);
    }

    #[inline]
    fn instructions(&mut self, stretch: &Stretch, _: &ThreadContext) -> Result<()> {
        if self.has_kernel_code
            && stretch.instructions().next().is_some_and(|it| it.instruction.address.is_kernel())
        {
            Ok(())
        } else if stretch.lacks_addresses() {
            self.sink.boundary(Token::MISSING)
        } else {
            self.sink.instructions(self.thread.id, stretch)
        }
    }

    fn marker(&mut self, marker: &Marker, context: &ThreadContext) -> Result<()> {
        match &marker.kind {
            MarkerKind::Signal { .. } => self.sink.boundary(Token::SIGNAL)?,
            // If user code is missing too, the paths part there, and the gap fails the gate in any case.
            MarkerKind::Gap(_) if context.segments().next().is_some() => {}
            MarkerKind::Gap(gap) if !gap.lacks_only_addresses() => self.sink.boundary(Token::MISSING)?,
            MarkerKind::Filtered => self.sink.interrupt(),
            _ => {}
        }
        Ok(())
    }
}

/// The first address that comes from the stack pointer, from this instruction on, whatever is selected.
pub fn first_stack_address<'t>(
    selection: &Selection<'t>,
    thread: &'t Thread,
    number: u64,
    (code, side): (&Code, usize),
    uses: &[StackUse],
) -> Result<Option<u64>> {
    struct Finder<F> {
        word_of: F,
        found: Option<u64>,
    }

    impl<F: Fn(InstructionId) -> Option<usize>> Analyzer for Finder<F> {
        fn wants_accesses(&self) -> bool {
            true
        }

        fn instructions(&mut self, stretch: &Stretch, _: &ThreadContext) -> Result<()> {
            if self.found.is_none() {
                let mut instructions = stretch.instructions_with_accesses();
                let access = instructions
                    .find_map(|(retired, mut accesses)| accesses.nth((self.word_of)(retired.id)?));
                self.found = access.map(|access| access.address.0);
            }
            Ok(())
        }
    }

    let word_of = |id: InstructionId| uses[code.tokens(side)[id.index()].index()].word;
    let mut finder = Finder { word_of, found: None };
    let numbers = number..thread.instructions.min(number.saturating_add(STACK_SEARCH));
    selection.excerpt(thread.id, numbers).walk(thread, Needs::Threads, &mut finder)?;
    Ok(finder.found)
}
