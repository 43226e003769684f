//! The ways out of a fragment: their ids, and the stubs that log them and go on.

use anyhow::Result;
use ptrec_raw::Address;
use ptrec_raw::addresses::Recipe;

use super::{Destination, Emitter, ExitStub, SideExit};
use crate::engines::software::dbt::pack::ExitKind;
use crate::engines::software::dbt::runtime::Gpr::{R10, Rax, Rcx};
use crate::engines::software::dbt::runtime::{
    ENTRY_BYTES, OVERRUN_BYTES, Progress, Routine, syscall_record, valued_entry,
};
use crate::engines::software::dbt::translate::code_writer::Unresolved;

/// A direct exit that goes forward within one aligned region of this size does not test the log's limit.
///
/// Such exits cannot form a cycle. None logs more than [`ENTRY_BYTES`] for each byte that it goes forward, which bounds
/// what is logged between two tests.
const UNCHECKED_REGION: u64 = 4096;
const _: () = assert!(
    UNCHECKED_REGION as usize * ENTRY_BYTES
        + 2 * (syscall_record::BYTES + valued_entry::bytes(Recipe::MOST_VALUES))
        < OVERRUN_BYTES
);

impl Emitter<'_> {
    pub(super) fn add_exit(
        &mut self,
        instructions_before: usize,
        kind: ExitKind,
        target: Option<Address>,
    ) -> Result<ExitStub> {
        let id = self.exits.add(instructions_before, kind, target)?;
        let destination = match (kind, target) {
            (ExitKind::CodeChanged | ExitKind::CodeUnreadable, _) => Destination::Supervisor,
            (_, Some(target)) => Destination::Direct(target),
            (_, None) => Destination::Indirect,
        };
        let instructions = instructions_before + usize::from(kind == ExitKind::Branch);
        let values = self.list.plan.as_ref().map(|plan| plan.addresses.prefix(instructions).values.into());
        Ok(ExitStub { id, destination, values })
    }

    /// Emits a jump to a stub that follows the body.
    pub(super) fn leave_to(&mut self, stub: ExitStub) {
        let jump = self.code.jump();
        self.add_side_exit(jump, stub);
    }

    pub(super) fn add_side_exit(&mut self, jump: Unresolved, stub: ExitStub) {
        self.side_exits.push(SideExit {
            jump,
            stub,
            spilled: self.state.spilled,
            r11_changed: self.r11_changed,
        });
    }

    pub(super) fn side_exit_stubs(&mut self) {
        let mut side_exits = std::mem::take(&mut self.side_exits).into_iter().peekable();
        while let Some(side) = side_exits.next() {
            self.code.bind(side.jump);
            // The comparisons of one check for changed code share a stub.
            if side_exits.peek().is_none_or(|next| next.stub.id != side.stub.id) {
                self.state.spilled = side.spilled;
                self.r11_changed = side.r11_changed;
                self.exit_stub(side.stub);
            }
        }
    }

    /// Logs an exit whose instructions have retired, and goes on to its target.
    pub(super) fn exit_stub(&mut self, stub: ExitStub) {
        let is_indirect = matches!(stub.destination, Destination::Indirect);
        self.reach(Progress::Leaving(stub.id));
        if !is_indirect {
            for register in [Rax, Rcx, R10] {
                self.restore(register);
            }
        }
        self.hold_log_in_r11();
        self.log_exit(stub);
        self.reach(if is_indirect { Progress::AtR10 } else { Progress::AtLastExitTarget });
        match stub.destination {
            Destination::Direct(target) => {
                self.linkable_jump(target, stub.values.map_or(ENTRY_BYTES, valued_entry::bytes))
            }
            // The supervisor makes room in the log if need be.
            Destination::Supervisor => self.code.jump_to(self.routine(Routine::DirectMiss)),
            Destination::Indirect => {
                self.code.compare_log_with_limit();
                let when_full = self.code.jump_if_rcx_zero();
                self.code.jump_through_table(self.placement.indirect_table);
                self.code.bind(when_full);
                self.code.jump_to(self.routine(Routine::NextChunk));
            }
        }
    }

    pub(super) fn log_exit(&mut self, stub: ExitStub) {
        match stub.values {
            Some(values) => self.code.log_valued_exit(stub.id, values),
            None => self.code.log_exit(stub.id),
        }
    }

    /// Emits the jump that the code cache later points at the target's fragment.
    fn linkable_jump(&mut self, target: Address, entry_bytes: usize) {
        let start = self.list.start();
        let goes_forward_in_region =
            target > start && target.0 / UNCHECKED_REGION == start.0 / UNCHECKED_REGION;
        if goes_forward_in_region && entry_bytes <= (target.0 - start.0) as usize * ENTRY_BYTES {
            return self.unlinked_jump(target);
        }
        self.spill(Rcx);
        self.code.compare_log_with_limit();
        let when_full = self.code.jump_if_rcx_zero();
        self.restore(Rcx);
        self.unlinked_jump(target);

        self.code.bind(when_full);
        // This is reached from before RCX was restored.
        self.state.spilled = self.state.spilled.with(Rcx);
        self.note_point();
        self.spill(R10);
        self.code.constant(R10, target.0);
        self.code.jump_to(self.routine(Routine::NextChunk));
    }

    fn unlinked_jump(&mut self, target: Address) {
        let displacement = self.code.patchable_jump_to(self.routine(Routine::DirectMiss));
        self.links.push((target, displacement));
    }
}
