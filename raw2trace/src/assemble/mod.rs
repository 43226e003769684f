//! The one pass in order: it numbers instructions and blocks, pairs events and cuts kernel segments.

mod chunk;
mod syscalls;
mod thread;

use std::collections::BTreeMap;

use anyhow::{anyhow, bail};
use ptrec_cli::printable;
use ptrec_raw::Address;
use ptrec_trace::write::{ChunkDraft, CodeTables};
use ptrec_trace::{BlockId, Gap, GapCause, MarkerKind, ModuleId, Step, Thread};
use rustc_hash::FxHashMap;

use self::chunk::ChunkBuilder;
use self::thread::ThreadState;
use crate::decode::{Block, NoteKind, Path};
use crate::memory::OriginId;
use crate::source::{Piece, PieceEnd, Source, Stream};

/// What a trace holds, for the closing message.
#[derive(Default)]
pub struct Totals {
    pub instructions: u64,
    /// How many gaps each cause has.
    pub gaps: BTreeMap<String, u64>,
    pub has_unknown_instructions: bool,
}

pub struct Assembler<'s> {
    source: &'s Source,
    ignores_failures: bool,
    thread: Option<ThreadState<'s>>,
    returns: Vec<Address>,
    module_ids: FxHashMap<OriginId, ModuleId>,
    /// The origin of each module.
    pub modules: Vec<OriginId>,
    pub code: CodeTables,
    pub threads: Vec<Thread>,
    pub totals: Totals,
}

impl<'s> Assembler<'s> {
    pub fn new(source: &'s Source, ignores_failures: bool) -> Self {
        let (thread, returns, module_ids, modules, code, threads, totals) = Default::default();
        Self { source, ignores_failures, thread, returns, module_ids, modules, code, threads, totals }
    }

    pub fn assemble(&mut self, piece: Piece, mut path: Path) -> anyhow::Result<ChunkDraft> {
        let stream = &self.source.streams[piece.thread.index()];
        self.check_gaps(stream, &path)?;
        let mut thread = self.thread.take().unwrap_or_else(|| self.begin(stream, &path));
        let (first_instruction, start) = (thread.position, thread.context.clone());
        let mut draft =
            ChunkDraft { thread: piece.thread, first_instruction, start, ..ChunkDraft::default() };
        thread.loose.0.extend(piece.loose);
        let notes = std::mem::take(&mut path.notes);
        let kept =
            ChunkBuilder::new(self.source, &mut thread, &mut self.returns, &path, &mut draft).build(notes)?;
        match piece.end {
            PieceEnd::Continues | PieceEnd::Lost => {}
            PieceEnd::Damaged => thread.gap(Gap { cause: GapCause::Damaged, address: None }),
            PieceEnd::Last => thread.end(),
        }
        if kept.iter().map(|passes| passes.len()).sum::<usize>() < path.passes.len() {
            let passes = kept.into_iter().flat_map(|passes| &path.passes[passes]).copied().collect();
            path = Path::new(passes, Vec::new(), &path.runs, &path.blocks);
        }

        let blocks = path
            .blocks
            .iter()
            .map(|block| self.block_id(stream, block))
            .collect::<anyhow::Result<Vec<_>>>()?;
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
        match piece.end {
            PieceEnd::Last => self.threads.push(Thread {
                pid: stream.pid,
                tid: stream.tid,
                name: thread.context.name,
                ..Thread::default()
            }),
            _ => self.thread = Some(thread),
        }
        Ok(draft)
    }

    fn begin(&mut self, stream: &Stream, path: &Path) -> ThreadState<'s> {
        let mut thread = ThreadState::new(self.source, stream);
        let first_time = path.notes.iter().find_map(|note| match &note.kind {
            NoteKind::Time(ticks) => Some(*ticks),
            NoteKind::Event(event) => Some(event.time),
            _ => None,
        });
        thread.set_time(first_time.unwrap_or(self.source.clock.start()));
        thread.mark(MarkerKind::ThreadStart);
        self.returns.clear();
        thread
    }

    fn add_to_totals(&mut self, draft: &ChunkDraft) {
        self.totals.instructions = self.totals.instructions.saturating_add(draft.instructions);
        for marker in &draft.markers {
            if let MarkerKind::Gap(gap) = &marker.kind {
                *self.totals.gaps.entry(gap.cause.to_string()).or_default() += 1;
            }
        }
    }

    fn check_gaps(&self, stream: &Stream, path: &Path) -> anyhow::Result<()> {
        let is_failure = |cause: &GapCause| match cause {
            GapCause::MissingCode
            | GapCause::Mismatch
            | GapCause::InvalidInstruction
            | GapCause::BadPacket => !self.ignores_failures && !self.source.is_damaged,
            _ => false,
        };
        for note in &path.notes {
            if let NoteKind::Gap(gap) = &note.kind
                && is_failure(&gap.0.cause)
            {
                bail!(self.failure(
                    &gap.0.cause.to_string(),
                    stream,
                    gap.0.address,
                    &gap.1,
                    gap.2,
                    "mark it as a gap"
                ));
            }
        }
        Ok(())
    }

    fn block_id(&mut self, stream: &Stream, block: &Block) -> anyhow::Result<BlockId> {
        if let Some(id) = block.id.get() {
            return Ok(*id);
        }
        if let Some((address, encoding)) = block.instructions().find(|(_, encoding)| encoding.unknown) {
            if !self.ignores_failures {
                let (bytes, origin) = (encoding.bytes(), Some(block.origin));
                return Err(self.failure(
                    "unknown instruction",
                    stream,
                    Some(address),
                    bytes,
                    origin,
                    "keep it as <unknown>",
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

    fn failure(
        &self,
        cause: &str,
        stream: &Stream,
        address: Option<Address>,
        bytes: &[u8],
        origin: Option<OriginId>,
        remedy: &str,
    ) -> anyhow::Error {
        let address = address.map_or("an unknown address".to_owned(), |address| address.to_string());
        let bytes: Vec<String> = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        let bytes =
            if bytes.is_empty() { "no bytes".to_owned() } else { format!("bytes {}", bytes.join(" ")) };
        let origin = origin.map(|origin| &self.source.memory.origins[origin.0 as usize]);
        let module = origin.map_or("no known module".to_owned(), |it| {
            printable(&String::from_utf8_lossy(&it.path)).into_owned()
        });
        let unreadable =
            origin.and_then(|it| it.image.as_ref()?.content().err()).map(|error| format!(": {error}"));
        anyhow!(
            "decode failure: {cause} in thread {} at {address} ({bytes}, in {module}{}); no trace was written. \
             Pass --ignore-decode-failures to {remedy} and go on",
            stream.tid,
            unreadable.unwrap_or_default(),
        )
    }
}
