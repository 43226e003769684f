//! An open trace file.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use ptrec_raw::stored::Stored;

use crate::error::{Parsed, require};
use crate::section::{
    END_MAGIC, FOOTER_LENGTH, FORMAT_VERSION, HEADER_LENGTH, Kind, MAGIC, MALFORMED, Offset, Section,
};
use crate::stored::{self, Directory, Index, Span};
use crate::symbols::Symbols;
use crate::{
    BlockCount, BlockId, Chunk, ChunkInfo, Encoding, EncodingId, Error, Group, Info, Instruction,
    InstructionId, Marker, Module, ModuleId, Result, SymbolsId, TRACE_FILE, Thread, ThreadId,
};

/// An open trace. Any number of threads may read it at once.
///
/// Methods that take an id panic if it is not one of this trace's.
pub struct Trace {
    path: PathBuf,
    file: Mmap,
    index: Index,
    directory: Directory,
    symbols: Vec<Offset>,
    encodings: Vec<Encoding>,
    instructions: Vec<Instruction>,
    blocks: Vec<Span>,
}

impl Trace {
    /// Opens a trace file, or the trace in a recording's folder. It may be of any version up to [`FORMAT_VERSION`].
    ///
    /// The file is mapped into memory. Replace it only by renaming another, because writing over it raises SIGBUS.
    #[allow(unsafe_code)]
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = locate(path.as_ref())?;
        // SAFETY: traces are replaced by renaming and never changed in place, so the mapped bytes stay as they are.
        let file = File::open(&path).and_then(|file| unsafe { Mmap::map(&file) });
        let file = file.map_err(|cause| Error::Io { path: path.clone(), cause })?;
        let directory = read_directory(&path, &file)?;
        let damaged = |what| Error::of_parsing(&path, what);
        let of_kind = |kind| directory.iter().filter(move |entry| entry.0 == kind).map(|entry| entry.1);
        let only = |kind| Section::at(&file, of_kind(kind).next().ok_or("a section is missing")?);

