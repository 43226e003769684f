//! When the unit's internal buffer overflows, and for how long.
//!
//! A real unit overflows when packets come faster than memory takes them. This one follows a pseudo-random schedule,
//! which counts packets and blocks and never time. An overflow can begin at any packet, so it also parts a FUP from
//! its TIP, a TNT from its deferred TIPs, and a PSB from its PSBEND.

use std::ops::Range;

/// How many packets pass between overflows. The least lets through a new trace's PSB+ and TIP.PGE, or an OVF and its FUP.
const PACKETS_BETWEEN: Range<u64> = 16..600;
/// An overflow lasts for up to 2 to this power of blocks, and short ones are the likeliest.
const LONGEST_LOSS_BITS: u64 = 10;

#[derive(Clone, Copy)]
enum OverflowState {
    Never,
    Filling { packets_left: u64 },
    Dropping { blocks_left: u64 },
}

pub struct Overflow {
    state: OverflowState,
    random: u64,
    /// How often dropping has begun or ended.
    pub changes: u64,
}

impl Overflow {
    pub const NEVER: Self = Self { state: OverflowState::Never, random: 0, changes: 0 };

    /// The same seed gives the same schedule.
    pub fn scheduled(seed: u64) -> Self {
        let mut overflow = Self { random: seed, ..Self::NEVER };
        overflow.state = OverflowState::Filling { packets_left: overflow.pick(PACKETS_BETWEEN) };
        overflow
    }

    #[inline]
    pub fn is_dropping(&self) -> bool {
        matches!(self.state, OverflowState::Dropping { .. })
    }

    /// Whether there is room for one more packet.
    #[inline]
    pub fn admits_packet(&mut self) -> bool {
        match &mut self.state {
            OverflowState::Never => {}
            OverflowState::Filling { packets_left: 0 } => self.begin(),
            OverflowState::Filling { packets_left } => *packets_left -= 1,
            OverflowState::Dropping { .. } => {}
        }
        !self.is_dropping()
    }

    /// Counts a block, and returns whether the overflow has lasted long enough.
    #[inline]
    pub fn ends_at_block(&mut self) -> bool {
        let OverflowState::Dropping { blocks_left } = &mut self.state else { return false };
        *blocks_left = blocks_left.saturating_sub(1);
        *blocks_left == 0
    }

    #[cold]
    fn begin(&mut self) {
        let longest = 1 << self.pick(1..LONGEST_LOSS_BITS + 1);
        self.state = OverflowState::Dropping { blocks_left: self.pick(1..longest + 1) };
        self.changes += 1;
    }

    pub fn end(&mut self) {
        self.state = OverflowState::Filling { packets_left: self.pick(PACKETS_BETWEEN) };
        self.changes += 1;
    }

    /// A linear congruential generator, of which only the high bits are random enough.
    fn pick(&mut self, range: Range<u64>) -> u64 {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        range.start + (self.random >> 33) % (range.end - range.start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each of some overflows, the packets before it and the blocks that it lasts.
    fn schedule(seed: u64) -> Vec<(u64, u64)> {
        let mut overflow = Overflow::scheduled(seed);
        let mut next = || {
            let packets = (0..).find(|_| !overflow.admits_packet()).unwrap();
            let blocks = (1..).find(|_| overflow.ends_at_block()).unwrap();
            overflow.end();
            (packets, blocks)
        };
        (0..100).map(|_| next()).collect()
    }

    #[test]
    fn the_schedule_depends_on_the_seed_alone() {
        assert_eq!(schedule(7), schedule(7));
        assert_ne!(schedule(7), schedule(8));
        assert!(schedule(7).iter().all(|(packets, _)| PACKETS_BETWEEN.contains(packets)));
    }
}
