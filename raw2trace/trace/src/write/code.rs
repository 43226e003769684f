//! Gathers the code that ran, with each encoding and each instruction once.
//!
//! Blocks overlap whenever a branch leads into the middle of another block. To store their instructions once, the blocks
//! are sorted by address and laid over each other. Those that agree, or that touch, become one *strand*: instructions at
//! consecutive addresses. A block is then a range of the table of instructions. Where code changed, or was entered in the
//! middle of an instruction, the blocks disagree and get strands of their own.

use std::hash::BuildHasher;

use ptrec_raw::stored::Stored;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::id_table::IdTable;
use crate::stored::{self, Shape, v1};
use crate::{Address, BlockId, Encoding, EncodingId, ModuleId};

/// How many strands a block is compared with before it gets its own. More overlap only where code keeps changing.
const OPEN_STRANDS: usize = 8;

/// Names a block's encodings, which all processes that run the same code share wherever they load it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct BodyIndex(u32);

#[derive(Clone, Copy)]
struct Body {
    /// Where its encodings begin in [`CodeTables::listed`], and how many they are.
    start: usize,
    instructions: u32,
    /// How many bytes they have.
    length: u32,
}

/// The blocks of a trace that is being written.
#[derive(Default)]
pub struct CodeTables {
    encodings: Vec<Encoding>,
    encoding_ids: IdTable,
    /// The length of each encoding. This is small enough to stay in the CPU's caches.
    lengths: Vec<u8>,
    /// The encodings of all bodies, one body after another.
    listed: Vec<EncodingId>,
    bodies: Vec<Body>,
    /// The bodies that [`Self::block`] has added.
    body_indexes: FxHashMap<Vec<Encoding>, BodyIndex>,
    blocks: Vec<Block>,
    block_ids: IdTable,
    /// The id that was given last.
    latest: u32,
    /// Room for the encodings of a new body, with their hashes.
    hashed: Vec<(Encoding, u64)>,
}

/// The order of the fields is that in which blocks are laid over each other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Block {
    module: ModuleId,
    address: Address,
    body: BodyIndex,
}

/// Where a block begins: a strand's index, and an instruction's index in that strand.
#[derive(Clone, Copy, Default)]
struct BlockStart {
    strand: u32,
    instruction: u32,
}

/// Instructions at consecutive addresses, which blocks share.
struct Strand {
    module: ModuleId,
    address: Address,
    end: Address,
    encodings: Vec<EncodingId>,
    /// The index and address of the first instruction that is not before the latest block. Blocks come in order of
    /// address, so this only moves forward.
    cursor: (usize, Address),
}

impl CodeTables {
    /// The id of a block of at least one instruction. Ids are given in order of first appearance.
    pub fn block(&mut self, module: ModuleId, address: Address, encodings: &[Encoding]) -> BlockId {
        let body = self.body_indexes.get(encodings).copied().unwrap_or_else(|| {
            let body = self.add_body(encodings.iter().copied());
            self.body_indexes.insert(encodings.to_vec(), body);
            body
        });
        self.block_with_body(module, address, body)
    }

    /// Adds at least one encoding as a body, which must differ from all others.
    pub fn add_body(&mut self, encodings: impl Iterator<Item = Encoding>) -> BodyIndex {
        let mut body = Body { start: self.listed.len(), instructions: 0, length: 0 };
        self.hashed.clear();
        self.hashed.extend(encodings.map(|encoding| (encoding, 0)));
        for (encoding, hash) in &mut self.hashed {
            *hash = FxBuildHasher.hash_one(encoding.bytes());
        }
        self.hashed.iter().for_each(|(_, hash)| self.encoding_ids.prepare(*hash));
        for &(encoding, hash) in &self.hashed {
            let new = self.encodings.len() as u32;
            let id = self.encoding_ids.find_or_add(hash, new, |id| self.encodings[id as usize] == encoding);
            if id == new {
                self.encodings.push(encoding);
                self.lengths.push(encoding.bytes().len() as u8);
            }
            self.listed.push(EncodingId(id));
            body.instructions += 1;
            body.length += encoding.bytes().len() as u32;
        }
        self.bodies.push(body);
        BodyIndex(self.bodies.len() as u32 - 1)
    }

    /// As [`Self::block`], for a caller that knows which bodies are equal.
    #[inline]
    pub fn block_with_body(&mut self, module: ModuleId, address: Address, body: BodyIndex) -> BlockId {
        let block = Block { module, address, body };
        // Blocks tend to come in the order in which they first did.
        self.latest += 1;
        if self.blocks.get(self.latest as usize) != Some(&block) {
            let hash = IdTable::mix(address.0, u64::from(module.0) << u32::BITS | u64::from(body.0));
            let new = self.blocks.len() as u32;
            self.latest = self.block_ids.find_or_add(hash, new, |id| self.blocks[id as usize] == block);
            if self.latest == new {
                self.blocks.push(block);
            }
        }
        BlockId(self.latest)
    }

