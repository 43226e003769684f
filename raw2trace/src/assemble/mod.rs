//! The one pass in order: it numbers instructions and blocks, pairs events and cuts kernel segments.

mod chunk;
mod failures;
mod losses;
mod syscalls;
mod thread;
mod turns;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use ptrec_raw::Event;
use ptrec_trace::write::{ChunkDraft, CodeTables};
use ptrec_trace::{BlockId, Gap, GapCause, MarkerKind, ModuleId, Step, Thread, ThreadId};
use rustc_hash::FxHashMap;

use self::chunk::ChunkBuilder;
pub use self::failures::missing_files;
use self::losses::Losses;
use self::thread::ThreadState;
use self::turns::Splitter;
use crate::decode::{Block, GuestContext, NoteKind, Path};
use crate::memory::OriginId;
use crate::source::{Piece, PieceEnd, Source, TaskId};

/// What a trace holds, for the closing message.
#[derive(Default)]
pub struct Totals {
    pub threads: usize,
    pub instructions: u64,
    /// How many gaps each cause has.
    pub gaps: BTreeMap<String, u64>,
    pub has_unknown_instructions: bool,
    pub lacks_code: bool,
    pub guests: BTreeSet<GuestContext>,
}

impl Totals {
    /// For each virtual CPU that the packets name, its address spaces.
    pub fn describe_guests(&self) -> impl Iterator<Item = String> {
        const MOST_LISTED: usize = 16;
        let guests = Vec::from_iter(&self.guests);
        let describe = |spaces: &[&GuestContext]| {
            let listed: String =
                spaces.iter().take(MOST_LISTED).map(|it| format!(" {:#x}", it.page_table)).collect();
            let more = if spaces.len() > MOST_LISTED { " ..." } else { "" };
            format!("VMCS {:#x}; address spaces: {} (CR3{listed}{more})", spaces[0].vmcs, spaces.len())
        };
        Vec::from_iter(guests.chunk_by(|one, other| one.vmcs == other.vmcs).map(describe)).into_iter()
    }
}

/// A thread that has begun and not ended.
struct OpenThread<'s> {
    state: Option<ThreadState<'s>>,
    id: ThreadId,
}

pub struct Assembler<'s> {
    source: &'s Source,
    ignores_failures: bool,
    splitter: Option<Splitter<'s>>,
    /// Absent once it has given the last chunks.
    losses: Option<Losses<'s>>,
    open: BTreeMap<TaskId, OpenThread<'s>>,
    module_ids: FxHashMap<OriginId, ModuleId>,
    /// The origin of each module.
    pub modules: Vec<OriginId>,
    pub code: CodeTables,
    pub threads: Vec<Thread>,
    pub totals: Totals,
}

impl<'s> Assembler<'s> {
    pub fn new(source: &'s Source, ignores_failures: bool) -> Self {
        let (open, module_ids, modules, code, threads, totals) = Default::default();
        let splitter = source.is_scheduled.then(|| Splitter::new(source));
        let losses = Some(Losses::new(source));
        Self { source, ignores_failures, splitter, losses, open, module_ids, modules, code, threads, totals }
    }

    pub fn assemble(&mut self, piece: Piece, path: Path) -> Result<Vec<ChunkDraft>> {
        let Some(splitter) = &mut self.splitter else {
            self.begin(TaskId(piece.stream));
            return self.add(TaskId(piece.stream), piece.loose, path, piece.end);
        };
        let paths = splitter.add(&piece, path);
        self.add_split(paths)
    }

    /// After the last piece, gives more chunks until it gives none.
    pub fn finish_some(&mut self) -> Result<Vec<ChunkDraft>> {
        if let Some(splitter) = &mut self.splitter {
            let paths = splitter.finish();
            let drafts = self.add_split(paths)?;
            self.splitter = None;
            let silent =
                self.source.tasks.iter().enumerate().filter(|(_, task)| !task.is_left_out && task.has_news());
            silent.for_each(|(task, _)| self.begin(TaskId(task)));
            if !drafts.is_empty() {
                return Ok(drafts);
            }
        }
        let Some(&task) = self.open.keys().next() else { return Ok(self.finish_losses()) };
        self.add(task, Vec::new(), Path::default(), PieceEnd::Last)
    }

    fn finish_losses(&mut self) -> Vec<ChunkDraft> {
        let Some(losses) = self.losses.take() else { return Vec::new() };
        let drafts = losses.finish(&mut self.threads);
        self.totals.threads = self.threads.len();
        drafts.iter().for_each(|draft| self.add_to_totals(draft));
        drafts
    }

    fn add_split(&mut self, paths: Vec<(TaskId, Path)>) -> Result<Vec<ChunkDraft>> {
        let newcomers = self.splitter.as_mut().map(|splitter| std::mem::take(&mut splitter.newcomers));
        newcomers.into_iter().flatten().for_each(|task| self.begin(task));
        let mut drafts = Vec::new();
        for (task, path) in paths {
            drafts.extend(self.add(task, Vec::new(), path, PieceEnd::Continues)?);
        }
        Ok(drafts)
    }

