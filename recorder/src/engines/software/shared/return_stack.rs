//! Return compression: a return to the instruction after the latest call takes one TNT bit in place of a TIP.
//!
//! A decoder keeps a stack of the calls that it has seen. We keep the same stack, and compress a return only if the
//! decoder is sure to have its target on top. Writing a TIP is always right, so ours may forget calls at any time.

use ptrec_raw::Address;
use ptrec_raw::packet::Burst;

/// A fragment goes at most this many calls deep, and returns from at most this many calls of earlier fragments. The
/// packer handles that many at once, without a loop.
pub const MAX_CALLS_AT_ONCE: usize = 4;
/// Decoders remember this many calls.
const DECODERS_DEPTH: u8 = 64;
/// Calls that return within one fragment never reach our stack, but they need room on a decoder's.
const MAX_DEPTH: u8 = DECODERS_DEPTH - MAX_CALLS_AT_ONCE as u8;

pub struct ReturnStack {
    /// A ring with one entry for each value of `top`, so indexing it needs no bounds check.
    addresses: [Address; 256],
    top: u8,
    /// How many entries, from `top` down, a decoder has too.
    depth: u8,
}

impl Default for ReturnStack {
    fn default() -> Self {
        Self { addresses: [Address(0); 256], top: 0, depth: 0 }
    }
}

impl ReturnStack {
    #[inline(always)]
    pub fn call(&mut self, return_address: Address) {
        self.top = self.top.wrapping_add(1);
        self.addresses[usize::from(self.top)] = return_address;
        self.depth += u8::from(self.depth < MAX_DEPTH);
    }

    /// Makes the first `count` of these calls. Storing them all spares a loop of unpredictable length.
    #[inline(always)]
    pub fn call_several(&mut self, return_addresses: [Address; MAX_CALLS_AT_ONCE], count: u8) {
        for (offset, address) in (1..).zip(return_addresses) {
            self.addresses[usize::from(self.top.wrapping_add(offset))] = address;
        }
        self.top = self.top.wrapping_add(count);
        self.depth = (self.depth + count).min(MAX_DEPTH);
    }

    /// Makes the first `count` of these returns and says so, if they can all be compressed. The caller writes their
    /// bits.
    #[inline(always)]
    pub fn return_several(&mut self, targets: [Address; MAX_CALLS_AT_ONCE], count: u8) -> bool {
        // Bit N is set if target N is not the Nth entry from the top.
        let differs = |(offset, target): (u8, Address)| {
            u32::from(self.addresses[usize::from(self.top.wrapping_sub(offset))] != target) << offset
        };
        let different: u32 = (0..).zip(targets).map(differs).sum();
        if different.trailing_zeros() < count.into() || self.depth < count {
            return false;
        }
        self.top = self.top.wrapping_sub(count);
        self.depth -= count;
        true
    }

    /// Writes the packet of a return that went to `address`.
    #[inline(always)]
    pub fn return_to(&mut self, address: Address, packets: &mut Burst) {
        if self.depth > 0 && self.addresses[usize::from(self.top)] == address {
            self.top = self.top.wrapping_sub(1);
            self.depth -= 1;
            packets.tnt(1, 1);
        } else {
            // perf pops its stack here and libipt does not. Neither matters if we never refer to older calls.
            self.forget();
            packets.tip(address);
        }
    }

    pub fn forget(&mut self) {
        self.depth = 0;
    }
}
