//! Packet templates: what each exit does to the packets, worked out once, when its fragment is translated.
//!
//! An exit implies every instruction from its fragment's start, so nearly all its packets are known in advance. What is
//! left for the packer depends on the exits around it: whether a return to an earlier fragment's call can be
//! compressed, how much of the first TIP's address can be left out, and where a final indirect branch goes.
//!
//! A template is a few 64-bit words:
//!
//! | Words | Hold |
//! |---|---|
//! | 1 | the fragment's start, which is the target of the previous exit's indirect branch |
//! | 1 | the [`TemplateHeader`] |
//! | 1 | the [`TntBits`] before the first TIP |
//! | 0 to 4 | the targets of returns to earlier fragments' calls |
//! | 0 to 4 | the return addresses of calls that are still open at the exit |
//!
//! A hot path may run through indirect branches. Then these follow:
//!
//! | Words | Hold |
//! |---|---|
//! | 2 | the first TIP's address, and the last one's |
//! | 1 | the [`TntBits`] after the last TIP |
//! | 1 | how many bytes of packets follow the first TIP, through the last one |
//! | some | those bytes |

use ptrec_raw::packet::PacketWriter;
use ptrec_raw::{Address, Generation};
use smallvec::SmallVec;

use crate::engines::software::shared::instruction::{PacketEffect, RetiredInstruction};
use crate::engines::software::shared::return_stack::MAX_CALLS_AT_ONCE;
use crate::engines::software::shared::stream::Pending;

// The indices of a template's first words.
pub const START: usize = 0;
pub const HEADER: usize = 1;
pub const FIRST_TNT: usize = 2;
pub const RETURNS: usize = 3;

/// The packer reads this many words of every template, whatever its length, and so needs only one bounds check.
pub const WORDS_ALWAYS_READ: usize = RETURNS + 2 * MAX_CALLS_AT_ONCE;
/// More would let hot paths through an interpreter grow longer, and make the packer reserve more room.
pub const MAX_TIPS: usize = 16;
/// A TIP and the TNTs before it take at most 17 bytes, so four words for each TIP hold all that follows the first.
pub const MAX_PACKET_WORDS: usize = 4 * MAX_TIPS;
/// No template is longer.
pub const MAX_WORDS: usize = WORDS_ALWAYS_READ + 4 + MAX_PACKET_WORDS;

/// What the packer must know of a template before it reads the rest.
///
/// | Bits | Hold |
/// |---|---|
/// | 0 to 31 | the generation of the fragment's code |
/// | 32 to 34 | the number of returns to earlier fragments' calls |
/// | 35 to 37 | the number of calls that stay open |
/// | 38 and 39 | what the last instruction leaves pending: nothing (0), a TIP (1) or a return (2) |
/// | 40 | whether there are TIPs |
/// | 41 | whether no packet shows any of the instructions |
#[derive(Clone, Copy, Default)]
pub struct TemplateHeader(pub u64);

impl TemplateHeader {
    const RETURNS_SHIFT: u32 = 32;
    const CALLS_SHIFT: u32 = 35;
    const COUNT_MASK: u64 = 0b111;
    const PENDING_SHIFT: u32 = 38;
    const PENDING_MASK: u64 = 0b11;
    const PENDING_TIP: u64 = 1;
    const PENDING_RETURN: u64 = 2;
    const HAS_TIPS: u64 = 1 << 40;
    const IS_PACKETLESS: u64 = 1 << 41;

    /// A header with a generation that no code ever reaches. The packer's loop stops at it, as at any newer generation.
    pub const STOP: Self = Self(u32::MAX as u64);

    pub fn generation(self) -> Generation {
        Generation(self.0 as u32)
    }

    pub fn returns(self) -> u8 {
        (self.0 >> Self::RETURNS_SHIFT & Self::COUNT_MASK) as u8
    }

    pub fn calls(self) -> u8 {
        (self.0 >> Self::CALLS_SHIFT & Self::COUNT_MASK) as u8
    }

    #[inline(always)]
    pub fn pending(self) -> Pending {
        match self.0 >> Self::PENDING_SHIFT & Self::PENDING_MASK {
            Self::PENDING_TIP => Pending::Tip,
            Self::PENDING_RETURN => Pending::Return,
            _ => Pending::Nothing,
        }
    }

    pub fn has_tips(self) -> bool {
        self.0 & Self::HAS_TIPS != 0
    }

    pub fn is_packetless(self) -> bool {
        self.0 & Self::IS_PACKETLESS != 0
    }
}

/// A run of TNT bits. The low byte holds their number, and the rest holds the bits, with the newest lowest.
#[derive(Clone, Copy, Default)]
pub struct TntBits(pub u64);

impl TntBits {
    const BITS_SHIFT: u32 = 8;

    pub fn bits(self) -> u64 {
        self.0 >> Self::BITS_SHIFT
    }

    pub fn count(self) -> u32 {
        u32::from(self.0 as u8)
    }

