//! Notices a walk that goes round without using packets.

use super::ips::IpId;
use super::scan::Cursor;

/// Direct jumps need no packets, so a walk that enters a cycle of them would never end.
///
/// This is Brent's method: it remembers where the walk was after 1, 2, 4, 8 and so on steps. Once that interval is as
/// long as the cycle, the walk comes back to the remembered address.
#[derive(Default)]
pub struct CycleDetector {
    progress: u32,
    steps: u64,
    remembered: IpId,
}

impl CycleDetector {
    /// Takes each block's address in turn, and says whether the walk was there before with this same cursor.
    pub fn detect(&mut self, ip: IpId, cursor: Cursor) -> bool {
        if cursor.progress() != self.progress {
            *self = Self { progress: cursor.progress(), ..Self::default() };
        }
        let is_back = self.remembered == ip;
        self.steps += 1;
        if self.steps.is_power_of_two() {
            self.remembered = ip;
        }
        is_back
    }
}
