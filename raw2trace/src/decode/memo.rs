//! The fast path: a table that repeats whole runs of blocks.
//!
//! From a given address, the next few TNT bits decide every block up to the next indirect branch. A program spends
//! nearly all its time in code that it has run before, with the same bits. So a run's [effect](RunEffect) is stored
//! under its address and a [window](Window) of the next 8 bits. [`Memo::replay`] then needs one look-up for each run,
//! and never touches the code.
//!
//! The table is only a cache. It is direct-mapped, a collision overwrites, and after a miss the run is followed block by
//! block again. Runs are cut by a rule that looks only at the path, so the result does not depend on what the table
//! holds. `replay` handles only the common cases, and stops before anything else.
//!
//! Nothing is ever removed. Each key includes the block cache's epoch, which changes when the code may have, and so
//! entries for other code just fail to match. It changes with each batch too. A chunk lists all of its runs anyway, so
//! little is lost by finding them again, and the table can hold the very ids that the chunk uses.

use ptrec_trace::RunId;

use super::effect::{RunEffect, Window};
use super::follower::Follower;
use super::ips::IpId;
use super::path::{Edge, RUN_BLOCKS};
use super::return_stack::ReturnStack;
use super::scan::{Cursor, ScannedPeriod, tnt_word};

/// With 32 bytes a slot, the table takes from 32 KiB to 4 MiB.
const FEWEST_SLOTS: usize = 1 << 10;
const MOST_SLOTS: usize = 1 << 17;
/// It grows by this factor, once a batch has had a miss for one in so many slots.
const GROWTH: usize = 8;
/// 2 to the power 32, divided by the golden ratio. Multiplying by it spreads consecutive ids over the top bits.
const HASH_MULTIPLIER: u32 = 0x9e37_79b1;

/// It is aligned so that it lies in one cache line.
#[derive(Clone, Copy, Default)]
#[repr(C, align(32))]
struct Slot {
    /// See [`key`]. An empty slot's is 0, which matches nothing, because a window is never 0.
    key: u64,
    run: RunId,
    effect: RunEffect,
}

/// From the top: 23 bits of epoch, 9 of window, and 32 of the address's id.
#[inline]
fn key(epoch: u32, ip: IpId, window: Window) -> u64 {
    u64::from(epoch << Window::BITS | window.0) << u32::BITS | u64::from(ip.0)
}

/// `mask` is the last slot.
#[inline]
fn slot(ip: IpId, window: Window, mask: usize) -> usize {
    (ip.0.wrapping_mul(HASH_MULTIPLIER) >> (u32::BITS - MOST_SLOTS.ilog2()) ^ window.0) as usize & mask
}

/// The effects of recent runs.
pub struct Memo {
    slots: Vec<Slot>,
    /// How many runs this batch has had to find.
    misses: usize,
}

impl Default for Memo {
    fn default() -> Self {
        Self { slots: vec![Slot::default(); FEWEST_SLOTS], misses: 0 }
    }
}

/// The state of the walk, which a replay moves on.
struct ReplayState<'a> {
    ip: &'a mut IpId,
    cursor: &'a mut Cursor,
    stack: &'a mut ReturnStack,
    passes: &'a mut Vec<RunId>,
}

impl Memo {
    /// Epochs beyond this do not fit in a key.
    pub const LAST_EPOCH: u32 = (1 << (u32::BITS - Window::BITS)) - 1;

    pub fn begin_batch(&mut self) {
        self.misses = 0;
    }

    /// Adds runs to the path while the cursor's progress stays below `limit`, and nothing else needs attention.
    pub fn replay(&mut self, follower: &mut Follower, stack: &mut ReturnStack, limit: u32) {
        let Follower { cache, path, scanned, ip, cursor, .. } = follower;
        let epoch = cache.epoch;
        let mut edges = [Edge::default(); RUN_BLOCKS];
        // Even a run that uses no packet must end before the limit.
        while cursor.progress() < limit {
            let state = ReplayState { ip, cursor, stack, passes: &mut path.passes };
            let Some(window) = self.replay_known(epoch, scanned, limit, state) else { return };
            let Some((effect, edges)) = RunEffect::find(cache, *ip, window, &mut edges) else { return };
            // Runs are numbered in order of first use, so one that cannot be used now gets no id.
            let after = effect.follow(*cursor, &scanned.tips[cursor.tip as usize], stack.top());
            let Some((next, after)) = after.filter(|(_, after)| after.progress() < limit) else { return };
            let run = path.add_pass(edges);
            self.remember(*ip, window, Slot { key: key(epoch, *ip, window), run, effect });
            stack.apply(effect.stack);
            (*ip, *cursor) = (next, after);
        }
    }

    fn remember(&mut self, ip: IpId, window: Window, new: Slot) {
        self.misses += 1;
        if self.slots.len() < MOST_SLOTS.min(GROWTH * self.misses) {
            // An entry's slot in the larger table is one of its copies, and the others match nothing.
            self.slots = self.slots.repeat(GROWTH.min(MOST_SLOTS / self.slots.len()));
        }
        let slot = slot(ip, window, self.slots.len() - 1);
        self.slots[slot] = new;
    }

    /// Replays until a run is not in the table, and then gives its window.
    ///
    /// This is the converter's hottest loop. All its state is copied into locals, so that it can stay in registers.
    #[inline(never)]
    fn replay_known(
        &self,
        epoch: u32,
        scanned: &ScannedPeriod,
        limit: u32,
        state: ReplayState,
    ) -> Option<Window> {
        let mask = self.slots.len().saturating_sub(1);
        let slots = &self.slots[..=mask];
        let tnt_bits = scanned.tnt_bits.as_slice();
        let tips = scanned.tips.as_slice();
        let mut ip = *state.ip;
        let mut cursor = *state.cursor;
        let mut passes = std::mem::take(state.passes);
        let ring = &mut state.stack.ring;
        let mut top = state.stack.top;
        let mut bits = tnt_word(tnt_bits, cursor.tnt);
        let missed = loop {
            let Some(tip) = tips.get(cursor.tip as usize) else { break None };
            let window = Window::new(bits, tip.tnt.wrapping_sub(cursor.tnt));
            let slot = &slots[slot(ip, window, mask)];
            if slot.key != key(epoch, ip, window) {
                break Some(window);
            }
            let Some((next, after)) = slot.effect.follow(cursor, tip, ring[usize::from(top)]) else {
                break None;
            };
            // Without room, the run is left to the caller, so that this loop has no call in it.
            if after.progress() >= limit {
                break None;
            } else if passes.len() == passes.capacity() {
                break Some(window);
            }
            passes.push(slot.run);
            top = slot.effect.stack.apply(ring, top);
            // These are loaded from before the run, so that the load need not wait for its effect.
            bits = tnt_word(tnt_bits, cursor.tnt) << (after.tnt - cursor.tnt);
            ip = next;
            cursor = after;
        };
        *state.ip = ip;
        *state.cursor = cursor;
        state.stack.top = top;
        *state.passes = passes;
        missed
    }
}
