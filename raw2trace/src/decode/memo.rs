//! The fast path: a table that repeats whole runs of blocks.
//!
//! From a given address, the next few TNT bits decide every block up to the next indirect branch. A program spends
//! nearly all its time in code that it has run before, with the same bits. So a run's [effect](RunEffect) is stored
//! under its address and a [window](Window) of the next 8 bits. [`Memo::replay`] then needs one look-up for each run,
//! and never touches the code.
//!
//! The table is only a cache. It is direct-mapped, a collision overwrites, and after a miss the run is followed block
//! by block again. Runs are cut by a rule that looks only at the path, so the result does not depend on what the table
//! holds. `replay` handles only the common cases, and stops before anything else.
//!
//! Nothing is ever removed. Each key includes the block cache's epoch, which changes when the code may have, and so
//! entries for other code just fail to match. It changes with each batch too. A chunk lists all of its runs anyway, so
//! little is lost by finding them again, and the table can hold the very ids that the chunk uses.
//!
//! Where the packets [repeat](Repeat) earlier ones, and the stack is as it was then, the passes must be the same too.
//! They are then copied, without any look-up.

use ptrec_trace::RunId;

use super::effect::{Ending, RunEffect, Window};
use super::follower::Follower;
use super::ips::IpId;
use super::path::{Edge, RUN_BLOCKS};
use super::repeats::Repeat;
use super::return_stack::{ReturnStack, StackState};
use super::scan::{Cursor, Tip};
use super::tnt::tnt_word;

/// With 32 bytes a slot, the table takes from 32 KiB to 4 MiB.
const FEWEST_SLOTS: usize = 1 << 10;
const MOST_SLOTS: usize = 1 << 17;
/// It doubles once a batch has had a miss for one in so many slots.
const SLOTS_FOR_EACH_MISS: usize = 4;
/// From about this many on, the slots that a batch uses crowd a level-2 cache.
const MISSES_OF_LARGE_PROGRAM: usize = 9000;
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
    /// The cache line of the slot that was used two passes after this one, the last time.
    later_line: u16,
}

/// From the top: 32 bits of the address's id, 23 of epoch, and 9 of window.
#[inline]
fn key(epoch: u32, ip: IpId, window: Window) -> u64 {
    u64::from(ip.0) << u32::BITS | u64::from(epoch << Window::BITS) | u64::from(window.0)
}

/// `mask` is the last slot.
#[inline]
fn slot(ip: IpId, window: Window, mask: usize) -> usize {
    (ip.0.wrapping_mul(HASH_MULTIPLIER) >> (u32::BITS - MOST_SLOTS.ilog2()) ^ window.0) as usize & mask
}

const SLOTS_IN_LINE: usize = 64 / size_of::<Slot>();

/// A large program's slots do not fit in the CPU's nearer caches, and each look-up must wait for the one before.
#[inline(always)]
#[allow(unsafe_code)]
fn prefetch(slot: *const Slot) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is only a hint, and accepts any address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(slot.cast());
    }
}

/// The state of the walk just after a TIP.
#[derive(Clone, Copy, Default)]
struct AfterTip {
    /// How many passes the batch had. It is only written by a replay, so any other TIP has a stale, smaller number.
    passes: u32,
    stack: StackState,
}

/// The effects of recent runs, and the stack that they act on.
pub struct Memo {
    slots: Vec<Slot>,
    /// How many runs this batch has had to find.
    misses: usize,
    /// Whether the batch before had so many that prefetching gains more than it costs.
    is_large: bool,
    pub stack: ReturnStack,
    /// For each of the period's TIPs.
    after_tips: Vec<AfterTip>,
    /// Room for passes on their way to the path, so that the loop has no call to make more.
    gathered: Box<[RunId; 1024]>,
}

impl Default for Memo {
    fn default() -> Self {
        Self {
            slots: vec![Slot::default(); FEWEST_SLOTS],
            misses: 0,
            is_large: false,
            stack: ReturnStack::default(),
            after_tips: Vec::new(),
            gathered: Box::new([RunId(0); _]),
        }
    }
}

/// The state of the walk, which a replay moves on.
struct ReplayState<'a> {
    ip: &'a mut IpId,
    cursor: &'a mut Cursor,
    passes: &'a mut Vec<RunId>,
}

/// Why [`Memo::replay_known`] stopped.
enum Stop {
    /// The table lacks the run with this window, or the stack needs attention.
    Miss(Window),
    /// It has gathered as many passes as it has room for.
    Full,
    /// The limit or the last TIP is reached.
    End,
}

