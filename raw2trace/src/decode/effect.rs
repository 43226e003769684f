//! Works out what a run does, from its first address and the next TNT bits.

use ptrec_trace::Flow;

use super::cache::{BlockCache, Node};
use super::ips::IpId;
use super::path::{Edge, RUN_BLOCKS, RUN_CALLS, RUN_CONDITIONALS};
use super::return_stack::StackChange;
use super::scan::{Cursor, Tip};

/// How far a run that uses no packet is followed in search of one. Without one it may be part of a cycle.
const SEARCHED_BLOCKS: usize = 256;

/// The next TNT bits, but at most 8 and none from after the next TIP, below a leading 1 that shows their number.
/// So taken, not taken and then a TIP is `0b110`. Bits after the TIP would only spread one run over more windows.
#[derive(Clone, Copy)]
pub struct Window(pub u32);

impl Window {
    /// It has a bit for each conditional branch that a run can hold, and the leading 1.
    pub const BITS: u32 = RUN_CONDITIONALS as u32 + 1;

    /// `bits` has the next bit on top, and `available` of them come before the next TIP.
    #[inline]
    pub fn new(bits: u32, available: u32) -> Self {
        let eight = bits >> (u32::BITS - 8) | 1 << 8;
        Self(eight >> 8u32.saturating_sub(available))
    }
}

/// What says where control goes after a run.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Ending {
    /// [`RunEffect::next`], after all 8 bits and with no call. In tight loops nearly every run is like this.
    #[default]
    Plain,
    /// [`RunEffect::next`], or after a compressed return the stack.
    Known,
    /// The next TIP, before which the run has used all TNT bits.
    Tip,
    /// The next TIP, which the CPU deferred: bits of later branches come before it.
    DeferredTip,
}

/// What a run does to the state of the walk. It is packed so that a slot of the memo has room for it.
#[derive(Clone, Copy, Default)]
#[repr(C, packed(2))]
pub struct RunEffect {
    /// Where it goes, if the code and the window say that.
    pub next: IpId,
    pub stack: StackChange,
    pub ending: Ending,
    /// How many TNT bits it uses.
    pub tnt_bits: u8,
    /// How many TNT bits and TIPs it uses.
    pub progress: u8,
}

impl RunEffect {
    /// Where the walk is after the run, unless that is for the walker to say. `returns_to` is the top of the stack.
    pub fn follow(&self, cursor: Cursor, tip: &Tip, returns_to: IpId) -> Option<(IpId, Cursor)> {
        let uses_tip = self.progress - self.tnt_bits;
        let next = match self.ending {
            // Where the TIP was lost, or the run ends tracing, this is a flow event's placeholder.
            Ending::Tip | Ending::DeferredTip => tip.ip,
            _ if { self.next } == IpId::NONE => returns_to,
            _ => self.next,
        };
        let after =
            Cursor { tnt: cursor.tnt + u32::from(self.tnt_bits), tip: cursor.tip + u32::from(uses_tip) };
        (next != IpId::NONE).then_some((next, after))
    }

    /// Follows the run that begins at `ip`, by the rule of [`PathBuilder::step`](super::path::PathBuilder::step), and
    /// leaves its steps in `edges`. Gives `None` for a run that needs a note or a gap, or holds only in this scope.
    #[inline]
    pub fn find<'e>(
        cache: &mut BlockCache,
        mut ip: IpId,
        window: Window,
        edges: &'e mut [Edge; RUN_BLOCKS],
    ) -> Option<(Self, &'e [Edge])> {
        let available = window.0.ilog2();
        // The next bit is the top one.
        let mut bits = window.0.checked_shl(u32::BITS - available).unwrap_or(0);
        let (mut used, mut calls, mut length) = (0u32, 0usize, 0usize);
        // Every block writes the next entry, and only a call keeps it. That saves a branch.
        let mut pushed = [IpId::NONE; RUN_CALLS];
        let last = loop {
            let node = cache.lasting_node(ip).filter(|node| !node.begins_run || length == 0)?;
            let is_conditional = node.flow == Flow::Conditional;
            let taken = (node.flow != Flow::Next) & (!is_conditional | (bits >> (u32::BITS - 1) == 1));
            edges[length] = Edge::new(&node, taken);
            length += 1;
            pushed[calls] = node.next;
            calls += usize::from(node.pushes);
            used += u32::from(is_conditional);
            bits <<= u32::from(is_conditional);
            ip = std::hint::select_unpredictable(taken, node.target, node.next);
            if used > available {
                return None;
            }
            if !node.is_direct()
                | (used == u32::from(RUN_CONDITIONALS))
                | (calls == RUN_CALLS)
                | (length == RUN_BLOCKS)
            {
                break node;
            }
        };
        let has_bit = used < available;
        let mut effect = Self { next: ip, stack: StackChange::push(&pushed[..calls]), ..Self::default() };
        if last.flow == Flow::Return {
            // A run with a return has at most one call, and the two undo each other.
            effect.stack = if calls == 0 { StackChange::POP } else { StackChange::push(&[]) };
            effect.next = if calls == 0 { IpId::NONE } else { pushed[0] };
            used += u32::from(has_bit);
        }
        effect.tnt_bits = used as u8;
        effect.ending = match last.flow {
            _ if last.is_far() => return None,
            _ if last.is_direct() && used == 0 && !leads_to_packet(cache, ip) => return None,
            _ if last.is_direct() && used == u32::from(RUN_CONDITIONALS) && calls == 0 => Ending::Plain,
            _ if last.is_direct() => Ending::Known,
            // Such a run has at most 7 bits, so its window shows that no more come before the TIP.
            _ if !has_bit => Ending::Tip,
            // A return's TIP is never deferred, so the bit is its own, and must say that it was taken.
            Flow::Return if bits >> (u32::BITS - 1) == 0 => return None,
            Flow::Return => Ending::Known,
            _ => Ending::DeferredTip,
        };
        effect.progress =
            effect.tnt_bits + u8::from(matches!(effect.ending, Ending::Tip | Ending::DeferredTip));
        Some((effect, &edges[..length]))
    }
}

/// Whether the code at `ip` soon comes to a branch that needs a packet. A replay would never leave a cycle without one.
fn leads_to_packet(cache: &mut BlockCache, ip: IpId) -> bool {
    let first = cache.lasting_node(ip);
    let nodes = std::iter::successors(first, |node: &Node| cache.lasting_node(node.static_successor()?));
    nodes.take(SEARCHED_BLOCKS).any(|node| node.needs_packet())
}
