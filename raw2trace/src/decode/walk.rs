//! Our decoder: follows the code through one scanned PSB period.
//!
//! The period's flow events divide it. Between two of them only TNT bits and TIPs steer, and the walk alternates
//! between two ways of using those. [`Memo::replay`] takes whole runs that need no note. Where it stops, the walker
//! goes block by block to the end of one run. Once the bits and TIPs before a flow event are used up, the walk goes on
//! through direct branches to the instruction that the event is about.
//!
//! The walker never guesses. A missing block, or a packet of the wrong kind for its branch, becomes a gap, and the path
//! resumes only at an address from which the following packets are sure to be in step: see [`Walker::recover`].

use ptrec_raw::Address;
use ptrec_trace::{Flow, GapCause};

use super::cache::Node;
use super::cycle::CycleDetector;
use super::follower::Follower;
use super::ips::IpId;
use super::memo::Memo;
use super::path::NoteKind;
use super::scan::{Cursor, FlowEvent, FlowEventKind, Tip};
use super::tnt::is_taken;

/// Walks the period that the follower has scanned.
pub fn walk(follower: &mut Follower, memo: &mut Memo) {
    // Returns are never compressed across a PSB.
    memo.stack.clear();
    let mut walker = Walker { follower, memo, latest_gap: None };
    for index in 0..walker.follower.scanned.flow_events.len() {
        let event = walker.follower.scanned.flow_events[index];
        while let Err(cause) = walker.walk_to(&event) {
            walker.recover(cause, &event);
        }
        walker.apply(&event, index);
    }
}

struct Walker<'w, 'a, 's> {
    follower: &'w mut Follower<'a, 's>,
    memo: &'w mut Memo,
    /// The cause of the latest gap. Calls in it were missed, so it also explains a compressed return without a call.
    latest_gap: Option<GapCause>,
}

/// Tracing ended at a block's last instruction.
struct Disabling {
    /// Where that instruction went, if this is known.
    to: Option<Address>,
}

/// How a block was left.
#[derive(Clone, Copy)]
struct BlockExit {
    taken: bool,
    next: IpId,
}

