//! One chunk of a log, read back as the instructions that ran.

use ptrec_raw::Address;

use crate::engines::software::dbt::pack::{Exit, ExitKind, ExitTable, Fragments};
use crate::engines::software::dbt::runtime::{CHUNK_BYTES, ENTRY_BYTES, ExitId, OVERRUN_BYTES};
use crate::engines::software::shared::instruction::RetiredInstruction;

/// The indices of the entries at which one fragment ran.
pub type Visits = Vec<u16>;
const _: () = assert!((CHUNK_BYTES + OVERRUN_BYTES) / ENTRY_BYTES <= u16::MAX as usize, "indices must fit");

#[derive(Clone, Copy)]
pub struct LogSample<'a> {
    pub ids: &'a [ExitId],
    pub exits: &'a ExitTable,
    pub fragments: &'a Fragments,
}

/// Follows one visit onward through the sample, from fragment to fragment.
#[derive(Clone, Copy)]
pub struct VisitCursor<'a> {
    first_entry: usize,
    entry: usize,
    /// The exit of that entry.
    exit: &'a Exit,
    /// The index of the next instruction, counted from the start of that exit's fragment. It may lie beyond the exit.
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
        usize::from(self.exit.instructions_before) + 1
    }

    /// The entries after the visit's own that the cursor has passed entirely.
    pub fn passed_entries(&self) -> std::ops::Range<usize> {
        self.first_entry + 1..self.entry
    }
}

impl<'a> LogSample<'a> {
    /// `None` for a syscall, and beyond the end.
    pub fn exit(&self, entry: usize) -> Option<&'a Exit> {
        self.exits.exit(self.fragments, *self.ids.get(entry)?)
    }

    pub fn cursor(&self, entry: usize) -> Option<VisitCursor<'a>> {
        Some(VisitCursor { first_entry: entry, entry, exit: self.exit(entry)?, instruction: 0 })
    }

    /// Passes over `skipped` instructions, and then over the one that it returns. `None` at a syscall or the sample's
    /// end.
    pub fn advance(&self, cursor: &mut VisitCursor<'a>, skipped: usize) -> Option<Move> {
        cursor.instruction += skipped;
        let instruction = self.instruction_at(cursor)?;
        cursor.instruction += 1;
        Some(Move { instruction, next: self.instruction_at(cursor)?.address })
    }

    /// Moves the cursor on to the entry that holds its next instruction, and returns that instruction.
    fn instruction_at(&self, cursor: &mut VisitCursor<'a>) -> Option<RetiredInstruction> {
        loop {
            let exit = cursor.exit;
            let before_branch = usize::from(exit.instructions_before);
            let length = before_branch + usize::from(exit.kind == ExitKind::Branch);
            if cursor.instruction < before_branch {
                return Some(self.fragments.instructions(exit.fragment)[cursor.instruction]);
            }
            if cursor.instruction < length {
                return self.fragments.branch(exit);
            }
            cursor.exit = self.exit(cursor.entry + 1)?;
            cursor.entry += 1;
            cursor.instruction -= length;
        }
    }
}
