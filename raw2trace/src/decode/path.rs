//! What a decoder makes of a piece: passes through runs, and notes between them.

use std::sync::Arc;

use ptrec_raw::{Address, Event, Ticks};
use ptrec_trace::{Flow, Gap, MachineId, RunId, Transaction};
use rustc_hash::FxHashMap;

use super::block::Block;
use super::code::Node;
use super::scan::GuestContext;
use crate::memory::OriginId;

/// A run has at most as many conditional branches as the fast path sees outcomes at once,
const RUN_OUTCOMES: u8 = 8;
/// and as many calls as it pushes at once.
pub const RUN_CALLS: usize = 2;
const RUN_STEPS: usize = 32;

/// Twice a block's place in a table, plus 1 if it was left by a taken branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Edge(u32);

impl Edge {
    pub fn new(node: &Node, taken: bool) -> Self {
        Self(2 * node.block.0 + u32::from(taken))
    }

    pub fn block(self) -> usize {
        self.0 as usize / 2
    }

    pub fn is_taken(self) -> bool {
        self.0 % 2 == 1
    }
}

/// Something between two passes.
#[derive(Clone, Debug, PartialEq)]
pub struct Note {
    /// How many passes precede it.
    pub pass: usize,
    pub kind: NoteKind,
}

#[derive(Clone, Debug, PartialEq)]
pub enum NoteKind {
    /// The pass before sent control here, and the next pass may begin elsewhere.
    Exit(Option<Address>),
    /// The next pass stands for this many.
    Repeat(u64),
    Time(Ticks),
    Event(Event),
    /// The path begins or resumes here.
    Enable(Address),
    /// Tracing ended at a near branch.
    Disable,
    /// The instruction before, which ends at `after`, was a far branch: to an address that is traced, or not.
    Far {
        flow: Flow,
        after: Address,
        to: Option<Address>,
    },
    /// Control left before the instruction at `from`.
    Interrupt {
        from: Address,
        to: Option<Address>,
    },
    Transaction(Transaction),
    PtWrite(u64),
    /// This machine's code follows, from the `Enable` that comes next.
    Machine(MachineId),
    /// The packets name this guest.
    Guest(GuestContext),
    /// The path is lost. With the gap come the bytes and the module at its address, for messages.
    Gap(Box<(Gap, Vec<u8>, Option<OriginId>)>),
}

/// Distinct runs, one after another.
#[derive(Default)]
pub struct Runs {
    pub edges: Vec<Edge>,
    pub ends: Vec<u32>,
}

impl Runs {
    pub fn get(&self, run: RunId) -> &[Edge] {
        let start = run.index().checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.edges[start as usize..self.ends[run.index()] as usize]
    }

    pub fn ids(&self) -> impl Iterator<Item = RunId> + use<> {
        (0..self.ends.len() as u32).map(RunId)
    }

    fn add(&mut self, edges: impl IntoIterator<Item = Edge>) -> RunId {
        self.edges.extend(edges);
        self.ends.push(self.edges.len() as u32);
        RunId(self.ends.len() as u32 - 1)
    }
}

/// A decoded piece. Its tables hold only what it uses, in order of first use, and so depend on no cache.
#[derive(Default)]
pub struct Path {
    pub blocks: Vec<Arc<Block>>,
    pub runs: Runs,
    pub passes: Vec<RunId>,
    pub notes: Vec<Note>,
}

impl Path {
    /// Gives passes tables of their own.
    pub fn new(mut passes: Vec<RunId>, notes: Vec<Note>, runs: &Runs, blocks: &[Arc<Block>]) -> Self {
        const UNUSED: u32 = u32::MAX;
        let mut path = Self { notes, ..Self::default() };
        let (mut new_runs, mut new_blocks) =
            (vec![RunId(UNUSED); runs.ends.len()], vec![UNUSED; blocks.len()]);
        for pass in &mut passes {
            let new = &mut new_runs[pass.index()];
            if new.0 == UNUSED {
                *new = path.runs.add(runs.get(*pass).iter().map(|edge| {
                    if new_blocks[edge.block()] == UNUSED {
                        new_blocks[edge.block()] = path.blocks.len() as u32;
                        path.blocks.push(Arc::clone(&blocks[edge.block()]));
                    }
                    Edge(2 * new_blocks[edge.block()] + edge.0 % 2)
                }));
            }
            *pass = *new;
        }
        Self { passes, ..path }
    }

