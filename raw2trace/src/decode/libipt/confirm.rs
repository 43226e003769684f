//! Checks our decoder's path against libipt's blocks as they come, without building a second path.
//!
//! Building a path block by block costs more than libipt itself. So `--verify` first tries this check. It accepts a
//! period only if libipt gives exactly our instructions, and each branch goes where our path says that it does. It
//! never reports a difference: whatever it does not accept is decoded again and [compared](crate::decode::verify) in
//! full. So it need not know about gaps, counted loops, guests, or code that changes with time.

use std::cell::Cell;
use std::hint::select_unpredictable;

use ptrec_raw::Address;
use ptrec_trace::{Flow, RunId};

use super::ffi::{BlockDecoder, LibiptError, LibiptItem};
use super::{Libipt, read_code, with_mode, with_stop};
use crate::decode::block::Block;
use crate::decode::cache::CodeScope;
use crate::decode::follower::Follower;
use crate::decode::path::{Edge, NoteKind};

impl Libipt {
    /// Whether libipt finds just the path that the follower has for its latest period.
    pub fn confirms(&mut self, follower: &Follower, period: &[u8]) -> bool {
        let Some(start) = follower.path.periods.last() else { return false };
        let is_special = follower.path.notes[start.note..]
            .iter()
            .any(|note| matches!(note.kind, NoteKind::Gap(_) | NoteKind::Repeat(_)));
        let Some(((_, Some(first)), later)) = follower.period_scopes.split_first() else { return false };
        if is_special || follower.inputs.has_guests() || later.iter().any(|(_, scope)| scope.is_none()) {
            return false;
        }
        // Only code that is the same in all generations is mapped, so only a new address space is in the way.
        let has_one_space = later.iter().all(|(_, scope)| scope.is_some_and(|it| it.spaces == first.spaces));
        let is_mapped = has_one_space && self.map(follower.inputs.memory, first.spaces, period);
        let scope = Cell::new(*first);
        let read =
            |address, buffer: &mut [u8]| read_code(follower.inputs.memory, scope.get(), address, buffer);
        let mut packets = with_stop(follower.scanned, period);
        let psb = with_mode(&mut packets, period);
        let errata_of = follower.inputs.capabilities.errata_of;
        let mut decoder =
            BlockDecoder::new(&packets[psb..], errata_of, &self.sections, self.mapped(is_mapped), &read);
        let mut expected = Expected {
            follower,
            passes: &follower.path.passes[start.pass..],
            edges: &[],
            scopes: later,
            scope: &scope,
            matched: 0,
            next: None,
        };
        expected.matches(&mut decoder).is_some()
    }
}

/// What is left of our path.
struct Expected<'a, 's> {
    follower: &'a Follower<'a, 's>,
    /// The steps that are left of the current pass, and the passes after it.
    edges: &'a [Edge],
    passes: &'a [RunId],
    /// The changes of scope that are still to come, and the scope in which libipt reads.
    scopes: &'a [(usize, Option<CodeScope>)],
    scope: &'a Cell<CodeScope>,
    /// How many instructions of the current step libipt has given.
    matched: usize,
    /// Where libipt must go on, if the code and our path decide that.
    next: Option<Address>,
}

impl Expected<'_, '_> {
    /// Takes all that libipt finds. Gives `None` at the first thing that is not as expected.
    #[inline(never)]
    fn matches(&mut self, decoder: &mut BlockDecoder) -> Option<()> {
        self.begin_pass();
        loop {
            match decoder.next() {
                Ok(LibiptItem::Block { address, instructions, .. }) => self.take(address, instructions)?,
                Ok(LibiptItem::Async { from, .. }) => self.leave(Some(from))?,
                Ok(LibiptItem::Disabled(to)) => self.leave(to)?,
                Ok(LibiptItem::Unreadable(_) | LibiptItem::Overflow(_)) => return None,
                Ok(
                    LibiptItem::Enabled(_)
                    | LibiptItem::Transaction { .. }
                    | LibiptItem::Mode(_)
                    | LibiptItem::Other,
                ) => {}
                Err(error) => {
                    return (error == LibiptError::End && self.edges.is_empty() && self.next.is_none())
                        .then_some(());
                }
            }
        }
    }

    #[inline]
    fn begin_pass(&mut self) {
        let path = &self.follower.path;
        while let [(pass, Some(scope)), later @ ..] = self.scopes
            && *pass <= path.passes.len() - self.passes.len()
        {
            self.scope.set(*scope);
            self.scopes = later;
        }
        self.edges = self.passes.split_off_first().map_or(&[], |run| path.runs.get(*run));
    }

    /// An event took control away when it was at this address.
    fn leave(&mut self, at: Option<Address>) -> Option<()> {
        (self.matched == 0 && self.next.take().is_none_or(|next| Some(next) == at)).then_some(())
    }

    /// Takes instructions at consecutive addresses, which libipt may cut into blocks elsewhere than we do.
    #[inline]
    fn take(&mut self, mut address: Address, mut instructions: usize) -> Option<()> {
        loop {
            let edge = *self.edges.first()?;
            let block = &self.follower.cache.blocks[edge.block()];
            if self.next.is_some_and(|next| next != address)
                || (self.matched == 0 && block.address != address)
            {
                return None;
            }
            let left = usize::from(block.shape.instructions) - self.matched;
            if instructions < left {
                self.matched += instructions;
                self.next = Some(block.instructions(&self.follower.cache.bodies).nth(self.matched)?.0);
                return Some(());
            }
            self.matched = 0;
            self.next = successor(block, edge.is_taken())?;
            self.edges = &self.edges[1..];
            if self.edges.is_empty() {
                self.begin_pass();
            }
            instructions -= left;
            if instructions == 0 {
                return Some(());
            }
            address = (block.shape.flow == Flow::Next).then_some(block.end())?;
        }
    }
}

/// Where a step leads, unless a packet says that. The outer `None` is for a step that addresses cannot confirm.
#[inline]
fn successor(block: &Block, taken: bool) -> Option<Option<Address>> {
    let flow = block.shape.flow;
    // The addresses cannot show whether a branch to the next instruction was taken.
    let is_clear = select_unpredictable(
        flow == Flow::Conditional,
        block.shape.displacement != 0,
        taken != (flow == Flow::Next),
    );
    is_clear.then_some(select_unpredictable(taken, block.target(), Some(block.end())))
}