        let mut index =
            only(Kind::INDEX).and_then(|it| Index::parse(&it.content(Kind::INDEX)?)).map_err(damaged)?;
        let symbols: Vec<Offset> = of_kind(Kind::SYMBOLS).collect();
        complete(&mut index, symbols.len()).map_err(damaged)?;
        let code: stored::Code = only(Kind::CODE).and_then(|it| it.value(Kind::CODE)).map_err(damaged)?;
        let encodings = code.encodings().map_err(damaged)?;
        let instructions = code.instructions(&encodings, index.modules.len()).map_err(damaged)?;
        let blocks = code.blocks(instructions.len()).map_err(damaged)?;
        Ok(Self { path, file, index, directory, symbols, encodings, instructions, blocks })
    }

    /// The file's path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// How it was made.
    pub fn info(&self) -> &Info {
        &self.index.info
    }

    /// The threads, in the order in which they began.
    pub fn threads(&self) -> &[Thread] {
        &self.index.threads
    }

    /// The modules that ran.
    pub fn modules(&self) -> &[Module] {
        &self.index.modules
    }

    /// One module.
    pub fn module(&self, id: ModuleId) -> &Module {
        &self.index.modules[id.index()]
    }

    /// Each distinct encoding that ran.
    pub fn encodings(&self) -> &[Encoding] {
        &self.encodings
    }

    /// One encoding.
    #[inline]
    pub fn encoding(&self, id: EncodingId) -> &Encoding {
        &self.encodings[id.index()]
    }

    /// The instructions that ran, module by module and roughly in order of address.
    pub fn instructions(&self) -> &[Instruction] {
        &self.instructions
    }

    /// One instruction.
    #[inline]
    pub fn instruction(&self, id: InstructionId) -> &Instruction {
        &self.instructions[id.index()]
    }

    /// How many blocks there are. Their ids count from 0.
    pub fn block_count(&self) -> usize {
        self.blocks.len()
    }

    /// A block's instructions: at least one.
    #[inline]
    pub fn block(&self, id: BlockId) -> &[Instruction] {
        let Span { start, end } = self.blocks[id.index()];
        &self.instructions[start as usize..end as usize]
    }

    /// The id of a block's first instruction. The others follow it.
    #[inline]
    pub fn block_start(&self, id: BlockId) -> InstructionId {
        InstructionId(self.blocks[id.index()].start)
    }

    /// All chunks, thread after thread.
    pub fn chunks(&self) -> &[ChunkInfo] {
        &self.index.chunks
    }

    /// A thread's chunks, in order.
    pub fn chunks_of(&self, thread: ThreadId) -> &[ChunkInfo] {
        let chunks = &self.chunks()[self.chunks().partition_point(|chunk| chunk.thread < thread)..];
        &chunks[..chunks.partition_point(|chunk| chunk.thread == thread)]
    }

    /// A thread's chunks, from the first that holds instruction `number` or a marker just before it.
    pub fn chunks_from(&self, thread: ThreadId, number: u64) -> &[ChunkInfo] {
        let chunks = self.chunks_of(thread);
        &chunks[chunks.partition_point(|chunk| chunk.range().end < number)..]
    }

    /// The groups, which hold each chunk once and in order.
    pub fn groups(&self) -> &[Group] {
        &self.index.groups
    }

    /// How often each block ran in a group, in order of block. Blocks that did not run there are absent.
    pub fn counts(&self, group: &Group) -> Result<Vec<BlockCount>> {
        self.parse(group.counts, |section| {
            let counts = section.value::<stored::Counts>(Kind::COUNTS)?.resolve(self.blocks.len())?;
            // Then readers can add counts without checking.
            let total = counts.iter().try_fold(0u64, |sum, count| {
                sum.checked_add(count.executed.checked_mul(self.block(count.block).len() as u64)?)
            });
            let expected = self.chunks()[group.chunks.clone()].iter().map(|chunk| chunk.instructions).sum();
            require(total == Some(expected), "its stored counts contradict its index").map(|()| counts)
        })
    }

    /// A chunk's markers alone, which is much quicker than [`Self::read`].
    pub fn markers(&self, chunk: &ChunkInfo) -> Result<Vec<Marker>> {
        self.parse(chunk.markers, |it| stored::Markers::read(&it)?.resolve(chunk))
    }

    /// Decompresses a chunk.
    pub fn read<'t>(&'t self, chunk: &'t ChunkInfo) -> Result<Chunk<'t>> {
        let markers = self.markers(chunk)?;
        self.parse(chunk.runs, |it| Chunk::parse(self, chunk, markers, &it.content(Kind::RUNS)?))
    }

    /// Decompresses a file's function and line tables.
    pub fn symbols(&self, id: SymbolsId) -> Result<Symbols> {
        self.parse(self.symbols[id.index()], |it| {
            Symbols::from_bytes(&it.content(Kind::SYMBOLS)?).ok_or(MALFORMED)
        })
    }

    /// Checks that every byte of the file is under a checksum that holds. Other calls check only what they read.
    pub fn verify_checksums(&self) -> Result<()> {
        let (mut offset, end) = (Offset(HEADER_LENGTH as u64), (self.file.len() - FOOTER_LENGTH) as u64);
        while offset.0 != end {
            offset = self.parse(offset, |section| Ok(section.end))?;
        }
        Ok(())
    }

    /// The value in the optional section of this kind, if the trace has one.
    pub(crate) fn optional<S: Stored>(&self, kind: Kind) -> Result<Option<S::Value>> {
        let Some(&(_, offset)) = self.directory.iter().find(|entry| entry.0 == kind) else { return Ok(None) };
        self.parse(offset, |section| Ok(Some(section.value::<S>(kind)?.load())))
    }

    fn parse<T>(&self, offset: Offset, parse: impl FnOnce(Section) -> Parsed<T>) -> Result<T> {
        let parsed = Section::at(&self.file, offset).and_then(parse);
        parsed.map_err(|what| Error::of_parsing(&self.path, what))
    }
}

