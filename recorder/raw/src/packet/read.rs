//! Every packet in Intel's manual, and finding where decoding can begin.

use super::opcode::{self, extended, ip_bytes, mode};
use crate::Address;

/// The bytes of a PSB packet.
pub const PSB: &[u8; 16] = b"\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82";

/// The offset of the first PSB.
pub fn find_psb(bytes: &[u8]) -> Option<usize> {
    let mut offset = memchr::memmem::find(bytes, PSB)?;
    // The payload before a PSB may end like one, so the real one is the last 16 bytes of the pattern.
    while bytes[offset + PSB.len()..].starts_with(&PSB[..2]) {
        offset += 2;
    }
    Some(offset)
}

/// An address as a packet holds it, relative to the last one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ip {
    /// One of [`ip_bytes`].
    form: u8,
    payload: u64,
}

impl Ip {
    /// The whole address, which also becomes `last`. `None` if the packet suppresses it.
    #[inline]
    pub fn expand(self, last: &mut u64) -> Option<Address> {
        *last = match self.form {
            ip_bytes::SUPPRESSED => return None,
            ip_bytes::UPDATE_16 => *last & !0xffff | self.payload,
            ip_bytes::UPDATE_32 => *last & !0xffff_ffff | self.payload,
            ip_bytes::SIGN_EXTEND_48 => ((self.payload << 16) as i64 >> 16) as u64,
            ip_bytes::UPDATE_48 => *last & !0xffff_ffff_ffff | self.payload,
            _ => self.payload,
        };
        Some(Address(*last))
    }
}

/// A packet. `has_ip` says that a FUP follows which belongs to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "Intel's manual documents the packets under these names")]
pub enum Packet {
    Pad,
    Psb,
    PsbEnd,
    /// A set bit is a taken branch. The oldest is the highest of the `count` bits.
    Tnt {
        bits: u64,
        count: u32,
    },
    Tip(Ip),
    TipPge(Ip),
    TipPgd(Ip),
    Fup(Ip),
    /// `bits` is 16, 32 or 64.
    ModeExec {
        bits: u8,
        interrupts: bool,
    },
    ModeTsx {
        in_transaction: bool,
        aborted: bool,
    },
    Pip {
        cr3: u64,
        non_root: bool,
    },
    Vmcs(u64),
    Ovf,
    Stop,
    Tsc(u64),
    Tma {
        crystal: u16,
        fast_counter: u16,
    },
    Mtc(u8),
    Cyc(u64),
    Cbr(u8),
    Mnt(u64),
    Ptw {
        value: u64,
        has_ip: bool,
    },
    ExStop {
        has_ip: bool,
    },
    Mwait {
        hints: u8,
        extensions: u8,
    },
    Pwre {
        state: u8,
        sub_state: u8,
        by_hardware: bool,
    },
    Pwrx {
        last: u8,
        deepest: u8,
        reason: u8,
    },
    Bbp {
        kind: u8,
        item_length: u8,
    },
    Bip {
        id: u8,
        value: u64,
    },
    Bep {
        has_ip: bool,
    },
    Cfe {
        kind: u8,
        vector: u8,
        has_ip: bool,
    },
    Evd {
        kind: u8,
        value: u64,
    },
    Trig {
        triggers: u8,
        instructions: Option<u16>,
        multiple: bool,
        has_ip: bool,
    },
}

impl Packet {
    /// Its name in Intel's manual, in lower case.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Pad => "pad",
            Self::Psb => "psb",
            Self::PsbEnd => "psbend",
            Self::Tnt { .. } => "tnt",
            Self::Tip(_) => "tip",
            Self::TipPge(_) => "pge",
            Self::TipPgd(_) => "pgd",
            Self::Fup(_) => "fup",
            Self::ModeExec { .. } | Self::ModeTsx { .. } => "mode",
            Self::Pip { .. } => "pip",
            Self::Vmcs(_) => "vmcs",
            Self::Ovf => "ovf",
            Self::Stop => "stop",
            Self::Tsc(_) => "tsc",
            Self::Tma { .. } => "tma",
            Self::Mtc(_) => "mtc",
            Self::Cyc(_) => "cyc",
            Self::Cbr(_) => "cbr",
            Self::Mnt(_) => "mnt",
            Self::Ptw { .. } => "ptw",
            Self::ExStop { .. } => "exstop",
            Self::Mwait { .. } => "mwait",
            Self::Pwre { .. } => "pwre",
            Self::Pwrx { .. } => "pwrx",
            Self::Bbp { .. } => "bbp",
            Self::Bip { .. } => "bip",
            Self::Bep { .. } => "bep",
            Self::Cfe { .. } => "cfe",
            Self::Evd { .. } => "evd",
            Self::Trig { .. } => "trig",
        }
    }
}

