//! Reads instructions up to the next branch.

use iced_x86::{Decoder, DecoderError, DecoderOptions};
use ptrec_raw::{Address, Generation, SpaceId};
use ptrec_trace::{Encoding, Flow, GapCause, Mode};
use ptrec_x86::{MAX_INSTRUCTION_LENGTH, decode};

use super::body::{Bodies, BodyId, BodyShape, Hint};
use crate::memory::{Generations, Memory, NoCode, OriginId};

/// Longer straight-line code is cut into several blocks. This bounds the work that one jump into padding can cause.
const LONGEST_BLOCK: usize = 256;

/// Instructions at consecutive addresses, of which only the last may branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Block {
    pub origin: OriginId,
    pub address: Address,
    pub body: BodyId,
    pub shape: BodyShape,
}

impl Block {
    /// The address after its last instruction.
    pub fn end(&self) -> Address {
        self.address.plus(self.shape.length.into())
    }

    /// Where its last instruction goes if that is a direct branch.
    pub fn target(&self) -> Option<Address> {
        let target = self.end().plus(i64::from(self.shape.displacement) as u64);
        let mask = if self.shape.mode == Mode::Bits64 { u64::MAX } else { u32::MAX.into() };
        self.shape.flow.is_direct().then_some(Address(target.0 & mask))
    }

    /// Whether it ends in a call that a compressed return can go back to. The CPU does not count a call to the next
    /// instruction, since code makes those only to learn its own address.
    pub fn pushes(&self) -> bool {
        self.shape.flow == Flow::IndirectCall
            || (self.shape.flow == Flow::Call && self.shape.displacement != 0)
    }

    /// Each instruction with its address.
    pub fn instructions<'b>(
        &self,
        bodies: &'b Bodies,
    ) -> impl Iterator<Item = (Address, Encoding)> + use<'b> {
        bodies.get(self.body).encodings().scan(self.address, |next, encoding| {
            Some((std::mem::replace(next, next.plus(encoding.bytes().len() as u64)), encoding))
        })
    }

    /// Its first `length` instructions, which are at least one.
    pub fn prefix(&self, length: usize, bodies: &Bodies) -> Self {
        let (body, shape) = bodies.intern(&Vec::from_iter(bodies.get(self.body).encodings().take(length)));
        Self { body, shape, ..*self }
    }

    /// The block at an address, or why there is none, and the generations in which that holds.
    ///
    /// A block ends before anything that cannot be read, which is an error only if control really gets there.
    pub fn read(
        memory: &Memory,
        bodies: &Bodies,
        space: SpaceId,
        generation: Generation,
        start: Address,
        mode: Mode,
    ) -> (Result<Self, GapCause>, Generations) {
        let first = memory.read(space, generation, start);
        let (mut bytes, origin) = match first.code {
            Ok(code) => code,
            Err(NoCode::Missing) => return (Err(GapCause::MissingCode), first.generations),
            Err(NoCode::Uncertain) => return (Err(GapCause::UncertainCode), first.generations),
        };
        let block = |(body, shape)| Self { origin, address: start, body, shape };
        let hint = Hint::new(start, bytes);
        if let Some(body) = bodies.recognize(hint, bytes, mode) {
            return (Ok(block(body)), first.generations);
        }
        let mut encodings = Vec::with_capacity(16);
        let mut generations = first.generations;
        let mut address = start;
        let is_open = |encodings: &[Encoding]| {
            encodings.len() < LONGEST_BLOCK && encodings.last().is_none_or(|last| last.flow == Flow::Next)
        };
        // Why the block goes no further. That matters only if it has no instruction at all.
        let cause = loop {
            let mut decoder = Decoder::new(mode.bits(), bytes, DecoderOptions::NONE);
            while is_open(&encodings)
                && let Some(encoding) = decode(&mut decoder, bytes, mode)
            {
                address = address.plus(encoding.bytes().len() as u64);
                encodings.push(encoding);
            }
            if !is_open(&encodings) {
                break GapCause::InvalidInstruction;
            }
            // The next instruction is in another layer, straddles two, or is one that iced does not know.
            let next = memory.read(space, generation, address);
            generations = generations.and(next.generations);
            match next.code {
                // Other bytes of the same module follow, such as a patch.
                Ok((more, same)) if same == origin && more.as_ptr_range().end != bytes.as_ptr_range().end => {
                    bytes = more
                }
                // These same bytes failed, so try the one instruction with the following layers joined on.
                Ok((_, same)) if same == origin => {
                    let mut buffer = [0; MAX_INSTRUCTION_LENGTH];
                    let (joined, joined_generations) = memory.copy(space, generation, address, &mut buffer);
                    generations = generations.and(joined_generations);
                    match decode_alone(joined, mode, encodings.is_empty()) {
                        Ok(encoding) => {
                            address = address.plus(encoding.bytes().len() as u64);
                            encodings.push(encoding);
                            bytes = &[];
                        }
                        Err(cause) => break cause,
                    }
                }
                _ => break GapCause::MissingCode,
            }
        };
        if encodings.is_empty() {
            return (Err(cause), generations);
        }
        let block = block(bodies.intern(&encodings));
        bodies.remember(hint, block.body);
        (Ok(block), generations)
    }
}

/// Decodes one instruction. One that iced does not know is only measured, and only at the start of a block, so that
/// it becomes part of a path only if control is sure to have reached it.
fn decode_alone(bytes: &[u8], mode: Mode, may_be_unknown: bool) -> Result<Encoding, GapCause> {
    let mut decoder = Decoder::new(mode.bits(), bytes, DecoderOptions::NONE);
    let known = decode(&mut decoder, bytes, mode);
    let measure = || ptrec_x86::measure(bytes, mode);
    known.or_else(|| may_be_unknown.then(measure)?).ok_or(
        if decoder.last_error() == DecoderError::NoMoreBytes {
            GapCause::MissingCode
        } else {
            GapCause::InvalidInstruction
        },
    )
}
