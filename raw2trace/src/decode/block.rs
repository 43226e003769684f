//! Reads instructions up to the next branch.

use std::hash::{Hash, Hasher};
use std::sync::OnceLock;

use iced_x86::{Decoder, DecoderError, DecoderOptions, FlowControl, Instruction, Mnemonic};
use ptrec_raw::{Address, SpaceId, View};
use ptrec_trace::{BlockId, Encoding, Flow, GapCause, Mode};

use crate::memory::{Absent, Memory, OriginId, Views};

/// Keeps the work that one jump into padding can cause small.
const LONGEST_BLOCK: usize = 256;
const LEGACY_PREFIXES: [u8; 11] = [0x26, 0x2e, 0x36, 0x3e, 0x64, 0x65, 0x66, 0x67, 0xf0, 0xf2, 0xf3];
const REX2: u8 = 0xd5;

/// Instructions at consecutive addresses, of which only the last may branch.
#[derive(Debug)]
pub struct Block {
    pub origin: OriginId,
    pub address: Address,
    pub encodings: Box<[Encoding]>,
    pub end: Address,
    /// Its id in the trace, once it has one.
    pub id: OnceLock<BlockId>,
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
        self.encodings.iter().for_each(|encoding| state.write(encoding.bytes()));
    }
}

impl Block {
    pub fn new(origin: OriginId, address: Address, encodings: &[Encoding]) -> Self {
        let end = address.plus(encodings.iter().map(|encoding| encoding.bytes().len() as u64).sum());
        Self { origin, address, encodings: encodings.into(), end, id: OnceLock::new() }
    }

    pub fn last(&self) -> &Encoding {
        &self.encodings[self.encodings.len() - 1]
    }

    /// Where its last instruction goes if that is a direct branch.
    pub fn target(&self) -> Option<Address> {
        let address = self.end.plus((self.last().bytes().len() as u64).wrapping_neg());
        self.last().at(address, Default::default(), Default::default()).direct_target()
    }

    /// Whether it ends in a call that a compressed return can go back to. A call to the next instruction is none.
    pub fn pushes(&self) -> bool {
        self.last().flow == Flow::IndirectCall
            || (self.last().flow == Flow::Call && self.last().displacement != 0)
    }

    /// Whether it is only a `vmlaunch` or `vmresume`.
    pub fn is_vm_entry(&self) -> bool {
        matches!(self.encodings[0].bytes(), [0x0f, 0x01, 0xc2 | 0xc3])
    }

    /// Each instruction with its address.
    pub fn instructions(&self) -> impl Iterator<Item = (Address, &Encoding)> {
        self.encodings.iter().scan(self.address, |next, encoding| {
            Some((std::mem::replace(next, next.plus(encoding.bytes().len() as u64)), encoding))
        })
    }

