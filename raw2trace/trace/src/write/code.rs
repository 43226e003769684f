//! Gathers the code that ran, with each encoding and each instruction once.

use std::sync::Arc;

use ptrec_raw::stored::Stored;
use rustc_hash::FxHashMap;

use crate::stored::{self, Shape, v1};
use crate::{Address, BlockId, Encoding, EncodingId, ModuleId};

/// How many strands a block is compared with before it gets its own. More overlap only where code keeps changing.
const OPEN_STRANDS: usize = 8;

/// A position in [`CodeTables::bodies`].
type BodyId = u32;

/// The blocks of a trace that is being written.
#[derive(Default)]
pub struct CodeTables {
    encodings: Vec<Encoding>,
    encoding_ids: FxHashMap<Encoding, EncodingId>,
    /// The blocks' encodings, which all processes that run the same code share wherever they load it.
    bodies: Vec<Arc<[EncodingId]>>,
    body_ids: FxHashMap<Arc<[EncodingId]>, BodyId>,
    blocks: Vec<(ModuleId, Address, BodyId)>,
    block_ids: FxHashMap<(ModuleId, Address, BodyId), BlockId>,
    scratch: Vec<EncodingId>,
}

/// Instructions at consecutive addresses, which blocks share.
struct Strand {
    module: ModuleId,
    address: Address,
    end: Address,
    encodings: Vec<EncodingId>,
    /// The first instruction that is not before the latest block, and its address.
    cursor: (usize, Address),
}

impl CodeTables {
    /// The id of a block of at least one instruction. Ids are given in order of first appearance.
    pub fn block(&mut self, module: ModuleId, address: Address, encodings: &[Encoding]) -> BlockId {
        self.scratch.clear();
        for encoding in encodings {
            self.scratch.push(*self.encoding_ids.entry(*encoding).or_insert_with(|| {
                self.encodings.push(*encoding);
                EncodingId(self.encodings.len() as u32 - 1)
            }));
        }
        let body = self.body_ids.get(self.scratch.as_slice()).copied().unwrap_or_else(|| {
            let (body, id) = (Arc::from(self.scratch.as_slice()), self.bodies.len() as BodyId);
            self.body_ids.insert(Arc::clone(&body), id);
            self.bodies.push(body);
            id
        });
        *self.block_ids.entry((module, address, body)).or_insert_with(|| {
            self.blocks.push((module, address, body));
            BlockId(self.blocks.len() as u32 - 1)
        })
    }

    /// Each block's module, first address, and length in bytes.
    pub fn extents(&self) -> impl Iterator<Item = (ModuleId, Address, u64)> {
        self.blocks
            .iter()
            .map(|&(module, address, body)| (module, address, self.length(&self.bodies[body as usize])))
    }

    fn length(&self, encodings: &[EncodingId]) -> u64 {
        encodings.iter().map(|id| self.encodings[id.index()].bytes().len() as u64).sum()
    }

    /// Lays the blocks over each other, and gives each one's strand and its place in that.
    fn strands(&self) -> (Vec<Strand>, Vec<(u32, u32)>) {
        let mut order: Vec<_> = self.blocks.iter().copied().zip(0u32..).collect();
        order.sort_unstable();
        let (mut strands, mut places) = (Vec::<Strand>::new(), vec![(0, 0); order.len()]);
        for ((module, address, body), block) in order {
            let body = &self.bodies[body as usize];
            let mut open = (0..strands.len()).rev().take(OPEN_STRANDS);
            let found =
                open.find(|&it| strands[it].module == module && self.join(&mut strands[it], address, body));
            let strand = found.unwrap_or_else(|| {
                let end = address.plus(self.length(body));
                strands.push(Strand { module, address, end, encodings: body.to_vec(), cursor: (0, address) });
                strands.len() - 1
            });
            places[block as usize] = (strand as u32, strands[strand].cursor.0 as u32);
        }
        (strands, places)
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
        let (strands, places) = self.strands();
        let mut code = stored::Code::default();
        let mut renumbered = vec![0; self.encodings.len()];
        let (mut starts, mut end) = (Vec::with_capacity(strands.len()), Address(0));
        for strand in &strands {
            starts.push(code.encodings.len() as i64);
            let (distance, instructions) =
                (strand.address.0.wrapping_sub(end.0) as i64, strand.encodings.len() as u32);
            code.strands.push(stored::Strand { module: strand.module, distance, instructions });
            end = strand.end;
            for id in &strand.encodings {
                code.encodings.push(renumbered[id.index()]);
                if renumbered[id.index()] == 0 {
                    let encoding @ Encoding { mode, flow, unknown, .. } = self.encodings[id.index()];
                    code.shapes.push(Shape {
                        length: encoding.bytes().len() as u8,
                        mode: v1::Mode::store(&mode),
                        flow: v1::Flow::store(&flow),
                        unknown,
                    });
                    code.bytes.extend(encoding.bytes());
                    code.displacements.extend(flow.is_direct().then_some(encoding.displacement));
                    renumbered[id.index()] = code.shapes.len() as u32;
                }
            }
        }
        let mut end = 0;
        for ((strand, place), (_, _, body)) in places.into_iter().zip(&self.blocks) {
            let (start, length) =
                (starts[strand as usize] + i64::from(place), self.bodies[*body as usize].len());
            code.block_starts.push(start - end);
            code.block_lengths.push(length as u32);
            end = start + length as i64;
        }
        code
    }
}
