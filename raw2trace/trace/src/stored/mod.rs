//! The content of each kind of section, as `docs/format.md` gives it.
//!
//! No public type is encoded directly: [`v1`] has the frozen form of each. The types that derive `Serialize` here
//! exist only in files, and are as frozen.

pub(crate) mod v1;

use ptrec_raw::stored::{Stored, store_all};
use serde::{Deserialize, Serialize};

use crate::error::{Parsed, require};
use crate::section::{Kind, MALFORMED, Offset, Section, serialize, take_list};
use crate::{
    Address, BlockCount, BlockId, ChunkInfo, Encoding, EncodingId, Group, Info, Instruction, Marker, Module,
    ModuleId, Thread, Time,
};

pub(crate) type Directory = Vec<(Kind, Offset)>;

#[derive(Default)]
pub(crate) struct Index {
    pub info: Info,
    pub threads: Vec<Thread>,
    pub chunks: Vec<ChunkInfo>,
    pub groups: Vec<Group>,
    pub modules: Vec<Module>,
}

impl Index {
    pub fn parse(content: &[u8]) -> Parsed<Self> {
        let (info, mut rest) = postcard::take_from_bytes::<v1::Info>(content).or(Err(MALFORMED))?;
        let threads: Vec<v1::Thread> = take_list(&mut rest, ptrec_raw::MOST_THREADS)?;
        let (chunks, groups, modules): (Vec<v1::ChunkInfo>, Vec<v1::Group>, Vec<v1::Module>) =
            postcard::from_bytes(rest).or(Err(MALFORMED))?;
        Ok(Self {
            info: info.load(),
            threads: threads.load(),
            chunks: chunks.load(),
            groups: groups.load(),
            modules: modules.load(),
        })
    }

    pub fn to_bytes(&self) -> std::io::Result<Vec<u8>> {
        serialize(&(
            v1::Info::store(&self.info),
            store_all::<v1::Thread>(&self.threads),
            store_all::<v1::ChunkInfo>(&self.chunks),
            store_all::<v1::Group>(&self.groups),
            store_all::<v1::Module>(&self.modules),
        ))
    }
}

/// The tables of code, with like values together so that they compress.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Code {
    pub shapes: Vec<Shape>,
    pub bytes: Vec<u8>,
    /// One for each direct branch among the shapes.
    pub displacements: Vec<i32>,
    pub strands: Vec<Strand>,
    /// For each instruction, 0 for the first encoding that none before it has, or else 1 + its encoding.
    pub encodings: Vec<u32>,
    /// Each block's first instruction, relative to the end of the block before.
    pub block_starts: Vec<i64>,
    pub block_lengths: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Shape {
    pub length: u8,
    pub mode: v1::Mode,
    pub flow: v1::Flow,
    pub unknown: bool,
}

/// Instructions at consecutive addresses.
#[derive(Serialize, Deserialize)]
pub(crate) struct Strand {
    pub module: ModuleId,
    /// From the end of the strand before.
    pub distance: i64,
    pub instructions: u32,
}

/// A block's place in the table of instructions.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub start: u32,
    pub end: u32,
}

const BAD_CODE: &str = "its tables of code contradict each other";

impl Code {
    pub fn encodings(&self) -> Parsed<Vec<Encoding>> {
        let (mut bytes, mut displacements) = (self.bytes.as_slice(), self.displacements.iter());
        let mut next = |shape: &Shape| {
            let code = bytes.split_off(..shape.length.into())?;
            let (mode, flow) = (shape.mode.load(), shape.flow.load());
            let displacement = if flow.is_direct() { *displacements.next()? } else { 0 };
            Encoding::new(code, mode, flow, displacement, shape.unknown)
        };
        self.shapes.iter().map(|shape| next(shape).ok_or(BAD_CODE)).collect()
    }

    pub fn instructions(&self, encodings: &[Encoding], modules: usize) -> Parsed<Vec<Instruction>> {
        let mut instructions = Vec::with_capacity(self.encodings.len());
        let (mut codes, mut address, mut unused) = (self.encodings.as_slice(), Address(0), 0);
        for strand in &self.strands {
            require(strand.module.index() < modules, BAD_CODE)?;
            address = address.plus(strand.distance as u64);
            for code in codes.split_off(..strand.instructions as usize).ok_or(BAD_CODE)? {
                let id = EncodingId(code.checked_sub(1).unwrap_or(unused));
                unused += u32::from(*code == 0);
                let instruction = encodings.get(id.index()).ok_or(BAD_CODE)?.at(address, id, strand.module);
                address = instruction.end();
                instructions.push(instruction);
            }
        }
        Ok(instructions)
    }

