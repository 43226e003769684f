//! The packets that software engines write: those of a user-only hardware trace without timing.
//!
//! The packer calls this for nearly every fragment that a program runs. Whether a TNT is full, and how long an address
//! is, depend on the program's own branches, and would be mispredicted as often. So the common paths choose by
//! arithmetic: they always store eight bytes, and then advance by as many as belong to the packet, which may be none.
//!
//! TNT bits wait in a word. They leave as a long TNT when 47 have gathered, and as short TNTs before any other packet.

use std::hint::select_unpredictable;

use super::opcode::{
    EXTENDED, FUP, IP_BYTES_SHIFT, LONG_TNT_BITS, MODE, SHORT_TNT_BITS, TIP, TIP_PGD, TIP_PGE, extended,
    ip_bytes, mode,
};
use super::read::PSB;
use crate::{Address, StreamOffset};

const MODE_EXEC_64_BIT: [u8; 2] = [MODE, mode::EXEC_64_BIT];
const PSBEND: [u8; 2] = [EXTENDED, extended::PSBEND];
const OVF: [u8; 2] = [EXTENDED, extended::OVF];
/// The first two bytes of a long TNT, as the low end of a little-endian word.
const LONG_TNT_HEADER: u64 = u16::from_le_bytes([EXTENDED, extended::LONG_TNT]) as u64;

/// Any one call of a [`Burst`] stores fewer bytes than this, those that it does not keep included.
const LONGEST_WRITE: usize = 64;

/// Appends packets to a buffer, with TNT bits gathered and addresses compressed.
#[derive(Debug, Default)]
pub struct PacketWriter {
    /// Longer than what is written, so that a packet can be stored whole and then kept in part.
    buffer: Vec<u8>,
    state: State,
    /// How many bytes [`Self::take`] has removed so far.
    taken_before: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct State {
    /// How much of the buffer is written.
    length: usize,
    /// The TNT bits that wait, the newest lowest. There are fewer than a long TNT holds, and higher bits mean nothing.
    tnt: u64,
    tnt_count: u32,
    /// The address that the next one is compressed against.
    last_ip: u64,
}

impl PacketWriter {
    /// The most bits that one call of [`Burst::tnt`] takes.
    pub const MAX_TNT_BITS: u32 = LONG_TNT_BITS;

    /// Makes room for at least this many calls of the [`Burst`] that it gives.
    #[inline]
    pub fn burst(&mut self, calls: usize) -> Burst<'_> {
        let needed = self.state.length + calls * LONGEST_WRITE;
        if self.buffer.len() < needed {
            self.buffer.resize(2 * needed, 0);
        }
        Burst { buffer: &mut self.buffer, state: self.state, home: &mut self.state }
    }

    /// The offset of the next packet, after writing the TNT bits that wait.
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

/// A series of writes into room that has been made, so that none of them has to grow the buffer.
/// It holds the writer's state by value, so a loop keeps it in registers.
pub struct Burst<'a> {
    buffer: &'a mut [u8],
    state: State,
    /// The writer's own state, which is brought up to date when the burst is dropped.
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

    /// Adds the TNT bits of `count` conditional branches or compressed returns: 1 for taken, the oldest in the highest bit.
    #[inline(always)]
    pub fn tnt(&mut self, bits: u64, count: u32) {
        let State { tnt: waiting, tnt_count: waiting_count, .. } = self.state;
        let total = waiting_count + count;
        let is_full = total >= LONG_TNT_BITS;
        let left = select_unpredictable(is_full, total.wrapping_sub(LONG_TNT_BITS), total);
        let oldest = waiting.wrapping_shl(LONG_TNT_BITS - waiting_count) | bits.wrapping_shr(left);
        // A long TNT is its header, the oldest 47 bits and the stop bit. It is kept only if there were that many.
        self.put_part((oldest << 16 | LONG_TNT_HEADER | 1 << 63).to_le_bytes(), 8 * usize::from(is_full));
        self.state.tnt = waiting.wrapping_shl(count) | bits;
        self.state.tnt_count = left;
    }

    /// Writes the TNT bits that wait, with one more for a compressed return if there was one, and then short TNTs that
    /// another writer made. They are the first `length` bytes of `packets`.
    #[inline(always)]
    pub fn whole_tnt_packets(&mut self, follows_return: bool, packets: u64, length: usize) {
        self.state.tnt = select_unpredictable(follows_return, self.state.tnt << 1 | 1, self.state.tnt);
        self.state.tnt_count += u32::from(follows_return);
        self.flush_tnt();
        self.put_part(packets.to_le_bytes(), length);
    }

    /// Adds `length` bytes of whole packets that another writer made, which leave `last_ip` as the last address. No TNT
    /// bits may wait. `word` gives each eight bytes, and is asked for some beyond the end. Each 64 count as a call.
    #[inline(always)]
    pub fn splice(&mut self, word: impl Fn(usize) -> u64, length: usize, last_ip: Address) {
        /// Copying this many at a time spares most splices a loop of unpredictable length.
        const WORDS_AT_ONCE: usize = 3;
        let end = self.state.length + length;
        for first in (0..).step_by(WORDS_AT_ONCE) {
            let mut words = [[0; 8]; WORDS_AT_ONCE];
            // The last comes first, so that one bounds check does for all.
            (0..WORDS_AT_ONCE).rev().for_each(|index| words[index] = word(first + index).to_le_bytes());
            self.buffer[self.state.length..][..8 * WORDS_AT_ONCE].copy_from_slice(words.as_flattened());
            self.state.length += 8 * WORDS_AT_ONCE;
            if self.state.length >= end {
                break;
            }
        }
        self.state.length = end;
        self.state.last_ip = last_ip.0;
    }

