//! Writes PT packets in any layout that Intel's manual allows. It shares nothing with ptrec's own writer.

use fastrand::Rng;

pub const TIP: u8 = 0x0d;
pub const TIP_PGE: u8 = 0x11;
pub const TIP_PGD: u8 = 0x01;
pub const FUP: u8 = 0x1d;
const MODE_64_BIT: [u8; 2] = [0x99, 0x01];

pub struct Encoder {
    pub bytes: Vec<u8>,
    random: Rng,
    last_ip: u64,
    outcomes: Vec<bool>,
    deferred: Vec<u64>,
    most_outcomes: usize,
    defers: bool,
    has_timing: bool,
    time: u64,
}

impl Encoder {
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let (most_outcomes, defers, has_timing) =
            ([6, 47, 20][random.usize(..3)], random.bool(), random.bool());
        Self {
            bytes: Vec::new(),
            random,
            last_ip: 0,
            outcomes: Vec::new(),
            deferred: Vec::new(),
            most_outcomes,
            defers,
            has_timing,
            time: 1 << 20,
        }
    }

    pub fn outcome(&mut self, taken: bool) {
        self.outcomes.push(taken);
        if self.outcomes.len() == self.most_outcomes || self.random.u8(..40) == 0 {
            self.flush();
        }
    }

    /// The target of a near jump or call, which may wait until the TNT before it is full.
    pub fn deferrable_target(&mut self, address: u64) {
        self.deferred.push(address);
        if !self.defers || self.outcomes.is_empty() || self.random.u8(..4) == 0 {
            self.flush();
        }
    }

    pub fn packet(&mut self, kind: u8, address: Option<u64>) {
        self.flush();
        self.ip_packet(kind, address);
    }

    /// A PSB+, with the next instruction's address if tracing is on.
    pub fn synchronize(&mut self, next: Option<u64>) {
        self.flush();
        self.bytes.extend([0x02, 0x82].repeat(8));
        self.last_ip = 0;
        if self.has_timing {
            self.time_stamp();
            self.bytes.extend([0x02, 0x73, 0, 0, 0, 0, 0, 0x02, 0x03, 30, 0]);
        }
        self.bytes.extend(MODE_64_BIT);
        if next.is_some() {
            self.ip_packet(FUP, next);
        }
        self.bytes.extend([0x02, 0x23]);
    }

    pub fn overflow(&mut self) {
        self.flush();
        self.bytes.extend([0x02, 0xf3]);
        self.last_ip = 0;
    }

    fn flush(&mut self) {
        let bits = self.outcomes.drain(..).fold(1u64, |bits, taken| bits << 1 | u64::from(taken));
        if bits >= 1 << 7 || (bits > 1 && self.random.u8(..8) == 0) {
            self.bytes.extend((bits << 16 | 0xa302).to_le_bytes());
        } else if bits > 1 {
            self.bytes.push((bits << 1) as u8);
        }
        for address in std::mem::take(&mut self.deferred) {
            self.ip_packet(TIP, Some(address));
        }
    }

    fn ip_packet(&mut self, kind: u8, address: Option<u64>) {
        self.filler();
        let Some(address) = address else { return self.bytes.push(kind) };
        let shares = |bits: u32| address >> bits == self.last_ip >> bits;
        let forms = [(1, 2, shares(16)), (2, 4, shares(32)), (3, 6, true), (4, 6, shares(48)), (6, 8, true)];
        let fitting: Vec<_> = forms.into_iter().filter(|form| form.2).collect();
        let (form, length, _) = fitting[self.random.usize(..fitting.len())];
        self.bytes.push(kind | form << 5);
        self.bytes.extend(&address.to_le_bytes()[..length]);
        self.last_ip = address;
    }

    /// Perhaps a PAD, CYC, MTC or TSC.
    fn filler(&mut self) {
        match self.random.u8(..if self.has_timing { 12 } else { 1 }) {
            1 => self.bytes.push(0),
            2 => self.bytes.push(self.random.u8(..) << 3 | 3),
            3 => self.bytes.extend([self.random.u8(..) << 3 | 7, self.random.u8(..) << 1]),
            4 => self.bytes.extend([0x59, self.random.u8(..)]),
            5 => self.time_stamp(),
            _ => {}
        }
    }

    fn time_stamp(&mut self) {
        self.time += self.random.u64(1..5000);
        self.bytes.extend((self.time << 8 | 0x19).to_le_bytes());
    }
}
