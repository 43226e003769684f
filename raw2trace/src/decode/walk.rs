//! Our decoder: known runs at a stroke, and the rest block by block.

use ptrec_trace::{Flow, GapCause};

use super::code::Node;
use super::follower::Follower;
use super::memo::{Effect, Ending, Memo, Position, ReturnStack};
use super::path::NoteKind;
use super::places::Place;
use super::scan::{Cursor, Stop, StopKind, Target, window};

/// Walks the segment whose tokens the follower holds.
pub fn walk(follower: &mut Follower, memo: &mut Memo) {
    let (stack, idle) = Default::default();
    let mut walker = Walker { follower, memo, stack, effect: None, idle, forgot_calls: None };
    for index in 0..walker.follower.tokens.stops.len() {
        let stop = walker.follower.tokens.stops[index];
        while let Err(cause) = walker.walk_to(&stop) {
            walker.recover(cause, &stop);
        }
        walker.arrive(&stop, index);
    }
}

struct Walker<'w, 'a, 's> {
    follower: &'w mut Follower<'a, 's>,
    memo: &'w mut Memo,
    stack: ReturnStack,
    /// What the open run has done so far, if it is fit to remember.
    effect: Option<Effect>,
    idle: IdleRuns,
    /// The latest gap, which also explains a compressed return without its call.
    forgot_calls: Option<GapCause>,
}

/// Runs that used no packet. They may form a circle that replay would never leave, so they are remembered only once
/// the walk has gone on from them to a packet.
#[derive(Default)]
struct IdleRuns {
    effects: Vec<Effect>,
    at: Cursor,
}

/// Notices a walk that goes round without using packets, by Brent's method.
#[derive(Default)]
pub struct Circling {
    progress: u32,
    steps: u64,
    seen: Place,
}

impl Circling {
    pub fn detect(&mut self, place: Place, cursor: Cursor) -> bool {
        if cursor.progress() != self.progress {
            *self = Self { progress: cursor.progress(), ..Self::default() };
        }
        let is_back = self.seen == place;
        self.steps += 1;
        if self.steps.is_power_of_two() {
            self.seen = place;
        }
        is_back
    }
}

