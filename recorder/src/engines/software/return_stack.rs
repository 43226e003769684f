//! Return compression: a return to the latest call takes one bit.

use ptrec_raw::Address;
use ptrec_raw::packet::Burst;

/// Decoders remember this many calls.
const DECODERS_DEPTH: u8 = 64;
/// Calls that return within one translated path never reach our stack, but need room on a decoder's.
const INLINED_DEPTH: u8 = SEVERAL as u8;
/// One translated path goes at most this many calls deep, and returns from at most this many earlier calls.
pub const SEVERAL: usize = 4;

pub struct ReturnStack {
    /// A ring as long as its index can count, which needs no bounds checks.
    addresses: [Address; 256],
    top: u8,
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
        self.depth += u8::from(self.depth < DECODERS_DEPTH - INLINED_DEPTH);
    }

    /// Makes the first `count` of these calls. Storing them all spares a loop of unpredictable length.
    #[inline(always)]
    pub fn call_several(&mut self, return_addresses: [Address; SEVERAL], count: u8) {
        for (offset, address) in (1..).zip(return_addresses) {
            self.addresses[usize::from(self.top.wrapping_add(offset))] = address;
        }
        self.top = self.top.wrapping_add(count);
        self.depth = (self.depth + count).min(DECODERS_DEPTH - INLINED_DEPTH);
    }

    /// Makes the first `count` of these returns, if they can all be compressed. The caller writes their bits.
    #[inline(always)]
    pub fn return_several(&mut self, targets: [Address; SEVERAL], count: u8) -> bool {
        let differs = |(offset, target): (u8, Address)| {
            u32::from(self.addresses[usize::from(self.top.wrapping_sub(offset))] != target) << offset
        };
        let different: u32 = (0..).zip(targets).map(differs).sum();
        if different.trailing_zeros() < count.into() || self.depth < count {
            return false;
        }
        (self.top, self.depth) = (self.top.wrapping_sub(count), self.depth - count);
        true
    }

    #[inline(always)]
    pub fn return_to(&mut self, address: Address, packets: &mut Burst) {
        if self.depth > 0 && self.addresses[usize::from(self.top)] == address {
            self.top = self.top.wrapping_sub(1);
            self.depth -= 1;
            packets.outcomes(1, 1);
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
