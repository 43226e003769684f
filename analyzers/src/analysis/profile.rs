//! What each function cost, by itself and with its callees.
//!
//! Adding each stretch to every caller would cost the depth of the stack. Instead one meter runs for the thread, and a
//! call's total is the difference between its readings at the call and at the return.

use anyhow::Result;
use ptrec_trace::Thread;
use rustc_hash::FxHashMap;

use super::Meter;
use crate::time::Cost;
use crate::{Analyzer, FunctionId, Needs, Selection, StackChange, Stretch, ThreadContext};

/// What a function cost, or its calls from one caller.
#[derive(Clone, Copy, Default)]
pub struct FunctionCost {
    pub own: Cost,
    /// With its callees. Time during which it is on the stack several times counts once.
    pub total: Cost,
    pub calls: u64,
    /// How many of its calls are on the stack.
    active: u32,
}

impl FunctionCost {
    pub fn add(&mut self, other: &Self) {
        self.own += other.own;
        self.total += other.total;
        self.calls += other.calls;
    }

    /// The total grows by the meter's difference between the outermost entry and exit.
    #[inline]
    fn enter(&mut self, meter: Cost) {
        if self.active == 0 {
            self.total = self.total - meter;
        }
        self.active += 1;
    }

    #[inline]
    fn leave(&mut self, meter: Cost) {
        self.active -= 1;
        if self.active == 0 {
            self.total += meter;
        }
    }
}

pub struct Profile {
    /// By [`FunctionId`].
    pub functions: Vec<FunctionCost>,
    /// By caller and callee.
    pub edges: FxHashMap<(FunctionId, FunctionId), FunctionCost>,
}

struct Profiler {
    profile: Profile,
    keeps_edges: bool,
    meter: Meter,
    stack: Vec<FunctionId>,
    /// The first instruction of the latest call. The call counts if that is selected.
    call_at: Option<u64>,
}

impl Profiler {
    /// The edge to the top of the stack. A PLT stub has handed its caller on by the time that its target runs.
    #[inline]
    fn top_edge(&mut self) -> Option<&mut FunctionCost> {
        let &[caller, callee] = self.stack.last_chunk().filter(|_| self.keeps_edges)?;
        Some(self.profile.edges.entry((caller, callee)).or_default())
    }
}

impl Analyzer for Profiler {
    #[inline]
    fn instructions(&mut self, stretch: &Stretch, context: &ThreadContext) -> Result<()> {
        let cost = &mut self.profile.functions[stretch.known_function().index()];
        cost.own += self.meter.add(stretch, context);
        if self.call_at.take() == Some(stretch.numbers().start) {
            cost.calls += 1;
            if let Some(edge) = self.top_edge() {
                edge.calls += 1;
            }
        }
        Ok(())
    }

    #[inline]
    fn stack_changed(&mut self, change: StackChange, number: u64) -> Result<()> {
        let meter = self.meter.total;
        match change {
            StackChange::Call(function) | StackChange::Resume(function) => {
                self.call_at = matches!(change, StackChange::Call(_)).then_some(number);
                self.stack.push(function);
                self.profile.functions[function.index()].enter(meter);
                if let Some(edge) = self.top_edge() {
                    edge.enter(meter);
                }
            }
            StackChange::Return(function) | StackChange::Suspend(function) => {
                if let Some(edge) = self.top_edge() {
                    edge.leave(meter);
                }
                self.profile.functions[function.index()].leave(meter);
                self.stack.pop();
            }
        }
        Ok(())
    }
}

impl Profile {
    /// Leaves `edges` empty, which is quicker.
    pub fn flat(selection: &Selection) -> Result<Self> {
        Self::gather(selection, false)
    }

    pub fn with_edges(selection: &Selection) -> Result<Self> {
        Self::gather(selection, true)
    }

    fn gather(selection: &Selection, keeps_edges: bool) -> Result<Self> {
        let count = selection.functions()?.all().len();
        let empty = || Self { functions: vec![FunctionCost::default(); count], edges: FxHashMap::default() };
        let mut whole = empty();
        let begin = |thread: &Thread| {
            let meter = Meter::new(selection.trace(), thread.id)?;
            Ok(Profiler { profile: empty(), keeps_edges, meter, stack: Vec::new(), call_at: None })
        };
        selection.analyze(Needs::Stack, begin, |Profiler { profile, .. }| {
            for (sum, cost) in whole.functions.iter_mut().zip(&profile.functions) {
                sum.add(cost);
            }
            for (edge, cost) in &profile.edges {
                whole.edges.entry(*edge).or_default().add(cost);
            }
            Ok(())
        })?;
        Ok(whole)
    }
}
