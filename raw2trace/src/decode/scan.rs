//! Sorts the packets from one PSB to the next into outcomes, targets, stops and marks.
//!
//! With packet layout and IP compression out of the way, the walk needs no parsing in its inner loop.

use std::mem::take;
use std::ops::Range;

use ptrec_raw::packet::{PSB, Packet, PacketError, PacketReader};
use ptrec_raw::{Address, Ticks};
use ptrec_trace::{Mode, Transaction};

use super::clock::PacketClock;
use super::places::{Place, Places};

/// How many outcomes and targets come before some point.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    pub outcome: u32,
    pub target: u32,
}

impl Cursor {
    /// A number that grows with each packet of control flow.
    pub fn progress(self) -> u32 {
        self.outcome + self.target
    }
}

/// A TIP. Each stop has one too, with no place, which no branch can use.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// How many outcomes precede it.
    pub outcome: u32,
    pub place: Place,
}

/// Where outcomes and targets do not tell all.
#[derive(Clone, Copy, Debug)]
pub struct Stop {
    pub cursor: Cursor,
    /// The offset of its packet in the piece.
    pub offset: usize,
    pub kind: StopKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopKind {
    /// Tracing begins here.
    Enable(Place),
    /// The next branch that needs a packet, or that goes to this address, ended tracing.
    Disable(Option<Address>),
    /// Control left before the instruction at `from`, for a place that is traced or one that is not.
    Interrupt {
        from: Address,
        to: Option<Place>,
        aborts: bool,
    },
    Transaction(Address, Transaction),
    Overflow,
    /// A guest's packets were dropped.
    Guest,
    /// The next PSB, with the address at which it came if tracing was on.
    Sync(Option<Address>),
    Malformed,
    End,
}

/// Something that does not steer the walk.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    pub progress: u32,
    pub offset: usize,
    pub kind: MarkKind,
}

#[derive(Clone, Copy, Debug)]
pub enum MarkKind {
    Time(Ticks),
    PtWrite(u64),
    /// The guest that runs from here on, or else the host.
    Guest(Option<GuestContext>),
}

/// What packets say about a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GuestContext {
    /// The address of the control structure of its virtual CPU.
    pub vmcs: u64,
    pub page_table: u64,
}

/// The sorted packets of one segment. Its buffers serve one segment after another.
#[derive(Default)]
pub struct Tokens {
    /// TNT bits, the oldest in the top bit of the first byte. At least 8 spare bytes follow.
    pub outcomes: Vec<u8>,
    pub targets: Vec<Target>,
    /// The last is `Sync`, `Malformed` or `End`.
    pub stops: Vec<Stop>,
    pub marks: Vec<Mark>,
    /// The first time in the next PSB+.
    pub end_time: Option<Ticks>,
    pub has_long_tnt: bool,
}

/// The 8 outcomes from `position` on.
#[inline]
pub fn window(outcomes: &[u8], position: u32) -> u8 {
    let at = position as usize / 8;
    let pair = outcomes.get(at..at + 2).map_or(0, |pair| u16::from_be_bytes([pair[0], pair[1]]));
    (pair << (position % 8) >> 8) as u8
}

impl Tokens {
    /// Scans a segment, from its PSB to the next. Unless it `follows_guests`, their packets are dropped.
    pub fn scan(
        &mut self,
        bytes: &[u8],
        Range { start, end }: Range<usize>,
        places: &mut Places,
        clock: &mut PacketClock,
        follows_guests: bool,
    ) {
        self.outcomes.resize(self.outcomes.len().max(end - start + 32), 0);
        self.targets.clear();
        self.stops.clear();
        self.marks.clear();
        self.end_time = None;
        self.has_long_tnt = false;
        let (reader, bits, state) =
            (PacketReader::new(&bytes[..end], start), Bits::default(), State::default());
        let (clock_before, mode) = (clock.clone(), Mode::Bits64);
        let mut scanner = Scanner {
            tokens: self,
            places,
            clock,
            clock_before,
            follows_guests,
            vmcs: 0,
            is_in_guest: None,
            reader,
            bits,
            last_ip: 0,
            mode,
            state,
        };
        let last = match scanner.run(&bytes[..end]) {
            PacketError::Incomplete if end == bytes.len() => StopKind::End,
            PacketError::Incomplete if scanner.reader.offset == end => scanner.next_header(bytes, end),
            _ => StopKind::Malformed,
        };
        if last == StopKind::Sync(None) {
            scanner.forget_idle_resumption();
        }
        scanner.stop(scanner.reader.offset, last);
    }
}

