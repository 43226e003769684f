//! The packets that software engines write: those of a user-only hardware trace without timing.

use crate::{Address, StreamOffset};

const TIP: u8 = 0x0d;
const TIP_PGE: u8 = 0x11;
const TIP_PGD: u8 = 0x01;
const FUP: u8 = 0x1d;
const MODE_64_BIT: [u8; 2] = [0x99, 0x01];
const PSB_END: [u8; 2] = [0x02, 0x23];
const OVERFLOW: [u8; 2] = [0x02, 0xf3];
const FULL_ADDRESS: u8 = 6;
const LONG_TNT: u64 = 0xa302;
const LONG_TNT_BITS: u32 = 47;
const SHORT_TNT_BITS: u32 = 6;

/// Any one call of a [`Burst`] writes less than this.
const LONGEST_WRITE: usize = 64;

/// Appends packets to a buffer, with TNT bits gathered and addresses compressed.
#[derive(Debug, Default)]
pub struct PacketWriter {
    /// Longer than what is written, so that a packet can be stored whole and then kept in part.
    buffer: Vec<u8>,
    state: State,
    taken_before: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct State {
    length: usize,
    /// The newest outcome is the lowest bit. There are fewer than a long TNT holds.
    tnt: u64,
    tnt_count: u32,
    last_ip: u64,
}

impl PacketWriter {
    /// The most outcomes that one call of [`Burst::tnt`] takes.
    pub const MAX_TNT_BITS: u32 = LONG_TNT_BITS;

    /// Makes room for at least this many calls.
    #[inline]
    pub fn burst(&mut self, calls: usize) -> Burst<'_> {
        let needed = self.state.length + calls * LONGEST_WRITE;
        if self.buffer.len() < needed {
            self.buffer.resize(2 * needed, 0);
        }
        Burst { buffer: &mut self.buffer, state: self.state, home: &mut self.state }
    }

    /// The offset of the next packet, after writing the outcomes that wait.
    pub fn offset(&mut self) -> StreamOffset {
        self.burst(1).flush_tnt();
        StreamOffset(self.taken_before + self.state.length as u64)
    }

    /// How many bytes [`Self::take`] would give, roughly.
    pub fn buffered(&self) -> usize {
        self.state.length
    }

    /// Removes all that was written so far.
    pub fn take(&mut self) -> &[u8] {
        self.taken_before = self.offset().0;
        &self.buffer[..std::mem::take(&mut self.state.length)]
    }
}

/// Writes packets into room that has been made. It holds the writer's state by value, so a loop keeps it in registers.
pub struct Burst<'a> {
    buffer: &'a mut [u8],
    state: State,
    home: &'a mut State,
}

impl Drop for Burst<'_> {
    #[inline]
    fn drop(&mut self) {
        *self.home = self.state;
    }
}