    /// Each block's module, first address, and length in bytes.
    pub fn extents(&self) -> impl Iterator<Item = (ModuleId, Address, u64)> {
        self.blocks.iter().map(|it| (it.module, it.address, self.bodies[it.body.0 as usize].length.into()))
    }

    fn body(&self, index: BodyIndex) -> &[EncodingId] {
        let body = self.bodies[index.0 as usize];
        &self.listed[body.start..][..body.instructions as usize]
    }

    fn length(&self, encodings: &[EncodingId]) -> u64 {
        encodings.iter().map(|id| u64::from(self.lengths[id.index()])).sum()
    }

    /// Lays the blocks over each other, and gives the strands and where each block begins in them.
    fn strands(&self) -> (Vec<Strand>, Vec<BlockStart>) {
        let mut order: Vec<_> = self.blocks.iter().copied().zip(0u32..).collect();
        order.sort_unstable();
        let mut strands = Vec::<Strand>::new();
        let mut starts = vec![BlockStart::default(); order.len()];
        for (Block { module, address, body }, id) in order {
            let body = self.body(body);
            let mut open = (0..strands.len()).rev().take(OPEN_STRANDS);
            let found =
                open.find(|&it| strands[it].module == module && self.join(&mut strands[it], address, body));
            let strand = found.unwrap_or_else(|| {
                let end = address.plus(self.length(body));
                strands.push(Strand { module, address, end, encodings: body.to_vec(), cursor: (0, address) });
                strands.len() - 1
            });
            let (instruction, _) = strands[strand].cursor;
            starts[id as usize] = BlockStart { strand: strand as u32, instruction: instruction as u32 };
        }
        (strands, starts)
    }

    /// Adds a block to a strand, if it begins on or just after it and they agree.
    fn join(&self, strand: &mut Strand, address: Address, body: &[EncodingId]) -> bool {
        if strand.end < address {
            return false;
        }
        let (index, at) = &mut strand.cursor;
        while *at < address && *index < strand.encodings.len() {
            *at = at.plus(self.length(&strand.encodings[*index..][..1]));
            *index += 1;
        }
        let (shared, new) = body.split_at(body.len().min(strand.encodings.len() - *index));
        let agrees = *at == address && strand.encodings[*index..].starts_with(shared);
        if agrees {
            strand.encodings.extend(new);
            strand.end = strand.end.plus(self.length(new));
        }
        agrees
    }

    pub(super) fn stored(&self) -> stored::Code {
        let (strands, block_starts) = self.strands();
        let mut code = stored::Code::default();
        let strand_starts = self.store_strands(&strands, &mut code);
        let mut previous_end = 0;
        for (start, block) in block_starts.into_iter().zip(&self.blocks) {
            let first = strand_starts[start.strand as usize] + i64::from(start.instruction);
            let length = self.body(block.body).len();
            code.block_starts.push(first - previous_end);
            code.block_lengths.push(length as u32);
            previous_end = first + length as i64;
        }
        code
    }

    /// Stores the instructions and their encodings. Gives the index of each strand's first instruction.
    fn store_strands(&self, strands: &[Strand], code: &mut stored::Code) -> Vec<i64> {
        // The file numbers encodings in order of first use. This has 1 + that number, or 0 before the first use, which
        // is just what the file holds for an instruction.
        let mut codes = vec![0; self.encodings.len()];
        let mut starts = Vec::with_capacity(strands.len());
        let mut previous_end = Address(0);
        for strand in strands {
            starts.push(code.encodings.len() as i64);
            code.strands.push(stored::Strand {
                module: strand.module,
                distance: strand.address.0.wrapping_sub(previous_end.0) as i64,
                instructions: strand.encodings.len() as u32,
            });
            previous_end = strand.end;
            for id in &strand.encodings {
                code.encodings.push(codes[id.index()]);
                if codes[id.index()] == 0 {
                    store_encoding(&self.encodings[id.index()], code);
                    codes[id.index()] = code.shapes.len() as u32;
                }
            }
        }
        starts
    }
}

fn store_encoding(encoding: &Encoding, code: &mut stored::Code) {
    code.shapes.push(Shape {
        length: encoding.bytes().len() as u8,
        mode: v1::Mode::store(&encoding.mode),
        flow: v1::Flow::store(&encoding.flow),
        unknown: encoding.unknown,
    });
    code.bytes.extend(encoding.bytes());
    if encoding.flow.is_direct() {
        code.displacements.push(encoding.displacement);
    }
}
