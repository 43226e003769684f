//! Reads instructions up to the next branch.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};

use iced_x86::{Decoder, DecoderError, DecoderOptions};
use ptrec_raw::{Address, Generation, SpaceId};
use ptrec_trace::operand::MemoryOperand;
use ptrec_trace::{BlockId, Encoding, Flow, GapCause, Mode};
use ptrec_x86::{MAX_INSTRUCTION_LENGTH, decode};

use crate::memory::{Generations, Memory, NoCode, OriginId};

/// Longer straight-line code is cut into several blocks. This bounds the work that one jump into padding can cause.
const LONGEST_BLOCK: usize = 256;

/// Instructions at consecutive addresses, of which only the last may branch.
#[derive(Debug)]
pub struct Block {
    pub origin: OriginId,
    pub address: Address,
    pub encodings: Box<[Encoding]>,
    pub end: Address,
    /// Its id in the trace, once it has one.
    pub id: OnceLock<BlockId>,
    operands: OnceLock<Option<Arc<[MemoryOperand]>>>,
}

impl PartialEq for Block {
    fn eq(&self, other: &Self) -> bool {
        (self.origin, self.address, &self.encodings) == (other.origin, other.address, &other.encodings)
    }
}

impl Eq for Block {}

impl Hash for Block {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.origin, self.address).hash(state);
        for encoding in &self.encodings {
            state.write(encoding.bytes());
        }
    }
}

impl Block {
    pub fn new(origin: OriginId, address: Address, encodings: &[Encoding]) -> Self {
        let end = address.plus(encodings.iter().map(|encoding| encoding.bytes().len() as u64).sum());
        Self {
            origin,
            address,
            encodings: encodings.into(),
            end,
            id: OnceLock::new(),
            operands: OnceLock::new(),
        }
    }

    pub fn last(&self) -> &Encoding {
        &self.encodings[self.encodings.len() - 1]
    }

    /// Where its last instruction goes if that is a direct branch.
    pub fn target(&self) -> Option<Address> {
        let address = self.end.plus((self.last().bytes().len() as u64).wrapping_neg());
        // The ids that an instruction has in a trace play no part in its target.
        self.last().at(address, Default::default(), Default::default()).direct_target()
    }

    /// Whether it ends in a call that a compressed return can go back to. The CPU does not count a call to the next
    /// instruction, since code makes those only to learn its own address.
    pub fn pushes(&self) -> bool {
        self.last().flow == Flow::IndirectCall
            || (self.last().flow == Flow::Call && self.last().displacement != 0)
    }

    /// Whether it is only a `vmlaunch` or `vmresume`.
    pub fn is_vm_entry(&self) -> bool {
        matches!(self.encodings[0].bytes(), [0x0f, 0x01, 0xc2 | 0xc3])
    }

    /// Whether it is only an `int3` or an `int N`.
    pub fn is_software_interrupt(&self) -> bool {
        let [only] = &*self.encodings else { return false };
        matches!(only.flow, Flow::FarCall | Flow::Syscall) && matches!(only.bytes(), [0xcc] | [0xcd, _])
    }

    /// Whether it ends in the `syscall` instruction of 64-bit code, which uses the x86-64 table.
    pub fn ends_in_native_syscall(&self) -> bool {
        self.last().mode == Mode::Bits64 && self.last().bytes().ends_with(&[0x0f, 0x05])
    }

    pub fn ends_in_xbegin(&self) -> bool {
        self.last().bytes().starts_with(&[0xc7, 0xf8])
    }

    /// The memory operands of all its instructions, in order. `None` if one of them is unknown.
    pub fn operands(&self) -> Option<&Arc<[MemoryOperand]>> {
        let find = || {
            let mut operands = Vec::new();
            for encoding in &self.encodings {
                operands.extend(ptrec_x86::operands_of(encoding)?);
            }
            Some(operands.into())
        };
        self.operands.get_or_init(find).as_ref()
    }

    /// Each instruction with its address.
    pub fn instructions(&self) -> impl Iterator<Item = (Address, &Encoding)> {
        self.encodings.iter().scan(self.address, |next, encoding| {
            Some((std::mem::replace(next, next.plus(encoding.bytes().len() as u64)), encoding))
        })
    }

    /// The block at an address, or why there is none, and the generations in which that holds.
    ///
    /// A block ends before anything that cannot be read, which is an error only if control really gets there.
    pub fn read(
        memory: &Memory,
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
        (
            if encodings.is_empty() { Err(cause) } else { Ok(Self::new(origin, start, &encodings)) },
            generations,
        )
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