    pub fn blocks(&self, instructions: usize) -> Parsed<Vec<Span>> {
        let mut end = 0u32;
        let mut next = |distance: i64, length: u32| {
            let start = u32::try_from(i64::from(end).checked_add(distance)?).ok()?;
            end = start.checked_add(length)?;
            (length > 0 && end as usize <= instructions).then_some(Span { start, end })
        };
        let blocks = self.block_starts.iter().zip(&self.block_lengths);
        blocks.map(|(&distance, &length)| next(distance, length).ok_or(BAD_CODE)).collect()
    }
}

/// A chunk's markers. Positions and times are relative to the marker before, or to the chunk's start.
#[derive(Default, Serialize)]
pub(crate) struct Markers {
    pub positions: Vec<u64>,
    pub times: Vec<u64>,
    pub kinds: Vec<v1::MarkerKind>,
}

impl Markers {
    pub fn read(section: &Section) -> Parsed<Self> {
        let (content, most) = (section.content(Kind::MARKERS)?, section.most_entries());
        let rest = &mut content.as_slice();
        Ok(Self {
            positions: take_list(rest, most)?,
            times: take_list(rest, most)?,
            kinds: take_list(rest, most)?,
        })
    }

    pub fn resolve(self, chunk: &ChunkInfo) -> Parsed<Vec<Marker>> {
        const OUTSIDE: &str = "a marker lies outside its chunk";
        require(self.positions.len() == self.kinds.len() && self.times.len() == self.kinds.len(), OUTSIDE)?;
        let (mut position, mut time) = (chunk.first_instruction, chunk.start.time);
        let mut markers = Vec::with_capacity(self.kinds.len());
        for ((distance, delay), kind) in self.positions.into_iter().zip(self.times).zip(self.kinds) {
            position = position.checked_add(distance).filter(|at| *at <= chunk.range().end).ok_or(OUTSIDE)?;
            time = Time(time.0.checked_add(delay).ok_or(OUTSIDE)?);
            markers.push(Marker { position, time, kind: kind.load() });
        }
        Ok(markers)
    }
}

/// What precedes the symbols in a chunk's runs section.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Runs {
    /// How many steps each run has.
    pub lengths: Vec<u32>,
    /// For each step, twice its place in the chunk's blocks and 1 if it was taken, in the short form of the docs.
    pub steps: Vec<u32>,
    /// The chunk's blocks in order of first use, each relative to the one before.
    pub blocks: Vec<i64>,
    /// For each symbol that adds a run to a list: 0 for the first run not yet used, or else 1 + the run.
    pub additions: Vec<u32>,
    /// Passes, each relative to the one before, after which control did not go to the next pass.
    pub exits: Vec<(u32, Option<Address>)>,
    /// Passes, each relative to the one before, that stand for this many.
    pub repeats: Vec<(u32, u64)>,
}

/// A symbol of this value adds to the next one, so that long lists need no wider symbols.
pub(crate) const WIDE_SYMBOL: u8 = 255;

/// A group's counts, in order of block.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Counts {
    /// Each relative to the one before.
    pub blocks: Vec<u32>,
    pub taken: Vec<u64>,
    pub not_taken: Vec<u64>,
}

impl Counts {
    pub fn resolve(self, blocks: usize) -> Parsed<Vec<BlockCount>> {
        let mut block = 0u32;
        let mut next = |distance: u32, taken: u64, not_taken: u64| {
            block = block.checked_add(distance).filter(|block| (*block as usize) < blocks)?;
            Some(BlockCount { block: BlockId(block), executed: taken.checked_add(not_taken)?, taken })
        };
        let rows = self.blocks.into_iter().zip(self.taken).zip(self.not_taken);
        rows.map(|((distance, taken), not)| next(distance, taken, not).ok_or("a count is out of range"))
            .collect()
    }
}