/// Why bytes are no packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacketError {
    /// They end before the packet does, or there are none.
    Incomplete,
    /// No packet looks like this.
    Malformed,
}

/// Reads packets one after another.
#[derive(Clone, Debug)]
pub struct PacketReader<'a> {
    bytes: &'a [u8],
    /// Where the next packet begins.
    pub offset: usize,
    /// Inside a block of BIPs, which look like short TNTs, the length of their payloads.
    item_length: Option<u8>,
}

/// A packet and its length.
type Parsed = Result<(Packet, usize), PacketError>;

impl<'a> PacketReader<'a> {
    /// A reader whose first packet is at `offset`.
    pub fn new(bytes: &'a [u8], offset: usize) -> Self {
        Self { bytes, offset, item_length: None }
    }

    /// Whether BIPs may come next.
    pub fn is_in_block(&self) -> bool {
        self.item_length.is_some()
    }

    /// The next packet. After an error the offset stays where it was.
    #[inline]
    pub fn read(&mut self) -> Result<Packet, PacketError> {
        let bytes = self.bytes.get(self.offset..).unwrap_or_default();
        let (packet, length) = match (field(bytes, 0, 1)? as u8, self.item_length) {
            (header, Some(length)) if header & opcode::BIP_MASK == opcode::BIP => (
                Packet::Bip { id: header >> 3, value: field(bytes, 1, length.into())? },
                1 + usize::from(length),
            ),
            (header, _) => parse(header, bytes)?,
        };
        match packet {
            Packet::Bbp { item_length, .. } => self.item_length = Some(item_length),
            Packet::Bep { .. } | Packet::Ovf | Packet::Psb => self.item_length = None,
            _ => {}
        }
        self.offset += length;
        Ok(packet)
    }
}

/// A little-endian number of up to 8 bytes.
#[inline]
fn field(bytes: &[u8], start: usize, length: usize) -> Result<u64, PacketError> {
    let field = bytes.get(start..start + length).ok_or(PacketError::Incomplete)?;
    Ok(field.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte)))
}

fn bit(value: u64, position: u32) -> bool {
    value >> position & 1 == 1
}

/// The highest set bit of the payload is the stop bit, and the TNT bits lie below it.
fn tnt(payload: u64) -> Result<Packet, PacketError> {
    let count = payload.checked_ilog2().ok_or(PacketError::Malformed)?;
    Ok(Packet::Tnt { bits: payload ^ 1 << count, count })
}

#[inline]
fn parse(header: u8, bytes: &[u8]) -> Parsed {
    let with_ip = |packet: fn(Ip) -> Packet| {
        let form = header >> opcode::IP_BYTES_SHIFT;
        // The payload's length for each value of IPBytes. 5 and 7 are reserved.
        let length = [Some(0), Some(2), Some(4), Some(6), Some(6), None, Some(8), None][usize::from(form)];
        let length = length.ok_or(PacketError::Malformed)?;
        Ok((packet(Ip { form, payload: field(bytes, 1, length)? }), 1 + length))
    };
    match header {
        opcode::PAD => Ok((Packet::Pad, 1)),
        opcode::EXTENDED => parse_extended(bytes),
        opcode::TSC => Ok((Packet::Tsc(field(bytes, 1, 7)?), 8)),
        opcode::MTC => Ok((Packet::Mtc(field(bytes, 1, 1)? as u8), 2)),
        opcode::MODE => Ok((parse_mode(field(bytes, 1, 1)?)?, 2)),
        opcode::TRIG => parse_trig(bytes),
        _ if header & opcode::SHORT_TNT_MASK == opcode::SHORT_TNT => Ok((tnt((header >> 1).into())?, 1)),
        _ if header & opcode::CYC_MASK == opcode::CYC => parse_cyc(header, bytes),
        _ => match header & opcode::IP_OPCODE_MASK {
            opcode::TIP => with_ip(Packet::Tip),
            opcode::TIP_PGE => with_ip(Packet::TipPge),
            opcode::TIP_PGD => with_ip(Packet::TipPgd),
            opcode::FUP => with_ip(Packet::Fup),
            _ => Err(PacketError::Malformed),
        },
    }
}

