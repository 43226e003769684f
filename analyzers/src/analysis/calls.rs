//! A thread's calls in the order in which they began, each with its total cost.
//!
//! A call is listed before its callees, but its cost is known only after them. So entries wait in a queue until their
//! call ends. That alone would keep a whole run waiting behind `main`. A first pass therefore only counts entries, and
//! notes the cost of each call that holds more than `MOST_WAITING_ENTRIES` of them. The second pass lists those calls
//! at once.
//!
//! A call gets its entry at the first selected instruction in it or its callees, so calls without any are left out.

use std::collections::VecDeque;

use anyhow::Result;
use ptrec_cli::{parse_count, parse_duration};
use ptrec_trace::{Marker, MarkerKind, Thread, Time};
use rustc_hash::FxHashMap;

use super::Meter;
use super::marker_text::describe;
use crate::time::Cost;
use crate::{Analyzer, FunctionId, Functions, Needs, Selection, StackChange, Stretch, ThreadContext};

/// More would lengthen the queue, and fewer would make the first pass note more calls.
const MOST_WAITING_ENTRIES: u64 = 1 << 12;

/// The least that a call must cost to be listed.
#[derive(Clone, Copy)]
pub(crate) enum Minimum {
    Instructions(u64),
    Nanoseconds(u128),
}

impl Minimum {
    pub fn parse(text: &str) -> Result<Self, String> {
        let time = |_| parse_duration(text).map(|time| Self::Nanoseconds(time.as_nanos()));
        let parsed = parse_count(text).map(Self::Instructions).or_else(time);
        parsed.map_err(|_| "expected a count or a time, such as 10k or 50us".to_owned())
    }

    fn admits(self, cost: Cost) -> bool {
        match self {
            Self::Instructions(least) => cost.instructions >= least,
            Self::Nanoseconds(least) => u128::from(cost.elapsed) >= least,
        }
    }
}

/// Which calls to list. PLT stubs and retpolines never are.
#[derive(Clone, Copy)]
pub(crate) struct CallLimits {
    pub levels: Option<u64>,
    pub minimum: Option<Minimum>,
}

/// A call, or something that happened during one.
pub(crate) struct CallEntry {
    pub number: u64,
    pub time: Time,
    /// The cost of the thread's selected instructions before it.
    pub spent: Cost,
    pub depth: usize,
    pub kind: EntryKind,
}

pub(crate) enum EntryKind {
    /// Unless it both `began` and `ended` in the selection, the cost is that of a part.
    Call {
        function: FunctionId,
        cost: Cost,
        began: bool,
        ended: bool,
    },
    /// Such as a syscall, a signal or a tracepoint.
    Event(String),
    Gap(String),
}

/// Hands one thread's entries to `list`, in order.
pub(crate) fn list_calls<'t>(
    selection: &Selection<'t>,
    thread: &'t Thread,
    limits: CallLimits,
    list: &mut dyn FnMut(CallEntry) -> Result<()>,
) -> Result<()> {
    let mut first_pass = CallLister::new(selection, thread, limits)?;
    selection.walk(thread, Needs::Stack, &mut first_pass)?;
    let mut second_pass = CallLister {
        long_calls: first_pass.long_calls,
        list: Some(list),
        ..CallLister::new(selection, thread, limits)?
    };
    selection.walk(thread, Needs::Stack, &mut second_pass)
}

/// What is known of a call only when it leaves the stack.
#[derive(Clone, Copy, Default)]
struct CallEnd {
    cost: Cost,
    has_returned: bool,
}

struct Waiting {
    entry: CallEntry,
    is_complete: bool,
}

struct OpenCall {
    function: FunctionId,
    /// Where the call began, if that is in the trace.
    called_at: Option<u64>,
    /// Whether it, or under `--callees` one of its callers, is named by the selectors.
    is_chosen: bool,
    /// How many listed calls are at or below it.
    depth: usize,
    /// The number of its entry, and the meter at its first selected instruction.
    entry: Option<(u64, Cost)>,
}

struct CallLister<'a, 't> {
    selection: &'a Selection<'t>,
    functions: &'a Functions<'t>,
    limits: CallLimits,
    meter: Meter,
    stack: Vec<OpenCall>,
    /// How many frames, from the bottom, have had a selected instruction.
    opened: usize,
    /// How many entries there have been. Both passes number them alike.
    entries: u64,
    /// The latest entries, from the oldest that is not complete.
    waiting: VecDeque<Waiting>,
    /// What the first pass noted, by the number of the call's entry.
    long_calls: FxHashMap<u64, CallEnd>,
    /// `None` in the first pass.
    list: Option<&'a mut dyn FnMut(CallEntry) -> Result<()>>,
}

impl<'a, 't> CallLister<'a, 't> {
    fn new(selection: &'a Selection<'t>, thread: &Thread, limits: CallLimits) -> Result<Self> {
        Ok(Self {
            selection,
            functions: selection.functions()?,
            limits,
            meter: Meter::new(selection.trace(), thread.id, selection.window(thread.id))?,
            stack: Vec::new(),
            opened: 0,
            entries: 0,
            waiting: VecDeque::new(),
            long_calls: FxHashMap::default(),
            list: None,
        })
    }