impl Walker<'_, '_, '_> {
    /// Uses the TNT bits and TIPs before a flow event, and goes on to the instruction that it is about.
    fn walk_to(&mut self, event: &FlowEvent) -> Result<(), GapCause> {
        let mut cycle_detector = CycleDetector::default();
        while self.follower.ip != IpId::NONE {
            if self.follower.path.is_between_runs() {
                self.replay(event);
            }
            let is_drained = self.follower.cursor == event.cursor;
            // An event's address may be passed many times. It means the first time after the last packet before it.
            let goal = match event.kind {
                _ if !is_drained => None,
                FlowEventKind::Async { from: goal, .. }
                | FlowEventKind::Transaction(goal, _)
                | FlowEventKind::NextPsb(Some(goal)) => Some(goal),
                FlowEventKind::Disable(_) | FlowEventKind::Guest => None,
                // Nothing says how far the thread ran after the last packet, so the path ends there.
                _ => return Ok(()),
            };
            if goal.is_some() && goal == self.follower.address() {
                return Ok(());
            }
            if cycle_detector.detect(self.follower.ip, self.follower.cursor) {
                return Err(if matches!(event.kind, FlowEventKind::Overflow | FlowEventKind::End) {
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
            if is_drained && let Some(Disabling { to }) = self.disabling(&node, event.kind) {
                self.update_stack(&node);
                self.follower.disable(&node, to);
                return Ok(());
            }
            let exit = self.take_branch(&node, event)?;
            self.follower.step(&node, exit.taken, exit.next);
        }
        // While tracing is off there can be no branches.
        if self.follower.cursor == event.cursor { Ok(()) } else { Err(GapCause::Mismatch) }
    }

    /// Whether the event that comes next ends tracing at this block.
    ///
    /// A TIP.PGD stands in for the packet of the next branch that needs one. It may also belong to a direct branch that
    /// leaves an address filter's range, and then it names that branch's target.
    fn disabling(&self, node: &Node, event: FlowEventKind) -> Option<Disabling> {
        let to = match event {
            FlowEventKind::Disable(to) => to,
            FlowEventKind::Guest => None,
            _ => return None,
        };
        let Some(next) = node.static_successor() else { return Some(Disabling { to }) };
        let next = self.follower.cache.ips.address(next);
        let leaves_filter = match to {
            Some(to) => to == next,
            // Erratum SKL014: the packet for a direct branch out of the filter may lack its target.
            None => self.follower.is_filtered_out(next),
        };
        leaves_filter.then_some(Disabling { to: Some(next) })
    }

    /// Lets the memo go as far as it can.
    fn replay(&mut self, event: &FlowEvent) {
        let follower = &mut *self.follower;
        follower.pass_annotations();
        follower.narrow_scope();
        let limit = event.cursor.progress().min(follower.next_annotation()).min(follower.scope_holds.end);
        self.memo.replay(follower, limit);
    }

    /// Applies a block's call or return to the return stack, and gives what a return pops.
    fn update_stack(&mut self, node: &Node) -> Option<IpId> {
        if node.pushes {
            self.memo.stack.push(node.next);
        }
        if node.flow == Flow::Return { self.memo.stack.pop() } else { None }
    }

    /// Works out how a block was left, and moves the cursor past the packet that says so.
    #[inline]
    fn take_branch(&mut self, node: &Node, event: &FlowEvent) -> Result<BlockExit, GapCause> {
        let popped = self.update_stack(node);
        let Follower { scanned, cursor, .. } = &mut *self.follower;
        let tip = scanned.tips[cursor.tip as usize];
        let bit = (cursor.tnt < tip.tnt).then(|| is_taken(&scanned.tnt_bits, cursor.tnt));
        let (taken, next) = match (node.flow, bit) {
            (Flow::Next, _) => (false, node.next),
            (Flow::Jump | Flow::Call, _) => (true, node.target),
            (Flow::Conditional, Some(taken)) => (taken, if taken { node.target } else { node.next }),
            // A return's TIP is never deferred, so if a bit comes first, the return was compressed.
            (Flow::Return, Some(true)) => {
                (true, popped.ok_or_else(|| self.latest_gap.clone().unwrap_or(GapCause::Mismatch))?)
            }
            (Flow::Conditional, None) | (Flow::Return, Some(false)) => return Err(GapCause::Mismatch),
            // Any other branch takes the next TIP, even if bits come before that. It was then deferred.
            _ if tip.ip != IpId::NONE => (true, tip.ip),
            // The TIP was deferred, and then lost.
            _ if event.kind == FlowEventKind::Overflow => return Err(GapCause::Overflow),
            _ if event.kind == FlowEventKind::End => return Err(GapCause::CutShort),
            _ => return Err(GapCause::Mismatch),
        };
        let uses_tnt_bit = node.flow == Flow::Conditional || (node.flow == Flow::Return && bit.is_some());
        cursor.tnt += u32::from(uses_tnt_bit);
        cursor.tip += u32::from(!node.is_direct() && !uses_tnt_bit);
        Ok(BlockExit { taken, next })
    }

    /// Marks a gap, and skips to the first TIP from which the path is sure again, or else to the flow event.
    ///
    /// A TIP gives an address, but resuming there also takes knowing which TNT bits belong after it. A deferred TIP
    /// follows bits that are later than its branch, and without the code nothing says how many. So a TIP will do if:
    ///
    /// - the source never defers TIPs; or
    /// - no unused bits come before it; or
    /// - it changes between kernel and user code. This lets the user code after a hole in the kernel's survive. Intel's
    ///   manual does not promise that such a TIP is in order, so it is not relied on for a CPU that holds packets back
    ///   for long enough to write long TNTs.
    fn recover(&mut self, cause: GapCause, event: &FlowEvent) {
        let follower = &mut *self.follower;
        let was_kernel = follower.address().map(|address| address.is_kernel());
        self.latest_gap = Some(cause.clone());
        follower.lose(cause);
        self.memo.stack.clear();
        let is_sure = |Tip { tnt, ip, .. }| {
            let changes_privilege = || was_kernel == Some(!follower.cache.ips.address(ip).is_kernel());
            !follower.inputs.capabilities.may_defer_tips
                || tnt == follower.cursor.tnt
                || (!follower.scanned.has_long_tnt && changes_privilege())
        };
        let tips = &follower.scanned.tips;
        match (follower.cursor.tip..event.cursor.tip).find(|index| is_sure(tips[*index as usize])) {
            Some(index) => {
                let tip = tips[index as usize];
                follower.cursor = Cursor { tnt: tip.tnt, tip: index + 1 };
                follower.pass_annotations();
                follower.enable(tip.ip, follower.cursor.progress());
            }
            None => follower.cursor = event.cursor,
        }
    }

    /// Applies the flow event with this index, which the walk has reached.
    fn apply(&mut self, event: &FlowEvent, index: usize) {
        let follower = &mut *self.follower;
        match event.kind {
            FlowEventKind::Enable(ip) => {
                follower.catch_up(event.offset);
                follower.enable(ip, event.cursor.progress() + 1);
            }
            FlowEventKind::Async { to, cause, .. } => {
                follower.catch_up(event.offset);
                // Erratum SKD022: a VM entry that ends tracing looks like an interrupt before it.
                if to.is_none()
                    && follower.inputs.capabilities.errata_of.is_some()
                    && follower.ip != IpId::NONE
                    && let Ok(node) = follower.node()
                    && follower.cache.body(node.block).is_vm_entry()
                {
                    follower.disable(&node, None);
                } else {
                    follower.async_branch(to, cause, index);
                }
            }
            FlowEventKind::Transaction(_, step) => follower.path.note(NoteKind::Transaction(step)),
            FlowEventKind::Overflow => {
                follower.lose(GapCause::Overflow);
                self.memo.stack.clear();
            }
            FlowEventKind::Guest => {
                follower.lose(GapCause::Guest);
                self.memo.stack.clear();
            }
            // `walk_to` has dealt with it, since it belongs to a branch.
            FlowEventKind::Disable(_) => {}
            FlowEventKind::NextPsb(_) | FlowEventKind::Malformed | FlowEventKind::End => {
                follower.end_period(event.kind)
            }
        }
        follower.cursor = event.cursor_after();
    }
}
