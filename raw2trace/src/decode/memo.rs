//! The fast path: a table that repeats whole runs of blocks.
//!
//! From a given address, the next few TNT bits decide every block up to the next indirect branch. A program spends
//! nearly all its time in code that it has run before, with the same bits. So whenever the walker completes a run, it
//! stores the run's [effect](RunEffect) under the run's address and a *window* of the next 8 bits. [`Memo::replay`]
//! then needs one look-up for each run, and never touches the code.
//!
//! The table is only a cache. It is direct-mapped, a collision overwrites, and a miss sends the walker through the same
//! blocks one by one. Runs are cut by a rule that looks only at the path, so the result does not depend on what the
//! table holds. `replay` handles only the common cases, and stops before anything else.
//!
//! Nothing is ever removed. Each key includes the block cache's epoch, which changes when the code may have, and so
//! entries for other code just fail to match.

use ptrec_trace::RunId;

use super::ips::IpId;
use super::path::{RUN_CALLS, RUN_CONDITIONALS};
use super::return_stack::{ReturnStack, STACK_DEPTH};
use super::scan::{Cursor, ScannedPeriod, Tip, tnt_byte};

/// With 32 bytes a slot, the table takes 1 MiB. A larger one has fewer collisions, and fits the CPU's caches less well.
const SLOT_BITS: u32 = 15;
/// A window has a TNT bit for each conditional branch that a run can hold, and a leading 1.
const WINDOW_BITS: u32 = RUN_CONDITIONALS as u32 + 1;
/// 2 to the power 32, divided by the golden ratio. Multiplying by it spreads consecutive ids over the top bits.
const HASH_MULTIPLIER: u32 = 0x9e37_79b1;

/// What says where control goes after a run.
#[derive(Clone, Copy, Default)]
pub enum Ending {
    /// The code and the window: [`RunEffect::next`].
    #[default]
    Direct,
    /// The return stack.
    CompressedReturn,
    /// The next TIP, before which the run has used all TNT bits.
    Tip,
    /// The next TIP, which the CPU deferred: bits of later branches come before it.
    DeferredTip,
}

/// What a run does. It is aligned so that it lies in one cache line.
#[derive(Clone, Copy, Default)]
#[repr(C, align(32))]
pub struct RunEffect {
    /// See [`key`]. An empty slot's is 0, which matches nothing, because a window is never 0.
    key: u64,
    pub run: RunId,
    /// Where it goes, if its ending is direct.
    pub next: IpId,
    pub ending: Ending,
    /// The return addresses of its calls, and how many those are.
    pub pushed: [IpId; RUN_CALLS],
    pub pushes: u8,
    /// How many TNT bits it uses.
    pub tnt_bits: u8,
    /// Whether it ends in a return.
    pub returns: bool,
}

impl RunEffect {
    /// An effect to be filled in, for the run that begins at `ip`.
    pub fn begin(epoch: u32, ip: IpId, scanned: &ScannedPeriod, cursor: Cursor) -> Option<Self> {
        let window = window(&scanned.tnt_bits, cursor.tnt, scanned.tips.get(cursor.tip as usize)?);
        Some(Self { key: key(epoch, ip, window), ..Self::default() })
    }

    pub fn epoch(&self) -> u32 {
        (self.key >> (u32::BITS + WINDOW_BITS)) as u32
    }

    fn slot(&self) -> usize {
        slot(IpId((self.key >> WINDOW_BITS) as u32), self.key as u32 % (1 << WINDOW_BITS))
    }
}

/// The next TNT bits, but at most 8 and none from after `tip`, below a leading 1 that shows their number.
/// So taken, not taken and then a TIP is `0b110`. Bits after the TIP would only spread one run over more slots.
#[inline]
fn window(tnt_bits: &[u8], position: u32, tip: &Tip) -> u32 {
    let eight = u32::from(tnt_byte(tnt_bits, position)) | 1 << 8;
    eight >> 8u32.saturating_sub(tip.tnt.wrapping_sub(position))
}

/// From the top: 23 bits of epoch, 32 of the address's id, and 9 of window.
#[inline]
fn key(epoch: u32, ip: IpId, window: u32) -> u64 {
    (u64::from(epoch) << u32::BITS | u64::from(ip.0)) << WINDOW_BITS | u64::from(window)
}