fn parse_mode(payload: u64) -> Result<Packet, PacketError> {
    match (payload >> mode::LEAF_SHIFT, payload & 3) {
        // Bit 0 is CS.L, bit 1 is CS.D and bit 2 is IF. CS.L and CS.D are never both set.
        (mode::LEAF_EXEC, size @ 0..3) => {
            Ok(Packet::ModeExec { bits: [16, 64, 32][size as usize], interrupts: bit(payload, 2) })
        }
        (mode::LEAF_TSX, _) => {
            Ok(Packet::ModeTsx { in_transaction: bit(payload, 0), aborted: bit(payload, 1) })
        }
        _ => Err(PacketError::Malformed),
    }
}

fn parse_trig(bytes: &[u8]) -> Parsed {
    let flags = field(bytes, 1, 1)?;
    let triggers = field(bytes, 2, 1)? as u8;
    // The flags are MULT in bit 5, ICNTV in bit 6 and IP in bit 7. ICNTV says that a count of instructions follows.
    let instructions = if bit(flags, 6) { Some(field(bytes, 3, 2)? as u16) } else { None };
    let packet = Packet::Trig { triggers, instructions, multiple: bit(flags, 5), has_ip: bit(flags, 7) };
    Ok((packet, if instructions.is_some() { 5 } else { 3 }))
}

/// The header has the count's low five bits, and each further byte seven more. Below them, each byte has a bit called
/// Exp, which says whether another byte follows.
fn parse_cyc(header: u8, bytes: &[u8]) -> Parsed {
    let mut cycles = u64::from(header >> 3);
    let mut has_more = bit(header.into(), 2);
    let mut length = 1;
    while has_more {
        let byte = field(bytes, length, 1)?;
        let bits_so_far = 5 + 7 * (length as u32 - 1);
        cycles |= (byte >> 1).checked_shl(bits_so_far).ok_or(PacketError::Malformed)?;
        has_more = bit(byte, 0);
        length += 1;
    }
    Ok((Packet::Cyc(cycles), length))
}

