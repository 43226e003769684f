//! Packets that we make up, to start and stop other decoders at an address.

use ptrec_raw::Address;

/// The header of a FUP with all 8 bytes of its address.
pub const FULL_FUP: u8 = 0xdd;
/// A TIP.PGD without an address.
pub const TIP_PGD: u8 = 0x01;

/// A FUP and a TIP.PGD. They make a decoder go on to this address and stop there, as at an interrupt.
pub fn async_disable_at(address: Address) -> Vec<u8> {
    [&[FULL_FUP], address.0.to_le_bytes().as_slice(), &[TIP_PGD]].concat()
}
