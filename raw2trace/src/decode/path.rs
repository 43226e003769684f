//! What a decoder makes of a batch.
//!
//! A path is stored as the trace stores it. A *block* is straight-line code up to a branch. A *run* is a few blocks
//! that ran one after another, and each distinct run is kept once. A *pass* is one execution of a run, so the path
//! itself is just a list of run ids. *Notes* lie between passes, and hold all that is not an instruction.

use std::mem::take;
use std::ops::Range;

use ptrec_raw::{Address, Event, StreamOffset, Ticks};
use ptrec_trace::write::IdTable;
use ptrec_trace::{Flow, Gap, MachineId, RunId, Transaction};
use rustc_hash::FxHashMap;

use super::block::Block;
use super::cache::Node;
use super::scan::GuestContext;
use crate::memory::OriginId;

// A run ends at an indirect branch, at a note, or at one of these limits. They decide the trace's bytes.
/// As many conditional branches as the memo's key has TNT bits.
pub const RUN_CONDITIONALS: u8 = 8;
/// As many calls as an entry of the memo has room for.
pub const RUN_CALLS: usize = 2;
/// This bounds a run of direct jumps, which neither other limit would end.
pub const RUN_BLOCKS: usize = 32;

/// The reason of the gap that goes with [`DecodedPath::has_stale_libipt_returns`].
pub const STALE_LIBIPT_RETURNS: &str =
    "libipt lost its stack of returns, as it does in kernel code with return compression";

/// A block and the way in which it was left: twice its index in a table, plus 1 if its branch was taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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

    /// The same edge, with the index that its block has in another table.
    fn with_block(self, block: u32) -> Self {
        Self(2 * block + self.0 % 2)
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
    /// The pass before sent control to this address, if that is known. The next pass may begin elsewhere.
    Exit(Option<Address>),
    /// The next pass stands for this many.
    Repeat(u64),
    Time(Ticks),
    Event(Event),
    /// The path begins or resumes here.
    Enable(Address),
    /// Tracing ended at a near branch.
    Disable,
    /// The instruction before, which ends at `after`, was a far branch. `to` is `None` if that ended tracing.
    Far {
        flow: Flow,
        after: Address,
        to: Option<Address>,
    },
    /// An asynchronous event: control left before the instruction at `from`, for an address that is traced or not.
    Async {
        from: Address,
        to: Option<Address>,
    },
    Transaction(Transaction),
    PtWrite(u64),
    /// This machine's code follows, from the `Enable` that comes next.
    Machine(MachineId),
    /// The packets name this guest.
    Guest(GuestContext),
    /// The path is lost.
    Gap(Box<DecodeGap>),
}

/// A gap, with what a message about it needs.
#[derive(Clone, Debug, PartialEq)]
pub struct DecodeGap {
    pub gap: Gap,
    /// The code at its address, and the module there, if there are any.
    pub bytes: Vec<u8>,
    pub origin: Option<OriginId>,
}

impl DecodeGap {
    pub fn new(gap: Gap) -> Box<Self> {
        Box::new(Self { gap, bytes: Vec::new(), origin: None })
    }
}

/// The offset of a PSB, and how many passes and notes precede its period.
#[derive(Clone, Copy)]
pub struct PeriodStart {
    pub psb: StreamOffset,
    pub pass: usize,
    pub note: usize,
}

/// Distinct runs, one after another.
#[derive(Default)]
pub struct Runs {
    pub edges: Vec<Edge>,
    /// For each run, the index in `edges` after its last.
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

    /// The id of a run, which is added unless `ids` has it.
    #[inline]
    fn intern(&mut self, ids: &mut IdTable, edges: &[Edge]) -> RunId {
        let hash = edges.iter().fold(1, |hash, edge| IdTable::mix(hash, edge.0.into()));
        let new = self.ends.len() as u32;
        let id = ids.find_or_add(hash, new, |id| self.get(RunId(id)) == edges);
        if id == new { self.add(edges.iter().copied()) } else { RunId(id) }
    }
}

