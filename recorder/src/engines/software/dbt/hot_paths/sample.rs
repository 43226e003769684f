//! One chunk of a log, read back as the instructions that ran.

use ptrec_raw::Address;

use crate::engines::software::dbt::pack::{Exit, Fragments};
use crate::engines::software::dbt::runtime::{CHUNK_BYTES, ENTRY_BYTES, ExitId, OVERRUN_BYTES};
use crate::engines::software::shared::instruction::RetiredInstruction;

/// The indices of the entries at which one fragment ran.
pub type Visits = Vec<u16>;
const _: () = assert!((CHUNK_BYTES + OVERRUN_BYTES) / ENTRY_BYTES <= u16::MAX as usize, "indices must fit");

#[derive(Clone, Copy)]
pub struct LogSample<'a> {
    pub ids: &'a [ExitId],
    pub fragments: &'a Fragments,
}

/// Follows one visit onward through the sample, from fragment to fragment.
#[derive(Clone, Copy)]
pub struct VisitCursor<'a> {
    first_entry: u16,
    entry: u16,
    /// What ran in that entry's fragment before its exit.
    before_exit: &'a [RetiredInstruction],
    /// The instruction that took the exit, if one did.
    branch: Option<RetiredInstruction>,
    /// The index of the next instruction, counted from the start of that fragment. It may lie beyond the exit.
    instruction: usize,
}

/// An instruction, and where the program went after it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Move {
    pub instruction: RetiredInstruction,
    pub next: Address,
}

impl VisitCursor<'_> {
    /// About how many instructions the visit ran in the fragment that the cursor is in.
    pub fn length_in_fragment(&self) -> usize {
        self.before_exit.len() + 1
    }

    /// The entries after the visit's own that the cursor has passed entirely.
    pub fn passed_entries(&self) -> std::ops::Range<u16> {
        self.first_entry + 1..self.entry
    }
}

impl<'a> LogSample<'a> {
    /// `None` for a syscall, and beyond the end.
    #[inline]
    pub fn exit(&self, entry: u16) -> Option<&'a Exit> {
        self.fragments.exit(*self.ids.get(usize::from(entry))?)
    }

    pub fn cursor(&self, entry: u16) -> Option<VisitCursor<'a>> {
        let (before_exit, branch) = self.fragments.way_to(self.exit(entry)?);
        Some(VisitCursor { first_entry: entry, entry, before_exit, branch, instruction: 0 })
    }

    /// Passes over `skipped` instructions, and then over the one that it returns. `None` at a syscall or the sample's
    /// end.
    #[inline]
    pub fn advance(&self, cursor: &mut VisitCursor<'a>, skipped: usize) -> Option<Move> {
        cursor.instruction += skipped;
        let instruction = self.instruction_at(cursor)?;
        cursor.instruction += 1;
        Some(Move { instruction, next: self.instruction_at(cursor)?.address() })
    }

    /// Moves the cursor on to the entry that holds its next instruction, and returns that instruction.
    #[inline(always)]
    fn instruction_at(&self, cursor: &mut VisitCursor<'a>) -> Option<RetiredInstruction> {
        loop {
            if let Some(&instruction) = cursor.before_exit.get(cursor.instruction) {
                return Some(instruction);
            }
            let length = cursor.before_exit.len() + usize::from(cursor.branch.is_some());
            if cursor.instruction < length {
                return cursor.branch;
            }
            (cursor.before_exit, cursor.branch) = self.fragments.way_to(self.exit(cursor.entry + 1)?);
            cursor.entry += 1;
            cursor.instruction -= length;
        }
    }
}