    /// The block at an address, or why there is none, and the views in which that holds.
    ///
    /// A block ends before anything that cannot be read, which is an error only if control really gets there.
    pub fn read(
        memory: &Memory,
        space: SpaceId,
        view: View,
        start: Address,
        mode: Mode,
    ) -> (Result<Self, GapCause>, Views) {
        let first = memory.read(space, view, start);
        let (mut bytes, origin) = match first.code {
            Ok(code) => code,
            Err(Absent::Missing) => return (Err(GapCause::MissingCode), first.views),
            Err(Absent::Untrusted) => return (Err(GapCause::UncertainCode), first.views),
        };
        let (mut encodings, mut views, mut address) = (Vec::with_capacity(16), first.views, start);
        let is_open = |encodings: &[Encoding]| {
            encodings.len() < LONGEST_BLOCK && encodings.last().is_none_or(|last| last.flow == Flow::Next)
        };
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
            let next = memory.read(space, view, address);
            views = views.and(next.views);
            match next.code {
                Ok((more, same))
                    if same == origin && !more.as_ptr_range().end.eq(&bytes.as_ptr_range().end) =>
                {
                    bytes = more
                }
                Ok((_, same)) if same == origin => {
                    let mut buffer = [0; Encoding::MAX_LENGTH];
                    let (joined, joined_views) = memory.copy(space, view, address, &mut buffer);
                    views = views.and(joined_views);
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
        (if encodings.is_empty() { Err(cause) } else { Ok(Self::new(origin, start, &encodings)) }, views)
    }
}

fn decode(decoder: &mut Decoder, bytes: &[u8], mode: Mode) -> Option<Encoding> {
    let (start, instruction) = (decoder.position(), decoder.decode());
    let code = bytes.get(start..start + instruction.len()).filter(|_| !instruction.is_invalid())?;
    let flow = flow_of(&instruction);
    let distance = instruction.near_branch_target().wrapping_sub(instruction.next_ip());
    let displacement = match flow.is_direct() {
        true if instruction.op0_kind() == iced_x86::OpKind::NearBranch16 => (distance as i16).into(),
        true => distance as i32,
        false => 0,
    };
    Encoding::new(code, mode, flow, displacement, false)
}

fn decode_alone(bytes: &[u8], mode: Mode, may_be_unknown: bool) -> Result<Encoding, GapCause> {
    let mut decoder = Decoder::new(mode.bits(), bytes, DecoderOptions::NONE);
    let known = decode(&mut decoder, bytes, mode);
    let measure = || match rex2_position(bytes, mode) {
        Some(at) => measure_with_rex2(bytes, at),
        None => super::libipt::measure(bytes, mode),
    };
    known.or_else(|| may_be_unknown.then(measure)?).ok_or(
        if decoder.last_error() == DecoderError::NoMoreBytes {
            GapCause::MissingCode
        } else {
            GapCause::InvalidInstruction
        },
    )
}

/// Where an instruction has APX's prefix.
pub fn rex2_position(bytes: &[u8], mode: Mode) -> Option<usize> {
    let at = bytes.iter().position(|byte| !LEGACY_PREFIXES.contains(byte))?;
    (bytes[at] == REX2 && mode == Mode::Bits64).then_some(at)
}

/// Neither iced nor libipt knows that prefix. The instruction is as long as the one with REX in its place.
fn measure_with_rex2(bytes: &[u8], at: usize) -> Option<Encoding> {
    let (&payload, rest) = bytes[at + 1..].split_first()?;
    let escape: &[u8] = if payload >> 7 == 1 { &[0x0f] } else { &[] };
    let plain = [&bytes[..at], &[0x40 | payload & 0xf], escape, rest].concat();
    let like = decode(&mut Decoder::new(64, &plain, DecoderOptions::NONE), &plain, Mode::Bits64)?;
    let is_jmpabs = escape.is_empty() && rest.first() == Some(&0xa1);
    let flow = if is_jmpabs { Flow::IndirectJump } else { like.flow };
    Encoding::new(
        bytes.get(..like.bytes().len() + 1 - escape.len())?,
        Mode::Bits64,
        flow,
        like.displacement,
        true,
    )
}

fn flow_of(instruction: &Instruction) -> Flow {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Syscall | Sysenter => Flow::Syscall,
        Int if instruction.immediate8() == 0x80 => Flow::Syscall,
        Int | Int1 | Int3 | Vmcall => Flow::FarCall,
        Iret | Iretd | Iretq | Sysret | Sysretq | Sysexit | Sysexitq | Retf | Erets | Eretu | Uiret => {
            Flow::FarReturn
        }
        Vmlaunch | Vmresume => Flow::FarJump,
        Ret => Flow::Return,
        Call if instruction.is_call_near() => Flow::Call,
        Call if instruction.is_call_near_indirect() => Flow::IndirectCall,
        Call => Flow::FarCall,
        Jmp if instruction.is_jmp_short_or_near() => Flow::Jump,
        Jmp if instruction.is_jmp_near_indirect() => Flow::IndirectJump,
        Jmp => Flow::FarJump,
        _ if instruction.flow_control() == FlowControl::ConditionalBranch => Flow::Conditional,
        _ => Flow::Next,
    }
}
