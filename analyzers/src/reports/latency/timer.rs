//! Times the calls of one function.

use std::ops::Range;

use anyhow::Result;
use ptrec_trace::{KernelSegment, Marker, MarkerKind, Syscall, Thread, ThreadId, Time};
use rustc_hash::FxHashMap;

use crate::analysis::Meter;
use crate::time::Cost;
use crate::{Analyzer, FunctionId, Needs, Selection, StackChange, Stretch, ThreadContext};

/// Calls are ranked by time, and then by instructions, which decide in a trace without a clock.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub nanoseconds: u64,
    pub instructions: u64,
}

/// Where some of a call's cost went.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Contributor {
    OwnCode,
    /// A function that it called directly, with all that this called.
    Callee(FunctionId),
    /// Its time is also counted for the code that made it.
    Syscall(Syscall),
}

pub type Breakdown = FxHashMap<Contributor, Cost>;

pub struct TimedCall {
    pub thread: ThreadId,
    pub numbers: Range<u64>,
    pub start: Time,
    pub cost: Cost,
    /// Empty unless the sink wants it.
    pub breakdown: Breakdown,
}

impl TimedCall {
    pub fn rank(&self) -> Rank {
        Rank { nanoseconds: self.cost.elapsed, instructions: self.cost.instructions }
    }
}

/// Takes one thread's calls.
pub trait CallSink: Send {
    /// A breakdown costs a look-up for each stretch, and a table for each call.
    const WANTS_BREAKDOWN: bool;

    fn add(&mut self, call: TimedCall);
}

/// Times the outermost calls that begin and end in the selection. `is_subject` says, by id, of which functions.
///
/// `begin` makes a sink for each thread, and `finish` gets them in order.
pub fn time_calls<S: CallSink>(
    selection: &Selection,
    is_subject: &[bool],
    begin: impl Fn() -> S + Sync,
    mut finish: impl FnMut(S),
) -> Result<()> {
    let begin = |thread: &Thread| {
        Ok(Timer {
            is_subject,
            meter: Meter::new(selection.trace(), thread.id, selection.window(thread.id))?,
            thread: thread.id,
            window_start: selection.window(thread.id).start,
            stack: Vec::new(),
            open: None,
            syscall: None,
            sink: begin(),
        })
    };
    selection.analyze(Needs::Stack, begin, |timer| {
        finish(timer.sink);
        Ok(())
    })
}

struct Timer<'a, S> {
    is_subject: &'a [bool],
    meter: Meter,
    thread: ThreadId,
    window_start: u64,
    stack: Vec<FunctionId>,
    /// The call under way, and its index in the stack.
    open: Option<(TimedCall, usize)>,
    /// The syscall under way, and when it began.
    syscall: Option<(Syscall, Time)>,
    sink: S,
}

impl<S: CallSink> Analyzer for Timer<'_, S> {
    #[inline]
    fn wants_code(&self) -> bool {
        false
    }

    fn wants_history(&self) -> bool {
        false
    }

    fn instructions(&mut self, stretch: &Stretch, context: &ThreadContext) -> Result<()> {
        let Some((call, depth)) = &mut self.open else { return Ok(()) };
        let cost = self.meter.add(stretch, context);
        call.cost += cost;
        if S::WANTS_BREAKDOWN {
            let contributor =
                self.stack.get(*depth + 1).map_or(Contributor::OwnCode, |&it| Contributor::Callee(it));
            *call.breakdown.entry(contributor).or_default() += cost;
        }
        Ok(())
    }

    fn marker(&mut self, marker: &Marker, context: &ThreadContext) -> Result<()> {
        let Some((open, _)) = &mut self.open else { return Ok(()) };
        if !S::WANTS_BREAKDOWN || context.is_crossing() {
            return Ok(());
        }
        match marker.kind {
            MarkerKind::Syscall { call, .. } => self.syscall = Some((call, marker.time)),
            // A trace may have either marker, or both.
            MarkerKind::SyscallResult { .. } | MarkerKind::SegmentEnd(KernelSegment::Syscall(_)) => {
                if let Some((call, start)) = self.syscall.take() {
                    open.breakdown.entry(Contributor::Syscall(call)).or_default().elapsed +=
                        marker.time.0 - start.0;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn stack_changed(&mut self, change: StackChange, number: u64) -> Result<()> {
        match change {
            StackChange::Call(function) if self.open.is_none() && self.is_subject[function.index()] => {
                let call = TimedCall {
                    thread: self.thread,
                    numbers: number..number,
                    start: self.meter.timeline.time_at(number),
                    cost: Cost::default(),
                    breakdown: Breakdown::default(),
                };
                self.open = Some((call, self.stack.len()));
                self.stack.push(function);
            }
            StackChange::Call(function) | StackChange::Resume(function) => self.stack.push(function),
            StackChange::Return(_) | StackChange::Suspend(_) => {
                self.stack.pop();
                // A part of a call would pass for a quick one, so only whole calls count.
                if let Some((call, _)) = self.open.take_if(|(_, depth)| *depth == self.stack.len())
                    && matches!(change, StackChange::Return(_))
                    && call.numbers.start >= self.window_start
                    && call.cost.instructions > 0
                {
                    self.sink.add(TimedCall { numbers: call.numbers.start..number, ..call });
                }
            }
        }
        Ok(())
    }
}
