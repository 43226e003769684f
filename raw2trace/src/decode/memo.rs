//! The fast path: a place and the next 8 outcomes give a whole run, and its effect on the return stack.

use std::hint::select_unpredictable;

use ptrec_trace::RunId;

use super::path::RUN_CALLS;
use super::places::Place;
use super::scan::{Cursor, Tokens, window};

const SLOT_BITS: u32 = 15;
/// Twice what the hardware keeps.
const STACK_DEPTH: u32 = 128;

/// The places that compressed returns go back to. Like perf's, it is popped by every return.
pub struct ReturnStack {
    ring: [Place; 256],
    top: u8,
    depth: u32,
}

impl Default for ReturnStack {
    fn default() -> Self {
        Self { ring: [Place::NONE; 256], top: 0, depth: 0 }
    }
}

impl ReturnStack {
    pub fn clear(&mut self) {
        self.depth = 0;
    }

    pub fn push(&mut self, place: Place) {
        (self.top, self.depth) = (self.top.wrapping_add(1), STACK_DEPTH.min(self.depth + 1));
        self.ring[usize::from(self.top)] = place;
    }

    pub fn pop(&mut self) -> Option<Place> {
        let place = (self.depth > 0).then_some(self.ring[usize::from(self.top)]);
        (self.top, self.depth) = (self.top.wrapping_sub(1), self.depth.saturating_sub(1));
        place
    }
}

/// What a run does.
#[derive(Clone, Copy, Default)]
#[repr(C, align(32))]
pub struct Effect {
    key: u64,
    pub run: RunId,
    /// Where it goes, or none if it ends in a return or an indirect branch.
    pub next: Place,
    pub pushed: [Place; RUN_CALLS],
    pub pushes: u8,
    pub outcomes: u8,
    pub returns: bool,
}

impl Effect {
    /// An effect to be filled in, for the run that begins at `place` with these outcomes.
    pub fn begin(epoch: u32, place: Place, window: u8) -> Self {
        Self { key: key(epoch, place, window), ..Self::default() }
    }
}

#[inline]
fn key(epoch: u32, place: Place, window: u8) -> u64 {
    u64::from(epoch) << 40 | u64::from(place.0) << 8 | u64::from(window)
}

#[inline]
fn slot(place: Place, window: u8) -> usize {
    (place.0.wrapping_mul(0x9e37_79b1) >> (32 - SLOT_BITS) ^ u32::from(window)) as usize
}

/// The effects of recent runs.
pub struct Memo {
    slots: Box<[Effect; 1 << SLOT_BITS]>,
}

impl Default for Memo {
    fn default() -> Self {
        let slots = vec![Effect::default(); 1 << SLOT_BITS].into_boxed_slice().try_into();
        Self { slots: slots.unwrap_or_else(|_| unreachable!("the length is the array's")) }
    }
}

/// Where a walk is.
pub struct Position<'a> {
    pub place: &'a mut Place,
    pub cursor: &'a mut Cursor,
    pub stack: &'a mut ReturnStack,
}

impl Memo {
    /// Epochs beyond this do not fit in a key.
    pub const LAST_EPOCH: u32 = (1 << 24) - 1;

    pub fn remember(&mut self, effect: Effect) {
        self.slots[slot(Place((effect.key >> 8) as u32), effect.key as u8)] = effect;
    }

    /// Adds known runs to `passes` while progress stays below `limit`. Whatever is unusual is left to the caller.
    ///
    /// How a run ends is as hard to predict as the traced program, so the loop selects and does not branch.
    #[inline(never)]
    pub fn replay(&self, epoch: u32, tokens: &Tokens, limit: u32, at: Position, passes: &mut Vec<RunId>) {
        let (outcomes, targets) = (tokens.outcomes.as_slice(), tokens.targets.as_slice());
        let (mut place, mut cursor) = (*at.place, *at.cursor);
        let (ring, mut top, mut depth) = (&mut at.stack.ring, at.stack.top, at.stack.depth);
        while let Some(target) = targets.get(cursor.target as usize) {
            let window = window(outcomes, cursor.outcome);
            let effect = &self.slots[slot(place, window)];
            if effect.key != key(epoch, place, window) {
                break;
            }
            ring[usize::from(top.wrapping_add(1))] = effect.pushed[0];
            ring[usize::from(top.wrapping_add(2))] = effect.pushed[1];
            let (pushed_top, pushed_depth) =
                (top.wrapping_add(effect.pushes), depth + u32::from(effect.pushes));
            let outcome = cursor.outcome + u32::from(effect.outcomes);
            // A return's TIP is never deferred, so a return is compressed if an outcome comes before the next TIP.
            let is_compressed = effect.returns & (outcome < target.outcome);
            let takes_target = (effect.next == Place::NONE) & !is_compressed;
            let unstacked = select_unpredictable(takes_target, target.place, effect.next);
            let next = select_unpredictable(is_compressed, ring[usize::from(pushed_top)], unstacked);
            let after = Cursor {
                outcome: outcome + u32::from(is_compressed),
                target: cursor.target + u32::from(takes_target),
            };
            // A run that returns has at most 7 outcomes, so the return's own is in the window.
            let is_taken = u32::from(window) << effect.outcomes & 0x80 != 0;
            let is_unsound = is_compressed & (!is_taken | (pushed_depth == 0));
            if is_unsound | (outcome > target.outcome) | (next == Place::NONE) | (after.progress() >= limit) {
                break;
            }
            passes.push(effect.run);
            (place, cursor, top) = (next, after, pushed_top.wrapping_sub(effect.returns.into()));
            depth = pushed_depth.saturating_sub(effect.returns.into()).min(STACK_DEPTH);
        }
        (*at.place, *at.cursor, at.stack.top, at.stack.depth) = (place, cursor, top, depth);
    }
}
