//! The fast path: a place and the next 8 outcomes, or all before the next TIP, give a whole run, and its effect on the return stack.

use ptrec_trace::RunId;

use super::path::RUN_CALLS;
use super::places::Place;
use super::scan::{Cursor, Target, Tokens};

const SLOT_BITS: u32 = 15;
const WINDOW_BITS: u32 = 9;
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

/// What says where a run goes.
#[derive(Clone, Copy, Default)]
pub enum Ending {
    #[default]
    Direct,
    /// The return stack.
    Compressed,
    /// The next target, before which no outcomes are left.
    Target,
    /// The next target, before which some may be.
    DeferredTarget,
}

/// What a run does.
#[derive(Clone, Copy, Default)]
#[repr(C, align(32))]
pub struct Effect {
    key: u64,
    pub run: RunId,
    /// Where it goes, if its ending is direct.
    pub next: Place,
    pub ending: Ending,
    pub pushed: [Place; RUN_CALLS],
    pub pushes: u8,
    pub outcomes: u8,
    pub returns: bool,
}

impl Effect {
    /// An effect to be filled in, for the run that begins at `place`.
    pub fn begin(epoch: u32, place: Place, tokens: &Tokens, cursor: Cursor) -> Option<Self> {
        let window = window(&tokens.outcomes, cursor.outcome, tokens.targets.get(cursor.target as usize)?);
        Some(Self { key: key(epoch, place, window), ..Self::default() })
    }

    pub fn epoch(&self) -> u32 {
        (self.key >> (32 + WINDOW_BITS)) as u32
    }
}

/// Up to 8 outcomes before a target, below a leading 1. Later ones would only spread a run over more slots.
#[inline]
fn window(outcomes: &[u8], position: u32, target: &Target) -> u32 {
    let eight = u32::from(super::scan::window(outcomes, position)) | 1 << 8;
    eight >> 8u32.saturating_sub(target.outcome.wrapping_sub(position))
}

#[inline]
fn key(epoch: u32, place: Place, window: u32) -> u64 {
    (u64::from(epoch) << 32 | u64::from(place.0)) << WINDOW_BITS | u64::from(window)
}

#[inline]
fn slot(place: Place, window: u32) -> usize {
    (place.0.wrapping_mul(0x9e37_79b1) >> (32 - SLOT_BITS) ^ window) as usize % (1 << SLOT_BITS)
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
    pub const LAST_EPOCH: u32 = (1 << (32 - WINDOW_BITS)) - 1;

    pub fn remember(&mut self, effect: Effect) {
        let (place, window) =
            (Place((effect.key >> WINDOW_BITS) as u32), effect.key as u32 % (1 << WINDOW_BITS));
        self.slots[slot(place, window)] = effect;
    }

    /// Adds known runs to `passes` while progress stays below `limit`. Whatever is unusual is left to the caller.
    ///
    /// After a TIP the next look-up does not depend on this one, so branching lets the CPU overlap them.
    #[inline(never)]
    pub fn replay(&self, epoch: u32, tokens: &Tokens, limit: u32, at: Position, passes: &mut Vec<RunId>) {
        let (outcomes, targets) = (tokens.outcomes.as_slice(), tokens.targets.as_slice());
        let (mut place, mut cursor, mut kept) = (*at.place, *at.cursor, std::mem::take(passes));
        let (ring, mut top, mut depth) = (&mut at.stack.ring, at.stack.top, at.stack.depth);
        while let Some(target) = targets.get(cursor.target as usize) {
            let window = window(outcomes, cursor.outcome, target);
            let effect = &self.slots[slot(place, window)];
            if effect.key != key(epoch, place, window) {
                break;
            }
            ring[usize::from(top.wrapping_add(1))] = effect.pushed[0];
            ring[usize::from(top.wrapping_add(2))] = effect.pushed[1];
            let pushed_top = top.wrapping_add(effect.pushes);
            let pushed_depth = depth + u32::from(effect.pushes);
            let outcome = cursor.outcome + u32::from(effect.outcomes);
            let (next, after) = match effect.ending {
                Ending::Direct => (effect.next, Cursor { outcome, ..cursor }),
                Ending::Compressed if pushed_depth == 0 => break,
                Ending::Compressed => (ring[usize::from(pushed_top)], Cursor { outcome, ..cursor }),
                Ending::Target => {
                    (target.place, Cursor { outcome: target.outcome, target: cursor.target + 1 })
                }
                // The TIP was deferred and then lost, so the next target is a stop, with outcomes still before it.
                Ending::DeferredTarget if target.place == Place::NONE => break,
                Ending::DeferredTarget => (target.place, Cursor { outcome, target: cursor.target + 1 }),
            };
            // Any other target without a place is a stop, which lies at or past the limit.
            if after.progress() >= limit {
                break;
            }
            kept.push(effect.run);
            (place, cursor, top) = (next, after, pushed_top.wrapping_sub(effect.returns.into()));
            depth = pushed_depth.saturating_sub(effect.returns.into()).min(STACK_DEPTH);
        }
        (*at.place, *at.cursor, at.stack.top, at.stack.depth, *passes) = (place, cursor, top, depth, kept);
    }
}
