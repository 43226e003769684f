//! Packet templates: what each exit does to the packets, worked out once, when it is first packed.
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
//! | 1 | the TNT bits before the first TIP, or all if there is none |
//! | 0 to 4 | the targets of returns to earlier fragments' calls |
//! | 0 to 4 | the return addresses of calls that are still open at the exit |
//!
//! Those bits are [`TntBits`], which the packer joins to the ones around them. But bits must be written out before any
//! TIP. So a template that has a TIP, or leaves one pending, holds *whole packets*, which the packer only copies.
//!
//! A hot path may run through indirect branches. Then these follow:
//!
//! | Words | Hold |
//! |---|---|
//! | 2 | the first TIP's address, and the last one's |
//! | 1 | how many bytes of packets follow the first TIP |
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
/// A TIP and the TNTs after it take at most 17 bytes, so four words for each TIP hold all that follows the first.
pub const MAX_PACKET_WORDS: usize = 4 * MAX_TIPS;
/// No template is longer.
pub const MAX_WORDS: usize = WORDS_ALWAYS_READ + 3 + MAX_PACKET_WORDS;

/// What the packer must know of a template before it reads the rest.
///
/// | Bits | Hold |
/// |---|---|
/// | 0 | whether the last instruction leaves a return pending |
/// | 1 | whether it leaves a TIP pending |
/// | 2 | whether there are TIPs |
/// | 8 to 15 | the number of returns to earlier fragments' calls |
/// | 16 to 23 | the number of calls that stay open |
/// | 24 to 31 | with whole packets, how many bytes those before the first TIP have |
/// | 32 to 63 | the generation of the fragment's code, by which headers are therefore ordered |
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TemplateHeader(pub u64);

impl TemplateHeader {
    const ENDS_IN_RETURN: u64 = 1;
    const ENDS_IN_TIP: u64 = 2;
    const HAS_TIPS: u64 = 4;
    const RETURNS_SHIFT: u32 = 8;
    const CALLS_SHIFT: u32 = 16;
    const FIRST_TNT_BYTES_SHIFT: u32 = 24;
    const GENERATION_SHIFT: u32 = 32;

    /// No header of this generation is greater.
    pub fn newest_of(generation: Generation) -> Self {
        Self(u64::from(generation.0) << Self::GENERATION_SHIFT | u64::from(u32::MAX))
    }

    pub fn generation(self) -> Generation {
        Generation((self.0 >> Self::GENERATION_SHIFT) as u32)
    }

    pub fn returns(self) -> u8 {
        (self.0 >> Self::RETURNS_SHIFT) as u8
    }

    pub fn calls(self) -> u8 {
        (self.0 >> Self::CALLS_SHIFT) as u8
    }

    pub fn has_returns_or_calls(self) -> bool {
        (self.0 >> Self::RETURNS_SHIFT) as u16 != 0
    }

    pub fn first_tnt_bytes(self) -> usize {
        usize::from((self.0 >> Self::FIRST_TNT_BYTES_SHIFT) as u8)
    }

    pub fn pending(self) -> Pending {
        match (self.ends_in_tip(), self.ends_in_return()) {
            (true, _) => Pending::Tip,
            (_, true) => Pending::Return,
            _ => Pending::Nothing,
        }
    }

    pub fn ends_in_return(self) -> bool {
        self.0 & Self::ENDS_IN_RETURN != 0
    }

    pub fn ends_in_tip(self) -> bool {
        self.0 & Self::ENDS_IN_TIP != 0
    }

    pub fn has_tips(self) -> bool {
        self.0 & Self::HAS_TIPS != 0
    }

