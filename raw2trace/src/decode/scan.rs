//! Sorts the packets of one PSB period into four lists, so that the walk needs no parsing in its inner loop.
//!
//! - **TNT bits**, from short and long TNT packets alike, as one array of bits.
//! - **TIPs** of indirect branches, with IP compression undone. Each says how many bits came before it, which is all
//!   that is kept of the packets' order. A deferred TIP therefore needs no special case here.
//! - **Flow events**: all else that changes the path. They are what libipt calls events: tracing begins or ends, an
//!   asynchronous branch, a transaction, an overflow. Each is put together here from its several packets.
//! - **Annotations**, which are only copied into the path: times, PTWRITE values and guests' identities.
//!
//! A [`Cursor`] is a position in the first two lists, and the other two refer to that. Each flow event also has a
//! placeholder among the TIPs. So the walk's test for "bits left before the next TIP" stops at events too, for free.
//!
//! The meaning of a FUP or a TIP depends on the packets before it. [`Pending`] holds that state. While nothing is
//! pending, a tight loop takes the TNTs and TIPs that make up nearly all of a stream.

use std::mem::take;
use std::ops::Range;

use ptrec_raw::packet::opcode::{self, ip_bytes};
use ptrec_raw::packet::{PSB, Packet, PacketError, PacketReader};
use ptrec_raw::{Address, Ticks};
use ptrec_trace::{Mode, Transaction};

use super::ips::{IpId, IpTable};
use super::repeats::{Repeat, RepeatFinder};
use super::tnt::TntAppender;
use crate::source::PacketClock;

/// The first two bytes of a long TNT, as a little-endian number. Six bytes of payload follow.
const LONG_TNT: u16 = u16::from_le_bytes([opcode::EXTENDED, opcode::extended::LONG_TNT]);
/// An even header from here on is a short TNT. 0 is PAD, and 2 begins a longer header.
const FIRST_SHORT_TNT: u8 = 4;
// The headers of TIPs that replace the low 16 or 32 bits of the last IP, or give 48 bits to be sign-extended.
const TIP_16: u8 = opcode::TIP | ip_bytes::UPDATE_16 << opcode::IP_BYTES_SHIFT;
const TIP_32: u8 = opcode::TIP | ip_bytes::UPDATE_32 << opcode::IP_BYTES_SHIFT;
const TIP_48: u8 = opcode::TIP | ip_bytes::SIGN_EXTEND_48 << opcode::IP_BYTES_SHIFT;
/// The packets hold fewer than 8 TNT bits a byte, so an array of their length has room for all. Bits are stored 8 bytes
/// at a time, which takes some more.
const SPARE_TNT_BYTES: usize = 32;

/// How many TNT bits and TIPs come before some point of a period.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    pub tnt: u32,
    pub tip: u32,
}

impl Cursor {
    /// One number that grows with each bit and each TIP, and so orders the points of a period.
    pub fn progress(self) -> u32 {
        self.tnt + self.tip
    }
}

/// The TIP of an indirect branch, or the placeholder of a flow event.
#[derive(Clone, Copy, Debug)]
pub struct Tip {
    /// How many TNT bits precede it.
    pub tnt: u32,
    /// [`IpId::NONE`] in a placeholder, which no branch can use.
    pub ip: IpId,
    /// The offset in the batch after its packet.
    pub end: u32,
}

/// A change of the path that TNT bits and TIPs do not describe.
#[derive(Clone, Copy, Debug)]
pub struct FlowEvent {
    pub cursor: Cursor,
    /// The offset in the batch of the packet that completed it.
    pub offset: usize,
    pub kind: FlowEventKind,
}

