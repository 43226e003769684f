//! The program's instructions behind each fragment and each exit.
//!
//! Nothing is ever removed, since a log may still name an exit of a fragment that has been invalidated.

use std::ops::Range;

use ptrec_raw::{Address, Generation};

use super::addresses::FragmentAddresses;
use crate::engines::software::shared::instruction::RetiredInstruction;

/// The fragments of an address space are numbered in the order of their translation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FragmentId(pub u32);

/// A way out of a fragment.
#[derive(Clone, Copy)]
pub struct Exit {
    pub fragment: FragmentId,
    /// How many of the fragment's instructions run before it, not counting the branch that takes it.
    pub instructions_before: u16,
    pub kind: ExitKind,
    /// `None` for an indirect branch, whose target is the start of the next fragment in the log.
    pub target: Option<Address>,
}

impl Exit {
    /// How many instructions run from the fragment's start through it.
    pub fn instruction_count(&self) -> usize {
        usize::from(self.instructions_before) + usize::from(self.kind == ExitKind::Branch)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitKind {
    /// The fragment ends without a branch.
    FallThrough,
    /// The next instruction takes the exit. A conditional branch does so by going the other way than the fragment.
    Branch,
    /// The fragment has found that memory no longer holds the code that it was made from.
    CodeChanged,
    /// A protection key forbids reading the code to find that out, so the next instruction must be stepped.
    CodeUnreadable,
}

struct FragmentRecord {
    /// Its part of [`Fragments::instructions`].
    instructions: Range<u32>,
    /// The address after the last instruction, if the fragment goes on there.
    end: Address,
    generation: Generation,
}

#[derive(Default)]
pub struct Fragments {
    /// Each conditional branch is noted as going the way that stays in its fragment.
    instructions: Vec<RetiredInstruction>,
    records: Vec<FragmentRecord>,
    pub(super) exits: Vec<Exit>,
    /// Under `--memory`, one for each record.
    pub(super) addresses: Vec<FragmentAddresses>,
}

impl Fragments {
    pub(super) fn add(
        &mut self,
        instructions: impl Iterator<Item = RetiredInstruction>,
        end: Address,
        generation: Generation,
    ) -> FragmentId {
        let first = self.instructions.len() as u32;
        self.instructions.extend(instructions);
        self.records.push(FragmentRecord {
            instructions: first..self.instructions.len() as u32,
            end,
            generation,
        });
        FragmentId(self.records.len() as u32 - 1)
    }

    pub fn count(&self) -> usize {
        self.records.len()
    }

    /// There is at least one.
    pub fn instructions(&self, fragment: FragmentId) -> &[RetiredInstruction] {
        let range = &self.record(fragment).instructions;
        &self.instructions[range.start as usize..range.end as usize]
    }

    pub fn start(&self, fragment: FragmentId) -> Address {
        self.instructions(fragment)[0].address
    }

    /// The first generation that shows all its bytes.
    pub fn generation(&self, fragment: FragmentId) -> Generation {
        self.record(fragment).generation
    }

    /// `None` without `--memory`.
    pub fn addresses(&self, fragment: FragmentId) -> Option<&FragmentAddresses> {
        self.addresses.get(fragment.0 as usize)
    }

    /// Where the program is when this many of a fragment's instructions have retired.
    pub fn address_after(&self, fragment: FragmentId, count: u16) -> Option<Address> {
        let rest = self.instructions(fragment).get(count.into()..)?;
        Some(rest.first().map_or(self.record(fragment).end, |next| next.address))
    }

    /// The instruction that takes an exit, if one does.
    pub fn branch(&self, exit: &Exit) -> Option<RetiredInstruction> {
        (exit.kind == ExitKind::Branch)
            .then(|| self.instructions(exit.fragment)[usize::from(exit.instructions_before)].other_way())
    }

    /// All that runs from the fragment's start through the exit.
    pub fn instructions_through(
        &self,
        exit: &Exit,
    ) -> impl DoubleEndedIterator<Item = RetiredInstruction> + use<'_> {
        let before = &self.instructions(exit.fragment)[..exit.instructions_before.into()];
        before.iter().copied().chain(self.branch(exit))
    }

    fn record(&self, fragment: FragmentId) -> &FragmentRecord {
        &self.records[fragment.0 as usize]
    }
}
