//! Translates a list of instructions into a fragment.
//!
//! A fragment is laid out so:
//!
//! 1. The [entrances] that it is known to need.
//! 2. The body, where direct jumps enter. Most instructions are copied as they are. A branch that stays in the fragment
//!    falls through, and a call pushes the program's own return address.
//! 3. The exit stubs of the branches in the body. Each logs its exit's id, and jumps to the next fragment.
//! 4. Return addresses that are too large to be pushed as immediates.
//!
//! **Registers.** R11 holds the log's write position, R10 the target of an indirect branch, and RCX what `jrcxz` tests.
//! They are spilled to their slots and restored lazily, and `Emitter::state` always says where each value is.
//!
//! **Addresses.** Under `--memory`, the values that the fragment's plan names are stored into the log just before the
//! instructions that need them. They become part of it at the exit.
//!
//! **Recovery points.** Whenever that state changes, the emitter can note it for the next address. It does so only when
//! a thread has stopped in the fragment, and that is emitted again: the same list and placement give the same code. Each
//! instruction of the program's takes effect in exactly one emitted instruction, which is the last of its translation
//! that can fault. So wherever a thread stops, the instruction has either retired or not begun.

mod checks;
mod entrances;
mod exits;
mod relocate;
mod state;
mod values;

use anyhow::Result;
use ptrec_raw::Address;

pub use self::entrances::{CHAIN_LINK, Entrances, INDIRECT_ENTRANCE};
pub use self::exits::Link;
use self::exits::{ExitStub, SideExit};
use super::addresses::{AddressPlan, Logged};
use super::code_writer::{CodeWriter, FragmentOffset, Unresolved};
use super::list::{Form, InstructionList, ListEnd, ListedInstruction};
use crate::engines::software::dbt::pack::{Exit, ExitKind, FragmentId};
use crate::engines::software::dbt::runtime::Gpr::{self, R10, Rcx};
use crate::engines::software::dbt::runtime::{
    CacheAddress, ExitId, Progress, RecoveryPoint, Routine, Slot, Spilled,
};
use crate::engines::software::shared::code::Stability;
use crate::engines::software::shared::instruction::ControlTransfer;

/// Where some code goes, and what it refers to.
#[derive(Clone, Copy)]
pub struct Placement {
    pub address: CacheAddress,
    /// The start of its cache unit's copy of the shared routines.
    pub routines: CacheAddress,
    pub indirect_table: CacheAddress,
    pub entrances: Entrances,
    pub fragment: FragmentId,
    pub first_exit: ExitId,
}

/// What was last emitted. It is used again and again, for the sake of its buffers.
#[derive(Default)]
pub struct Emitted {
    pub code: CodeWriter,
    /// Where that is, if there is one.
    pub checked_entrance: FragmentOffset,
    pub body: FragmentOffset,
    /// In the order of their ids.
    pub exits: Vec<Exit>,
    pub links: Vec<Link>,
    /// In ascending order. `None` unless they are wanted.
    points: Option<Vec<(FragmentOffset, RecoveryPoint)>>,
    side_exits: Vec<SideExit>,
    return_addresses: Vec<(Unresolved, Address)>,
}

struct Emitter<'a> {
    out: &'a mut Emitted,
    placement: Placement,
    start: Address,
    plan: Option<&'a AddressPlan>,
    /// What is still to be logged of that plan.
    to_log: &'a [Logged],
    /// The state before the next instruction that is emitted.
    state: RecoveryPoint,
    /// Whether R11 may differ from its slot, while it holds the program's value.
    r11_changed: bool,
}

impl Emitted {
    /// One that can answer [`Self::recovery_point_at`].
    pub fn with_points() -> Self {
        Self { points: Some(Vec::new()), ..Self::default() }
    }

