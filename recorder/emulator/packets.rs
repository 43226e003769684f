//! The encodings of packets, from chapter "Intel Processor Trace" of Intel's manual.

use crate::output::Output;

#[derive(Clone, Copy)]
pub enum IpPacket {
    Target = 0x0d,
    Enable = 0x11,
    Disable = 0x01,
    Source = 0x1d,
}

pub struct Packets {
    pub output: Output,
    /// Branch outcomes that wait for their TNT packet, below a stop bit.
    outcomes: u64,
    /// `None` where a decoder may remember another CPU's address.
    last_ip: Option<u64>,
}

impl Packets {
    pub fn new(output: Output) -> Self {
        Self { output, outcomes: 1, last_ip: None }
    }

    #[inline]
    pub fn has_outcomes(&self) -> bool {
        self.outcomes != 1
    }

    #[inline]
    pub fn outcome(&mut self, taken: bool) {
        self.outcomes = self.outcomes << 1 | u64::from(taken);
        if self.outcomes >= 1 << 6 {
            self.flush_outcomes();
        }
    }

    #[inline]
    pub fn flush_outcomes(&mut self) {
        if self.has_outcomes() {
            self.output.put(self.outcomes << 1, 1);
            self.outcomes = 1;
        }
    }

    #[inline]
    pub fn ip(&mut self, packet: IpPacket, address: u64) {
        let changed = self.last_ip.replace(address).map_or(u64::MAX, |last| last ^ address);
        let halves = 1 + u64::from(changed >> 16 != 0) + u64::from(changed >> 32 != 0);
        self.output.put(packet as u64 | halves << 5 | address << 8, 1 + 2 * halves as usize);
    }

    /// TIP.PGD without an address.
    pub fn disable(&mut self) {
        self.output.put(0x01, 1);
    }

    pub fn mode_64_bit(&mut self) {
        self.output.put(0x0199, 2);
    }

    pub fn paging(&mut self, cr3: u64) {
        self.output.put(0x4302 | cr3 >> 5 << 17, 8);
    }

    pub fn psb(&mut self) {
        self.output.bytes_since_psb = 0;
        self.output.put(0x8202_8202_8202_8202, 8);
        self.output.put(0x8202_8202_8202_8202, 8);
        self.last_ip = Some(0);
    }

    pub fn psb_end(&mut self) {
        self.output.put(0x2302, 2);
    }

    pub fn tsc(&mut self, ticks: u64) {
        self.output.put(0x19 | ticks << 8, 8);
    }

    pub fn tma(&mut self, crystal: u64, ticks_since: u64) {
        self.output.put(0x7302 | (crystal & 0xffff) << 16 | ticks_since << 40, 7);
    }

    pub fn mtc(&mut self, count: u64) {
        self.output.put(0x59 | count << 8, 2);
    }

    pub fn cbr(&mut self, ratio: u8) {
        self.output.put(0x0302 | u64::from(ratio) << 16, 4);
    }

    pub fn cyc(&mut self, cycles: u64) {
        let mut rest = cycles >> 5;
        self.output.put(cycles << 3 | u64::from(rest != 0) << 2 | 3, 1);
        while rest != 0 {
            self.output.put(rest << 1 | u64::from(rest >> 7 != 0), 1);
            rest >>= 7;
        }
    }
}