/// Appends outcomes to a buffer.
#[derive(Clone, Copy, Default)]
struct Bits {
    /// The newest outcome is the lowest bit.
    recent: u64,
    count: u32,
}

impl Bits {
    /// Takes up to 47 outcomes.
    #[inline]
    fn push(&mut self, buffer: &mut [u8], bits: u64, count: u32) {
        self.recent = self.recent << count | bits;
        let (at, unaligned) = (self.count as usize / 8, self.count % 8 + count);
        buffer[at..at + 8].copy_from_slice(&self.recent.rotate_right(unaligned).to_be_bytes());
        self.count += count;
    }
}

/// What the packets so far expect of the next ones.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct State {
    in_header: bool,
    in_guest: bool,
    /// A FUP that waits for its TIP.
    from: Option<Address>,
    /// The next FUP only says where something else happened.
    fup_is_bound: bool,
    /// The next FUP or TIP says where tracing resumes.
    resumes: bool,
    transaction: Option<Transaction>,
}

struct Scanner<'a> {
    tokens: &'a mut Tokens,
    places: &'a mut Places,
    clock: &'a mut PacketClock,
    clock_before: PacketClock,
    follows_guests: bool,
    vmcs: u64,
    /// Unknown at first.
    is_in_guest: Option<bool>,
    reader: PacketReader<'a>,
    bits: Bits,
    last_ip: u64,
    mode: Mode,
    state: State,
}

