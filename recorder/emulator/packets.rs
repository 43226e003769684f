//! The encodings of packets, from chapter "Intel Processor Trace" of Intel's manual.

use crate::output::Output;
use crate::overflow::Overflow;
use crate::variants::Variants;

const SHORT_TNT_OUTCOMES: u32 = 6;
const LONG_TNT_OUTCOMES: u32 = 47;

#[derive(Clone, Copy)]
pub enum IpPacket {
    Target = 0x0d,
    Enable = 0x11,
    Disable = 0x01,
    Source = 0x1d,
}

pub struct Packets {
    pub output: Output,
    pub overflow: Overflow,
    /// Branch outcomes that wait for their TNT packet, below a stop bit.
    outcomes: u64,
    most_outcomes: u32,
    defers_targets: bool,
    /// Targets that wait to follow that TNT packet.
    deferred: Vec<u64>,
    /// `None` where decoders may disagree on it.
    last_ip: Option<u64>,
}

impl Packets {
    pub fn new(output: Output, overflow: Overflow, variants: Variants) -> Self {
        Self {
            output,
            overflow,
            outcomes: 1,
            most_outcomes: if variants.long_tnt { LONG_TNT_OUTCOMES } else { SHORT_TNT_OUTCOMES },
            defers_targets: variants.deferred_tips,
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
    pub fn has_outcomes(&self) -> bool {
        self.outcomes != 1
    }

    #[inline]
    pub fn outcome(&mut self, taken: bool) {
        self.outcomes = self.outcomes << 1 | u64::from(taken);
        if self.outcomes >> self.most_outcomes != 0 {
            self.flush_outcomes();
        }
    }

    /// Whether a TIP would now wait for the TNT packet that is being filled.
    #[inline]
    pub fn would_defer(&self) -> bool {
        self.defers_targets && self.has_outcomes()
    }

    pub fn defer(&mut self, target: u64) {
        self.deferred.push(target);
    }

    /// Writes the TNT packet, full or not, and the TIPs that waited for it.
    #[inline]
    pub fn flush_outcomes(&mut self) {
        if !self.has_outcomes() {
            return;
        }
        if self.outcomes.ilog2() <= SHORT_TNT_OUTCOMES {
            self.put(self.outcomes << 1, 1);
        } else {
            self.put(0xa302 | self.outcomes << 16, 8);
        }
        self.outcomes = 1;
        for index in 0..self.deferred.len() {
            self.ip(IpPacket::Target, self.deferred[index]);
        }
        self.deferred.clear();
    }

    #[inline]
    pub fn ip(&mut self, packet: IpPacket, address: u64) {
        let changed = self.last_ip.replace(address).map_or(u64::MAX, |last| last ^ address);
        let halves = 1 + u64::from(changed >> 16 != 0) + u64::from(changed >> 32 != 0);
        self.put(packet as u64 | halves << 5 | address << 8, 1 + 2 * halves as usize);
    }

    /// TIP.PGD without an address.
    pub fn disable(&mut self) {
        self.put(0x01, 1);
    }

    pub fn mode_64_bit(&mut self) {
        self.put(0x0199, 2);
    }

    pub fn paging(&mut self, cr3: u64) {
        self.put(0x4302 | cr3 >> 5 << 17, 8);
    }

    pub fn psb(&mut self) {
        if self.overflow.admits_packet() {
            self.output.bytes_since_psb = 0;
            self.output.put(0x8202_8202_8202_8202, 8);
            self.output.put(0x8202_8202_8202_8202, 8);
            self.last_ip = Some(0);
        }
    }

    pub fn psb_end(&mut self) {
        self.put(0x2302, 2);
    }

    /// Lets packets through again. What still waits is lost with the rest.
    ///
    /// The next address is written whole. That reads the same to a decoder that resets its last IP at an OVF, as
    /// libipt does, and to one that keeps the last IP from before the overflow.
    pub fn end_overflow(&mut self) {
        self.overflow.end();
        self.outcomes = 1;
        self.deferred.clear();
        self.last_ip = None;
    }

    pub fn ovf(&mut self) {
        self.put(0xf302, 2);
    }

    pub fn tsc(&mut self, ticks: u64) {
        self.put(0x19 | ticks << 8, 8);
    }

    pub fn tma(&mut self, crystal: u64, ticks_since: u64) {
        self.put(0x7302 | (crystal & 0xffff) << 16 | ticks_since << 40, 7);
    }

    pub fn mtc(&mut self, count: u64) {
        self.put(0x59 | count << 8, 2);
    }

    pub fn cbr(&mut self, ratio: u8) {
        self.put(0x0302 | u64::from(ratio) << 16, 4);
    }

    pub fn cyc(&mut self, cycles: u64) {
        if !self.overflow.admits_packet() {
            return;
        }
        let mut rest = cycles >> 5;
        self.output.put(cycles << 3 | u64::from(rest != 0) << 2 | 3, 1);
        while rest != 0 {
            self.output.put(rest << 1 | u64::from(rest >> 7 != 0), 1);
            rest >>= 7;
        }
    }
}