#[inline]
fn slot(ip: IpId, window: u32) -> usize {
    (ip.0.wrapping_mul(HASH_MULTIPLIER) >> (u32::BITS - SLOT_BITS) ^ window) as usize % (1 << SLOT_BITS)
}

/// The effects of recent runs.
pub struct Memo {
    slots: Box<[RunEffect; 1 << SLOT_BITS]>,
}

impl Default for Memo {
    fn default() -> Self {
        // Going through a vector keeps the array off the stack.
        let slots = vec![RunEffect::default(); 1 << SLOT_BITS].into_boxed_slice().try_into();
        Self { slots: slots.unwrap_or_else(|_| unreachable!("the length is the array's")) }
    }
}

/// The state of the walk, which a replay moves on.
pub struct ReplayState<'a> {
    pub ip: &'a mut IpId,
    pub cursor: &'a mut Cursor,
    pub stack: &'a mut ReturnStack,
}

impl Memo {
    /// Epochs beyond this do not fit in a key.
    pub const LAST_EPOCH: u32 = (1 << (u32::BITS - WINDOW_BITS)) - 1;

    pub fn remember(&mut self, effect: RunEffect) {
        self.slots[effect.slot()] = effect;
    }

    /// Adds known runs to `passes` while the cursor's progress stays below `limit`.
    ///
    /// This is the converter's hottest loop. All its state is copied into locals, so that it can stay in registers.
    /// The endings are told apart by a branch: after a TIP the next look-up does not depend on this one, so a CPU that
    /// predicts the branch can overlap the two.
    #[inline(never)]
    pub fn replay(
        &self,
        epoch: u32,
        scanned: &ScannedPeriod,
        limit: u32,
        state: ReplayState,
        passes: &mut Vec<RunId>,
    ) {
        let tnt_bits = scanned.tnt_bits.as_slice();
        let tips = scanned.tips.as_slice();
        let mut ip = *state.ip;
        let mut cursor = *state.cursor;
        let mut local_passes = std::mem::take(passes);
        let ring = &mut state.stack.ring;
        let mut top = state.stack.top;
        let mut depth = state.stack.depth;
        while let Some(tip) = tips.get(cursor.tip as usize) {
            let window = window(tnt_bits, cursor.tnt, tip);
            let effect = &self.slots[slot(ip, window)];
            if effect.key != key(epoch, ip, window) {
                break;
            }
            // Both entries are written whatever the number of calls, which saves a branch. Those above the new top
            // are never read.
            ring[usize::from(top.wrapping_add(1))] = effect.pushed[0];
            ring[usize::from(top.wrapping_add(2))] = effect.pushed[1];
            let pushed_top = top.wrapping_add(effect.pushes);
            let pushed_depth = depth + u32::from(effect.pushes);
            let tnt = cursor.tnt + u32::from(effect.tnt_bits);
            let (next, after) = match effect.ending {
                Ending::Direct => (effect.next, Cursor { tnt, ..cursor }),
                Ending::CompressedReturn if pushed_depth == 0 => break,
                Ending::CompressedReturn => (ring[usize::from(pushed_top)], Cursor { tnt, ..cursor }),
                Ending::Tip => (tip.ip, Cursor { tnt: tip.tnt, tip: cursor.tip + 1 }),
                // The TIP was deferred and then lost, so a flow event comes in its stead, with bits still before it.
                Ending::DeferredTip if tip.ip == IpId::NONE => break,
                Ending::DeferredTip => (tip.ip, Cursor { tnt, tip: cursor.tip + 1 }),
            };
            // This also catches an `Ending::Tip` that met a flow event's placeholder, since no event is before the
            // limit.
            if after.progress() >= limit {
                break;
            }
            local_passes.push(effect.run);
            ip = next;
            cursor = after;
            top = pushed_top.wrapping_sub(effect.returns.into());
            depth = pushed_depth.saturating_sub(effect.returns.into()).min(STACK_DEPTH);
        }
        *state.ip = ip;
        *state.cursor = cursor;
        state.stack.top = top;
        state.stack.depth = depth;
        *passes = local_passes;
    }
}
