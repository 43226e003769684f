//! A thread's calls in the order in which they began, each with its total cost.
//!
//! A call comes before its callees, so entries wait until their call ends. A first pass finds the cost of the few
//! calls that would keep too many waiting.

use std::collections::VecDeque;

use anyhow::Result;
use ptrec_cli::{parse_count, parse_duration};
use ptrec_trace::{Marker, MarkerKind, Thread, Time};
use rustc_hash::FxHashMap;

use crate::reports::view::markers::describe;
use crate::time::{Cost, Meter};
use crate::{Analyzer, FunctionId, Functions, Needs, Place, Selection, StackChange, Stretch};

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
    pub what: Happening,
}

pub(crate) enum Happening {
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

impl<'t> Selection<'t> {
    pub(crate) fn list_calls(
        &self,
        thread: &'t Thread,
        limits: CallLimits,
        list: &mut dyn FnMut(CallEntry) -> Result<()>,
    ) -> Result<()> {
        let mut survey = Lister::new(self, thread, limits)?;
        self.walk(thread, Needs::Stack, &mut survey)?;
        let mut lister =
            Lister { long_calls: survey.long_calls, list: Some(list), ..Lister::new(self, thread, limits)? };
        self.walk(thread, Needs::Stack, &mut lister)
    }
}

struct Frame {
    function: FunctionId,
    /// Where the call began, if that is in the trace.
    called_at: Option<u64>,
    /// Whether it, or under `--callees` one of its callers, is named by the selectors.
    is_chosen: bool,
    /// How many listed calls are at or below it.
    depth: usize,
    /// Its place among the entries, and the meter at its first selected instruction.
    entry: Option<(u64, Cost)>,
}

struct Lister<'a, 't> {
    selection: &'a Selection<'t>,
    functions: &'a Functions<'t>,
    limits: CallLimits,
    meter: Meter,
    stack: Vec<Frame>,
    /// How many frames, from the bottom, have had a selected instruction.
    opened: usize,
    entries: u64,
    /// Each with whether it is complete.
    waiting: VecDeque<(CallEntry, bool)>,
    /// Their cost, and whether they ended.
    long_calls: FxHashMap<u64, (Cost, bool)>,
    /// `None` in the first pass.
    list: Option<&'a mut dyn FnMut(CallEntry) -> Result<()>>,
}

impl<'a, 't> Lister<'a, 't> {
    fn new(selection: &'a Selection<'t>, thread: &Thread, limits: CallLimits) -> Result<Self> {
        Ok(Self {
            selection,
            functions: selection.functions()?,
            limits,
            meter: Meter::new(selection.trace(), thread.id)?,
            stack: Vec::new(),
            opened: 0,
            entries: 0,
            waiting: VecDeque::new(),
            long_calls: FxHashMap::default(),
            list: None,
        })
    }

    fn open(&mut self, index: usize, number: u64) -> Result<()> {
        let (depth, frame) = (self.depth_below(index), &mut self.stack[index]);
        if frame.depth == depth || self.limits.levels.is_some_and(|levels| depth as u64 >= levels) {
            return Ok(());
        }
        frame.entry = Some((self.entries, self.meter.total));
        if self.list.is_some() {
            let known = self.long_calls.remove(&self.entries);
            let (cost, ended) = known.unwrap_or_default();
            let what = Happening::Call {
                function: frame.function,
                cost,
                began: frame.called_at == Some(number),
                ended,
            };
            let (time, spent) = (self.meter.timeline.time_at(number), self.meter.total);
            self.waiting.push_back((CallEntry { number, time, spent, depth, what }, known.is_some()));
        }
        self.entries += 1;
        self.flush()
    }

    fn close(&mut self, entry: u64, outcome: (Cost, bool)) -> Result<()> {
        let age = self.entries - entry;
        if self.list.is_none() && age > MOST_WAITING_ENTRIES {
            self.long_calls.insert(entry, outcome);
        }
        if let Some(index) = self.waiting.len().checked_sub(age as usize)
            && let (CallEntry { what: Happening::Call { cost, ended, .. }, .. }, is_complete) =
                &mut self.waiting[index]
        {
            ((*cost, *ended), *is_complete) = (outcome, true);
        }
        self.flush()
    }

    fn flush(&mut self) -> Result<()> {
        while let Some(list) = &mut self.list
            && self.waiting.front().is_some_and(|(_, is_complete)| *is_complete)
            && let Some((entry, _)) = self.waiting.pop_front()
        {
            match (&entry.what, self.limits.minimum) {
                (Happening::Call { cost, .. }, Some(minimum)) if !minimum.admits(*cost) => {}
                _ => list(entry)?,
            }
        }
        Ok(())
    }

    fn depth_below(&self, index: usize) -> usize {
        self.stack[..index].last().map_or(0, |frame| frame.depth)
    }
}

impl Analyzer for Lister<'_, '_> {
    fn instructions(&mut self, stretch: &Stretch, place: &Place) -> Result<()> {
        let unopened = std::mem::replace(&mut self.opened, self.stack.len())..self.stack.len();
        unopened.into_iter().try_for_each(|index| self.open(index, stretch.numbers().start))?;
        self.meter.add(stretch, place);
        Ok(())
    }

    fn marker(&mut self, marker: &Marker, place: &Place) -> Result<()> {
        let kind = match marker.kind {
            MarkerKind::Gap(_) => Happening::Gap,
            MarkerKind::Syscall { .. }
            | MarkerKind::Signal { .. }
            | MarkerKind::FatalSignal(_)
            | MarkerKind::Tracepoint(_)
            | MarkerKind::Machine(_)
            | MarkerKind::Snapshot(_)
            | MarkerKind::Exec { .. } => Happening::Event,
            _ => return Ok(()),
        };
        self.entries += 1;
        if self.list.is_some() {
            let what = kind(describe(self.selection, marker, place, |_| None).0);
            let depth = self.depth_below(self.stack.len());
            let (number, time, spent) = (marker.position, marker.time, self.meter.total);
            self.waiting.push_back((CallEntry { number, time, spent, depth, what }, true));
        }
        self.flush()
    }

    fn stack_changed(&mut self, change: StackChange, number: u64) -> Result<()> {
        if let StackChange::Call(function) | StackChange::Resume(function) = change {
            let inherits = self.selection.callees && self.stack.last().is_some_and(|caller| caller.is_chosen);
            let is_chosen = inherits || self.selection.has_function(function);
            let is_listed = is_chosen && !self.functions.get(function).is_trampoline;
            let depth = self.depth_below(self.stack.len()) + usize::from(is_listed);
            let called_at = matches!(change, StackChange::Call(_)).then_some(number);
            self.stack.push(Frame { function, called_at, is_chosen, depth, entry: None });
            return Ok(());
        }
        let entry = self.stack.pop().and_then(|frame| frame.entry);
        self.opened = self.opened.min(self.stack.len());
        let ended = matches!(change, StackChange::Return(_));
        entry.map_or(Ok(()), |(entry, start)| self.close(entry, (self.meter.total - start, ended)))
    }
}