    pub fn blocks_of(&self, run: RunId) -> impl DoubleEndedIterator<Item = &Block> {
        self.runs.get(run).iter().map(|edge| &*self.blocks[edge.block()])
    }

    pub fn gaps(&self) -> impl Iterator<Item = &Gap> {
        self.notes
            .iter()
            .filter_map(|note| if let NoteKind::Gap(gap) = &note.kind { Some(&gap.0) } else { None })
    }
}

/// The runs of many paths, so that passes from all of them can be joined.
#[derive(Default)]
pub struct SharedRuns {
    pub blocks: Vec<Arc<Block>>,
    block_ids: FxHashMap<Arc<Block>, u32>,
    pub runs: Runs,
    run_ids: FxHashMap<Box<[Edge]>, RunId>,
}

impl SharedRuns {
    /// Gives a path's passes, as runs of this table.
    pub fn adopt(&mut self, path: &Path) -> Vec<RunId> {
        let block_id = |block: &Arc<Block>| {
            *self.block_ids.entry(Arc::clone(block)).or_insert_with(|| {
                self.blocks.push(Arc::clone(block));
                self.blocks.len() as u32 - 1
            })
        };
        let blocks: Vec<u32> = path.blocks.iter().map(block_id).collect();
        let run_id = |run| {
            let edges = path.runs.get(run).iter().map(|edge| Edge(2 * blocks[edge.block()] + edge.0 % 2));
            *self
                .run_ids
                .entry(edges.collect())
                .or_insert_with_key(|edges| self.runs.add(edges.iter().copied()))
        };
        let runs: Vec<RunId> = path.runs.ids().map(run_id).collect();
        path.passes.iter().map(|pass| runs[pass.index()]).collect()
    }
}

/// Gathers blocks into runs, by a rule that looks only at the path, so that every decoder gets the same ones.
#[derive(Default)]
pub struct PathBuilder {
    pub runs: Runs,
    run_ids: FxHashMap<Box<[Edge]>, RunId>,
    pub passes: Vec<RunId>,
    pub notes: Vec<Note>,
    open: Vec<Edge>,
    outcomes: u8,
    calls: usize,
    /// How many passes there were at the latest exit.
    exited: usize,
}

impl PathBuilder {
    pub fn is_between_runs(&self) -> bool {
        self.open.is_empty()
    }

    /// Adds a block, and gives the run that it completes.
    pub fn step(&mut self, node: &Node, taken: bool) -> Option<RunId> {
        if node.begins_run {
            self.end_run();
        }
        self.open.push(Edge::new(node, taken));
        self.outcomes += u8::from(node.flow == Flow::Conditional);
        self.calls += usize::from(node.pushes);
        let is_full =
            self.outcomes == RUN_OUTCOMES || self.calls == RUN_CALLS || self.open.len() == RUN_STEPS;
        if is_full || !(node.flow.is_direct() || node.flow == Flow::Next) { self.end_run() } else { None }
    }

    pub fn end_run(&mut self) -> Option<RunId> {
        if self.open.is_empty() {
            return None;
        }
        let run = self.run_ids.get(self.open.as_slice()).copied().unwrap_or_else(|| {
            let run = self.runs.add(self.open.iter().copied());
            self.run_ids.insert(self.open.as_slice().into(), run);
            run
        });
        self.passes.push(run);
        self.open.clear();
        (self.outcomes, self.calls) = (0, 0);
        Some(run)
    }

    pub fn note(&mut self, kind: NoteKind) {
        self.end_run();
        self.notes.push(Note { pass: self.passes.len(), kind });
    }

    /// Says where the latest instruction sent control, unless that was said.
    pub fn exit(&mut self, next: Option<Address>) {
        self.end_run();
        if std::mem::replace(&mut self.exited, self.passes.len()) < self.passes.len() {
            self.note(NoteKind::Exit(next));
        }
    }

    /// Adds the turns of a cycle as one pass.
    pub fn repeat(&mut self, cycle: Vec<Edge>, turns: u64) {
        self.note(NoteKind::Repeat(turns));
        self.open = cycle;
        self.end_run();
    }

    pub fn finish(&mut self, blocks: &[Arc<Block>]) -> Path {
        self.end_run();
        self.exited = 0;
        Path::new(std::mem::take(&mut self.passes), std::mem::take(&mut self.notes), &self.runs, blocks)
    }
}
