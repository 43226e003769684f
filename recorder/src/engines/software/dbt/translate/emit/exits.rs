//! The ways out of a fragment: their ids, and the stubs that log them and go on.

use ptrec_raw::Address;
use ptrec_raw::addresses::Recipe;

use super::Emitter;
use crate::engines::software::dbt::pack::{Exit, ExitKind};
use crate::engines::software::dbt::runtime::Gpr::{R10, Rax, Rcx};
use crate::engines::software::dbt::runtime::{
    ENTRY_BYTES, ExitId, OVERRUN_BYTES, Progress, Routine, Spilled, syscall_record, valued_entry,
};
use crate::engines::software::dbt::translate::code_writer::{FragmentOffset, Unresolved};

/// A direct exit that goes forward within one aligned region of this size need not test the log's limit.
///
/// Such exits cannot form a cycle. None logs more than [`ENTRY_BYTES`] for each byte that it goes forward, which bounds
/// what is logged between two tests.
const UNCHECKED_REGION: u64 = 4096;
const _: () = assert!(
    UNCHECKED_REGION as usize * ENTRY_BYTES
        + 2 * (syscall_record::BYTES + valued_entry::bytes(Recipe::MOST_VALUES))
        < OVERRUN_BYTES
);

/// The jump of a direct exit. It leads to [`Routine::DirectMiss`] until the code cache links it.
#[derive(Clone, Copy)]
pub struct Link {
    pub target: Address,
    /// Where its displacement is.
    pub jump: FragmentOffset,
    /// Whether it must lead to its target's checked entrance.
    pub is_checked: bool,
}

/// An exit that has its id, and still needs its code.
#[derive(Clone, Copy)]
pub(super) struct ExitStub {
    pub id: ExitId,
    destination: Destination,
    /// How many values its entry has, under `--memory`.
    values: Option<usize>,
}

#[derive(Clone, Copy)]
enum Destination {
    Direct(Address),
    /// R10 holds the target.
    Indirect,
    /// The code is no longer what was translated, or may not be. Such an exit is never linked.
    Supervisor,
}

/// A jump out of the body to a stub that is emitted later, with the state of the registers at that jump.
pub(super) struct SideExit {
    jump: Unresolved,
    stub: ExitStub,
    spilled: Spilled,
    r11_changed: bool,
}

impl Emitter<'_> {
    pub(super) fn add_exit(
        &mut self,
        instructions_before: usize,
        kind: ExitKind,
        target: Option<Address>,
    ) -> ExitStub {
        let id = self.placement.first_exit.plus(self.out.exits.len());
        self.out.exits.push(Exit::new(self.placement.fragment, instructions_before, kind, target));
        let destination = match (kind, target) {
            (ExitKind::CodeChanged | ExitKind::CodeUnreadable, _) => Destination::Supervisor,
            (_, Some(target)) => Destination::Direct(target),
            (_, None) => Destination::Indirect,
        };
        let instructions = instructions_before + usize::from(kind == ExitKind::Branch);
        let values = self.plan.map(|plan| plan.addresses.prefix(instructions).values.into());
        ExitStub { id, destination, values }
    }

    /// Emits a jump to a stub that follows the body.
    pub(super) fn leave_to(&mut self, stub: ExitStub) {
        let jump = self.out.code.jump();
        self.add_side_exit(jump, stub);
    }

    pub(super) fn add_side_exit(&mut self, jump: Unresolved, stub: ExitStub) {
        self.out.side_exits.push(SideExit {
            jump,
            stub,
            spilled: self.state.spilled,
            r11_changed: self.r11_changed,
        });
    }

    pub(super) fn side_exit_stubs(&mut self) {
        let mut buffer = std::mem::take(&mut self.out.side_exits);
        let mut side_exits = buffer.drain(..).peekable();
        while let Some(side) = side_exits.next() {
            self.out.code.bind(side.jump);
            // The comparisons of one check for changed code share a stub.
            if side_exits.peek().is_none_or(|next| next.stub.id != side.stub.id) {
                self.state.spilled = side.spilled;
                self.r11_changed = side.r11_changed;
                self.exit_stub(side.stub);
            }
        }
        drop(side_exits);
        self.out.side_exits = buffer;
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
            // The supervisor tests the limit.
            Destination::Supervisor => self.out.code.jump_to(self.routine(Routine::DirectMiss)),
            Destination::Indirect => {
                self.out.code.compare_log_with_limit();
                let when_full = self.out.code.jump_if_rcx_zero();
                self.out.code.jump_through_table(self.placement.indirect_table);
                self.out.code.bind(when_full);
                self.out.code.jump_to(self.routine(Routine::NextChunk));
            }
        }
    }

    pub(super) fn log_exit(&mut self, stub: ExitStub) {
        match stub.values {
            Some(values) => self.out.code.log_valued_exit(stub.id, values),
            None => self.out.code.log_exit(stub.id),
        }
    }

    /// Emits the jump that the code cache later points at the target's fragment.
    fn linkable_jump(&mut self, target: Address, entry_bytes: usize) {
        let start = self.start;
        let goes_forward_in_region =
            target > start && target.0 / UNCHECKED_REGION == start.0 / UNCHECKED_REGION;
        let is_checked = !goes_forward_in_region || entry_bytes > (target.0 - start.0) as usize * ENTRY_BYTES;
        let jump = self.out.code.patchable_jump_to(self.routine(Routine::DirectMiss));
        self.out.links.push(Link { target, jump, is_checked });
    }
}