impl Walker<'_, '_, '_> {
    /// Uses the outcomes and targets before a stop, and goes on to the instruction that it is about.
    fn walk_to(&mut self, stop: &Stop) -> Result<(), GapCause> {
        let mut circling = Circling::default();
        self.effect = None;
        self.idle.effects.clear();
        while self.follower.place != Place::NONE {
            if self.follower.path.is_between_runs() {
                self.replay(stop);
            }
            let is_drained = self.follower.cursor == stop.cursor;
            let goal = match stop.kind {
                _ if !is_drained => None,
                StopKind::Interrupt { from: goal, .. }
                | StopKind::Transaction(goal, _)
                | StopKind::Sync(Some(goal)) => Some(goal),
                StopKind::Disable(_) | StopKind::Guest => None,
                _ => return Ok(()),
            };
            if goal.is_some() && goal == self.follower.address() {
                return Ok(());
            }
            if circling.detect(self.follower.place, self.follower.cursor) {
                return Err(if matches!(stop.kind, StopKind::Overflow | StopKind::End) {
                    GapCause::UncountedLoop
                } else {
                    GapCause::Mismatch
                });
            }
            let node = self.follower.node()?;
            if let Some(part) = goal.and_then(|goal| self.follower.before(node, goal)) {
                self.follower.step(&part, false, part.next);
                return Ok(());
            }
            if is_drained && let Some(to) = self.disables(&node, stop.kind) {
                self.leave(&node);
                self.follower.disable(&node, to);
                return Ok(());
            }
            self.step(&node, stop)?;
        }
        if self.follower.cursor == stop.cursor { Ok(()) } else { Err(GapCause::Mismatch) }
    }

    /// If tracing ends at this block: where control went, if that is known.
    fn disables(&self, node: &Node, stop: StopKind) -> Option<Option<ptrec_raw::Address>> {
        let to = match stop {
            StopKind::Disable(to) => to,
            StopKind::Guest => None,
            _ => return None,
        };
        let needs_no_packet = matches!(node.flow, Flow::Next | Flow::Jump | Flow::Call);
        let next = if node.flow == Flow::Next { node.next } else { node.target };
        if !needs_no_packet {
            return Some(to);
        }
        // Erratum SKL014: a direct branch out of the filter may leave its target out.
        let next = self.follower.code.places.address(next);
        to.map_or_else(|| self.follower.is_filtered_out(next), |to| to == next).then_some(Some(next))
    }

    fn replay(&mut self, stop: &Stop) {
        let follower = &mut *self.follower;
        follower.pass_marks();
        follower.narrow_scope();
        let limit = stop.cursor.progress().min(follower.next_mark()).min(follower.scope_holds.end);
        let epoch = follower.code.epoch;
        let at =
            Position { place: &mut follower.place, cursor: &mut follower.cursor, stack: &mut self.stack };
        self.memo.replay(epoch, follower.tokens, limit, at, &mut follower.path.passes);
        if std::mem::replace(&mut self.idle.at, follower.cursor) != follower.cursor {
            self.idle.effects.drain(..).for_each(|effect| self.memo.remember(effect));
        }
        self.effect = Effect::begin(epoch, follower.place, follower.tokens, follower.cursor);
    }

    /// Applies a block to the return stack, and gives what a return pops.
    fn leave(&mut self, node: &Node) -> Option<Place> {
        if node.pushes {
            self.stack.push(node.next);
        }
        (node.flow == Flow::Return).then(|| self.stack.pop())?
    }

    fn step(&mut self, node: &Node, stop: &Stop) -> Result<(), GapCause> {
        let popped = self.leave(node);
        let Follower { tokens, cursor, .. } = &mut *self.follower;
        let target = tokens.targets[cursor.target as usize];
        let outcome =
            (cursor.outcome < target.outcome).then(|| window(&tokens.outcomes, cursor.outcome) >= 0x80);
        let (taken, next) = match (node.flow, outcome) {
            (Flow::Next, _) => (false, node.next),
            (Flow::Jump | Flow::Call, _) => (true, node.target),
            (Flow::Conditional, Some(taken)) => (taken, if taken { node.target } else { node.next }),
            (Flow::Return, Some(true)) => {
                (true, popped.ok_or_else(|| self.forgot_calls.clone().unwrap_or(GapCause::Mismatch))?)
            }
            (Flow::Conditional, None) | (Flow::Return, Some(false)) => return Err(GapCause::Mismatch),
            _ if target.place != Place::NONE => (true, target.place),
            // The TIP was deferred, and then lost.
            _ if stop.kind == StopKind::Overflow => return Err(GapCause::Overflow),
            _ if stop.kind == StopKind::End => return Err(GapCause::CutShort),
            _ => return Err(GapCause::Mismatch),
        };
        let is_static = node.flow.is_direct() || node.flow == Flow::Next;
        let takes_outcome =
            node.flow == Flow::Conditional || (node.flow == Flow::Return && outcome.is_some());
        cursor.outcome += u32::from(takes_outcome);
        cursor.target += u32::from(!is_static && !takes_outcome);

        let Follower { code, path, .. } = &*self.follower;
        self.effect.take_if(|effect| {
            effect.epoch() != code.epoch || code.is_mixed || (node.begins_run && !path.is_between_runs())
        });
        let run = self.follower.step(node, taken, next);
        if let Some(effect) = &mut self.effect {
            effect.outcomes += u8::from(takes_outcome);
            if node.pushes {
                effect.pushed[usize::from(effect.pushes)] = node.next;
                effect.pushes += 1;
            }
            if let Some(run) = run {
                (effect.run, effect.returns) = (run, node.flow == Flow::Return);
                (effect.next, effect.ending) = match outcome {
                    _ if is_static => (next, Ending::Direct),
                    _ if takes_outcome => (Place::NONE, Ending::Compressed),
                    // A run that ends so has at most 7 outcomes, so its window shows whether more follow.
                    None => (Place::NONE, Ending::Target),
                    Some(_) => (Place::NONE, Ending::DeferredTarget),
                };
                if is_static && effect.outcomes == 0 {
                    self.idle.effects.push(*effect);
                } else {
                    self.memo.remember(*effect);
                }
            }
        }
        Ok(())
    }

    /// Marks a gap, and skips to the first TIP from which the path is sure again, or else to the stop.
    fn recover(&mut self, cause: GapCause, stop: &Stop) {
        let follower = &mut *self.follower;
        let was_kernel = follower.address().map(|address| address.is_kernel());
        self.forgot_calls = Some(cause.clone());
        follower.lose(cause);
        self.stack.clear();
        // Hardware may defer a TIP, which then follows outcomes that are later than its branch, and without the code
        // nothing says how many. A change of privilege is taken to be in its place, so that the user code after a hole
        // in the kernel's survives. Intel's manual does not promise that, so it is not relied on for a CPU that holds
        // packets back for long enough to write long TNTs.
        let far_tips_are_in_order = !follower.tokens.has_long_tnt;
        let is_sure = |Target { outcome, place }| {
            outcome == follower.cursor.outcome
                || follower.code.source.hardware.is_none()
                || (far_tips_are_in_order
                    && was_kernel == Some(!follower.code.places.address(place).is_kernel()))
        };
        let mut targets =
            (follower.cursor.target..stop.cursor.target).map(|at| (at, follower.tokens.targets[at as usize]));
        match targets.find(|(_, target)| is_sure(*target)) {
            Some((at, target)) => {
                follower.cursor = Cursor { outcome: target.outcome, target: at + 1 };
                follower.pass_marks();
                follower.enable(target.place, follower.cursor.progress());
            }
            None => follower.cursor = stop.cursor,
        }
    }

    fn arrive(&mut self, stop: &Stop, index: usize) {
        let follower = &mut *self.follower;
        match stop.kind {
            StopKind::Enable(place) => {
                follower.catch_up(stop.offset);
                follower.enable(place, stop.cursor.progress() + 1);
            }
            StopKind::Interrupt { to, aborts, .. } => {
                follower.catch_up(stop.offset);
                // Erratum SKD022: a VM entry that ends tracing looks like an interrupt before it.
                if to.is_none()
                    && follower.code.source.cpu.is_some()
                    && follower.place != Place::NONE
                    && let Ok(node) = follower.node()
                    && follower.code.block(node.block).is_vm_entry()
                {
                    follower.disable(&node, None);
                } else {
                    follower.interrupt(to, aborts, index);
                }
            }
            StopKind::Transaction(_, step) => follower.path.note(NoteKind::Transaction(step)),
            StopKind::Overflow | StopKind::Guest => {
                follower.lose(if stop.kind == StopKind::Guest {
                    GapCause::Guest
                } else {
                    GapCause::Overflow
                });
                self.stack.clear();
            }
            StopKind::Disable(_) => {}
            StopKind::Sync(_) | StopKind::Malformed | StopKind::End => follower.end_segment(stop.kind),
        }
        follower.cursor = Cursor { target: stop.cursor.target + 1, ..stop.cursor };
    }
}