    fn push(&mut self, taken: bool) {
        self.0 = (self.bits() << 1 | u64::from(taken)) << Self::BITS_SHIFT | u64::from(self.count() + 1);
    }

    fn with_newest_inverted(self) -> Self {
        Self(self.0 ^ 1 << Self::BITS_SHIFT)
    }
}

#[derive(Clone, Copy)]
struct Tip {
    target: Address,
    tnt_after: TntBits,
}

/// Gathers the packets of a fragment's instructions, one instruction at a time.
#[derive(Clone, Default)]
pub struct TemplateBuilder {
    first_tnt: TntBits,
    returns: SmallVec<[Address; MAX_CALLS_AT_ONCE]>,
    calls: SmallVec<[Address; MAX_CALLS_AT_ONCE]>,
    tips: Vec<Tip>,
    last_effect: Option<PacketEffect>,
    has_packets: bool,
}

impl TemplateBuilder {
    /// Adds an instruction. Returns false if no template can hold it, so that the fragment must end before it.
    pub fn add(&mut self, instruction: RetiredInstruction) -> bool {
        // This instruction's address completes the packet of the one before.
        let mut is_compressible = true;
        match self.last_effect.replace(instruction.effect) {
            Some(PacketEffect::Indirect | PacketEffect::IndirectCall) => {
                self.tips.push(Tip { target: instruction.address, tnt_after: TntBits::default() });
            }
            // A template has only compressed returns. The packer checks those whose calls came before the fragment.
            Some(PacketEffect::Return) => {
                match self.calls.pop() {
                    Some(expected) => is_compressible = expected == instruction.address,
                    None => self.returns.push(instruction.address),
                }
                self.newest_tnt().push(true);
            }
            _ => {}
        }
        match instruction.effect {
            PacketEffect::Tnt(taken) => self.newest_tnt().push(taken),
            PacketEffect::Call | PacketEffect::IndirectCall => self.calls.push(instruction.end()),
            _ => {}
        }
        self.has_packets |= !instruction.is_packetless();
        is_compressible
            && self.newest_tnt().count() <= PacketWriter::MAX_TNT_BITS
            && self.calls.len().max(self.returns.len()) <= MAX_CALLS_AT_ONCE
            && self.tips.len() <= MAX_TIPS
    }

    /// Gives the words of the template for an exit at the last instruction that was added.
    ///
    /// `branch` is the instruction that takes the exit. If that is conditional, it was added as staying in the
    /// fragment, so its bit is inverted here.
    pub(super) fn write(
        &self,
        start: Address,
        generation: Generation,
        branch: Option<RetiredInstruction>,
        mut put: impl FnMut(u64),
    ) {
        let is_conditional = branch.is_some_and(|branch| matches!(branch.effect, PacketEffect::Tnt(_)));
        let at_exit = |newest: TntBits| if is_conditional { newest.with_newest_inverted() } else { newest };
        put(start.0);
        put(self.header(generation).0);
        put(if self.tips.is_empty() { at_exit(self.first_tnt) } else { self.first_tnt }.0);
        for address in self.returns.iter().chain(&self.calls) {
            put(address.0);
        }
        let (Some(first), Some(last)) = (self.tips.first(), self.tips.last()) else { return };
        let mut writer = PacketWriter::default();
        // Nothing is written here. It only makes later addresses be compressed against the first.
        writer.burst(1).splice(std::iter::empty(), 0, first.target);
        for pair in self.tips.windows(2) {
            let mut packets = writer.burst(2);
            packets.tnt(pair[0].tnt_after.bits(), pair[0].tnt_after.count());
            packets.tip(pair[1].target);
        }
        let bytes = writer.take();
        put(first.target.0);
        put(last.target.0);
        put(at_exit(last.tnt_after).0);
        put(bytes.len() as u64);
        for word in bytes.chunks(8) {
            put(word.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)));
        }
    }

    fn header(&self, generation: Generation) -> TemplateHeader {
        let pending = match self.last_effect {
            Some(PacketEffect::Indirect | PacketEffect::IndirectCall) => TemplateHeader::PENDING_TIP,
            Some(PacketEffect::Return) => TemplateHeader::PENDING_RETURN,
            _ => 0,
        };
        TemplateHeader(
            u64::from(generation.0)
                | (self.returns.len() as u64) << TemplateHeader::RETURNS_SHIFT
                | (self.calls.len() as u64) << TemplateHeader::CALLS_SHIFT
                | pending << TemplateHeader::PENDING_SHIFT
                | if self.tips.is_empty() { 0 } else { TemplateHeader::HAS_TIPS }
                | if self.has_packets { 0 } else { TemplateHeader::IS_PACKETLESS },
        )
    }

    fn newest_tnt(&mut self) -> &mut TntBits {
        self.tips.last_mut().map_or(&mut self.first_tnt, |tip| &mut tip.tnt_after)
    }
}