impl FlowEvent {
    /// The cursor just past its placeholder.
    pub fn cursor_after(&self) -> Cursor {
        Cursor { tip: self.cursor.tip + 1, ..self.cursor }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlowEventKind {
    /// The path is at this address: a TIP.PGE, the FUP in a PSB+, or the first address after an OVF.
    Enable(IpId),
    /// A TIP.PGD: the next branch that needs a packet, or that goes to this address, ended tracing.
    Disable(Option<Address>),
    /// A FUP with a TIP, or with a TIP.PGD if `to` is `None`: control left before the instruction at `from`.
    Async { from: Address, to: Option<IpId>, cause: AsyncCause },
    /// A MODE.TSX with a FUP: a transaction began or was committed at this address.
    Transaction(Address, Transaction),
    /// An OVF: the CPU dropped packets.
    Overflow,
    /// A guest was entered, and its packets were dropped.
    Guest,
    /// The period ends at the next PSB+, which came at this address if tracing was on.
    NextPsb(Option<Address>),
    /// The period ends at a packet that cannot be read.
    Malformed,
    /// The period ends with the batch's bytes.
    End,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AsyncCause {
    /// An interrupt, an exception or a VM exit.
    #[default]
    Interrupt,
    TransactionAbort,
}

/// Something that does not steer the walk.
#[derive(Clone, Copy, Debug)]
pub struct Annotation {
    /// The [progress](Cursor::progress) of the packets before it.
    pub progress: u32,
    /// The offset of its packet in the batch.
    pub offset: usize,
    pub kind: AnnotationKind,
}

#[derive(Clone, Copy, Debug)]
pub enum AnnotationKind {
    Time(Ticks),
    PtWrite(u64),
    /// The guest that runs from here on, or else the host.
    Guest(Option<GuestContext>),
}

/// What the VMCS and PIP packets say about a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GuestContext {
    /// The address of the control structure of its virtual CPU.
    pub vmcs: u64,
    pub page_table: u64,
}

/// What to do with the branches of a guest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GuestPackets {
    Keep,
    /// There is no code for them, so one [`FlowEventKind::Guest`] stands for each visit.
    Drop,
}

/// The sorted packets of one period. Its buffers serve one period after another.
#[derive(Default)]
pub struct ScannedPeriod {
    /// The oldest is the top bit of the first byte. At least 8 spare bytes follow the last.
    pub tnt_bits: Vec<u8>,
    pub tips: Vec<Tip>,
    /// There is at least one, and the last says how the period ends.
    pub flow_events: Vec<FlowEvent>,
    pub annotations: Vec<Annotation>,
    /// The first time in the next PSB+.
    pub end_time: Option<Ticks>,
    pub has_long_tnt: bool,
    /// In order, and without a flow event or an annotation in them.
    pub repeats: Vec<Repeat>,
    repeat_finder: RepeatFinder,
}

impl ScannedPeriod {
    /// Scans the period in this range of a batch's bytes, and looks ahead at the PSB+ after it.
    pub fn scan(
        &mut self,
        bytes: &[u8],
        Range { start, end }: Range<usize>,
        ips: &mut IpTable,
        clock: &mut PacketClock,
        guest_packets: GuestPackets,
    ) {
        self.tnt_bits.resize(self.tnt_bits.len().max(end - start + SPARE_TNT_BYTES), 0);
        self.tips.clear();
        self.repeats.clear();
        self.flow_events.clear();
        self.annotations.clear();
        self.end_time = None;
        self.has_long_tnt = false;
        let mut scanner = Scanner {
            scanned: self,
            ips,
            clock_at_psb: clock.clone(),
            clock,
            guest_packets,
            vmcs: 0,
            is_in_guest: None,
            reader: PacketReader::new(&bytes[..end], start),
            bits: TntAppender::default(),
            last_ip: 0,
            mode: Mode::Bits64,
            pending: Pending::default(),
        };
        let last = match scanner.run(&bytes[..end]) {
            PacketError::Incomplete if end == bytes.len() => FlowEventKind::End,
            PacketError::Incomplete if scanner.reader.offset == end => scanner.read_next_psb(bytes, end),
            // This includes a packet that the next PSB cuts off.
            _ => FlowEventKind::Malformed,
        };
        if last == FlowEventKind::NextPsb(None) {
            scanner.drop_false_fup_after_overflow();
        }
        scanner.add_event(scanner.reader.offset, last);
    }
}

/// What the packets so far expect of the next ones. By default they expect nothing.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Pending {
    /// A PSB has come, and its PSBEND has not.
    in_psb_plus: bool,
    /// A guest runs, and its packets are being dropped.
    drops_branches: bool,
    /// The address of a FUP that waits for its TIP or TIP.PGD.
    async_from: Option<Address>,
    /// The next FUP belongs to the packet before it, and is no asynchronous event.
    fup_is_bound: bool,
    /// After an OVF or a guest, the next FUP or TIP says where the path resumes.
    resumes: bool,
    /// A MODE.TSX that waits for its FUP, or as an abort for the TIP after that.
    transaction: Option<Transaction>,
}