impl Scanner<'_> {
    fn run(&mut self, bytes: &[u8]) -> PacketError {
        loop {
            if self.state == State::default() && !self.reader.is_in_block() {
                self.take_branches(bytes);
            }
            let offset = self.reader.offset;
            if let Err(error) = self.reader.read().and_then(|packet| self.take(packet, offset)) {
                self.reader.offset = offset;
                return error;
            }
        }
    }

    /// Takes TNTs and TIPs, which are nearly all packets, until something else comes.
    fn take_branches(&mut self, bytes: &[u8]) {
        let (mut offset, mut bits, mut last_ip) = (self.reader.offset, self.bits, self.last_ip);
        let (outcomes, mut targets) = (self.tokens.outcomes.as_mut_slice(), take(&mut self.tokens.targets));
        let (places, mode) = (&mut *self.places, self.mode);
        while let Some(word) = bytes.get(offset..offset + 8).and_then(|word| word.first_chunk()) {
            let word = u64::from_le_bytes(*word);
            let header = word as u8;
            if header & 1 == 0 {
                let (payload, length) = match header {
                    4.. => (u64::from(header >> 1), 1),
                    _ if word as u16 == 0xa302 && word >> 16 != 0 => {
                        self.tokens.has_long_tnt = true;
                        (word >> 16, 8)
                    }
                    _ => break,
                };
                bits.push(outcomes, payload ^ 1 << payload.ilog2(), payload.ilog2());
                offset += length;
                continue;
            }
            // A branch for each length lets the CPU read on before it has this header.
            (last_ip, offset) = match header {
                0x2d => (last_ip & !0xffff | word >> 8 & 0xffff, offset + 3),
                0x4d => (last_ip & !0xffff_ffff | word >> 8 & 0xffff_ffff, offset + 5),
                0x6d => (((word << 8) as i64 >> 16) as u64, offset + 7),
                _ => break,
            };
            targets.push(Target { outcome: bits.count, place: places.at(Address(last_ip), mode) });
        }
        self.tokens.targets = targets;
        (self.reader.offset, self.bits, self.last_ip) = (offset, bits, last_ip);
    }

    fn take(&mut self, packet: Packet, offset: usize) -> Result<(), PacketError> {
        let State { in_header, in_guest, from, resumes, transaction, .. } = self.state;
        let aborts = transaction == Some(Transaction::Abort);
        let settled = State { in_header, in_guest, ..State::default() };
        match packet {
            Packet::Psb => self.state.in_header = true,
            Packet::PsbEnd => self.state = State { in_guest, ..State::default() },
            Packet::Tnt { .. } if in_guest => {}
            Packet::Tnt { .. } if from.is_some() || in_header => return Err(PacketError::Malformed),
            Packet::Tnt { bits, count } => {
                self.tokens.has_long_tnt |= self.reader.offset - offset > 1;
                self.bits.push(&mut self.tokens.outcomes, bits, count);
                self.state = State { resumes, ..settled };
            }
            Packet::Tip(ip) | Packet::TipPge(ip) | Packet::TipPgd(ip) | Packet::Fup(ip) if in_guest => {
                ip.expand(&mut self.last_ip);
                self.state = settled;
            }
            Packet::Tip(ip) | Packet::TipPge(ip) => {
                let to = ip.expand(&mut self.last_ip).ok_or(PacketError::Malformed)?;
                let place = self.places.at(to, self.mode);
                match (packet, from) {
                    (Packet::TipPge(_), _) => self.enable(offset, place),
                    (_, Some(from)) => {
                        self.stop(offset, StopKind::Interrupt { from, to: Some(place), aborts })
                    }
                    _ if resumes => self.stop(offset, StopKind::Enable(place)),
                    _ => self.tokens.targets.push(Target { outcome: self.bits.count, place }),
                }
                self.state = settled;
            }
            Packet::TipPgd(ip) => {
                let to = ip.expand(&mut self.last_ip);
                self.stop(
                    offset,
                    from.map_or(StopKind::Disable(to), |from| StopKind::Interrupt { from, to: None, aborts }),
                );
                self.state = settled;
            }
            Packet::Fup(ip) => {
                let address = ip.expand(&mut self.last_ip);
                self.take_fup(address, offset);
            }
            Packet::ModeExec { bits, .. } => {
                self.mode = if bits == 64 {
                    Mode::Bits64
                } else if bits == 32 {
                    Mode::Bits32
                } else {
                    Mode::Bits16
                };
                self.state.fup_is_bound = from.is_none();
                // In a PSB+ it may come after the FUP.
                if let (true, [Stop { kind: StopKind::Enable(place), .. }]) =
                    (in_header, &mut self.tokens.stops[..])
                {
                    *place = self.places.at(self.places.address(*place), self.mode);
                }
            }
            Packet::ModeTsx { .. } if in_header => {}
            Packet::ModeTsx { aborted: true, .. } => self.state.transaction = Some(Transaction::Abort),
            Packet::ModeTsx { in_transaction: true, .. } => self.state.transaction = Some(Transaction::Begin),
            Packet::ModeTsx { .. } => self.state.transaction = Some(Transaction::Commit),
            Packet::Vmcs(vmcs) => {
                self.vmcs = vmcs;
                // In a PSB+ it may come after the PIP.
                for mark in self.tokens.marks.iter_mut().filter(|_| in_header) {
                    if let MarkKind::Guest(Some(context)) = &mut mark.kind {
                        context.vmcs = vmcs;
                    }
                }
            }
            Packet::Pip { non_root, cr3 } => {
                self.take_pip(non_root.then_some(GuestContext { vmcs: self.vmcs, page_table: cr3 }), offset);
                if non_root != in_guest && !self.follows_guests {
                    if non_root {
                        self.stop(offset, StopKind::Guest);
                    }
                    self.state = State { in_guest: non_root, resumes: !non_root, ..settled };
                }
            }
            Packet::Tsc(_) | Packet::Tma { .. } if self.is_in_guest == Some(true) => {}
            Packet::Ovf => {
                self.stop(offset, StopKind::Overflow);
                (self.last_ip, self.state) = (0, State { in_guest, resumes: true, ..State::default() });
            }
            Packet::Ptw { value, has_ip } => {
                self.mark(offset, MarkKind::PtWrite(value));
                self.state.fup_is_bound = has_ip;
            }
            Packet::ExStop { has_ip } | Packet::Bep { has_ip } | Packet::Trig { has_ip, .. } => {
                self.state.fup_is_bound = has_ip
            }
            // IRET, RSM, VM entry, UIRET, INT and SYSCALL are branches of their own. Other events share an interrupt's FUP.
            Packet::Cfe { kind, has_ip, .. } => {
                self.state.fup_is_bound = has_ip && matches!(kind, 2 | 4 | 7 | 13..=15)
            }
            _ => {
                if let Some(ticks) = self.clock.follow(packet) {
                    self.mark(offset, MarkKind::Time(ticks));
                }
            }
        }
        Ok(())
    }

    fn take_pip(&mut self, guest: Option<GuestContext>, offset: usize) {
        // A guest's time stamps include its own offset, so the host's clock runs on by MTC packets alone.
        if guest.is_some() && self.state.in_header {
            self.tokens.marks.clear();
            self.clock.clone_from(&self.clock_before);
            // Real CPUs write the FUP before the PIP that says whose address it is.
            if !self.follows_guests {
                self.tokens.stops.clear();
                self.tokens.targets.clear();
            }
            self.is_in_guest = Some(true);
            return self.tokens.marks.push(Mark { progress: 0, offset, kind: MarkKind::Guest(guest) });
        }
        if self.is_in_guest.replace(guest.is_some()) != Some(false) || guest.is_some() {
            self.mark(offset, MarkKind::Guest(guest));
        }
    }

    fn take_fup(&mut self, address: Option<Address>, offset: usize) {
        let state = self.state;
        self.state = State { in_header: state.in_header, ..State::default() };
        let Some(address) = address else { return };
        match state.transaction {
            _ if state.in_header || state.resumes => {
                let place = self.places.at(address, self.mode);
                self.stop(offset, StopKind::Enable(place));
            }
            Some(Transaction::Abort) => {
                (self.state.from, self.state.transaction) = (Some(address), state.transaction)
            }
            Some(step) => self.stop(offset, StopKind::Transaction(address, step)),
            None if state.fup_is_bound => {}
            None => self.state.from = Some(address),
        }
    }

    fn enable(&mut self, offset: usize, place: Place) {
        // Erratum BDM70: a PSB+ just before a TIP.PGE may have a FUP although tracing is still off.
        if let ([Stop { kind: StopKind::Enable(_), .. }], 1, 0) =
            (&self.tokens.stops[..], self.tokens.targets.len(), self.bits.count)
        {
            self.tokens.stops.clear();
            self.tokens.targets.clear();
            self.tokens.marks.iter_mut().for_each(|mark| mark.progress = 0);
        }
        self.stop(offset, StopKind::Enable(place));
    }

    /// Erratum APL12: an overflow may be followed by a FUP although tracing is off.
    fn forget_idle_resumption(&mut self) {
        if let [.., Stop { kind: StopKind::Overflow, .. }, Stop { kind: StopKind::Enable(_), cursor, .. }] =
            self.tokens.stops[..]
            && cursor.progress() + 1 == self.cursor().progress()
        {
            self.tokens.stops.pop();
            self.tokens.targets.pop();
            self.tokens
                .marks
                .iter_mut()
                .for_each(|mark| mark.progress = mark.progress.min(cursor.progress()));
        }
    }

    fn next_header(&mut self, bytes: &[u8], start: usize) -> StopKind {
        let (mut reader, mut address) = (PacketReader::new(bytes, start + PSB.len()), None);
        let (mut clock, mut is_in_guest) = (self.clock.clone(), false);
        loop {
            match reader.read() {
                Ok(Packet::Fup(ip)) => address = ip.expand(&mut 0),
                Ok(Packet::Ovf) if address.is_none() => return StopKind::Overflow,
                Ok(Packet::PsbEnd | Packet::Ovf) => return StopKind::Sync(address),
                Ok(Packet::Psb) | Err(PacketError::Malformed) => return StopKind::Malformed,
                Ok(packet) => {
                    is_in_guest |= matches!(packet, Packet::Pip { non_root: true, .. });
                    self.tokens.end_time =
                        self.tokens.end_time.or(clock.follow(packet)).filter(|_| !is_in_guest);
                }
                Err(PacketError::Incomplete) => return StopKind::End,
            }
        }
    }

    fn cursor(&self) -> Cursor {
        Cursor { outcome: self.bits.count, target: self.tokens.targets.len() as u32 }
    }

    fn stop(&mut self, offset: usize, kind: StopKind) {
        self.tokens.stops.push(Stop { cursor: self.cursor(), offset, kind });
        self.tokens.targets.push(Target { outcome: self.bits.count, place: Place::NONE });
    }

    fn mark(&mut self, offset: usize, kind: MarkKind) {
        self.tokens.marks.push(Mark { progress: self.cursor().progress(), offset, kind });
    }
}