impl Memo {
    /// Epochs beyond this do not fit in a key.
    pub const LAST_EPOCH: u32 = (1 << (u32::BITS - Window::BITS)) - 1;

    pub fn begin_batch(&mut self) {
        self.is_large = std::mem::take(&mut self.misses) > MISSES_OF_LARGE_PROGRAM;
        self.after_tips.clear();
    }

    /// Adds runs to the path while the cursor's progress stays below `limit`, and nothing else needs attention.
    pub fn replay(&mut self, follower: &mut Follower, limit: u32) {
        let (scanned, cursor) = (&*follower.scanned, follower.cursor);
        if self.after_tips.len() < scanned.tips.len() {
            self.after_tips.resize(scanned.tips.len(), AfterTip::default());
        }
        let earlier_passes = follower.path.passes.len();
        let first = scanned.repeats.partition_point(|repeat| repeat.after < cursor.tip as usize);
        for index in first..scanned.repeats.len() {
            let repeat = follower.scanned.repeats[index];
            if !self.replay_through(follower, repeat.after + 1, limit) {
                return;
            }
            self.copy(follower, repeat, earlier_passes, limit);
        }
        self.replay_through(follower, follower.scanned.tips.len(), limit);
    }

    /// Goes run by run until it has used this many TIPs, and gives whether it came so far.
    fn replay_through(&mut self, follower: &mut Follower, tips: usize, limit: u32) -> bool {
        let Follower { cache, path, scanned, ip, cursor, .. } = follower;
        let (epoch, tips) = (cache.epoch, &scanned.tips[..tips]);
        // Even a run that uses no packet must end before the limit.
        while cursor.progress() < limit {
            let state = ReplayState { ip, cursor, passes: &mut path.passes };
            let replay = if self.is_large { Self::replay_known::<true> } else { Self::replay_known::<false> };
            let window = match replay(self, epoch, &scanned.tnt_bits, tips, limit, state) {
                Stop::Miss(window) => window,
                Stop::Full => continue,
                Stop::End => break,
            };
            let mut edges = [Edge::default(); RUN_BLOCKS];
            let Some((effect, edges)) = RunEffect::find(cache, *ip, window, &mut edges) else { break };
            // Runs are numbered in order of first use, so one that cannot be used now gets no id.
            let after = effect.follow(*cursor, &tips[cursor.tip as usize], self.stack.top());
            let Some((next, after)) = after.filter(|(_, after)| after.progress() < limit) else { break };
            let run = path.add_pass(edges);
            self.remember(*ip, window, Slot { key: key(epoch, *ip, window), run, effect, later_line: 0 });
            self.stack.apply(effect.stack);
            if effect.ending == Ending::Tip {
                self.after_tips[cursor.tip as usize] =
                    AfterTip { passes: path.passes.len() as u32, stack: self.stack.state };
            }
            (*ip, *cursor) = (next, after);
        }
        cursor.tip as usize == tips.len()
    }

    /// At the start of a repeat, copies the passes of its source, if that is sure to be right.
    ///
    /// The source must come after `earlier_passes`, in this same replay. Then it has no note, and ran the same code.
    fn copy(&mut self, follower: &mut Follower, repeat: Repeat, earlier_passes: usize, limit: u32) {
        let Repeat { source, after, count } = repeat;
        let passes = &mut follower.path.passes;
        let (then, now) = (self.after_tips[source], self.after_tips[after]);
        let is_fresh = |state: AfterTip| state.passes as usize > earlier_passes;
        let cursor_after = |tip: usize| Cursor { tnt: follower.scanned.tips[tip].tnt, tip: tip as u32 + 1 };
        if !is_fresh(then)
            || now.passes as usize != passes.len()
            || cursor_after(after + count).progress() >= limit
            || !self.stack.is_as_in(then.stack)
        {
            return;
        }
        let distance = now.passes - then.passes;
        let (mut last, mut end) = (after, now);
        // A deferred TIP has no state, and ends the copy.
        while last < after + count && is_fresh(self.after_tips[last + 1 - (after - source)]) {
            last += 1;
            end = self.after_tips[last - (after - source)];
            end.passes += distance;
            self.after_tips[last] = end;
        }
        // If the two overlap, each round can copy twice as much as the one before.
        let start = then.passes as usize;
        while passes.len() < end.passes as usize {
            passes.extend_from_within(start..passes.len().min(start + end.passes as usize - passes.len()));
        }
        self.stack.state = end.stack;
        follower.cursor = cursor_after(last);
        follower.ip = follower.scanned.tips[last].ip;
    }

