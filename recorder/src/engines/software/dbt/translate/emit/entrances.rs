//! The ways into a fragment that do something before its body runs.
//!
//! The *indirect entrance* is a link in a chain of the indirect branch table. It compares R10 with the fragment's start,
//! and either goes on along the chain or restores the registers of the lookup.
//!
//! The *checked entrance* tests the log's limit, for the direct exits that could otherwise run round a cycle without
//! that. One test here serves all of them, and keeps their stubs short.

use ptrec_raw::Address;

use super::Emitter;
use crate::engines::software::dbt::runtime::Gpr::{R10, Rcx};
use crate::engines::software::dbt::runtime::{Progress, RecoveryPoint, Routine, Spilled};
use crate::engines::software::dbt::translate::code_writer::{FragmentOffset, Unresolved};

/// The word that says where an indirect branch goes on looking if this is not the fragment that it wants.
pub const CHAIN_LINK: FragmentOffset = FragmentOffset(0);
pub const INDIRECT_ENTRANCE: FragmentOffset = FragmentOffset(8);

/// Which entrances some code has, or should have.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Entrances {
    pub indirect: bool,
    pub checked: bool,
}

impl Entrances {
    pub const INDIRECT: Self = Self { indirect: true, checked: false };
    pub const CHECKED: Self = Self { indirect: false, checked: true };

    #[must_use]
    pub fn union(self, other: Self) -> Self {
        Self { indirect: self.indirect | other.indirect, checked: self.checked | other.checked }
    }
}

impl Emitter<'_> {
    /// Emits the entrances of the fragment for `start`. They lead to what is emitted next.
    pub(super) fn entrances(&mut self, start: Address) {
        let Entrances { indirect, checked } = self.placement.entrances;
        let is_wanted = indirect.then(|| self.compare_with_start(start));
        if checked {
            self.test_limit(start);
        }
        if let Some(is_wanted) = is_wanted {
            self.out.code.bind(is_wanted);
        }
        self.reach(Progress::Retired(0));
        self.restore(Rcx);
        self.restore(R10);
        self.out.body = self.out.code.offset();
    }

    fn compare_with_start(&mut self, start: Address) -> Unresolved {
        self.out.code.put(&self.routine(Routine::IndirectMiss).0.to_le_bytes());
        self.state =
            RecoveryPoint { progress: Progress::AtR10, spilled: self.state.spilled.with(Rcx).with(R10) };
        self.note_point();
        let is_wanted = self.jump_if_equal(R10, start.0);
        self.out.code.jump_through(self.placement.address.plus(CHAIN_LINK.0.into()));
        is_wanted
    }

    /// The way to the next chunk comes first, so that the test itself falls through into the body.
    ///
    /// If there is an indirect entrance, R10 is spilled here too. Both can then end in the same instructions.
    fn test_limit(&mut self, start: Address) {
        let spills_r10 = self.state.spilled.has(R10);
        let when_full = self.out.code.address();
        self.state.spilled = self.state.spilled.with(Rcx);
        self.reach(Progress::Retired(0));
        self.spill(R10);
        self.out.code.constant(R10, start.0);
        self.out.code.jump_to(self.routine(Routine::NextChunk));

        self.out.checked_entrance = self.out.code.offset();
        self.state.spilled = Spilled::BETWEEN_FRAGMENTS;
        self.note_point();
        self.spill(Rcx);
        if spills_r10 {
            self.spill(R10);
        }
        self.out.code.compare_log_with_limit();
        let is_full = self.out.code.jump_if_rcx_zero();
        self.out.code.bind_to(is_full, when_full);
    }
}
