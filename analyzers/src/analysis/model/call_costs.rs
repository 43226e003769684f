//! What calls cost on the model, with their callees. `analysis::profile` counts their instructions in the same way.

use ptrec_trace::InstructionId;
use rustc_hash::FxHashMap;

use super::costs::{Costs, Event};
use crate::{FunctionId, StackChange, Stretch};

/// By caller and callee.
pub type CallCosts = FxHashMap<(FunctionId, FunctionId), Costs>;

/// The events, besides itself, that each execution of an instruction has a fixed number of. The accesses come first.
pub const FIXED_EVENTS: [Event; 4] = [Event::Read, Event::Write, Event::Conditional, Event::Indirect];

/// For each instruction id, and one more, the sums of [`FIXED_EVENTS`] over the instructions before it.
pub struct FixedSums(Vec<[u32; 4]>);

impl FixedSums {
    pub fn new(instructions: usize, costs_of: impl Fn(InstructionId) -> Costs) -> Self {
        let mut sums = vec![[0u32; 4]];
        for index in 0..instructions {
            let (before, costs) = (sums[index], costs_of(InstructionId(index as u32)));
            sums.push(std::array::from_fn(|it| before[it].wrapping_add(costs[FIXED_EVENTS[it]] as u32)));
        }
        Self(sums)
    }
}

#[derive(Default)]
struct Edge {
    total: Costs,
    /// How many of its calls are on the stack. Only the outermost counts.
    active: u32,
    /// The meter at that call.
    start: Costs,
}

/// Follows one thread.
pub struct CallMeter<'a> {
    sums: &'a FixedSums,
    /// All that the thread's selected instructions have cost so far.
    pub meter: Costs,
    /// Each call's function, and the index of its edge. The outermost has no caller.
    stack: Vec<(FunctionId, Option<usize>)>,
    indexes: FxHashMap<(FunctionId, FunctionId), usize>,
    edges: Vec<Edge>,
}

impl<'a> CallMeter<'a> {
    pub fn new(sums: &'a FixedSums) -> Self {
        Self {
            sums,
            meter: Costs::default(),
            stack: Vec::new(),
            indexes: FxHashMap::default(),
            edges: Vec::new(),
        }
    }

    /// Adds what the stretch costs whatever the model's state.
    #[inline]
    pub fn add(&mut self, stretch: &Stretch, has_addresses: bool) {
        let mut counts = [0u32; 4];
        for slice in stretch.slices() {
            let (start, end) = (self.sums.0[slice.ids.start as usize], self.sums.0[slice.ids.end as usize]);
            counts = std::array::from_fn(|it| counts[it].wrapping_add(end[it].wrapping_sub(start[it])));
        }
        self.meter.count(Event::Instruction, stretch.instruction_count());
        for (event, count) in FIXED_EVENTS.into_iter().zip(counts) {
            if has_addresses || !matches!(event, Event::Read | Event::Write) {
                self.meter.count(event, stretch.times().saturating_mul(count.into()));
            }
        }
    }

    pub fn stack_changed(&mut self, change: StackChange) {
        if let StackChange::Call(callee) | StackChange::Resume(callee) = change {
            let index = self.stack.last().map(|&(caller, _)| {
                *self.indexes.entry((caller, callee)).or_insert_with(|| {
                    self.edges.push(Edge::default());
                    self.edges.len() - 1
                })
            });
            self.stack.push((callee, index));
            if let Some(edge) = index.map(|index| &mut self.edges[index]) {
                if edge.active == 0 {
                    edge.start = self.meter;
                }
                edge.active += 1;
            }
        } else if let Some((_, Some(index))) = self.stack.pop() {
            let edge = &mut self.edges[index];
            edge.active -= 1;
            if edge.active == 0 {
                edge.total.add(&self.meter.minus(&edge.start));
            }
        }
    }

    pub fn into_costs(self) -> CallCosts {
        self.indexes.into_iter().map(|(pair, index)| (pair, self.edges[index].total)).collect()
    }
}