    fn remember(&mut self, ip: IpId, window: Window, new: Slot) {
        self.misses += 1;
        if self.slots.len() < MOST_SLOTS.min(SLOTS_FOR_EACH_MISS * self.misses) {
            // An entry's slot in the larger table is one of its two copies, and the other matches nothing.
            self.slots = self.slots.repeat(2);
        }
        let slot = slot(ip, window, self.slots.len() - 1);
        self.slots[slot] = new;
    }

    /// Replays runs that are in the table.
    ///
    /// This is the converter's hottest loop, and does what [`RunEffect::follow`] does in fewer instructions. Its state
    /// is copied into locals, so that it can stay in registers. Plain runs and TIPs move the cursor by amounts that are
    /// known before the effect is loaded, so a CPU that predicts them can overlap one look-up with the next.
    #[inline(never)]
    fn replay_known<const PREFETCHES: bool>(
        &mut self,
        epoch: u32,
        tnt_bits: &[u8],
        tips: &[Tip],
        limit: u32,
        state: ReplayState,
    ) -> Stop {
        let mask = self.slots.len().saturating_sub(1);
        let slots = &mut self.slots[..=mask];
        let (mut second_last, mut last) = (0, 0);
        let Cursor { mut tnt, tip: first_tip } = *state.cursor;
        let mut ip = *state.ip;
        let (gathered, earlier_passes) = (&mut *self.gathered, state.passes.len());
        let mut count = 0;
        let stack = &mut self.stack;
        // The limit, less the TIPs that have been used.
        let mut tnt_limit = limit - first_tip;
        let mut stop = Stop::End;
        let first_tip = first_tip as usize;
        'tips: for (tip, after_tip) in tips[first_tip..].iter().zip(&mut self.after_tips[first_tip..]) {
            loop {
                let window = Window::new(tnt_word(tnt_bits, tnt), tip.tnt.wrapping_sub(tnt));
                let index = slot(ip, window, mask);
                if PREFETCHES {
                    slots[second_last & mask].later_line = (index / SLOTS_IN_LINE) as u16;
                    (second_last, last) = (last, index);
                    prefetch(
                        slots.as_ptr().wrapping_add(SLOTS_IN_LINE * usize::from(slots[index].later_line)),
                    );
                }
                let slot = &slots[index];
                if slot.key != key(epoch, ip, window) {
                    stop = Stop::Miss(window);
                    break 'tips;
                }
                let Some(pass) = gathered.get_mut(count) else {
                    stop = Stop::Full;
                    break 'tips;
                };
                *pass = slot.run;
                let effect = &slot.effect;
                if tnt + u32::from(effect.progress) >= tnt_limit {
                    break 'tips;
                }
                if effect.ending == Ending::Plain {
                    count += 1;
                    (ip, tnt) = (effect.next, tnt + 8);
                    continue;
                }
                if effect.ending == Ending::Tip {
                    // No placeholder comes before the limit, so this is a real TIP.
                    if !effect.stack.is_none() && !stack.try_apply(&effect.stack) {
                        stop = Stop::Miss(window);
                        break 'tips;
                    }
                    count += 1;
                    *after_tip = AfterTip { passes: (earlier_passes + count) as u32, stack: stack.state };
                    (ip, tnt, tnt_limit) = (tip.ip, tip.tnt, tnt_limit - 1);
                    continue 'tips;
                }
                let is_deferred = effect.ending == Ending::DeferredTip;
                let known =
                    std::hint::select_unpredictable({ effect.next } == IpId::NONE, stack.top(), effect.next);
                let next = if is_deferred { tip.ip } else { known };
                if next == IpId::NONE || !stack.try_apply(&effect.stack) {
                    stop = Stop::Miss(window);
                    break 'tips;
                }
                count += 1;
                (ip, tnt) = (next, tnt + u32::from(effect.tnt_bits));
                if is_deferred {
                    tnt_limit -= 1;
                    continue 'tips;
                }
            }
        }
        *state.ip = ip;
        *state.cursor = Cursor { tnt, tip: limit - tnt_limit };
        state.passes.extend_from_slice(&gathered[..count]);
        stop
    }
}
