//! The encodings of packets, from chapter "Intel Processor Trace" of Intel's manual.

use crate::output::TraceOutput;
use crate::overflow::Overflow;
use crate::variants::Variants;

const SHORT_TNT_BITS: u32 = 6;
const LONG_TNT_BITS: u32 = 47;
/// A TNT packet's bits lie below a stop bit, so this stands for none.
const NO_TNT_BITS: u64 = 1;

// Packets' opcodes, as little-endian numbers. A payload follows in the higher bytes.
const LONG_TNT: u64 = 0xa302;
/// With CS.L set.
const MODE_EXEC_64: u64 = 0x0199;
const PIP: u64 = 0x4302;
/// A PSB is this twice.
const HALF_PSB: u64 = 0x8202_8202_8202_8202;
const PSBEND: u64 = 0x2302;
const OVF: u64 = 0xf302;
const TSC: u64 = 0x19;
const TMA: u64 = 0x7302;
const MTC: u64 = 0x59;
const CBR: u64 = 0x0302;
/// Only two bits. The rest of that byte is payload.
const CYC: u64 = 0b11;

/// The packets that carry an address, by their opcodes of five bits. IPBytes is in the three bits above.
#[derive(Clone, Copy)]
pub enum IpPacket {
    Tip = 0x0d,
    TipPge = 0x11,
    TipPgd = 0x01,
    Fup = 0x1d,
}

const IP_BYTES_SHIFT: u32 = 5;

pub struct PacketEncoder {
    pub output: TraceOutput,
    pub overflow: Overflow,
    /// The bits that wait for their TNT packet, below a stop bit. The oldest is the highest.
    tnt: u64,
    most_tnt_bits: u32,
    defers_tips: bool,
    /// The targets of TIPs that wait to follow that TNT packet.
    deferred: Vec<u64>,
    /// The manual's Last IP, against which addresses are compressed. `None` where decoders may disagree on it.
    last_ip: Option<u64>,
}

impl PacketEncoder {
    pub fn new(output: TraceOutput, overflow: Overflow, variants: Variants) -> Self {
        Self {
            output,
            overflow,
            tnt: NO_TNT_BITS,
            most_tnt_bits: if variants.long_tnt { LONG_TNT_BITS } else { SHORT_TNT_BITS },
            defers_tips: variants.deferred_tips,
            deferred: Vec::new(),
            last_ip: None,
        }
    }

    /// Writes a packet of up to 8 bytes, unless an overflow drops it.
    #[inline]
    fn put(&mut self, value: u64, length: usize) {
        if self.overflow.admits_packet() {
            self.output.put(value, length);
        }
    }

    #[inline]
    pub fn has_tnt_bits(&self) -> bool {
        self.tnt != NO_TNT_BITS
    }

    #[inline]
    pub fn tnt_bit(&mut self, taken: bool) {
        self.tnt = self.tnt << 1 | u64::from(taken);
        if self.tnt >> self.most_tnt_bits != 0 {
            self.flush_tnt();
        }
    }

    /// Whether a TIP would now wait for the TNT packet that is being filled.
    #[inline]
    pub fn would_defer(&self) -> bool {
        self.defers_tips && self.has_tnt_bits()
    }

    pub fn defer(&mut self, target: u64) {
        self.deferred.push(target);
    }

    /// Writes the TNT packet, full or not, and the TIPs that waited for it.
    #[inline]
    pub fn flush_tnt(&mut self) {
        if !self.has_tnt_bits() {
            return;
        }
        if self.tnt.ilog2() <= SHORT_TNT_BITS {
            self.put(self.tnt << 1, 1);
        } else {
            self.put(LONG_TNT | self.tnt << 16, 8);
        }
        self.tnt = NO_TNT_BITS;
        for index in 0..self.deferred.len() {
            self.ip(IpPacket::Tip, self.deferred[index]);
        }
        self.deferred.clear();
    }

    /// Writes the low 2, 4 or 6 bytes of the address, as few as differ from the last IP. Those sizes are the IPBytes
    /// 1 to 3, and six bytes are sign-extended.
    #[inline]
    pub fn ip(&mut self, packet: IpPacket, address: u64) {
        let changed = self.last_ip.replace(address).map_or(u64::MAX, |last| last ^ address);
        let ip_bytes = 1 + u64::from(changed >> 16 != 0) + u64::from(changed >> 32 != 0);
        self.put(packet as u64 | ip_bytes << IP_BYTES_SHIFT | address << 8, 1 + 2 * ip_bytes as usize);
    }

    pub fn tip_pgd_without_ip(&mut self) {
        self.put(IpPacket::TipPgd as u64, 1);
    }

    pub fn mode_exec_64(&mut self) {
        self.put(MODE_EXEC_64, 2);
    }

    pub fn pip(&mut self, cr3: u64) {
        // The payload is CR3 from its bit 5 on, above the NR bit, which stays clear outside a virtual machine.
        self.put(PIP | cr3 >> 5 << 17, 8);
    }

    pub fn psb(&mut self) {
        if self.overflow.admits_packet() {
            self.output.bytes_since_psb = 0;
            self.output.put(HALF_PSB, 8);
            self.output.put(HALF_PSB, 8);
            self.last_ip = Some(0);
        }
    }

    pub fn psbend(&mut self) {
        self.put(PSBEND, 2);
    }

    /// Lets packets through again. What still waits is lost with the rest.
    ///
    /// The next address is written whole. That reads the same to a decoder that resets its last IP at an OVF, as
    /// libipt does, and to one that keeps the last IP from before the overflow.
    pub fn end_overflow(&mut self) {
        self.overflow.end();
        self.tnt = NO_TNT_BITS;
        self.deferred.clear();
        self.last_ip = None;
    }

    pub fn ovf(&mut self) {
        self.put(OVF, 2);
    }

    pub fn tsc(&mut self, ticks: u64) {
        self.put(TSC | ticks << 8, 8);
    }

    /// Relates a TSC packet to the crystal clock: its low 16 bits (CTC), and the ticks since it moved (FastCounter).
    pub fn tma(&mut self, crystal: u64, ticks_since: u64) {
        self.put(TMA | (crystal & 0xffff) << 16 | ticks_since << 40, 7);
    }

    pub fn mtc(&mut self, count: u64) {
        self.put(MTC | count << 8, 2);
    }

    pub fn cbr(&mut self, ratio: u8) {
        self.put(CBR | u64::from(ratio) << 16, 4);
    }

    /// The first byte has five bits of the count, and each further one seven. In each, Exp says whether more follow.
    pub fn cyc(&mut self, cycles: u64) {
        if !self.overflow.admits_packet() {
            return;
        }
        let mut rest = cycles >> 5;
        self.output.put(cycles << 3 | u64::from(rest != 0) << 2 | CYC, 1);
        while rest != 0 {
            self.output.put(rest << 1 | u64::from(rest >> 7 != 0), 1);
            rest >>= 7;
        }
    }
}
