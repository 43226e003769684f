//! Return compression: a return to the instruction after the latest call takes one TNT bit in place of a TIP.
//!
//! A decoder keeps a stack of the calls that it has seen. We keep the same stack, and compress a return only if the
//! decoder is sure to have its target on top. Writing a TIP is always right, so ours may forget calls at any time.

use ptrec_raw::Address;
use ptrec_raw::packet::Burst;

/// A fragment goes at most this many calls deep, and returns from at most this many calls of earlier fragments.
pub const MAX_CALLS_AT_ONCE: usize = 4;
/// Decoders remember this many calls.
const DECODERS_DEPTH: usize = 64;
/// Calls that return within one fragment never reach our stack, but they need room on a decoder's.
const MAX_DEPTH: usize = DECODERS_DEPTH - MAX_CALLS_AT_ONCE;
/// This many of the oldest calls are forgotten together when the stack is too deep.
const FORGOTTEN_AT_ONCE: usize = 8;
/// One entry lies beneath the oldest call. No return goes there, so looking at the top needs no test of the depth.
const PADDING: usize = 1;
const NO_CALL: Address = Address(u64::MAX);

pub struct ReturnStack {
    /// It is so long that no value of `depth` needs a bounds check.
    addresses: [Address; PADDING + 256 + MAX_CALLS_AT_ONCE],
    /// How many calls follow the padding. A decoder has them all too.
    depth: u8,
}

/// The stack, with its depth held by value so that a loop keeps that in a register.
pub struct BorrowedStack<'a> {
    home: &'a mut ReturnStack,
    depth: u8,
}

impl Drop for BorrowedStack<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.home.depth = self.depth;
    }
}

impl BorrowedStack<'_> {
    /// Whether a return to `target` can be compressed, after this many other returns that can.
    #[inline(always)]
    pub fn expects(&self, target: Address, returns_before: u8) -> bool {
        self.home.top_at(self.depth.wrapping_sub(returns_before)) == target
    }

    #[inline(always)]
    pub fn forget(&mut self) {
        self.depth = 0;
    }

    /// Makes this many returns that were expected.
    #[inline(always)]
    pub fn pop(&mut self, count: u8) {
        self.depth -= count;
    }

    /// Makes the first `count` of these calls. Storing them all spares a loop of unpredictable length.
    #[inline(always)]
    pub fn push(&mut self, return_addresses: [Address; MAX_CALLS_AT_ONCE], count: u8) {
        self.home.addresses[PADDING + usize::from(self.depth)..][..MAX_CALLS_AT_ONCE]
            .copy_from_slice(&return_addresses);
        self.depth = self.home.limit_depth(self.depth + count);
    }
}

impl Default for ReturnStack {
    fn default() -> Self {
        Self { addresses: [NO_CALL; _], depth: 0 }
    }
}

impl ReturnStack {
    #[inline]
    pub fn call(&mut self, return_address: Address) {
        self.addresses[PADDING + usize::from(self.depth)] = return_address;
        self.depth = self.limit_depth(self.depth + 1);
    }

    #[inline(always)]
    pub fn borrow(&mut self) -> BorrowedStack<'_> {
        BorrowedStack { depth: self.depth, home: self }
    }

    /// Writes the packet of a return that went to `address`.
    #[inline]
    pub fn return_to(&mut self, address: Address, packets: &mut Burst) {
        if self.depth > 0 && self.top_at(self.depth) == address {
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

    #[inline(always)]
    fn top_at(&self, depth: u8) -> Address {
        self.addresses[PADDING + usize::from(depth) - 1]
    }

    /// Returns the depth that is left.
    #[inline(always)]
    fn limit_depth(&mut self, depth: u8) -> u8 {
        if usize::from(depth) <= MAX_DEPTH { depth } else { self.forget_oldest(depth) }
    }

    #[cold]
    fn forget_oldest(&mut self, depth: u8) -> u8 {
        self.addresses.copy_within(PADDING + FORGOTTEN_AT_ONCE..PADDING + usize::from(depth), PADDING);
        depth - FORGOTTEN_AT_ONCE as u8
    }
}