impl Burst<'_> {
    /// Whether there is still room for this many calls.
    #[inline(always)]
    pub fn has_room(&self, calls: usize) -> bool {
        self.state.length + calls * LONGEST_WRITE <= self.buffer.len()
    }

    /// Adds `count` conditional branches or compressed returns: 1 for taken, the oldest in the highest bit.
    #[inline(always)]
    pub fn tnt(&mut self, bits: u64, count: u32) {
        let all = u128::from(self.state.tnt) << (count % 64) | u128::from(bits);
        let total = self.state.tnt_count + count;
        let is_full = total >= LONG_TNT_BITS;
        let left = (total - LONG_TNT_BITS * u32::from(is_full)) % 64;
        let oldest = (all >> left) as u64;
        self.put_part(
            (LONG_TNT | (oldest | 1 << LONG_TNT_BITS) << 16).to_le_bytes(),
            8 * usize::from(is_full),
        );
        (self.state.tnt, self.state.tnt_count) = (all as u64 & ((1 << left) - 1), left);
    }

    /// Adds whole packets that another writer made, which leave `last_ip` as the last address. No outcomes may wait.
    /// The packets are the first `length` bytes of the words, and each word counts as a call.
    #[inline(always)]
    pub fn splice(&mut self, words: impl Iterator<Item = u64>, length: usize, last_ip: Address) {
        let end = self.state.length + length;
        words.for_each(|word| self.put(word.to_le_bytes()));
        (self.state.length, self.state.last_ip) = (end, last_ip.0);
    }

    /// An indirect branch or uncompressed return went to `target`.
    #[inline(always)]
    pub fn tip(&mut self, target: Address) {
        self.flush_tnt();
        self.ip_packet(TIP, target);
    }

    /// Tracing resumes at `address`.
    pub fn tip_pge(&mut self, address: Address) {
        self.put(MODE_64_BIT);
        self.ip_packet(TIP_PGE, address);
    }

    /// The next branch that needs a packet left user space.
    pub fn tip_pgd(&mut self) {
        self.flush_tnt();
        self.put([TIP_PGD]);
    }

    /// The thread left user space before the instruction at `address`.
    pub fn fup_tip_pgd(&mut self, address: Address) {
        self.flush_tnt();
        self.ip_packet(FUP, address);
        self.put([TIP_PGD]);
    }

    /// What ran after the last packet is lost, and tracing is off.
    pub fn ovf(&mut self) {
        self.flush_tnt();
        self.put(OVERFLOW);
    }

    /// Writes a PSB+, where decoding can begin. `next` is the next instruction, or `None` while tracing is off.
    pub fn psb_plus(&mut self, next: Option<Address>) {
        self.flush_tnt();
        (0..8).for_each(|_| self.put([0x02, 0x82]));
        self.state.last_ip = 0;
        if let Some(address) = next {
            self.put(MODE_64_BIT);
            self.ip_packet(FUP, address);
        }
        self.put(PSB_END);
    }

    // What follows uses arithmetic where it can, since branches here are as unpredictable as the program's.

    /// Writes the outcomes that wait as up to eight short TNTs.
    #[inline(always)]
    fn flush_tnt(&mut self) {
        let (bits, count) = (std::mem::take(&mut self.state.tnt), std::mem::take(&mut self.state.tnt_count));
        let bits = bits & 0xff_ffff | (bits >> 24) << 32;
        let bits = bits & 0x0000_0fff_0000_0fff | (bits & 0x00ff_f000_00ff_f000) << 4;
        let sixes = bits & 0x003f_003f_003f_003f | (bits & 0x0fc0_0fc0_0fc0_0fc0) << 2;
        let packets = count.div_ceil(SHORT_TNT_BITS);
        let first_stop = 1u64.wrapping_shl((count + 2 * packets).wrapping_sub(2));
        let stops = first_stop | 0x4040_4040_4040_4040 & (first_stop - 1);
        let oldest_first = ((sixes | stops) << 1).wrapping_shl(64 - 8 * packets);
        self.put_part(oldest_first.to_be_bytes(), packets as usize);
    }

    #[inline(always)]
    fn ip_packet(&mut self, opcode: u8, address: Address) {
        let changed = address.0 ^ std::mem::replace(&mut self.state.last_ip, address.0);
        if address.0 >> 47 != 0 || changed >> 47 != 0 {
            self.put([opcode | FULL_ADDRESS << 5]);
            return self.put(address.0.to_le_bytes());
        }
        let halves = 1 + u64::from(changed >> 16 != 0) + u64::from(changed >> 32 != 0);
        self.put_part(
            (address.0 << 8 | halves << 5 | u64::from(opcode)).to_le_bytes(),
            1 + 2 * halves as usize,
        );
    }

    #[inline(always)]
    fn put<const N: usize>(&mut self, bytes: [u8; N]) {
        self.put_part(bytes, N);
    }

    #[inline(always)]
    fn put_part<const N: usize>(&mut self, bytes: [u8; N], kept: usize) {
        self.buffer[self.state.length..self.state.length + N].copy_from_slice(&bytes);
        self.state.length += kept;
    }
}

// TEMPORARY
#[allow(missing_docs)]
impl PacketWriter {
    pub const MAX_OUTCOMES: u32 = LONG_TNT_BITS;
}

// TEMPORARY
#[allow(missing_docs)]
impl Burst<'_> {
    #[inline(always)]
    pub fn outcomes(&mut self, bits: u64, count: u32) {
        self.tnt(bits, count)
    }
    pub fn enable(&mut self, address: Address) {
        self.tip_pge(address)
    }
    pub fn disable(&mut self) {
        self.tip_pgd()
    }
    pub fn interrupt(&mut self, address: Address) {
        self.fup_tip_pgd(address)
    }
    pub fn overflow(&mut self) {
        self.ovf()
    }
    pub fn synchronize(&mut self, next: Option<Address>) {
        self.psb_plus(next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_outcomes_make_short_packets_and_many_make_long_ones() {
        let mut writer = PacketWriter::default();
        writer.burst(1).tnt(0b110_1001, 7);
        assert_eq!(writer.take(), [0b110, 0b1101_0010]);
        for _ in 0..3 {
            writer.burst(1).tnt(0xaaaa, 16);
        }
        assert_eq!(writer.take(), [0x02, 0xa3, 0x55, 0x55, 0x55, 0x55, 0x55, 0xd5, 0b100]);
        assert_eq!(writer.offset(), StreamOffset(11));
    }

    #[test]
    fn any_number_of_outcomes_comes_out_in_order() {
        for count in 0..LONG_TNT_BITS {
            let (mut writer, bits) = (PacketWriter::default(), 0x9e37_79b9_7f4a_7c15 & ((1 << count) - 1));
            writer.burst(1).tnt(bits, count);
            let read = writer.take().iter().fold((0, 0), |(bits, count), &packet| {
                let length = packet.ilog2() - 1;
                (bits << length | u64::from(packet >> 1) & ((1 << length) - 1), count + length)
            });
            assert_eq!(read, (bits, count));
        }
    }

    #[test]
    fn addresses_keep_only_the_bytes_that_changed() {
        let mut writer = PacketWriter::default();
        for address in [0x7f00_1122_3344, 0x7f00_1122_5566, 0x7f00_7788_5566, 0x0100_0000_0000_0001] {
            writer.burst(1).tip(Address(address));
        }
        let expected: [&[u8]; 4] = [
            &[0x6d, 0x44, 0x33, 0x22, 0x11, 0x00, 0x7f],
            &[0x2d, 0x66, 0x55],
            &[0x4d, 0x66, 0x55, 0x88, 0x77],
            &[0xcd, 1, 0, 0, 0, 0, 0, 0, 1],
        ];
        assert_eq!(writer.take(), expected.concat());
    }
}
