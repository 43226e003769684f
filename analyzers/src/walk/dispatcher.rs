//! Passes the stack's changes on to an analyzer. It is apart from the walker so that it can be borrowed while the stack is.

use anyhow::Result;

use super::analyzer::Analyzer;
use crate::filter::CodeFilter;
use crate::stack::StackChange;

pub(super) struct Dispatcher<'w, A> {
    pub analyzer: &'w mut A,
    /// Present under `--callees`.
    named: Option<&'w CodeFilter>,
    /// How many of the named functions are then on the stack.
    named_frames: usize,
    /// The analyzer's first error. It waits until the end of the chunk, so that the stack's methods cannot fail.
    error: Option<anyhow::Error>,
}

impl<'w, A: Analyzer> Dispatcher<'w, A> {
    pub fn new(code: &'w CodeFilter, analyzer: &'w mut A) -> Self {
        Self { analyzer, named: code.callees.then_some(code), named_frames: 0, error: None }
    }

    #[inline(always)]
    pub fn stack_changed(&mut self, change: StackChange, number: u64) {
        if let Some(code) = self.named {
            let is_named = |function| usize::from(code.has_function(function));
            match change {
                StackChange::Call(it) | StackChange::Resume(it) => self.named_frames += is_named(it),
                StackChange::Return(it) | StackChange::Suspend(it) => self.named_frames -= is_named(it),
            }
        }
        let outcome = self.analyzer.stack_changed(change, number);
        self.keep_error(outcome);
    }

    /// Whether `--callees` leaves out what runs now.
    #[inline]
    pub fn lacks_named_frames(&self) -> bool {
        self.named.is_some() && self.named_frames == 0
    }

    #[inline]
    pub fn keep_error(&mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.error.get_or_insert(error);
        }
    }

    pub fn take_error(&mut self) -> Result<()> {
        self.error.take().map_or(Ok(()), Err)
    }
}