    /// Writes a TIP: an indirect branch or uncompressed return went to `target`.
    #[inline(always)]
    pub fn tip(&mut self, target: Address) {
        self.flush_tnt();
        self.ip_packet(TIP, target);
    }

    /// Writes a MODE.Exec and a TIP.PGE: tracing resumes at `address`.
    pub fn tip_pge(&mut self, address: Address) {
        self.put(MODE_EXEC_64_BIT);
        self.ip_packet(TIP_PGE, address);
    }

    /// Writes a TIP.PGD without an address: the next branch that needs a packet left user space.
    pub fn tip_pgd(&mut self) {
        self.flush_tnt();
        self.put([TIP_PGD]);
    }

    /// Writes a FUP and a TIP.PGD: the thread left user space before the instruction at `address`.
    pub fn fup_tip_pgd(&mut self, address: Address) {
        self.flush_tnt();
        self.ip_packet(FUP, address);
        self.put([TIP_PGD]);
    }

    /// Writes an OVF: what ran after the last packet is lost, and tracing is off.
    pub fn ovf(&mut self) {
        self.flush_tnt();
        self.put(OVF);
    }

    /// Writes a PSB+, where decoding can begin. `next` is the next instruction, or `None` while tracing is off.
    pub fn psb_plus(&mut self, next: Option<Address>) {
        self.flush_tnt();
        self.put(*PSB);
        self.state.last_ip = 0;
        if let Some(address) = next {
            self.put(MODE_EXEC_64_BIT);
            self.ip_packet(FUP, address);
        }
        self.put(PSBEND);
    }

    /// Writes the TNT bits that wait as up to eight short TNTs, all made at once in the bytes of one word.
    ///
    /// The newest bits fill whole packets, and the first packet has those that are left over. For the eight bits
    /// `abcdefgh`, of which `a` is the oldest, the word's two low bytes go through these steps:
    ///
    /// ```text
    ///                    byte 1   byte 0
    /// waiting            00000000 abcdefgh
    /// six to a byte      000000ab 00cdefgh
    /// with stop bits     000001ab 01cdefgh
    /// with the opcode    00001ab0 1cdefgh0     byte 1 is written first
    /// ```
    #[inline(always)]
    fn flush_tnt(&mut self) {
        /// The stop bit of a full packet, in each byte.
        const FULL_STOP_BITS: u64 = 0x4040_4040_4040_4040;
        let count = std::mem::take(&mut self.state.tnt_count);
        if count == 0 {
            return;
        }
        let bits = self.state.tnt & !u64::MAX.wrapping_shl(count);
        if count <= SHORT_TNT_BITS {
            return self.put([(bits as u8 | 1 << count) << 1]);
        }
        let packets = count.div_ceil(SHORT_TNT_BITS);

        // Each step halves every group of bits, and moves its upper half up to the middle of the group's lane.
        // First there are 24 bits in each lane of 32, then 12 in each of 16, and then 6 in each byte.
        let by_24 = bits & 0xff_ffff | (bits >> 24) << 32;
        let by_12 = by_24 & 0x0000_0fff_0000_0fff | (by_24 & 0x00ff_f000_00ff_f000) << 4;
        let by_6 = by_12 & 0x003f_003f_003f_003f | (by_12 & 0x0fc0_0fc0_0fc0_0fc0) << 2;

        // The first packet's stop bit is just above the oldest bit, which has moved up by two for each later packet.
        let first_stop_bit = 1u64.wrapping_shl(count + 2 * packets - 2);
        let stop_bits = first_stop_bit | FULL_STOP_BITS & (first_stop_bit - 1);
        let with_opcodes = (by_6 | stop_bits) << 1;
        let first_packet_on_top = with_opcodes.wrapping_shl(64 - 8 * packets);
        self.put_part(first_packet_on_top.to_be_bytes(), packets as usize);
    }

    /// Writes a packet with an address, leaving out the high bytes that are the same as in the last one.
    #[inline(always)]
    fn ip_packet(&mut self, opcode: u8, address: Address) {
        let changed = address.0 ^ std::mem::replace(&mut self.state.last_ip, address.0);
        // Nearly all user addresses have at most 47 bits, so this branch is easy to predict.
        if address.0 >> 47 != 0 || changed >> 47 != 0 {
            self.put([opcode | ip_bytes::FULL << IP_BYTES_SHIFT]);
            return self.put(address.0.to_le_bytes());
        }
        // For a payload of one, two or three 16-bit words, IPBytes is that number.
        let words = 1 + u64::from(changed >> 16 != 0) + u64::from(changed >> 32 != 0);
        let packet = address.0 << 8 | words << IP_BYTES_SHIFT | u64::from(opcode);
        self.put_part(packet.to_le_bytes(), 1 + 2 * words as usize);
    }

    #[inline(always)]
    fn put<const N: usize>(&mut self, bytes: [u8; N]) {
        self.put_part(bytes, N);
    }

    /// Stores all the bytes, and keeps the first `kept`. The next write goes over the rest.
    #[inline(always)]
    fn put_part<const N: usize>(&mut self, bytes: [u8; N], kept: usize) {
        // The buffer is far shorter than 4 GiB. Saying so spares a test for overflow.
        let start = self.state.length as u32 as usize;
        self.buffer[start..start + N].copy_from_slice(&bytes);
        self.state.length += kept;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_tnt_bits_make_short_packets_and_many_make_long_ones() {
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
    fn any_number_of_tnt_bits_comes_out_in_order() {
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
