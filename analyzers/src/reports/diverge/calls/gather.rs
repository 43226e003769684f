//! Writes the calls of one function to a stream, one after another, each with a boundary that says how it ended.
//!
//! A call includes its callees, and so its own recursion. It does not include the kernel, or a signal's handler that
//! interrupts it. That handler may call the function again, and two calls are then open at once. A stream cannot hold
//! that, so a walk takes only the calls at one *nesting*, and says whether there are deeper ones for another walk.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use ptrec_trace::{Chunk, Marker, MarkerKind, Thread, ThreadId};

use crate::linux::is_sigreturn;
use crate::reports::diverge::code::Token;
use crate::reports::diverge::stream::Sink;
use crate::{Analyzer, FunctionId, Functions, Needs, Selection, StackChange, Stretch, ThreadContext};

/// What a walk has seen besides the calls.
#[derive(Default)]
pub struct Observations {
    pub has_deeper_calls: AtomicBool,
    /// Whether any call came from outside the dynamic loader.
    pub has_ordinary_caller: AtomicBool,
}

pub fn calls(
    selection: &Selection,
    subject: FunctionId,
    nesting: usize,
    observations: &Observations,
    sink: &mut Sink,
) -> Result<()> {
    let progress = crate::walk::progress(&selection.filter, "Comparing", Needs::Stack);
    for thread in selection.threads() {
        let mut gatherer = CallGatherer {
            functions: selection.functions()?,
            subject,
            nesting,
            observations,
            sink,
            thread,
            window: selection.window(thread.id),
            stack: Vec::new(),
            handlers: Vec::new(),
            open: Vec::new(),
            reached: 0,
            latest_depth: 0,
        };
        crate::walk::one_thread(&selection.filter, thread, Needs::Stack, &mut gatherer, &progress)?;
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    /// No instruction of it has come yet. It began at this one, or before the trace or a gap.
    Waiting(Option<u64>),
    Gathering,
    /// The stream has all of it that it will get.
    Done,
}

struct OpenCall {
    /// Its index in the stack.
    depth: usize,
    /// How many handlers were running when it began.
    handlers: usize,
    progress: Progress,
}

struct CallGatherer<'a, 's> {
    functions: &'a Functions<'a>,
    subject: FunctionId,
    nesting: usize,
    observations: &'a Observations,
    sink: &'a mut Sink<'s>,
    thread: &'a Thread,
    window: Range<u64>,
    /// Of user code.
    stack: Vec<FunctionId>,
    /// For each running handler, the index in the stack of its first frame, once it has one.
    handlers: Vec<Option<usize>>,
    open: Vec<OpenCall>,
    /// The number after that of the latest selected instruction.
    reached: u64,
    /// How deep the stack was at the latest instruction that was gathered.
    latest_depth: usize,
}

impl CallGatherer<'_, '_> {
    /// Ends the call that is being gathered, if there is one.
    fn end(&mut self, boundary: Token) -> Result<()> {
        match self.open.get_mut(self.nesting).filter(|call| call.progress == Progress::Gathering) {
            Some(call) => call.progress = Progress::Done,
            None => return Ok(()),
        }
        self.sink.boundary(boundary)
    }

    fn any_marker(&mut self, marker: &Marker) -> Result<()> {
        match marker.kind {
            MarkerKind::Signal { .. } => self.handlers.push(None),
            MarkerKind::Syscall { call, .. } if is_sigreturn(call) => _ = self.handlers.pop(),
            MarkerKind::Exec { .. } => self.handlers.clear(),
            // A callee that `ptrec --only` left out is a part of the call that the trace lacks.
            MarkerKind::Filtered if self.is_in_gathered_call() && !self.sink.has_just_returned() => {
                let is_selected = self.reached == marker.position;
                return self.end(if is_selected { Token::MISSING } else { Token::UNSELECTED });
            }
            _ => {}
        }
        Ok(())
    }

    fn is_in_gathered_call(&self) -> bool {
        self.open.len() == self.nesting + 1 && self.open[self.nesting].handlers == self.handlers.len()
    }

    fn enter(&mut self, function: FunctionId, start: Option<u64>) {
        if let Some(first_frame @ None) = self.handlers.last_mut() {
            *first_frame = Some(self.stack.len());
        }
        let handlers = self.handlers.len();
        if function == self.subject && self.open.last().is_none_or(|call| call.handlers != handlers) {
            let is_wanted = self.open.len() == self.nesting;
            let progress = if is_wanted { Progress::Waiting(start) } else { Progress::Done };
            self.observations.has_deeper_calls.fetch_or(self.open.len() > self.nesting, Ordering::Relaxed);
            if self.stack.last().is_none_or(|caller| !self.is_loader(*caller) || self.is_loader(function)) {
                self.observations.has_ordinary_caller.store(true, Ordering::Relaxed);
            }
            self.open.push(OpenCall { depth: self.stack.len(), handlers, progress });
        }
        self.stack.push(function);
    }

    fn is_loader(&self, function: FunctionId) -> bool {
        self.functions.get(function).module.starts_with("ld-")
    }

    fn leave(&mut self, has_returned: bool, number: u64) -> Result<()> {
        self.stack.pop();
        if self.open.last().is_none_or(|call| call.depth != self.stack.len()) {
            return Ok(());
        }
        if self.open.len() == self.nesting + 1 {
            // The stack follows a `ret` only at the next instruction, and there may be none.
            let ends_in_return = self.sink.has_just_returned() && self.latest_depth == self.stack.len() + 1;
            let is_window_end = number >= self.window.end && self.window.end < self.thread.instructions;
            self.end(if number != self.reached {
                Token::UNSELECTED
            } else if has_returned || ends_in_return {
                Token::END_OF_CALL
            } else if is_window_end {
                Token::UNSELECTED
            } else {
                Token::MISSING
            })?;
        }
        self.open.pop();
        Ok(())
    }
}

impl Analyzer for CallGatherer<'_, '_> {
    fn wants_accesses(&self) -> bool {
        self.sink.wants_accesses()
    }

    fn begin_chunk(&mut self, _: &Chunk, parts: usize) {
        self.sink.begin_chunk(parts);
    }

    #[inline]
    fn instructions(&mut self, stretch: &Stretch, context: &ThreadContext) -> Result<()> {
        let numbers = stretch.numbers();
        if std::mem::replace(&mut self.reached, numbers.end) != numbers.start {
            self.end(Token::UNSELECTED)?;
        }
        if context.segments().next().is_some() || self.functions.get(stretch.known_function()).is_kernel {
            return Ok(());
        }
        // A handler may leave by `siglongjmp`.
        while self.handlers.pop_if(|first| first.is_some_and(|first| self.stack.len() <= first)).is_some() {}
        if !self.is_in_gathered_call() {
            return Ok(());
        }
        let progress = &mut self.open[self.nesting].progress;
        match *progress {
            Progress::Done => return Ok(()),
            Progress::Gathering => {}
            Progress::Waiting(start) => {
                *progress = Progress::Gathering;
                if start != Some(numbers.start) {
                    let is_missing =
                        start.is_none() && (numbers.start == 0 || numbers.start > self.window.start);
                    return self.end(if is_missing { Token::MISSING } else { Token::UNSELECTED });
                }
            }
        }
        if stretch.lacks_addresses() {
            return self.end(Token::MISSING);
        }
        self.latest_depth = self.stack.len();
        self.sink.instructions(self.thread.id, stretch)
    }

    fn marker(&mut self, marker: &Marker, _: &ThreadContext) -> Result<()> {
        self.any_marker(marker)
    }

    fn unselected_marker(&mut self, marker: &Marker) {
        // It fails only if the reader is gone, which the next instruction finds out too.
        self.any_marker(marker).ok();
    }

    fn stack_changed(&mut self, change: StackChange, number: u64) -> Result<()> {
        let (StackChange::Call(function)
        | StackChange::Resume(function)
        | StackChange::Return(function)
        | StackChange::Suspend(function)) = change;
        match change {
            _ if self.functions.get(function).is_kernel => {}
            StackChange::Call(_) => self.enter(function, Some(number)),
            StackChange::Resume(_) => self.enter(function, None),
            StackChange::Return(_) => self.leave(true, number)?,
            StackChange::Suspend(_) => self.leave(false, number)?,
        }
        Ok(())
    }
}

/// Where a call's own instructions are.
pub struct CallRanges {
    pub thread: ThreadId,
    /// In order. Kernel code and handlers lie between them.
    pub ranges: Vec<Range<u64>>,
}

/// Writes one call again. That needs no stack, and so reads only the call's own chunks.
pub fn again(selection: &Selection, call: &CallRanges, sink: &mut Sink) -> Result<()> {
    if let Some((first, last)) = call.ranges.first().zip(call.ranges.last()) {
        let thread = &selection.trace().threads()[call.thread.index()];
        let mut gatherer = RangeGatherer { thread: call.thread, ranges: &call.ranges, sink };
        selection.excerpt(call.thread, first.start..last.end).walk(thread, Needs::Threads, &mut gatherer)?;
    }
    sink.boundary(Token::END_OF_CALL)
}

struct RangeGatherer<'a, 's> {
    thread: ThreadId,
    ranges: &'a [Range<u64>],
    sink: &'a mut Sink<'s>,
}

impl Analyzer for RangeGatherer<'_, '_> {
    fn wants_accesses(&self) -> bool {
        self.sink.wants_accesses()
    }

    fn begin_chunk(&mut self, _: &Chunk, parts: usize) {
        self.sink.begin_chunk(parts);
    }

    /// The edge of a range is a marker or an edge of the window, so it never cuts a stretch.
    #[inline]
    fn instructions(&mut self, stretch: &Stretch, _: &ThreadContext) -> Result<()> {
        let number = stretch.numbers().start;
        while self.ranges.first().is_some_and(|range| range.end <= number) {
            self.ranges = &self.ranges[1..];
        }
        match self.ranges.first() {
            Some(range) if range.start <= number => self.sink.instructions(self.thread, stretch),
            _ => Ok(()),
        }
    }
}
