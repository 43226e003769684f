//! The packets that software engines write: those of a user-only hardware trace without timing.

use crate::{Address, StreamOffset};

const TIP: u8 = 0x0d;
const TIP_PGE: u8 = 0x11;
const TIP_PGD: u8 = 0x01;
const FUP: u8 = 0x1d;
const MODE_64_BIT: [u8; 2] = [0x99, 0x01];
const PSB_END: [u8; 2] = [0x02, 0x23];
const LONG_TNT: u64 = 0xa302;
const LONG_TNT_BITS: u32 = 47;
const SHORT_TNT_BITS: u32 = 6;

/// Appends packets to a buffer, with TNT bits gathered and addresses compressed.
#[derive(Debug, Default)]
pub struct PacketWriter {
    bytes: Vec<u8>,
    taken_before: u64,
    /// The newest outcome is the lowest bit. Bits above `tnt_count` are stale.
    tnt: u64,
    tnt_count: u32,
    last_ip: u64,
}

impl PacketWriter {
    /// The most outcomes that one call of [`Self::outcomes`] takes.
    pub const MAX_OUTCOMES: u32 = 64 - LONG_TNT_BITS;

    /// Adds `count` conditional branches or compressed returns: 1 for taken, the oldest in the highest bit.
    #[inline]
    pub fn outcomes(&mut self, bits: u64, count: u32) {
        debug_assert!(count <= Self::MAX_OUTCOMES && bits >> count == 0);
        self.tnt = self.tnt << count | bits;
        self.tnt_count += count;
        if self.tnt_count >= LONG_TNT_BITS {
            self.long_tnt(LONG_TNT_BITS);
        }
    }

    /// An indirect branch or uncompressed return went to `target`.
    #[inline]
    pub fn tip(&mut self, target: Address) {
        self.flush_outcomes();
        self.ip_packet(TIP, target);
    }

    /// Tracing resumes at `address`.
    pub fn enable(&mut self, address: Address) {
        self.bytes.extend(MODE_64_BIT);
        self.ip_packet(TIP_PGE, address);
    }

    /// The next branch that needs a packet left user space.
    pub fn disable(&mut self) {
        self.flush_outcomes();
        self.bytes.push(TIP_PGD);
    }

    /// The thread left user space before the instruction at `address`.
    pub fn interrupt(&mut self, address: Address) {
        self.flush_outcomes();
        self.ip_packet(FUP, address);
        self.bytes.push(TIP_PGD);
    }

    /// What ran after the last packet is lost, and tracing is off.
    pub fn overflow(&mut self) {
        self.flush_outcomes();
        self.bytes.extend([0x02, 0xf3]);
    }

    /// Writes a PSB+, where decoding can begin. `next` is the next instruction, or `None` while tracing is off.
    pub fn synchronize(&mut self, next: Option<Address>) {
        self.flush_outcomes();
        self.bytes.extend([[0x02, 0x82]; 8].as_flattened());
        self.last_ip = 0;
        if let Some(address) = next {
            self.bytes.extend(MODE_64_BIT);
            self.ip_packet(FUP, address);
        }
        self.bytes.extend(PSB_END);
    }

    /// The offset of the next packet, after writing the outcomes that wait.
    pub fn offset(&mut self) -> StreamOffset {
        self.flush_outcomes();
        StreamOffset(self.taken_before + self.bytes.len() as u64)
    }

    /// How many bytes [`Self::take`] would give, roughly.
    pub fn buffered(&self) -> usize {
        self.bytes.len()
    }

    /// Removes all that was written so far.
    pub fn take(&mut self) -> Vec<u8> {
        self.taken_before = self.offset().0;
        std::mem::take(&mut self.bytes)
    }

    #[inline]
    fn flush_outcomes(&mut self) {
        if self.tnt_count > 3 * SHORT_TNT_BITS {
            return self.long_tnt(self.tnt_count);
        }
        while self.tnt_count > 0 {
            let payload = self.take_oldest(self.tnt_count.min(SHORT_TNT_BITS));
            self.bytes.push((payload << 1) as u8);
        }
    }

    #[inline]
    fn long_tnt(&mut self, count: u32) {
        let payload = self.take_oldest(count);
        self.bytes.extend_from_slice(&(LONG_TNT | payload << 16).to_le_bytes());
    }

    /// The oldest `count` outcomes, below a stop bit.
    #[inline]
    fn take_oldest(&mut self, count: u32) -> u64 {
        self.tnt_count -= count;
        let stop = 1 << count;
        stop | (self.tnt >> self.tnt_count) & (stop - 1)
    }

    #[inline]
    fn ip_packet(&mut self, opcode: u8, address: Address) {
        let changed = address.0 ^ self.last_ip;
        self.last_ip = address.0;
        let sign_extends = ((address.0 << 16) as i64 >> 16) as u64 == address.0;
        // Arithmetic instead of branches: which form comes next is as unpredictable as the program.
        let halves = 1 + u8::from(changed >> 16 != 0) + u8::from(changed >> 32 != 0);
        let (form, length) = if halves < 3 || sign_extends { (halves, 2 * halves) } else { (6, 8) };
        let end = self.bytes.len() + 1 + usize::from(length);
        self.bytes
            .extend_from_slice(&(u128::from(address.0) << 8 | u128::from(opcode | form << 5)).to_le_bytes());
        self.bytes.truncate(end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_outcomes_make_short_packets_and_many_make_long_ones() {
        let mut writer = PacketWriter::default();
        writer.outcomes(0b110_1001, 7);
        assert_eq!(writer.take(), [0b1110_1000, 0b110]);
        for _ in 0..3 {
            writer.outcomes(0xaaaa, 16);
        }
        assert_eq!(writer.take(), [0x02, 0xa3, 0x55, 0x55, 0x55, 0x55, 0x55, 0xd5, 0b100]);
        assert_eq!(writer.offset(), StreamOffset(11));
    }

    #[test]
    fn addresses_keep_only_the_bytes_that_changed() {
        let mut writer = PacketWriter::default();
        for address in [0x7f00_1122_3344, 0x7f00_1122_5566, 0x7f00_7788_5566, 0x0100_0000_0000_0001] {
            writer.tip(Address(address));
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