    /// Gives the call at this index of the stack its entry. `number` is its first selected instruction.
    fn open(&mut self, index: usize, number: u64) -> Result<()> {
        let depth = self.depth_below(index);
        let call = &mut self.stack[index];
        let is_listed = call.depth > depth;
        if !is_listed || self.limits.levels.is_some_and(|levels| depth as u64 >= levels) {
            return Ok(());
        }
        call.entry = Some((self.entries, self.meter.total));
        if self.list.is_some() {
            let known = self.long_calls.remove(&self.entries);
            let CallEnd { cost, has_returned } = known.unwrap_or_default();
            let began = call.called_at == Some(number);
            let entry = CallEntry {
                number,
                time: self.meter.timeline.time_at(number),
                spent: self.meter.total,
                depth,
                kind: EntryKind::Call { function: call.function, cost, began, ended: has_returned },
            };
            self.waiting.push_back(Waiting { entry, is_complete: known.is_some() });
        }
        self.entries += 1;
        self.flush()
    }

    fn close(&mut self, entry: u64, end: CallEnd) -> Result<()> {
        let age = self.entries - entry;
        if self.list.is_none() && age > MOST_WAITING_ENTRIES {
            self.long_calls.insert(entry, end);
        }
        // A long call's entry may have left the queue already.
        if let Some(index) = self.waiting.len().checked_sub(age as usize)
            && let EntryKind::Call { cost, ended, .. } = &mut self.waiting[index].entry.kind
        {
            *cost = end.cost;
            *ended = end.has_returned;
            self.waiting[index].is_complete = true;
        }
        self.flush()
    }

    fn flush(&mut self) -> Result<()> {
        while let Some(list) = &mut self.list
            && self.waiting.front().is_some_and(|oldest| oldest.is_complete)
            && let Some(Waiting { entry, .. }) = self.waiting.pop_front()
        {
            match (&entry.kind, self.limits.minimum) {
                (EntryKind::Call { cost, .. }, Some(minimum)) if !minimum.admits(*cost) => {}
                _ => list(entry)?,
            }
        }
        Ok(())
    }

    fn depth_below(&self, index: usize) -> usize {
        self.stack[..index].last().map_or(0, |frame| frame.depth)
    }
}

impl Analyzer for CallLister<'_, '_> {
    #[inline]
    fn wants_code(&self) -> bool {
        false
    }

    fn wants_history(&self) -> bool {
        false
    }

    fn instructions(&mut self, stretch: &Stretch, context: &ThreadContext) -> Result<()> {
        for index in self.opened..self.stack.len() {
            self.open(index, stretch.numbers().start)?;
        }
        self.opened = self.stack.len();
        self.meter.add(stretch, context);
        Ok(())
    }

    fn marker(&mut self, marker: &Marker, context: &ThreadContext) -> Result<()> {
        let kind = match marker.kind {
            MarkerKind::Gap(_) => EntryKind::Gap,
            MarkerKind::Syscall { .. }
            | MarkerKind::Signal { .. }
            | MarkerKind::FatalSignal(_)
            | MarkerKind::Tracepoint(_)
            | MarkerKind::Machine(_)
            | MarkerKind::Snapshot(_)
            | MarkerKind::Exec { .. } => EntryKind::Event,
            _ => return Ok(()),
        };
        self.entries += 1;
        if self.list.is_some() {
            let entry = CallEntry {
                number: marker.position,
                time: marker.time,
                spent: self.meter.total,
                depth: self.depth_below(self.stack.len()),
                kind: kind(describe(self.selection, marker, context, |_| None).text),
            };
            self.waiting.push_back(Waiting { entry, is_complete: true });
        }
        self.flush()
    }

    fn stack_changed(&mut self, change: StackChange, number: u64) -> Result<()> {
        if let StackChange::Call(function) | StackChange::Resume(function) = change {
            let inherits = self.selection.filter.code.callees
                && self.stack.last().is_some_and(|caller| caller.is_chosen);
            let is_chosen = inherits || self.selection.has_function(function);
            let is_listed = is_chosen && !self.functions.get(function).is_trampoline;
            let depth = self.depth_below(self.stack.len()) + usize::from(is_listed);
            let called_at = matches!(change, StackChange::Call(_)).then_some(number);
            self.stack.push(OpenCall { function, called_at, is_chosen, depth, entry: None });
            return Ok(());
        }
        let entry = self.stack.pop().and_then(|frame| frame.entry);
        self.opened = self.opened.min(self.stack.len());
        let Some((entry, start)) = entry else { return Ok(()) };
        let has_returned = matches!(change, StackChange::Return(_));
        self.close(entry, CallEnd { cost: self.meter.total - start, has_returned })
    }
}