    pub fn has_whole_packets(self) -> bool {
        self.0 & (Self::ENDS_IN_TIP | Self::HAS_TIPS) != 0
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

    /// Puts the bit of a compressed return before these.
    #[inline(always)]
    pub fn after_return_if(self, follows_return: bool) -> Self {
        let bit = u64::from(follows_return);
        Self(self.0 + (bit << Self::BITS_SHIFT << (self.count() % 64)) + bit)
    }

    fn push(&mut self, taken: bool) {
        self.0 = (self.bits() << 1 | u64::from(taken)) << Self::BITS_SHIFT | u64::from(self.count() + 1);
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
    tips: SmallVec<[Tip; MAX_TIPS]>,
    last_effect: Option<PacketEffect>,
}

impl TemplateBuilder {
    /// Adds an instruction. Returns false if no template can hold it, so that the fragment must end before it.
    #[inline]
    pub fn add(&mut self, instruction: RetiredInstruction) -> bool {
        let changes_nothing = |effect| effect == PacketEffect::None;
        if changes_nothing(instruction.effect()) && self.last_effect.is_none_or(changes_nothing) {
            return true;
        }
        // This instruction's address completes the packet of the one before.
        let mut is_compressible = true;
        match self.last_effect.replace(instruction.effect()) {
            Some(PacketEffect::Indirect | PacketEffect::IndirectCall) => {
                self.tips.push(Tip { target: instruction.address(), tnt_after: TntBits::default() });
            }
            // A template has only compressed returns. The packer checks those whose calls came before the fragment.
            Some(PacketEffect::Return) => {
                match self.calls.pop() {
                    Some(expected) => is_compressible = expected == instruction.address(),
                    None => self.returns.push(instruction.address()),
                }
                self.newest_tnt().push(true);
            }
            _ => {}
        }
        match instruction.effect() {
            PacketEffect::Tnt(taken) => self.newest_tnt().push(taken),
            PacketEffect::Call | PacketEffect::IndirectCall => self.calls.push(instruction.end()),
            _ => {}
        }
        // The packer may add the bit of the return that has led to the fragment.
        is_compressible
            && self.newest_tnt().count() < PacketWriter::MAX_TNT_BITS
            && self.calls.len().max(self.returns.len()) <= MAX_CALLS_AT_ONCE
            && self.tips.len() <= MAX_TIPS
    }

    /// Gives the words of the template for an exit at the last instruction that was added.
    pub(super) fn write(&self, start: Address, generation: Generation, mut put: impl FnMut(u64)) {
        let mut header = self.header(generation);
        let mut first_tnt = self.first_tnt.0;
        let mut writer = PacketWriter::default();
        if header.has_whole_packets() {
            writer.burst(1).tnt(self.first_tnt.bits(), self.first_tnt.count());
            let bytes = writer.take();
            header.0 |= (bytes.len() as u64) << TemplateHeader::FIRST_TNT_BYTES_SHIFT;
            first_tnt = word_of(bytes);
        }
        [start.0, header.0, first_tnt].into_iter().for_each(&mut put);
        self.returns.iter().chain(&self.calls).for_each(|address| put(address.0));

        let (Some(first), Some(last)) = (self.tips.first(), self.tips.last()) else { return };
        let mut packets = writer.burst(2 * self.tips.len());
        // Nothing is written here. It only makes later addresses be compressed against the first.
        packets.splice(|_| 0, 0, first.target);
        packets.tnt(first.tnt_after.bits(), first.tnt_after.count());
        for tip in &self.tips[1..] {
            packets.tip(tip.target);
            packets.tnt(tip.tnt_after.bits(), tip.tnt_after.count());
        }
        drop(packets);
        let bytes = writer.take();
        [first.target.0, last.target.0, bytes.len() as u64].into_iter().for_each(&mut put);
        bytes.chunks(size_of::<u64>()).map(word_of).for_each(put);
    }

    fn header(&self, generation: Generation) -> TemplateHeader {
        let pending = match self.last_effect {
            Some(PacketEffect::Indirect | PacketEffect::IndirectCall) => TemplateHeader::ENDS_IN_TIP,
            Some(PacketEffect::Return) => TemplateHeader::ENDS_IN_RETURN,
            _ => 0,
        };
        TemplateHeader(
            u64::from(generation.0) << TemplateHeader::GENERATION_SHIFT
                | (self.returns.len() as u64) << TemplateHeader::RETURNS_SHIFT
                | (self.calls.len() as u64) << TemplateHeader::CALLS_SHIFT
                | pending
                | if self.tips.is_empty() { 0 } else { TemplateHeader::HAS_TIPS },
        )
    }

    fn newest_tnt(&mut self) -> &mut TntBits {
        self.tips.last_mut().map_or(&mut self.first_tnt, |tip| &mut tip.tnt_after)
    }
}

/// Up to eight bytes, the first lowest.
fn word_of(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte))
}
