//! The program's instructions behind each fragment and each exit.
//!
//! Nothing is ever removed, since a log may still name an exit of a fragment that has been invalidated.

use std::ops::Range;

use ptrec_raw::{Address, Generation};

use super::addresses::FragmentAddresses;
use crate::engines::software::dbt::runtime::ExitId;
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
    // An `Option` would make each exit half as large again.
    is_direct: bool,
    target: Address,
}

impl Exit {
    pub fn new(
        fragment: FragmentId,
        instructions_before: usize,
        kind: ExitKind,
        target: Option<Address>,
    ) -> Self {
        let (is_direct, target) = (target.is_some(), target.unwrap_or(Address(0)));
        Self { fragment, instructions_before: instructions_before as u16, kind, is_direct, target }
    }

    /// `None` for an indirect branch, whose target is the start of the next fragment in the log.
    pub fn target(&self) -> Option<Address> {
        self.is_direct.then_some(self.target)
    }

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

/// All that the packer must know of a fragment that has just been emitted.
pub struct NewFragment<'a, I> {
    pub instructions: I,
    /// The address after the last instruction, if the fragment goes on there.
    pub end: Address,
    pub generation: Generation,
    pub exits: &'a [Exit],
    /// Present under `--memory`.
    pub addresses: Option<FragmentAddresses>,
}

struct FragmentRecord {
    /// Its part of [`Fragments::instructions`].
    instructions: Range<u32>,
    end: Address,
    generation: Generation,
}

#[derive(Default)]
pub struct Fragments {
    /// Each conditional branch is noted as going the way that stays in its fragment.
    instructions: Vec<RetiredInstruction>,
    records: Vec<FragmentRecord>,
    /// From [`ExitId::FIRST`] on.
    exits: Vec<Exit>,
    /// Under `--memory`, one for each record.
    addresses: Vec<FragmentAddresses>,
}

impl Fragments {
    pub(super) fn add(&mut self, new: NewFragment<impl Iterator<Item = RetiredInstruction>>) {
        let first = self.instructions.len() as u32;
        self.instructions.extend(new.instructions);
        let instructions = first..self.instructions.len() as u32;
        self.records.push(FragmentRecord { instructions, end: new.end, generation: new.generation });
        self.exits.extend_from_slice(new.exits);
        self.addresses.extend(new.addresses);
    }

    pub fn count(&self) -> usize {
        self.records.len()
    }

    /// The id that the next exit gets.
    pub fn next_exit(&self) -> ExitId {
        ExitId::FIRST.plus(self.exits.len())
    }

    /// The exit that a log entry names. `None` for a syscall's mark.
    #[inline]
    pub fn exit(&self, id: ExitId) -> Option<&Exit> {
        self.exits.get(id.0.wrapping_sub(ExitId::FIRST.0) as usize)
    }

    /// There is at least one.
    #[inline]
    pub fn instructions(&self, fragment: FragmentId) -> &[RetiredInstruction] {
        let range = &self.record(fragment).instructions;
        &self.instructions[range.start as usize..range.end as usize]
    }

    pub fn start(&self, fragment: FragmentId) -> Address {
        self.instructions(fragment)[0].address()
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
        Some(rest.first().map_or(self.record(fragment).end, |next| next.address()))
    }

    /// What runs from the fragment's start up to an exit, and the instruction that takes the exit, if one does.
    #[inline]
    pub fn way_to(&self, exit: &Exit) -> (&[RetiredInstruction], Option<RetiredInstruction>) {
        let (before, rest) = self.instructions(exit.fragment).split_at(exit.instructions_before.into());
        (before, (exit.kind == ExitKind::Branch).then(|| rest[0].other_way()))
    }

    /// All that runs from the fragment's start through the exit.
    #[inline]
    pub fn instructions_through(
        &self,
        exit: &Exit,
    ) -> impl DoubleEndedIterator<Item = RetiredInstruction> + use<'_> {
        let (before, branch) = self.way_to(exit);
        before.iter().copied().chain(branch)
    }

    fn record(&self, fragment: FragmentId) -> &FragmentRecord {
        &self.records[fragment.0 as usize]
    }
}