    pub fn emit_fragment(&mut self, list: &InstructionList, placement: Placement) -> Result<()> {
        let mut emitter = self.begin(list.start(), list.plan.as_ref(), placement);
        emitter.body(list)?;
        emitter.side_exit_stubs();
        for (push, address) in self.return_addresses.drain(..) {
            self.code.bind(push);
            self.code.put(&address.0.to_le_bytes());
        }
        Ok(())
    }

    /// Emits entrances that the fragment for `start` lacks, and a jump from them to its body.
    pub fn emit_entrances(&mut self, start: Address, body: CacheAddress, placement: Placement) {
        self.begin(start, None, placement);
        self.code.jump_anywhere(body);
    }

    pub fn recovery_point_at(&self, offset: FragmentOffset) -> Option<RecoveryPoint> {
        Some(self.points.as_ref()?.iter().rfind(|(at, _)| *at <= offset)?.1)
    }

    fn begin<'a>(
        &'a mut self,
        start: Address,
        plan: Option<&'a AddressPlan>,
        placement: Placement,
    ) -> Emitter<'a> {
        self.code.restart(placement.address);
        self.exits.clear();
        self.links.clear();
        self.points.iter_mut().for_each(Vec::clear);
        self.side_exits.clear();
        self.return_addresses.clear();
        let mut emitter = Emitter {
            out: self,
            placement,
            start,
            plan,
            to_log: plan.map_or(&[], |plan| &plan.logged),
            state: RecoveryPoint { progress: Progress::Retired(0), spilled: Spilled::BETWEEN_FRAGMENTS },
            r11_changed: false,
        };
        emitter.entrances(start);
        emitter
    }
}