fn locate(path: &Path) -> Result<PathBuf> {
    let failed = |cause: io::Error| Error::Io { path: path.to_owned(), cause };
    if path.metadata().map_err(failed)?.is_file() {
        return Ok(path.to_owned());
    }
    let inside = path.join(TRACE_FILE);
    match inside.symlink_metadata() {
        Ok(about) if about.is_symlink() => Err(Error::Link(inside)),
        Ok(about) if about.is_file() => Ok(inside),
        Err(error) if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Err(failed(error))
        }
        _ if ptrec_raw::try_is_recording(path).map_err(failed)? => Err(Error::NotConverted(path.to_owned())),
        _ => Err(Error::NotATrace(path.to_owned())),
    }
}

fn read_directory(path: &Path, file: &[u8]) -> Result<Directory> {
    let path = path.to_owned();
    if !file.starts_with(&MAGIC[..file.len().min(MAGIC.len())]) {
        return Err(Error::NotATrace(path));
    }
    let Some((&[.., a, b, c, d], rest)) = file.split_first_chunk::<HEADER_LENGTH>() else {
        return Err(Error::Truncated(path));
    };
    match u32::from_le_bytes([a, b, c, d]) {
        1..=FORMAT_VERSION => {}
        0 => return Err(Error::Damaged { path, what: "its version is 0" }),
        version => return Err(Error::NewerFormat { path, version }),
    }
    let Some(offset) = rest.strip_suffix(END_MAGIC).and_then(|rest| rest.last_chunk()) else {
        return Err(Error::Truncated(path));
    };
    let directory = Section::at(file, Offset(u64::from_le_bytes(*offset))).and_then(|section| {
        require(section.end.0 == (file.len() - FOOTER_LENGTH) as u64, "its directory is not at its end")?;
        let directory = section.value::<Directory>(Kind::DIRECTORY)?;
        require(directory.is_sorted_by(|a, b| a.1.0 < b.1.0), "its directory is out of order")?;
        Ok(directory)
    });
    let directory = directory.map_err(|what| Error::of_parsing(&path, what))?;
    match directory.iter().find(|(kind, _)| !kind.is_optional() && ![Kind::INDEX, Kind::CODE].contains(kind))
    {
        Some((kind, _)) => Err(Error::NewerSection { path, kind: kind.0 }),
        None => Ok(directory),
    }
}

/// Checks the index, and works out what it leaves implicit.
fn complete(index: &mut Index, symbols: usize) -> Parsed<()> {
    const BAD: &str = "its index contradicts itself";
    require(index.chunks.is_sorted_by_key(|chunk| chunk.thread), BAD)?;
    for (thread, id) in index.threads.iter_mut().zip(0..) {
        thread.id = ThreadId(id);
    }
    // The sums over the whole trace must fit, so that readers can add without checking.
    let mut total = 0u64;
    for chunk in &mut index.chunks {
        for count in [chunk.instructions, chunk.syscalls, chunk.gaps] {
            total = total.checked_add(count).ok_or(BAD)?;
        }
        require(chunk.kernel_instructions <= chunk.instructions, BAD)?;
        let thread = index.threads.get_mut(chunk.thread.index()).ok_or(BAD)?;
        chunk.first_instruction = thread.instructions;
        thread.instructions += chunk.instructions;
    }
    let mut grouped = 0;
    for group in &index.groups {
        let chunks = index.chunks.get(group.chunks.clone()).ok_or(BAD)?;
        require(group.chunks.start == grouped && !chunks.is_empty(), BAD)?;
        require(chunks.iter().all(|chunk| chunk.thread == group.thread), BAD)?;
        grouped = group.chunks.end;
    }
    require(grouped == index.chunks.len(), BAD)?;
    let mut tables = index.modules.iter().filter_map(|module| module.symbols);
    require(tables.all(|id| id.index() < symbols), BAD)
}
