//! The opcodes of packets, and the other constants of their layouts, under the names in Intel's manual.

// A packet's first byte.

pub const PAD: u8 = 0x00;
/// The second byte is one of the [`extended`] opcodes.
pub const EXTENDED: u8 = 0x02;
pub const TSC: u8 = 0x19;
pub const MTC: u8 = 0x59;
pub const MODE: u8 = 0x99;
pub const TRIG: u8 = 0xd9;

// These packets have their opcode in the low five bits of the first byte, and IPBytes above it.

pub const IP_OPCODE_MASK: u8 = 0x1f;
pub const IP_BYTES_SHIFT: u8 = 5;
pub const TIP: u8 = 0x0d;
pub const TIP_PGE: u8 = 0x11;
pub const TIP_PGD: u8 = 0x01;
pub const FUP: u8 = 0x1d;

// These have only a few bits of opcode, and payload in the rest of the first byte.

/// A short TNT's lowest bit is 0. Above it are its TNT bits, the newest lowest, and then a 1 called the stop bit.
pub const SHORT_TNT_MASK: u8 = 0b1;
pub const SHORT_TNT: u8 = 0b0;
pub const CYC_MASK: u8 = 0b11;
pub const CYC: u8 = 0b11;
/// Only between a BBP and its BEP. Elsewhere these bytes are short TNTs.
pub const BIP_MASK: u8 = 0b111;
pub const BIP: u8 = 0b100;

/// How many TNT bits a short TNT holds.
pub const SHORT_TNT_BITS: u32 = 6;
/// How many a long TNT holds. With the stop bit, they fill its six bytes of payload.
pub const LONG_TNT_BITS: u32 = 47;

/// The values of the field IPBytes, which says how a packet's address is compressed against the last one.
pub mod ip_bytes {
    /// There is no payload, and the address is not told.
    pub const SUPPRESSED: u8 = 0;
    /// The payload replaces the low 16 bits of the last address.
    pub const UPDATE_16: u8 = 1;
    pub const UPDATE_32: u8 = 2;
    /// The payload has 48 bits, and the highest of them fills the rest.
    pub const SIGN_EXTEND_48: u8 = 3;
    pub const UPDATE_48: u8 = 4;
    pub const FULL: u8 = 6;
}

/// The second byte of a MODE packet, which has a leaf in its top three bits.
pub mod mode {
    pub const LEAF_SHIFT: u32 = 5;
    pub const LEAF_EXEC: u64 = 0;
    pub const LEAF_TSX: u64 = 1;
    /// MODE.Exec with CS.L set and CS.D clear.
    pub const EXEC_64_BIT: u8 = 0x01;
}

/// The byte after [`EXTENDED`].
pub mod extended {
    /// In PTW, EXSTOP and BEP, this bit says that a FUP follows.
    pub const IP: u8 = 0x80;

    pub const PSB: u8 = 0x82;
    pub const PSBEND: u8 = 0x23;
    pub const LONG_TNT: u8 = 0xa3;
    pub const PIP: u8 = 0x43;
    pub const VMCS: u8 = 0xc8;
    pub const OVF: u8 = 0xf3;
    pub const TRACE_STOP: u8 = 0x83;
    pub const TMA: u8 = 0x73;
    pub const CBR: u8 = 0x03;
    /// The third byte is the opcode. Only [`MNT`] is defined.
    pub const EXTENDED_AGAIN: u8 = 0xc3;
    pub const MNT: u8 = 0x88;
    pub const PTW_4: u8 = 0x12;
    pub const PTW_4_IP: u8 = PTW_4 | IP;
    pub const PTW_8: u8 = 0x32;
    pub const PTW_8_IP: u8 = PTW_8 | IP;
    pub const EXSTOP: u8 = 0x62;
    pub const EXSTOP_IP: u8 = EXSTOP | IP;
    pub const MWAIT: u8 = 0xc2;
    pub const PWRE: u8 = 0x22;
    pub const PWRX: u8 = 0xa2;
    pub const BBP: u8 = 0x63;
    pub const BEP: u8 = 0x33;
    pub const BEP_IP: u8 = BEP | IP;
    pub const CFE: u8 = 0x13;
    pub const EVD: u8 = 0x53;
}