impl Emitter<'_> {
    fn body(&mut self, list: &InstructionList) -> Result<()> {
        let instructions = list.instructions.as_slice();
        let mut checked_until = 0;
        for (index, listed) in instructions.iter().enumerate() {
            self.reach(Progress::Retired(index as u16));
            if listed.stability != Stability::Fixed && index >= checked_until {
                checked_until = index + checks::checked_together(&instructions[index..]);
                self.check_unchanged(index, &instructions[index..checked_until]);
            }
            if let Some(plan) = self.plan {
                self.log_values(index, false);
                if plan.addresses.resumable(index).is_some() {
                    self.reach(Progress::Begun(index as u16));
                }
            }
            match (listed.transfer, instructions.get(index + 1), list.end) {
                (ControlTransfer::Next, ..) => {
                    self.ordinary_instruction(listed, Progress::Retired(index as u16 + 1))?
                }
                (_, Some(next), _) => self.inner_branch(index, listed, next.address())?,
                (_, None, ListEnd::At(next)) => self.inner_branch(index, listed, next)?,
                (_, None, ListEnd::Branch) => self.last_branch(index, listed)?,
                (_, None, ListEnd::Syscall) => self.syscall(index, listed),
            }
            if self.plan.is_some() {
                self.log_values(index, true);
            }
        }
        if let ListEnd::At(next) = list.end {
            let stub = self.add_exit(instructions.len(), ExitKind::FallThrough, Some(next));
            self.exit_stub(stub);
        }
        Ok(())
    }

    /// Emits a branch after which the fragment goes on at `next`.
    fn inner_branch(&mut self, index: usize, listed: &ListedInstruction, next: Address) -> Result<()> {
        match listed.transfer {
            ControlTransfer::Conditional(target) => self.conditional(index, listed, target),
            ControlTransfer::Jump(_) => {}
            ControlTransfer::Call(_) => self.push_return_address(listed.end()),
            _ => {
                let stub = self.indirect_branch(index, listed)?;
                let is_expected = self.jump_if_equal(R10, next.0);
                self.leave_to(stub);
                self.out.code.bind(is_expected);
                self.reach(Progress::Retired(index as u16 + 1));
                // R10 is seldom used, so it waits in its slot until it is.
                self.restore(Rcx);
            }
        }
        Ok(())
    }

    fn last_branch(&mut self, index: usize, listed: &ListedInstruction) -> Result<()> {
        let stub = match listed.transfer {
            ControlTransfer::Jump(target) | ControlTransfer::Call(target) => {
                self.add_exit(index, ExitKind::Branch, Some(target))
            }
            _ => self.indirect_branch(index, listed)?,
        };
        if matches!(listed.transfer, ControlTransfer::Call(_)) {
            self.push_return_address(listed.end());
        }
        self.exit_stub(stub);
        Ok(())
    }

    fn conditional(&mut self, index: usize, listed: &ListedInstruction, target: Address) {
        let taken = listed.retired.is_taken();
        let stub = self.add_exit(index, ExitKind::Branch, Some(if taken { listed.end() } else { target }));
        let bytes = listed.bytes();
        if listed.form == Form::Plain {
            // A condition is the low bits of the opcode, and its lowest bit inverts it. No prefix is 0x0f.
            let opcode =
                if let [.., 0x0f, opcode, _, _, _, _] = bytes { *opcode } else { bytes[bytes.len() - 2] };
            let jump = self.out.code.jump_if(opcode & 0xf ^ u8::from(taken));
            return self.add_side_exit(jump, stub);
        }
        // `loop` and `jrcxz` have no opposite, and reach only 127 bytes. So they jump over, or to, a long jump to the
        // stub.
        let when_taken = self.out.code.relative(&bytes[..bytes.len() - 1], 1);
        let stays = if taken {
            when_taken
        } else {
            self.reach(Progress::Retired(index as u16 + 1));
            let when_not_taken = self.out.code.short_jump();
            self.out.code.bind(when_taken);
            when_not_taken
        };
        self.reach(Progress::Leaving(stub.id));
        self.leave_to(stub);
        self.out.code.bind(stays);
    }

    /// Does all of an indirect branch but the jump, and leaves its target in R10.
    fn indirect_branch(&mut self, index: usize, listed: &ListedInstruction) -> Result<ExitStub> {
        let stub = self.add_exit(index, ExitKind::Branch, None);
        match (listed.transfer, listed.form) {
            (ControlTransfer::Return, Form::Plain) => {
                self.spill_for_lookup();
                self.out.code.pop_r10();
            }
            (ControlTransfer::Return, _) => {
                self.spill_for_lookup();
                self.out.code.load_r10_from_stack();
                self.out.code.release_stack(8 + u32::from(listed.decode().instruction.immediate16()));
            }
            _ => self.load_target(listed)?,
        }
        if listed.transfer == ControlTransfer::IndirectCall {
            self.push_return_address(listed.end());
        }
        self.reach(Progress::Leaving(stub.id));
        Ok(stub)
    }

    /// Logs an exit just before the `syscall`, and leaves the instruction itself to the shared routine.
    fn syscall(&mut self, index: usize, listed: &ListedInstruction) {
        let stub = self.add_exit(index, ExitKind::FallThrough, Some(listed.address()));
        self.hold_log_in_r11();
        self.restore(R10);
        self.spill(Rcx);
        self.out.code.constant(Rcx, listed.end().0);
        self.out.code.store(Slot::TARGET, Rcx);
        self.log_exit(stub);
        self.reach(Progress::BeforeSyscall);
        self.out.code.jump_to(self.routine(Routine::Syscall));
    }

    /// Pushes in one instruction. Two half stores would not be forwarded to the load of the return.
    fn push_return_address(&mut self, address: Address) {
        match i32::try_from(address.0) {
            Ok(small) => self.out.code.push_small(small),
            Err(_) => self.out.return_addresses.push((self.out.code.push_from(), address)),
        }
    }

    /// Compares without the flags, by adding the value's negative into RCX. RCX must be spilled.
    fn jump_if_equal(&mut self, register: Gpr, value: u64) -> Unresolved {
        self.out.code.add_constant_into_rcx(register, value.wrapping_neg());
        self.out.code.jump_if_rcx_zero()
    }

    fn routine(&self, routine: Routine) -> CacheAddress {
        routine.address(self.placement.routines)
    }
}
