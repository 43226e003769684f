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
const LONGEST_WRITE: usize = 48;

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
    /// The newest outcome is the lowest bit. Bits above `tnt_count` are stale.
    tnt: u64,
    tnt_count: u32,
    last_ip: u64,
}

impl PacketWriter {
    /// The most outcomes that one call of [`Burst::outcomes`] takes.
    pub const MAX_OUTCOMES: u32 = 64 - LONG_TNT_BITS;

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
        self.burst(1).flush_outcomes();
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
    pub fn outcomes(&mut self, bits: u64, count: u32) {
        self.state.tnt = self.state.tnt.wrapping_shl(count) | bits;
        self.state.tnt_count += count;
        if self.state.tnt_count >= LONG_TNT_BITS {
            self.long_tnt(LONG_TNT_BITS);
        }
    }

    /// An indirect branch or uncompressed return went to `target`.
    #[inline(always)]
    pub fn tip(&mut self, target: Address) {
        self.flush_outcomes();
        self.ip_packet(TIP, target);
    }

    /// Tracing resumes at `address`.
    pub fn enable(&mut self, address: Address) {
        self.put(MODE_64_BIT);
        self.ip_packet(TIP_PGE, address);
    }

    /// The next branch that needs a packet left user space.
    pub fn disable(&mut self) {
        self.flush_outcomes();
        self.put([TIP_PGD]);
    }

    /// The thread left user space before the instruction at `address`.
    pub fn interrupt(&mut self, address: Address) {
        self.flush_outcomes();
        self.ip_packet(FUP, address);
        self.put([TIP_PGD]);
    }

    /// What ran after the last packet is lost, and tracing is off.
    pub fn overflow(&mut self) {
        self.flush_outcomes();
        self.put(OVERFLOW);
    }

    /// Writes a PSB+, where decoding can begin. `next` is the next instruction, or `None` while tracing is off.
    pub fn synchronize(&mut self, next: Option<Address>) {
        self.flush_outcomes();
        (0..8).for_each(|_| self.put([0x02, 0x82]));
        self.state.last_ip = 0;
        if let Some(address) = next {
            self.put(MODE_64_BIT);
            self.ip_packet(FUP, address);
        }
        self.put(PSB_END);
    }

    // What follows uses arithmetic where it can, since branches here are as unpredictable as the program's.

    #[inline(always)]
    fn flush_outcomes(&mut self) {
        if self.state.tnt_count > 3 * SHORT_TNT_BITS {
            return self.long_tnt(self.state.tnt_count);
        }
        while self.state.tnt_count > SHORT_TNT_BITS {
            let payload = self.take_oldest(SHORT_TNT_BITS);
            self.put([(payload << 1) as u8]);
        }
        let count = self.state.tnt_count;
        let payload = self.take_oldest(count);
        self.put_part([(payload << 1) as u8], usize::from(count > 0));
    }

    #[inline(always)]
    fn long_tnt(&mut self, count: u32) {
        let payload = self.take_oldest(count);
        self.put((LONG_TNT | payload << 16).to_le_bytes());
    }

    /// The oldest `count` outcomes, below a stop bit.
    #[inline(always)]
    fn take_oldest(&mut self, count: u32) -> u64 {
        self.state.tnt_count -= count;
        let stop = 1u64.wrapping_shl(count);
        stop | self.state.tnt.wrapping_shr(self.state.tnt_count) & (stop - 1)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_outcomes_make_short_packets_and_many_make_long_ones() {
        let mut writer = PacketWriter::default();
        writer.burst(1).outcomes(0b110_1001, 7);
        assert_eq!(writer.take(), [0b1110_1000, 0b110]);
        for _ in 0..3 {
            writer.burst(1).outcomes(0xaaaa, 16);
        }
        assert_eq!(writer.take(), [0x02, 0xa3, 0x55, 0x55, 0x55, 0x55, 0x55, 0xd5, 0b100]);
        assert_eq!(writer.offset(), StreamOffset(11));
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
