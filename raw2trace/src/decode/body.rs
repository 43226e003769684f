//! The instructions of blocks, wherever they lie. All workers share them.
//!
//! A library runs at another address in each process, and every worker meets the same code. So a block's instructions,
//! its *body*, are decoded and kept only once, and equal bodies have one id. Which id that is depends on the workers'
//! timing, so ids are only ever compared for equality, and never reach the trace.

use std::hash::BuildHasher;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};

use ptrec_raw::Address;
use ptrec_trace::operand::MemoryOperand;
use ptrec_trace::write::{HASH_MULTIPLIER, IdTable};
use ptrec_trace::{Encoding, Flow, Mode};
use ptrec_x86::PAGE_SIZE;
use rustc_hash::FxBuildHasher;

use super::slab::Slab;

/// The table of ids is cut into this many parts with a lock each, so that workers seldom wait for each other.
const SHARDS: usize = 256;
/// A source gets a hint for this many of its stored bytes, within these limits.
const BYTES_FOR_EACH_HINT: u64 = 16;
const FEWEST_HINTS: u64 = 1 << 12;
const MOST_HINTS: u64 = 1 << 20;

/// Names a [`Body`] among [`Bodies`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BodyId(pub u32);

/// Instructions of which only the last may branch, and only the first may be unknown.
#[derive(PartialEq, Eq, Hash)]
pub struct Body {
    /// The bytes of all instructions, and then the length of each.
    packed: Box<[u8]>,
    pub shape: BodyShape,
}

/// All about a body but its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BodyShape {
    pub instructions: u16,
    /// How many bytes they have.
    pub length: u16,
    pub mode: Mode,
    pub has_unknown: bool,
    /// These two are its last instruction's.
    pub flow: Flow,
    pub displacement: i32,
}

impl Body {
    fn new(encodings: &[Encoding]) -> Self {
        let length = encodings.iter().map(|encoding| encoding.bytes().len()).sum::<usize>();
        let mut packed = Vec::with_capacity(length + encodings.len());
        encodings.iter().for_each(|encoding| packed.extend_from_slice(encoding.bytes()));
        packed.extend(encodings.iter().map(|encoding| encoding.bytes().len() as u8));
        let Encoding { mode, flow, displacement, .. } = encodings[encodings.len() - 1];
        let (instructions, length) = (encodings.len() as u16, length as u16);
        let has_unknown = encodings[0].unknown;
        let shape = BodyShape { instructions, length, mode, has_unknown, flow, displacement };
        Self { packed: packed.into(), shape }
    }

    fn bytes(&self) -> &[u8] {
        &self.packed[..self.shape.length.into()]
    }

    /// The length of each instruction.
    pub fn lengths(&self) -> &[u8] {
        &self.packed[self.shape.length.into()..]
    }

    pub fn encodings(&self) -> impl Iterator<Item = Encoding> {
        let BodyShape { mode, has_unknown, flow, displacement, .. } = self.shape;
        let mut rest = self.bytes();
        self.lengths().iter().enumerate().filter_map(move |(index, length)| {
            let bytes = rest.split_off(..usize::from(*length))?;
            let (flow, displacement) = if rest.is_empty() { (flow, displacement) } else { (Flow::Next, 0) };
            Encoding::new(bytes, mode, flow, displacement, has_unknown && index == 0)
        })
    }

    /// The bytes of its last instruction.
    pub fn last_bytes(&self) -> &[u8] {
        let length = self.lengths().last().copied().unwrap_or_default();
        &self.bytes()[self.bytes().len() - usize::from(length)..]
    }

    /// Whether it is only a `vmlaunch` or `vmresume`.
    pub fn is_vm_entry(&self) -> bool {
        matches!(self.bytes(), [0x0f, 0x01, 0xc2 | 0xc3])
    }

    /// Whether it is only an `int3` or an `int N`.
    pub fn is_software_interrupt(&self) -> bool {
        matches!(self.shape.flow, Flow::FarCall | Flow::Syscall) && matches!(self.bytes(), [0xcc] | [0xcd, _])
    }

    /// Whether it ends in the `syscall` instruction of 64-bit code, which uses the x86-64 table.
    pub fn ends_in_native_syscall(&self) -> bool {
        self.shape.mode == Mode::Bits64 && self.last_bytes().ends_with(&[0x0f, 0x05])
    }

    pub fn ends_in_xbegin(&self) -> bool {
        self.last_bytes().starts_with(&[0xc7, 0xf8])
    }
}

/// A lock in a cache line of its own.
#[derive(Default)]
#[repr(align(64))]
struct Shard(Mutex<IdTable>);

/// The bodies that have been read.
pub struct Bodies {
    all: Slab<Body>,
    count: AtomicU32,
    shards: Box<[Shard]>,
    /// Guesses at the body with which some code begins: its id, below the rest of a [`Hint`]'s hash.
    hints: Box<[AtomicU64]>,
    operands: Slab<Option<Arc<[MemoryOperand]>>>,
}