fn parse_extended(bytes: &[u8]) -> Parsed {
    let byte = |at| field(bytes, at, 1).map(|value| value as u8);
    let top_bit = |at| byte(at).map(|value| value >= 0x80);
    // A packet that ends in reserved bytes is incomplete without them too.
    let whole = |length| byte(length - 1).map(|_| length);
    let opcode = byte(1)?;
    let has_ip = opcode & extended::IP != 0;
    Ok(match opcode {
        extended::PSB if bytes.starts_with(PSB) => (Packet::Psb, PSB.len()),
        extended::PSB if PSB.starts_with(bytes) => return Err(PacketError::Incomplete),
        extended::PSBEND => (Packet::PsbEnd, 2),
        extended::LONG_TNT => (tnt(field(bytes, 2, 6)?)?, 8),
        // The payload's lowest bit is NR, and CR3 from bit 5 on lies above it.
        extended::PIP => (Packet::Pip { cr3: field(bytes, 2, 6)? >> 1 << 5, non_root: byte(2)? & 1 == 1 }, 8),
        // The payload is the VMCS's address from bit 12 on.
        extended::VMCS => (Packet::Vmcs(field(bytes, 2, 5)? << 12), 7),
        extended::OVF => (Packet::Ovf, 2),
        extended::TRACE_STOP => (Packet::Stop, 2),
        // CTC has 16 bits. After a reserved byte, FastCounter has 9.
        extended::TMA => {
            let crystal = field(bytes, 2, 2)? as u16;
            let fast_counter = field(bytes, 5, 2)? as u16 & 0x1ff;
            (Packet::Tma { crystal, fast_counter }, 7)
        }
        extended::CBR => (Packet::Cbr(byte(2)?), whole(4)?),
        extended::EXTENDED_AGAIN if byte(2)? == extended::MNT => (Packet::Mnt(field(bytes, 3, 8)?), 11),
        extended::PTW_4 | extended::PTW_4_IP => (Packet::Ptw { value: field(bytes, 2, 4)?, has_ip }, 6),
        extended::PTW_8 | extended::PTW_8_IP => (Packet::Ptw { value: field(bytes, 2, 8)?, has_ip }, 10),
        extended::EXSTOP | extended::EXSTOP_IP => (Packet::ExStop { has_ip }, 2),
        extended::MWAIT => (Packet::Mwait { hints: byte(2)?, extensions: byte(6)? & 0b11 }, whole(10)?),
        // In these two, each C-state takes four bits.
        extended::PWRE => {
            (Packet::Pwre { state: byte(3)? >> 4, sub_state: byte(3)? & 0xf, by_hardware: top_bit(2)? }, 4)
        }
        extended::PWRX => {
            (Packet::Pwrx { last: byte(2)? >> 4, deepest: byte(2)? & 0xf, reason: byte(3)? & 0xf }, whole(7)?)
        }
        // The top bit is SZ, which gives the length of the payloads of the BIPs that follow.
        extended::BBP => {
            (Packet::Bbp { kind: byte(2)? & 0x1f, item_length: if top_bit(2)? { 4 } else { 8 } }, 3)
        }
        extended::BEP | extended::BEP_IP => (Packet::Bep { has_ip }, 2),
        extended::CFE => (Packet::Cfe { kind: byte(2)? & 0x1f, vector: byte(3)?, has_ip: top_bit(2)? }, 4),
        extended::EVD => (Packet::Evd { kind: byte(2)? & 0x3f, value: field(bytes, 3, 8)? }, 11),
        _ => return Err(PacketError::Malformed),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rare_packets_read_as_the_manual_lays_them_out() {
        let packets: &[(&[u8], Packet)] = &[
            (&[0x0f, 0x03, 0x02], Packet::Cyc(1 | 1 << 5 | 1 << 12)),
            (&[0x02, 0x73, 0x34, 0x12, 0, 0xff, 1], Packet::Tma { crystal: 0x1234, fast_counter: 0x1ff }),
            (&[0x02, 0x43, 0x01, 0x01, 0, 0, 0, 0], Packet::Pip { cr3: 0x1000, non_root: true }),
            (&[0x02, 0xc3, 0x88, 7, 0, 0, 0, 0, 0, 0, 0], Packet::Mnt(7)),
            (&[0x02, 0x92, 1, 2, 0, 0], Packet::Ptw { value: 0x201, has_ip: true }),
            (&[0x02, 0x62], Packet::ExStop { has_ip: false }),
            (&[0x02, 0xc2, 0x20, 0, 0, 0, 1, 0, 0, 0], Packet::Mwait { hints: 0x20, extensions: 1 }),
            (&[0x02, 0x22, 0x80, 0x21], Packet::Pwre { state: 2, sub_state: 1, by_hardware: true }),
            (&[0x02, 0xa2, 0x12, 1, 0, 0, 0], Packet::Pwrx { last: 1, deepest: 2, reason: 1 }),
            (&[0x02, 0x63, 0x81], Packet::Bbp { kind: 1, item_length: 4 }),
            (&[0x0c, 9, 0, 0, 0], Packet::Bip { id: 1, value: 9 }),
            (&[0x02, 0xb3], Packet::Bep { has_ip: true }),
            (&[0x0c], Packet::Tnt { bits: 0b10, count: 2 }),
            (&[0x02, 0x13, 0x81, 14], Packet::Cfe { kind: 1, vector: 14, has_ip: true }),
            (&[0x02, 0x53, 1, 5, 0, 0, 0, 0, 0, 0, 0], Packet::Evd { kind: 1, value: 5 }),
            (
                &[0xd9, 0x40, 3, 2, 1],
                Packet::Trig { triggers: 3, instructions: Some(0x102), multiple: false, has_ip: false },
            ),
            (&[0x99, 0x22], Packet::ModeTsx { in_transaction: false, aborted: true }),
        ];
        let stream: Vec<u8> = packets.iter().flat_map(|(bytes, _)| bytes.to_vec()).collect();
        let mut reader = PacketReader::new(&stream, 0);
        for (bytes, packet) in packets {
            let mut cut =
                PacketReader { bytes: &stream[..reader.offset + bytes.len() - 1], ..reader.clone() };
            assert_eq!((cut.read(), reader.read()), (Err(PacketError::Incomplete), Ok(*packet)));
        }
        assert_eq!(reader.offset, stream.len());
    }

    #[test]
    fn a_payload_that_ends_like_a_psb_does_not_move_it() {
        assert_eq!(find_psb(&[&[0x2d, 0x02, 0x82], PSB.as_slice(), &[0x02, 0x23]].concat()), Some(3));
    }
}