struct Scanner<'a> {
    scanned: &'a mut ScannedPeriod,
    ips: &'a mut IpTable,
    clock: &'a mut PacketClock,
    /// The clock before this period, to go back to if its PSB+ turns out to be a guest's.
    clock_at_psb: PacketClock,
    guest_packets: GuestPackets,
    vmcs: u64,
    /// `None` until the first PIP.
    is_in_guest: Option<bool>,
    reader: PacketReader<'a>,
    bits: TntAppender,
    /// The address against which the next one is compressed.
    last_ip: u64,
    mode: Mode,
    pending: Pending,
}

impl Scanner<'_> {
    /// Takes packets until one cannot be read, and leaves the reader at that one.
    fn run(&mut self, bytes: &[u8]) -> PacketError {
        loop {
            // Inside a block of PEBS items, some headers of short TNTs mean something else.
            if self.pending == Pending::default() && !self.reader.is_in_block() {
                self.take_branches(bytes);
            }
            let offset = self.reader.offset;
            if let Err(error) = self.reader.read().and_then(|packet| self.take(packet, offset)) {
                self.reader.offset = offset;
                return error;
            }
        }
    }

    /// Takes TNTs and the common forms of TIP until something else comes. It is only a faster [`Self::take`].
    fn take_branches(&mut self, bytes: &[u8]) {
        let first = self.scanned.tips.len();
        let mut searches_at = first + self.scanned.repeat_finder.skips();
        while let Some(address) = self.take_known_branches(bytes, searches_at) {
            let ip = self.ips.at(address, self.mode);
            self.add_tip(ip);
            if self.scanned.tips.len() > searches_at {
                self.take_repeat(bytes, first);
                searches_at = self.scanned.tips.len() + self.scanned.repeat_finder.skips();
            }
        }
    }

    /// After a TIP, takes the packets that repeat others since the TIP with the index `first`.
    fn take_repeat(&mut self, bytes: &[u8], first: usize) {
        let ScannedPeriod { tips, tnt_bits, repeats, repeat_finder, .. } = &mut *self.scanned;
        let Some(repeat) = repeat_finder.copy_tips(bytes, tips, first) else { return };
        let last = tips[repeat.after + repeat.count];
        self.bits.repeat(tnt_bits, tips[repeat.source].tnt, last.tnt);
        self.reader.offset = last.end as usize;
        self.last_ip = self.ips.address(last.ip).0;
        repeats.push(repeat);
    }

    /// Stops also after the TIP with the index `last`, or one that it cannot store without a call. It then gives that
    /// one's address, and leaves storing it to the caller.
    ///
    /// The state is copied into locals, and the loop calls nothing, so that all of it can stay in registers.
    #[inline(never)]
    fn take_known_branches(&mut self, bytes: &[u8], last: usize) -> Option<Address> {
        let mut offset = self.reader.offset;
        let mut bits = self.bits;
        let mut last_ip = self.last_ip;
        let mut tips = take(&mut self.scanned.tips);
        let tnt_bits = self.scanned.tnt_bits.as_mut_slice();
        let recent = self.ips.recent(self.mode);
        let left_over = loop {
            // Offsets in a batch have 32 bits, which tells the compiler that the sum cannot overflow.
            let at = offset as u32 as usize;
            let Some(word) = bytes.get(at..at + 8).and_then(<[_]>::first_chunk) else { break None };
            let word = u64::from_le_bytes(*word);
            let header = word as u8;
            if header & opcode::SHORT_TNT_MASK == opcode::SHORT_TNT {
                if header >= FIRST_SHORT_TNT {
                    bits.push_payload(tnt_bits, u64::from(header >> 1));
                    offset += 1;
                } else if word as u16 == LONG_TNT && word >> 16 != 0 {
                    self.scanned.has_long_tnt = true;
                    bits.push_payload(tnt_bits, word >> 16);
                    offset += 8;
                } else {
                    break None;
                }
                continue;
            }
            // With a branch for each length, the CPU can predict the next packet's offset before it has this header.
            (last_ip, offset) = match header {
                TIP_16 => (last_ip & !0xffff | word >> 8 & 0xffff, offset + 3),
                TIP_32 => (last_ip & !0xffff_ffff | word >> 8 & 0xffff_ffff, offset + 5),
                TIP_48 => (((word << 8) as i64 >> 16) as u64, offset + 7),
                _ => break None,
            };
            match recent.get(Address(last_ip)) {
                Some(ip) if tips.len() < last && tips.len() != tips.capacity() => {
                    tips.push(Tip { tnt: bits.count, ip, end: offset as u32 })
                }
                _ => break Some(Address(last_ip)),
            }
        };
        self.scanned.tips = tips;
        self.reader.offset = offset;
        self.bits = bits;
        self.last_ip = last_ip;
        left_over
    }

    /// Takes any one packet, which began at `offset`.
    fn take(&mut self, packet: Packet, offset: usize) -> Result<(), PacketError> {
        let Pending { in_psb_plus, drops_branches, async_from, resumes, transaction, .. } = self.pending;
        let cause = match transaction {
            Some(Transaction::Abort) => AsyncCause::TransactionAbort,
            _ => AsyncCause::Interrupt,
        };
        // What is left once a packet has completed all that was waiting.
        let settled = Pending { in_psb_plus, drops_branches, ..Pending::default() };
        match packet {
            Packet::Psb => self.pending.in_psb_plus = true,
            Packet::PsbEnd => self.pending = Pending { drops_branches, ..Pending::default() },
            Packet::Tnt { .. } if drops_branches => {}
            Packet::Tnt { .. } if async_from.is_some() || in_psb_plus => return Err(PacketError::Malformed),
            Packet::Tnt { bits, count } => {
                self.scanned.has_long_tnt |= self.reader.offset - offset > 1;
                self.bits.push(&mut self.scanned.tnt_bits, bits, count);
                self.pending = Pending { resumes, ..settled };
            }
            Packet::Tip(ip) | Packet::TipPge(ip) | Packet::TipPgd(ip) | Packet::Fup(ip) if drops_branches => {
                // The host's next address is compressed against the guest's last.
                ip.expand(&mut self.last_ip);
                self.pending = settled;
            }
            Packet::Tip(ip) | Packet::TipPge(ip) => {
                let to = ip.expand(&mut self.last_ip).ok_or(PacketError::Malformed)?;
                let ip = self.ips.at(to, self.mode);
                match (packet, async_from) {
                    (Packet::TipPge(_), _) => self.take_tip_pge(offset, ip),
                    (_, Some(from)) => {
                        self.add_event(offset, FlowEventKind::Async { from, to: Some(ip), cause })
                    }
                    _ if resumes => self.add_event(offset, FlowEventKind::Enable(ip)),
                    _ => self.add_tip(ip),
                }
                self.pending = settled;
            }
            Packet::TipPgd(ip) => {
                let to = ip.expand(&mut self.last_ip);
                let event = match async_from {
                    Some(from) => FlowEventKind::Async { from, to: None, cause },
                    None => FlowEventKind::Disable(to),
                };
                self.add_event(offset, event);
                self.pending = settled;
            }
            Packet::Fup(ip) => {
                let address = ip.expand(&mut self.last_ip);
                self.take_fup(address, offset);
            }
            Packet::ModeExec { bits: 64, .. } => self.take_mode(Mode::Bits64),
            Packet::ModeExec { bits: 32, .. } => self.take_mode(Mode::Bits32),
            Packet::ModeExec { .. } => self.take_mode(Mode::Bits16),
            // In a PSB+ it only repeats the state.
            Packet::ModeTsx { .. } if in_psb_plus => {}
            Packet::ModeTsx { aborted: true, .. } => self.pending.transaction = Some(Transaction::Abort),
            Packet::ModeTsx { in_transaction: true, .. } => {
                self.pending.transaction = Some(Transaction::Begin)
            }
            Packet::ModeTsx { .. } => self.pending.transaction = Some(Transaction::Commit),
            Packet::Vmcs(vmcs) => self.take_vmcs(vmcs),
            Packet::Pip { non_root, cr3 } => {
                self.take_pip(non_root.then_some(GuestContext { vmcs: self.vmcs, page_table: cr3 }), offset);
                if non_root != drops_branches && self.guest_packets == GuestPackets::Drop {
                    if non_root {
                        self.add_event(offset, FlowEventKind::Guest);
                    }
                    self.pending = Pending { drops_branches: non_root, resumes: !non_root, ..settled };
                }
            }
            // A guest's time stamps include its own offset, so the host's clock runs on by MTC packets alone.
            Packet::Tsc(_) | Packet::Tma { .. } if self.is_in_guest == Some(true) => {}
            Packet::Ovf => {
                self.add_event(offset, FlowEventKind::Overflow);
                self.last_ip = 0;
                self.pending = Pending { drops_branches, resumes: true, ..Pending::default() };
            }
            Packet::Ptw { value, has_ip } => {
                self.annotate(offset, AnnotationKind::PtWrite(value));
                self.pending.fup_is_bound = has_ip;
            }
            Packet::ExStop { has_ip } | Packet::Bep { has_ip } | Packet::Trig { has_ip, .. } => {
                self.pending.fup_is_bound = has_ip
            }
            Packet::Cfe { kind, has_ip, .. } => {
                self.pending.fup_is_bound = has_ip && is_instruction_cfe(kind)
            }
            _ => {
                if let Some(ticks) = self.clock.follow(packet) {
                    self.annotate(offset, AnnotationKind::Time(ticks));
                }
            }
        }
        Ok(())
    }

    /// A MODE.Exec applies from the next address on.
    fn take_mode(&mut self, mode: Mode) {
        self.mode = mode;
        // With event tracing, a change of the interrupt flag is a MODE.Exec with a FUP of its own.
        self.pending.fup_is_bound = self.pending.async_from.is_none();
        // In a PSB+ it may come after the FUP that it applies to.
        if self.pending.in_psb_plus
            && let [FlowEvent { kind: FlowEventKind::Enable(ip), .. }] = &mut self.scanned.flow_events[..]
        {
            *ip = self.ips.at(self.ips.address(*ip), mode);
        }
    }

    fn take_vmcs(&mut self, vmcs: u64) {
        self.vmcs = vmcs;
        // In a PSB+ it may come after the PIP that it applies to.
        if self.pending.in_psb_plus {
            for annotation in &mut self.scanned.annotations {
                if let AnnotationKind::Guest(Some(context)) = &mut annotation.kind {
                    context.vmcs = vmcs;
                }
            }
        }
    }

    fn take_pip(&mut self, guest: Option<GuestContext>, offset: usize) {
        let was_in_host = self.is_in_guest == Some(false);
        self.is_in_guest = Some(guest.is_some());
        if guest.is_some() && self.pending.in_psb_plus {
            // Real CPUs write a PSB+'s TSC and FUP before the PIP that says whose they are, so those are taken back.
            self.scanned.annotations.clear();
            self.clock.clone_from(&self.clock_at_psb);
            if self.guest_packets == GuestPackets::Drop {
                self.scanned.flow_events.clear();
                self.scanned.tips.clear();
                self.scanned.repeats.clear();
            }
            self.scanned.annotations.push(Annotation {
                progress: 0,
                offset,
                kind: AnnotationKind::Guest(guest),
            });
        } else if guest.is_some() || !was_in_host {
            // The host's own changes of CR3 are of no interest.
            self.annotate(offset, AnnotationKind::Guest(guest));
        }
    }

    fn take_fup(&mut self, address: Option<Address>, offset: usize) {
        let before = self.pending;
        self.pending = Pending { in_psb_plus: before.in_psb_plus, ..Pending::default() };
        let Some(address) = address else { return };
        match before.transaction {
            _ if before.in_psb_plus || before.resumes => {
                let ip = self.ips.at(address, self.mode);
                self.add_event(offset, FlowEventKind::Enable(ip));
            }
            Some(Transaction::Abort) => {
                self.pending.async_from = Some(address);
                self.pending.transaction = before.transaction;
            }
            Some(step) => self.add_event(offset, FlowEventKind::Transaction(address, step)),
            None if before.fup_is_bound => {}
            None => self.pending.async_from = Some(address),
        }
    }

    fn take_tip_pge(&mut self, offset: usize, ip: IpId) {
        // Erratum BDM70: a PSB+ just before a TIP.PGE may have a FUP although tracing is still off.
        let has_only_that_fup =
            matches!(self.scanned.flow_events[..], [FlowEvent { kind: FlowEventKind::Enable(_), .. }])
                && self.cursor() == Cursor { tnt: 0, tip: 1 };
        if has_only_that_fup {
            self.scanned.flow_events.clear();
            self.scanned.tips.clear();
            for annotation in &mut self.scanned.annotations {
                annotation.progress = 0;
            }
        }
        self.add_event(offset, FlowEventKind::Enable(ip));
    }

    /// Erratum APL12: an OVF may be followed by a FUP although tracing is off. The next PSB+ has shown that it is.
    fn drop_false_fup_after_overflow(&mut self) {
        if let [.., overflow, resumption] = self.scanned.flow_events[..]
            && overflow.kind == FlowEventKind::Overflow
            && matches!(resumption.kind, FlowEventKind::Enable(_))
            && resumption.cursor_after() == self.cursor()
        {
            self.scanned.flow_events.pop();
            self.scanned.tips.pop();
            for annotation in &mut self.scanned.annotations {
                annotation.progress = annotation.progress.min(resumption.cursor.progress());
            }
        }
    }

    /// Reads the PSB+ at `start`, which says where and when this period ends.
    fn read_next_psb(&mut self, bytes: &[u8], start: usize) -> FlowEventKind {
        let mut reader = PacketReader::new(bytes, start + PSB.len());
        let mut clock = self.clock.clone();
        let mut address = None;
        let mut is_in_guest = false;
        loop {
            match reader.read() {
                Ok(Packet::Fup(ip)) => address = ip.expand(&mut 0),
                Ok(Packet::Ovf) if address.is_none() => return FlowEventKind::Overflow,
                Ok(Packet::PsbEnd | Packet::Ovf) => return FlowEventKind::NextPsb(address),
                Ok(Packet::Psb) | Err(PacketError::Malformed) => return FlowEventKind::Malformed,
                Ok(packet) => {
                    is_in_guest |= matches!(packet, Packet::Pip { non_root: true, .. });
                    self.scanned.end_time =
                        self.scanned.end_time.or(clock.follow(packet)).filter(|_| !is_in_guest);
                }
                Err(PacketError::Incomplete) => return FlowEventKind::End,
            }
        }
    }

    fn cursor(&self) -> Cursor {
        Cursor { tnt: self.bits.count, tip: self.scanned.tips.len() as u32 }
    }

    fn add_event(&mut self, offset: usize, kind: FlowEventKind) {
        self.scanned.flow_events.push(FlowEvent { cursor: self.cursor(), offset, kind });
        self.add_tip(IpId::NONE);
    }

    fn add_tip(&mut self, ip: IpId) {
        self.scanned.tips.push(Tip { tnt: self.bits.count, ip, end: self.reader.offset as u32 });
    }

    fn annotate(&mut self, offset: usize, kind: AnnotationKind) {
        self.scanned.annotations.push(Annotation { progress: self.cursor().progress(), offset, kind });
    }
}

/// Whether a CFE packet of this type reports an instruction: IRET, RSM, a VM entry, UIRET, INT or SYSCALL.
///
/// Those are branches of their own, and their FUP only gives their address. The other types are asynchronous events,
/// and share the FUP that such an event has anyway.
fn is_instruction_cfe(kind: u8) -> bool {
    matches!(kind, 2 | 4 | 7 | 13..=15)
}