/// In a table of new numbers, what has none yet.
const UNUSED: u32 = u32::MAX;

/// A decoded batch. Its tables hold only what it uses, in order of first use, and so depend on no cache.
#[derive(Default)]
pub struct DecodedPath {
    pub blocks: Vec<Block>,
    pub runs: Runs,
    pub passes: Vec<RunId>,
    pub notes: Vec<Note>,
    /// Where each PSB period begins. Only a path that comes straight from a decoder has these.
    pub periods: Vec<PeriodStart>,
    /// Whether libipt gave up at a compressed return that only its own stack of returns gets wrong.
    pub has_stale_libipt_returns: bool,
}

impl DecodedPath {
    /// Takes passes through larger tables, and copies what they use into tables of their own.
    pub fn new(mut passes: Vec<RunId>, notes: Vec<Note>, runs: &Runs, blocks: &[Block]) -> Self {
        let mut path = Self { notes, ..Self::default() };
        let mut new_runs = vec![RunId(UNUSED); runs.ends.len()];
        let mut new_blocks = vec![UNUSED; blocks.len()];
        for pass in &mut passes {
            let new = &mut new_runs[pass.index()];
            if new.0 == UNUSED {
                *new = path.runs.add(runs.get(*pass).iter().map(|edge| {
                    if new_blocks[edge.block()] == UNUSED {
                        new_blocks[edge.block()] = path.blocks.len() as u32;
                        path.blocks.push(blocks[edge.block()]);
                    }
                    edge.with_block(new_blocks[edge.block()])
                }));
            }
            *pass = *new;
        }
        Self { passes, ..path }
    }

    pub fn blocks_of(&self, run: RunId) -> impl DoubleEndedIterator<Item = &Block> {
        self.runs.get(run).iter().map(|edge| &self.blocks[edge.block()])
    }

    /// The notes that stand just before these passes.
    pub fn notes_at(&self, passes: Range<usize>) -> &[Note] {
        let first_at = |pass| self.notes.partition_point(|note| note.pass < pass);
        &self.notes[first_at(passes.start)..first_at(passes.end)]
    }

    /// Cuts it into paths that end at these passes, as if batches had ended there. The last must be its own end.
    pub fn split(mut self, ends: impl Iterator<Item = usize>) -> Vec<Self> {
        let mut notes = take(&mut self.notes).into_iter().peekable();
        let mut start = 0;
        let part = |end: usize| {
            // Of the notes at the cut, only a `Repeat` is about the next pass.
            let is_own =
                |note: &Note| note.pass + usize::from(matches!(note.kind, NoteKind::Repeat(_))) <= end;
            let own = std::iter::from_fn(|| notes.next_if(is_own));
            let mut own: Vec<Note> = own.map(|note| Note { pass: note.pass - start, ..note }).collect();
            // An earlier `Exit` of the same pass overrides this one.
            if let Some(next) = self.passes.get(end).and_then(|run| self.blocks_of(*run).next()) {
                own.push(Note { pass: end - start, kind: NoteKind::Exit(Some(next.address)) });
            }
            let passes = std::mem::replace(&mut start, end)..end;
            Self::new(self.passes[passes].to_vec(), own, &self.runs, &self.blocks)
        };
        ends.map(part).collect()
    }

    pub fn gaps(&self) -> impl Iterator<Item = &Gap> {
        self.notes
            .iter()
            .filter_map(|note| if let NoteKind::Gap(gap) = &note.kind { Some(&gap.gap) } else { None })
    }
}

/// The runs of many paths, so that passes from all of them can be joined.
#[derive(Default)]
pub struct SharedRuns {
    pub blocks: Vec<Block>,
    block_ids: FxHashMap<Block, u32>,
    pub runs: Runs,
    run_ids: IdTable,
}