/// A hash of code's first bytes and its offset in a page, both of which are the same wherever it is loaded.
#[derive(Clone, Copy)]
pub struct Hint(u64);

impl Hint {
    pub fn new(address: Address, code: &[u8]) -> Self {
        let words = code.as_chunks().0.iter().take(2).map(|word| u64::from_le_bytes(*word));
        Self(words.fold(address.0 % PAGE_SIZE, IdTable::mix).wrapping_mul(HASH_MULTIPLIER))
    }

    fn tag(self) -> u64 {
        self.0 << u32::BITS
    }
}

impl Bodies {
    /// For a source whose packets are stored in this many bytes.
    pub fn new(stored_length: u64) -> Arc<Self> {
        let hints = (stored_length / BYTES_FOR_EACH_HINT).clamp(FEWEST_HINTS, MOST_HINTS).next_power_of_two();
        Arc::new(Self {
            all: Slab::default(),
            count: AtomicU32::new(0),
            shards: (0..SHARDS).map(|_| Shard::default()).collect(),
            hints: (0..hints).map(|_| AtomicU64::new(0)).collect(),
            operands: Slab::default(),
        })
    }

    #[inline]
    pub fn get(&self, id: BodyId) -> &Body {
        self.all.cell(id.0).get().expect("a body is stored before its id is given out")
    }

    /// The body of these instructions, of which there must be at least one.
    pub fn intern(&self, encodings: &[Encoding]) -> (BodyId, BodyShape) {
        let body = Body::new(encodings);
        let (shape, hash) = (body.shape, FxBuildHasher.hash_one(&*body.packed));
        let mut ids = self.shards[hash as usize % SHARDS].0.lock().unwrap_or_else(PoisonError::into_inner);
        let add = || self.count.fetch_add(1, Relaxed);
        let id = ids.find_or_add_with(hash, add, |id| *self.get(BodyId(id)) == body);
        self.all.cell(id).get_or_init(|| body);
        (BodyId(id), shape)
    }

    fn slot(&self, hint: Hint) -> &AtomicU64 {
        &self.hints[(hint.0 >> 40) as usize & (self.hints.len() - 1)]
    }

    /// The body that decoding `code` would give, if the hint leads to it. Its bytes are compared, so a hint that is out
    /// of date or belongs to other code does no harm.
    pub fn recognize(&self, hint: Hint, code: &[u8], mode: Mode) -> Option<(BodyId, BodyShape)> {
        let entry = self.slot(hint).load(Relaxed);
        let id = u32::try_from(entry ^ hint.tag()).ok()?;
        let body = self.all.cell(id).get()?;
        // Only a branch is sure to end a block, whatever follows it.
        let is_whole = body.shape.flow != Flow::Next && !body.shape.has_unknown;
        (is_whole && body.shape.mode == mode && code.starts_with(body.bytes()))
            .then_some((BodyId(id), body.shape))
    }

    pub fn remember(&self, hint: Hint, body: BodyId) {
        self.slot(hint).store(hint.tag() | u64::from(body.0), Relaxed);
    }

    /// The memory operands of all of a body's instructions, in order. `None` if one of them is unknown.
    pub fn operands(&self, id: BodyId) -> Option<&Arc<[MemoryOperand]>> {
        let find = || {
            let mut operands = Vec::new();
            for encoding in self.get(id).encodings() {
                operands.extend(ptrec_x86::operands_of(&encoding)?);
            }
            Some(operands.into())
        };
        self.operands.cell(id.0).get_or_init(find).as_ref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hint_leads_only_to_the_same_bytes_in_the_same_mode() {
        let encoding = |bytes, flow| Encoding::new(bytes, Mode::Bits64, flow, 0, false).unwrap();
        let (nop, ret) = (encoding(&[0x90], Flow::Next), encoding(&[0xc3], Flow::Return));
        let bodies = Bodies::new(0);
        let (hint, body) = (Hint::new(Address(0x10), &[]), bodies.intern(&[nop, ret]));
        assert_eq!(bodies.intern(&[nop, ret]), body);
        assert_eq!(Vec::from_iter(bodies.get(body.0).encodings()), [nop, ret]);
        bodies.remember(hint, body.0);
        assert_eq!(bodies.recognize(hint, &[0x90, 0xc3, 0xcc], Mode::Bits64), Some(body));
        assert_eq!(bodies.recognize(hint, &[0x90, 0xc3], Mode::Bits32), None);
        assert_eq!(bodies.recognize(hint, &[0x90, 0x90, 0xc3], Mode::Bits64), None);
        assert_eq!(bodies.recognize(hint, &[0x90], Mode::Bits64), None);
        // A block that was cut short goes on where more code follows.
        bodies.remember(hint, bodies.intern(&[nop]).0);
        assert_eq!(bodies.recognize(hint, &[0x90, 0xc3], Mode::Bits64), None);
    }
}
