//! Takes a chunk's branches through the predictor.

use std::ops::{ControlFlow, Range};

use ptrec_trace::{Address, Chunk, Flow, InstructionId, Run, Trace};

use super::costs::{Event, Occurrence};
use super::predictor::{BranchKey, DirectionPredictor, Outcome, ReturnStack, TargetPredictor};
use super::turns::{Turn, TurnVisitor, visit_turns};

/// The event that each execution of such an instruction is, if it is a branch that can be mispredicted.
pub fn branch_event(flow: Flow) -> Option<Event> {
    match flow {
        Flow::Conditional => Some(Event::Conditional),
        Flow::IndirectJump | Flow::IndirectCall | Flow::Return => Some(Event::Indirect),
        _ => None,
    }
}

/// A branch in a run.
#[derive(Clone, Copy)]
struct Place {
    instruction: InstructionId,
    /// How many of the run's instructions come before it.
    offset: u64,
}

impl Place {
    #[inline]
    fn mispredicted(self, turn_start: u64, event: Event) -> Occurrence {
        Occurrence { number: turn_start + self.offset, instruction: self.instruction, event, count: 1 }
    }
}

/// A call, a return or an indirect jump.
struct Transfer {
    flow: Flow,
    key: BranchKey,
    /// The address after it.
    end: Address,
    /// `None` at the end of the run, where each turn has its own.
    target: Option<Address>,
    place: Place,
}

struct RunBranches {
    conditionals: Range<u32>,
    transfers: Range<u32>,
}

/// The branches of each of a chunk's runs.
#[derive(Default)]
pub struct ChunkBranches {
    runs: Vec<RunBranches>,
    conditionals: Vec<Outcome>,
    places_of_conditionals: Vec<Place>,
    transfers: Vec<Transfer>,
}

impl ChunkBranches {
    pub fn of(trace: &Trace, chunk: &Chunk) -> Self {
        let mut branches = Self::default();
        for run in chunk.runs() {
            let [conditional, transfer] = branches.lengths();
            branches.add(trace, chunk, run);
            let ends = branches.lengths();
            branches
                .runs
                .push(RunBranches { conditionals: conditional..ends[0], transfers: transfer..ends[1] });
        }
        branches
    }

    /// A chunk numbers its steps in 32 bits, and each has one branch at most.
    fn lengths(&self) -> [u32; 2] {
        [self.conditionals.len() as u32, self.transfers.len() as u32]
    }

    fn add(&mut self, trace: &Trace, chunk: &Chunk, run: &Run) {
        let steps = chunk.steps(run);
        let mut done = 0;
        for (index, step) in steps.iter().enumerate() {
            let block = trace.block(step.block);
            let last = &block[block.len() - 1];
            done += block.len() as u64;
            let instruction = InstructionId(trace.block_start(step.block).0 + block.len() as u32 - 1);
            let place = Place { instruction, offset: done - 1 };
            let key = BranchKey::new(trace.module(last.module).offset_of(last.address));
            match last.flow {
                Flow::Conditional => {
                    self.conditionals.push(Outcome::new(key, step.taken));
                    self.places_of_conditionals.push(place);
                }
                flow @ (Flow::Call | Flow::IndirectCall | Flow::IndirectJump | Flow::Return) => {
                    let target = steps.get(index + 1).map(|next| trace.block(next.block)[0].address);
                    self.transfers.push(Transfer { flow, key, end: last.end(), target, place });
                }
                _ => {}
            }
        }
    }
}

pub struct Predictor {
    directions: DirectionPredictor,
    targets: TargetPredictor,
    returns: ReturnStack,
}

impl Predictor {
    pub fn new() -> Self {
        Self {
            directions: DirectionPredictor::new(),
            targets: TargetPredictor::new(),
            returns: ReturnStack::default(),
        }
    }

    /// Predicts the branches of the turns that begin in `numbers`, and tells `found` of each misprediction.
    #[inline(never)]
    pub fn run(
        &mut self,
        chunk: &Chunk,
        branches: &ChunkBranches,
        numbers: Range<u64>,
        found: &mut impl FnMut(Occurrence),
    ) {
        visit_turns(chunk, numbers, 0, &mut BranchVisitor { predictor: self, branches, found });
    }
}

struct BranchVisitor<'a, F> {
    predictor: &'a mut Predictor,
    branches: &'a ChunkBranches,
    found: &'a mut F,
}

impl<F: FnMut(Occurrence)> TurnVisitor for BranchVisitor<'_, F> {
    #[inline(always)]
    fn visit(&mut self, turn: Turn) -> ControlFlow<()> {
        let RunBranches { conditionals, transfers } = &self.branches.runs[turn.run.id.index()];
        let Predictor { directions, targets, returns } = self.predictor;
        let first = conditionals.start as usize;
        directions.run(&self.branches.conditionals[first..conditionals.end as usize], |position| {
            let place = self.branches.places_of_conditionals[first + position];
            (self.found)(place.mispredicted(turn.number, Event::ConditionalMispredict));
        });
        for transfer in &self.branches.transfers[transfers.start as usize..transfers.end as usize] {
            // Before a gap the target is unknown, and the branch counts as predicted.
            let target = transfer.target.or(turn.next);
            let is_right = match transfer.flow {
                Flow::Return => Some(returns.pop()) == target || target.is_none(),
                Flow::Call => true,
                _ => target.is_none_or(|target| targets.predicts(transfer.key, target)),
            };
            if matches!(transfer.flow, Flow::Call | Flow::IndirectCall) {
                returns.push(transfer.end);
            }
            if !is_right {
                (self.found)(transfer.place.mispredicted(turn.number, Event::IndirectMispredict));
            }
        }
        ControlFlow::Continue(())
    }

    /// A cycle has only direct jumps and calls.
    fn varies(&mut self, _: &Run) -> bool {
        false
    }
}