impl SharedRuns {
    /// Gives a path's passes, as runs of this table.
    pub fn adopt(&mut self, path: &DecodedPath) -> Vec<RunId> {
        let block_id = |block: &Block| {
            *self.block_ids.entry(*block).or_insert_with(|| {
                self.blocks.push(*block);
                self.blocks.len() as u32 - 1
            })
        };
        let blocks: Vec<u32> = path.blocks.iter().map(block_id).collect();
        let mut edges = Vec::new();
        let run_id = |run| {
            edges.clear();
            edges.extend(path.runs.get(run).iter().map(|edge| edge.with_block(blocks[edge.block()])));
            self.runs.intern(&mut self.run_ids, &edges)
        };
        let runs: Vec<RunId> = path.runs.ids().map(run_id).collect();
        path.passes.iter().map(|pass| runs[pass.index()]).collect()
    }
}

/// Gathers blocks into runs, by a rule that looks only at the path, so that every decoder gets the same ones.
#[derive(Default)]
pub struct PathBuilder {
    pub runs: Runs,
    run_ids: IdTable,
    pub passes: Vec<RunId>,
    pub notes: Vec<Note>,
    pub periods: Vec<PeriodStart>,
    pub has_stale_libipt_returns: bool,
    /// The run that is being gathered, with its numbers of conditional branches and of calls.
    open: Vec<Edge>,
    conditionals: u8,
    calls: usize,
    /// How many passes there were at the latest exit.
    exited: usize,
    /// Room for the index that each of the cache's blocks has in a finished path. Between paths all are [`UNUSED`].
    new_blocks: Vec<u32>,
}

impl PathBuilder {
    pub fn is_between_runs(&self) -> bool {
        self.open.is_empty()
    }

    /// Adds a block.
    pub fn step(&mut self, node: &Node, taken: bool) {
        if node.begins_run {
            self.end_run();
        }
        self.open.push(Edge::new(node, taken));
        self.conditionals += u8::from(node.flow == Flow::Conditional);
        self.calls += usize::from(node.pushes);
        let is_full =
            self.conditionals == RUN_CONDITIONALS || self.calls == RUN_CALLS || self.open.len() == RUN_BLOCKS;
        if is_full || !node.is_direct() {
            self.end_run();
        }
    }

    pub fn end_run(&mut self) {
        if self.open.is_empty() {
            return;
        }
        let run = self.runs.intern(&mut self.run_ids, &self.open);
        self.passes.push(run);
        self.open.clear();
        self.conditionals = 0;
        self.calls = 0;
    }

    /// Adds a pass through a whole run, between runs.
    #[inline]
    pub fn add_pass(&mut self, edges: &[Edge]) -> RunId {
        let run = self.runs.intern(&mut self.run_ids, edges);
        self.passes.push(run);
        run
    }

    pub fn begin_period(&mut self, psb: StreamOffset) {
        self.periods.push(PeriodStart { psb, pass: self.passes.len(), note: self.notes.len() });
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

    /// Adds the iterations of a cycle as one pass.
    pub fn repeat(&mut self, cycle: Vec<Edge>, iterations: u64) {
        self.note(NoteKind::Repeat(iterations));
        self.open = cycle;
        self.end_run();
    }

    /// Gives the path so far, and begins another. `all_blocks` are those of the cache.
    pub fn finish(&mut self, all_blocks: &[Block]) -> DecodedPath {
        self.end_run();
        self.exited = 0;
        self.run_ids.clear();
        let mut runs = take(&mut self.runs);
        self.runs.edges.reserve(runs.edges.len());
        self.new_blocks.resize(all_blocks.len(), UNUSED);
        let mut used = Vec::new();
        for edge in &mut runs.edges {
            let new = &mut self.new_blocks[edge.block()];
            if *new == UNUSED {
                *new = used.len() as u32;
                used.push(edge.block());
            }
            *edge = edge.with_block(*new);
        }
        used.iter().for_each(|block| self.new_blocks[*block] = UNUSED);
        DecodedPath {
            blocks: used.iter().map(|block| all_blocks[*block]).collect(),
            runs,
            passes: take(&mut self.passes),
            notes: take(&mut self.notes),
            periods: take(&mut self.periods),
            has_stale_libipt_returns: take(&mut self.has_stale_libipt_returns),
        }
    }
}
