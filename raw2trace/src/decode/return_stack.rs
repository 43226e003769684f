//! The addresses that compressed returns go back to.

use super::ips::IpId;

/// Twice what the hardware keeps. Older entries are dropped, since no compressed return can refer to them.
pub const STACK_DEPTH: u32 = 128;

/// Like the CPU's and perf's, it is popped by every return, compressed or not.
///
/// The ring has an entry for every value of `top`, so indexing it needs no check and no mask. The memo's loop relies on
/// that, and on the room above the top, and so uses the fields directly.
pub struct ReturnStack {
    pub ring: [IpId; 256],
    pub top: u8,
    /// How many entries, from `top` down, are valid.
    pub depth: u32,
}

impl Default for ReturnStack {
    fn default() -> Self {
        Self { ring: [IpId::NONE; 256], top: 0, depth: 0 }
    }
}

impl ReturnStack {
    pub fn clear(&mut self) {
        self.depth = 0;
    }

    pub fn push(&mut self, ip: IpId) {
        self.top = self.top.wrapping_add(1);
        self.depth = STACK_DEPTH.min(self.depth + 1);
        self.ring[usize::from(self.top)] = ip;
    }

    pub fn pop(&mut self) -> Option<IpId> {
        let ip = (self.depth > 0).then_some(self.ring[usize::from(self.top)]);
        self.top = self.top.wrapping_sub(1);
        self.depth = self.depth.saturating_sub(1);
        ip
    }
}
