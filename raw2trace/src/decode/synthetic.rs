//! Packets that we make up, to start and stop other decoders at an address.

use ptrec_raw::Address;
use ptrec_raw::packet::opcode::{FUP, IP_BYTES_SHIFT, TIP_PGD, ip_bytes};

/// The header of a FUP with all 8 bytes of its address.
pub const FULL_FUP: u8 = FUP | ip_bytes::FULL << IP_BYTES_SHIFT;

/// A FUP and a TIP.PGD. They make a decoder go on to this address and stop there, as at an interrupt.
pub fn async_disable_at(address: Address) -> Vec<u8> {
    [&[FULL_FUP], address.0.to_le_bytes().as_slice(), &[TIP_PGD]].concat()
}
