//! The addresses that compressed returns go back to.

use super::ips::IpId;
use super::path::RUN_CALLS;

/// It has an entry for every value of a `u8`, so indexing it needs no check and no mask. That is four times what the
/// hardware keeps. Older entries are overwritten, since no compressed return can refer to them.
type Ring = [IpId; 256];

/// Like the CPU's and perf's, it is popped by every return, compressed or not.
///
/// An entry is [`IpId::NONE`] unless its call is under way, so the depth need not be counted. The memo's loop uses the
/// fields directly.
pub struct ReturnStack {
    pub ring: Ring,
    pub top: u8,
}

impl Default for ReturnStack {
    fn default() -> Self {
        Self { ring: [IpId::NONE; _], top: 0 }
    }
}

impl ReturnStack {
    pub fn clear(&mut self) {
        *self = Self::default();
    }

    /// Where the next return goes, or [`IpId::NONE`].
    pub fn top(&self) -> IpId {
        self.ring[usize::from(self.top)]
    }

    pub fn apply(&mut self, change: StackChange) {
        self.top = change.apply(&mut self.ring, self.top);
    }

    pub fn push(&mut self, ip: IpId) {
        self.apply(StackChange::push(&[ip]));
    }

    pub fn pop(&mut self) -> Option<IpId> {
        let ip = self.top();
        self.apply(StackChange::POP);
        (ip != IpId::NONE).then_some(ip)
    }
}

/// A few calls or one return, in a form that takes no branch to apply.
///
/// It is packed so that a slot of the memo has room for it.
#[derive(Clone, Copy, Default)]
#[repr(C, packed(2))]
pub struct StackChange {
    entries: [IpId; RUN_CALLS],
    /// How far above the top the entries go.
    offset: u8,
    growth: i8,
}

impl StackChange {
    pub const POP: Self = Self { entries: [IpId::NONE; _], offset: 0, growth: -1 };

    #[inline]
    pub fn push(calls: &[IpId]) -> Self {
        let entries = std::array::from_fn(|call| calls.get(call).copied().unwrap_or(IpId::NONE));
        Self { entries, offset: 1, growth: calls.len() as i8 }
    }

    /// Gives the new top.
    #[inline(always)]
    pub fn apply(&self, ring: &mut Ring, top: u8) -> u8 {
        let first = top.wrapping_add(self.offset);
        [ring[usize::from(first)], ring[usize::from(first.wrapping_add(1))]] = self.entries;
        top.wrapping_add_signed(self.growth)
    }
}
