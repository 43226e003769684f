//! The addresses that compressed returns go back to.

use std::hint::select_unpredictable;

use super::ips::IpId;
use super::path::RUN_CALLS;

/// Two stacks are taken to differ if they share no frame within this depth.
const COMPARED_FRAMES: usize = 32;

/// A call, and the frame that was on top before it.
#[derive(Clone, Copy, Default)]
struct Frame {
    returns_to: IpId,
    below: u32,
}

/// The whole state of a stack, which stays valid while the stack goes on changing.
#[derive(Clone, Copy, Default)]
pub struct StackState {
    /// The index of the top frame. Frame 0 stands for no call, and lies below itself.
    top: u32,
}

/// Like the CPU's and perf's, it is popped by every return, compressed or not.
///
/// A return leaves its frame where it is, and a call adds a new one. So an earlier state is just an index, and the memo
/// can compare it with the current one, or go on from it.
pub struct ReturnStack {
    frames: Vec<Frame>,
    /// How many of the frames are in use. The rest is room.
    used: u32,
    pub state: StackState,
}

impl Default for ReturnStack {
    fn default() -> Self {
        Self { frames: vec![Frame::default()], used: 1, state: StackState::default() }
    }
}

impl ReturnStack {
    /// Empties it. Earlier states are no longer valid.
    pub fn clear(&mut self) {
        (self.used, self.state) = (1, StackState::default());
    }

    /// Where the next return goes, or [`IpId::NONE`].
    #[inline]
    pub fn top(&self) -> IpId {
        self.frames[self.state.top as usize].returns_to
    }

    /// Whether it has the same addresses as it had in an earlier state.
    pub fn is_as_in(&self, earlier: StackState) -> bool {
        let (mut now, mut then) = (self.state.top, earlier.top);
        for _ in 0..COMPARED_FRAMES {
            let (one, other) = (self.frames[now as usize], self.frames[then as usize]);
            if now == then || one.returns_to != other.returns_to {
                break;
            }
            (now, then) = (one.below, other.below);
        }
        now == then
    }

    pub fn apply(&mut self, change: StackChange) {
        while !self.try_apply(&change) {
            self.frames.resize(2 * self.frames.len(), Frame::default());
        }
    }

    /// Gives whether there was room. Both new frames are written whatever the number of calls, which saves branches.
    #[inline(always)]
    pub fn try_apply(&mut self, change: &StackChange) -> bool {
        let (top, used) = (self.state.top, self.used);
        let below = self.frames[top as usize].below;
        let Some(room) = self.frames.get_mut(used as usize..used as usize + RUN_CALLS) else { return false };
        let [first, second] = change.pushed;
        room.copy_from_slice(&[
            Frame { returns_to: first, below: top },
            Frame { returns_to: second, below: used },
        ]);
        self.used += u32::from(change.pushes);
        self.state.top = select_unpredictable(
            change.pops,
            below,
            select_unpredictable(change.pushes == 0, top, self.used - 1),
        );
        true
    }

    pub fn push(&mut self, ip: IpId) {
        self.apply(StackChange::push(&[ip]));
    }

    pub fn pop(&mut self) -> Option<IpId> {
        let ip = self.top();
        self.apply(StackChange::POP);
        (ip != IpId::NONE).then_some(ip)
    }
}

/// A few calls or one return, in a form that takes no branch to apply.
///
/// It is packed so that a slot of the memo has room for it.
#[derive(Clone, Copy, Default)]
#[repr(C, packed(2))]
pub struct StackChange {
    pushed: [IpId; RUN_CALLS],
    pushes: u8,
    pops: bool,
}

impl StackChange {
    pub const POP: Self = Self { pushed: [IpId::NONE; _], pushes: 0, pops: true };

    #[inline]
    pub fn push(calls: &[IpId]) -> Self {
        let pushed = std::array::from_fn(|call| calls.get(call).copied().unwrap_or(IpId::NONE));
        Self { pushed, pushes: calls.len() as u8, pops: false }
    }

    #[inline]
    pub fn is_none(&self) -> bool {
        self.pushes | u8::from(self.pops) == 0
    }
}