    /// Gives a thread its place in the trace, unless it has one.
    fn begin(&mut self, task: TaskId) {
        self.open.entry(task).or_insert_with(|| {
            let (id, task) = (ThreadId(self.threads.len() as u32), &self.source.tasks[task.0]);
            let thread = Thread::new(task.pid, task.tid, Vec::new());
            if let Some(losses) = &mut self.losses {
                losses.begin_thread(&thread);
            }
            self.threads.push(thread);
            OpenThread { state: None, id }
        });
    }

    fn add(&mut self, task: TaskId, loose: Vec<Event>, path: Path, end: PieceEnd) -> Result<Vec<ChunkDraft>> {
        let Some(OpenThread { state, id }) = self.open.remove(&task) else {
            return Ok(Vec::new());
        };
        let mut thread = state.unwrap_or_else(|| ThreadState::new(self.source, task, &path));
        thread.loose.0.extend(loose);
        let mut drafts = vec![self.chunk(id, &mut thread, path, |thread| match end {
            PieceEnd::Damaged => thread.gap(Gap { cause: GapCause::Damaged, address: None }),
            PieceEnd::Last => thread.end_some(),
            PieceEnd::Continues | PieceEnd::Lost => {}
        })?];
        if end != PieceEnd::Last {
            self.open.insert(task, OpenThread { state: Some(thread), id });
            return Ok(drafts);
        }
        while !thread.has_ended {
            drafts.push(self.chunk(id, &mut thread, Path::default(), ThreadState::end_some)?);
        }
        self.threads[id.index()].name = thread.context.name;
        Ok(drafts)
    }

    fn chunk(
        &mut self,
        id: ThreadId,
        thread: &mut ThreadState<'s>,
        mut path: Path,
        conclude: impl FnOnce(&mut ThreadState<'s>),
    ) -> Result<ChunkDraft> {
        let tid = self.threads[id.index()].tid;
        let notes = std::mem::take(&mut path.notes);
        for note in &notes {
            match &note.kind {
                NoteKind::Gap(gap) if !self.ignores_failures => failures::check_gap(self.source, tid, gap)?,
                NoteKind::Gap(gap) => self.totals.lacks_code |= gap.0.cause == GapCause::MissingCode,
                NoteKind::Guest(guest) => _ = self.totals.guests.insert(*guest),
                _ => {}
            }
        }
        let (first_instruction, start) = (thread.position, thread.context.clone());
        let mut draft = ChunkDraft { thread: id, first_instruction, start, ..ChunkDraft::default() };
        let kept = ChunkBuilder::new(self.source, thread, &path, &mut draft).build(notes)?;
        conclude(thread);
        if kept.iter().map(|passes| passes.len()).sum::<usize>() < path.passes.len() {
            let passes = kept.into_iter().flat_map(|passes| &path.passes[passes]).copied().collect();
            path = Path::new(passes, Vec::new(), &path.runs, &path.blocks);
        }

        let blocks = path.blocks.iter().map(|block| self.block_id(tid, block)).collect::<Result<Vec<_>>>()?;
        draft.steps = path
            .runs
            .edges
            .iter()
            .map(|edge| Step { block: blocks[edge.block()], taken: edge.is_taken() })
            .collect();
        (draft.run_ends, draft.passes) = (path.runs.ends, path.passes);
        (draft.instructions, draft.markers) =
            (thread.position - first_instruction, std::mem::take(&mut thread.markers));
        self.add_to_totals(&draft);
        if let Some(losses) = &mut self.losses {
            losses.add_chunk(&mut draft, &thread.context);
        }
        Ok(draft)
    }

    fn add_to_totals(&mut self, draft: &ChunkDraft) {
        self.totals.instructions = self.totals.instructions.saturating_add(draft.instructions);
        for marker in &draft.markers {
            if let MarkerKind::Gap(gap) = &marker.kind {
                *self.totals.gaps.entry(gap.cause.to_string()).or_default() += 1;
            }
        }
    }

    fn block_id(&mut self, tid: ptrec_raw::Tid, block: &Block) -> Result<BlockId> {
        if let Some(id) = block.id.get() {
            return Ok(*id);
        }
        if let Some((address, encoding)) = block.instructions().find(|(_, encoding)| encoding.unknown) {
            if !self.ignores_failures {
                return Err(failures::unknown_instruction(
                    self.source,
                    tid,
                    address,
                    encoding.bytes(),
                    block.origin,
                ));
            }
            self.totals.has_unknown_instructions = true;
        }
        let module = *self.module_ids.entry(block.origin).or_insert_with(|| {
            self.modules.push(block.origin);
            ModuleId(self.modules.len() as u32 - 1)
        });
        Ok(*block.id.get_or_init(|| self.code.block(module, block.address, &block.encodings)))
    }
}
