//! Translates a list of instructions into a fragment, and notes a recovery point for each instruction that it emits.
//!
//! A fragment is laid out so:
//!
//! 1. The chain link: where an indirect branch goes on looking if this is not the fragment that it wants.
//! 2. The indirect entry, which compares R10 with the fragment's start, and restores the registers of the lookup.
//! 3. The body, where direct jumps enter. Most instructions are copied as they are. A branch that stays in the fragment
//!    falls through, and a call pushes the program's own return address.
//! 4. The exit stubs of the branches in the body. Each logs its exit's id, and jumps to the next fragment.
//! 5. Return addresses that are too large to be pushed as immediates.
//!
//! **Registers.** R11 holds the log's write position, R10 the target of an indirect branch, and RCX what `jrcxz` tests.
//! They are spilled to their slots and restored lazily, and `Emitter::state` always says where each value is.
//!
//! **Addresses.** Under `--memory`, the values that the fragment's plan names are stored into the log just before the
//! instructions that need them. They become part of it at the exit.
//!
//! **Recovery points.** Whenever that state changes, the emitter notes it for the next address. Each instruction of the
//! program's takes effect in exactly one emitted instruction, which is the last of its translation that can fault. So
//! wherever a thread stops, the instruction has either retired or not begun.

mod exits;
mod state;
mod values;

use anyhow::{Context, Result};
use iced_x86::{Code, ConditionCode, Instruction, Register};
use ptrec_raw::Address;

use super::addresses::Logged;
use super::builder::{self, InstructionList, ListEnd, ListedInstruction};
use super::code_writer::{CodeWriter, FragmentOffset, Unresolved};
use super::operand;
use crate::engines::software::dbt::pack::{ExitKind, ExitTable, ExitWriter, FragmentId};
use crate::engines::software::dbt::runtime::Gpr::{self, R10, R11, Rax, Rcx, Rdx};
use crate::engines::software::dbt::runtime::{
    CacheAddress, ExitId, Progress, RecoveryPoint, Routine, Slot, Spilled,
};
use crate::engines::software::shared::code::Stability;
use crate::engines::software::shared::instruction::{ControlTransfer, Decoded};

pub const CHAIN_LINK: FragmentOffset = FragmentOffset(0);
pub const INDIRECT_ENTRY: FragmentOffset = FragmentOffset(8);

/// Where a fragment goes, and what it refers to.
pub struct Placement {
    pub address: CacheAddress,
    /// The start of its cache unit's copy of the shared routines.
    pub routines: CacheAddress,
    pub indirect_table: CacheAddress,
}

pub struct Emitted {
    pub fragment: FragmentId,
    pub bytes: Vec<u8>,
    /// Where direct jumps enter.
    pub entry: FragmentOffset,
    /// In ascending order.
    pub points: Vec<(FragmentOffset, RecoveryPoint)>,
    /// Each direct exit's target, and the displacement of its jump. That leads to [`Routine::DirectMiss`] until it is
    /// linked.
    pub links: Vec<(Address, FragmentOffset)>,
}

struct Emitter<'a> {
    code: CodeWriter,
    placement: Placement,
    exits: ExitWriter<'a>,
    list: &'a InstructionList,
    /// What is still to be logged of the list's plan.
    to_log: &'a [Logged],
    /// The state before the next instruction that is emitted.
    state: RecoveryPoint,
    /// Whether R11 may differ from its slot, while it holds the program's value.
    r11_changed: bool,
    side_exits: Vec<SideExit>,
    return_addresses: Vec<(Unresolved, Address)>,
    points: Vec<(FragmentOffset, RecoveryPoint)>,
    links: Vec<(Address, FragmentOffset)>,
}

/// An exit that has its id, and still needs its code.
#[derive(Clone, Copy)]
struct ExitStub {
    id: ExitId,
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
struct SideExit {
    jump: Unresolved,
    stub: ExitStub,
    spilled: Spilled,
    r11_changed: bool,
}

/// Adds the fragment and its exits to `table`, and returns its code. The fragment has an id there even if this fails.
pub fn emit(list: &InstructionList, placement: Placement, table: &ExitTable) -> Result<Emitted> {
    let retired = list.instructions.iter().map(|listed| listed.decoded.retired(listed.taken));
    let mut exits =
        table.add_fragment(retired, list.address_after(list.instructions.len() - 1), list.generation);
    let fragment = exits.fragment();
    if let Some(plan) = &list.plan {
        exits.set_addresses(plan.addresses.clone());
    }
    let in_lookup = Spilled::BETWEEN_FRAGMENTS.with(Rcx).with(R10);
    let mut emitter = Emitter {
        code: CodeWriter::new(placement.address),
        placement,
        exits,
        list,
        to_log: list.plan.as_ref().map_or(&[], |plan| &plan.logged),
        state: RecoveryPoint { progress: Progress::AtR10, spilled: in_lookup },
        r11_changed: false,
        side_exits: Vec::with_capacity(8),
        return_addresses: Vec::new(),
        points: Vec::with_capacity(64 + 2 * list.instructions.len()),
        links: Vec::with_capacity(8),
    };
    emitter.indirect_entry();
    let entry = emitter.code.offset();
    emitter.body()?;
    emitter.side_exit_stubs();
    let Emitter { mut code, return_addresses, points, links, .. } = emitter;
    for (push, address) in return_addresses {
        code.bind(push);
        code.put(&address.0.to_le_bytes());
    }
    Ok(Emitted { fragment, bytes: code.into_bytes(), entry, points, links })
}

impl Emitter<'_> {
    fn indirect_entry(&mut self) {
        self.code.put(&self.routine(Routine::IndirectMiss).0.to_le_bytes());
        self.note_point();
        let is_wanted = self.jump_if_equal(R10, self.list.start().0);
        self.code.jump_through(self.placement.address.plus(CHAIN_LINK.0.into()));
        self.code.bind(is_wanted);
        self.reach(Progress::Retired(0));
        self.restore(Rcx);
        self.restore(R10);
    }

    fn body(&mut self) -> Result<()> {
        let instructions = self.list.instructions.as_slice();
        let mut checked_until = 0;
        for (index, listed) in instructions.iter().enumerate() {
            self.reach(Progress::Retired(index as u16));
            if listed.stability != Stability::Fixed && index >= checked_until {
                checked_until = index + builder::checked_together(&instructions[index..]);
                self.check_unchanged(index, &instructions[index..checked_until])?;
            }
            self.log_values(index, false);
            if self.list.plan.as_ref().is_some_and(|plan| plan.addresses.resumable(index).is_some()) {
                self.reach(Progress::Begun(index as u16));
            }
            let is_last = index + 1 == instructions.len();
            match self.list.end {
                ListEnd::Syscall if is_last => self.syscall(index, &listed.decoded)?,
                ListEnd::Branch if is_last => self.last_branch(index, &listed.decoded)?,
                _ => self.inner_instruction(index, listed)?,
            }
            self.log_values(index, true);
        }
        if let ListEnd::At(next) = self.list.end {
            let stub = self.add_exit(instructions.len(), ExitKind::FallThrough, Some(next))?;
            self.exit_stub(stub);
        }
        Ok(())
    }

    /// Emits an instruction after which the fragment goes on.
    fn inner_instruction(&mut self, index: usize, listed: &ListedInstruction) -> Result<()> {
        let decoded = &listed.decoded;
        let done = Progress::Retired(index as u16 + 1);
        match decoded.transfer {
            ControlTransfer::Conditional(target) => self.conditional(index, listed, target)?,
            ControlTransfer::Jump(_) => {}
            ControlTransfer::Call(_) => self.push_return_address(decoded.end()),
            ControlTransfer::IndirectJump | ControlTransfer::IndirectCall | ControlTransfer::Return => {
                let stub = self.indirect_branch(index, decoded)?;
                let is_expected = self.jump_if_equal(R10, self.list.address_after(index).0);
                self.leave_to(stub);
                self.code.bind(is_expected);
                self.reach(done);
                // R10 is seldom used, so it waits in its slot until it is.
                self.restore(Rcx);
            }
            _ => {
                if operand::names(&decoded.instruction, R10) {
                    self.restore(R10);
                }
                self.relocate(&decoded.instruction, Some(decoded), done)?;
            }
        }
        Ok(())
    }

    fn last_branch(&mut self, index: usize, decoded: &Decoded) -> Result<()> {
        let stub = match decoded.transfer {
            ControlTransfer::Jump(target) | ControlTransfer::Call(target) => {
                self.add_exit(index, ExitKind::Branch, Some(target))?
            }
            _ => self.indirect_branch(index, decoded)?,
        };
        if matches!(decoded.transfer, ControlTransfer::Call(_)) {
            self.push_return_address(decoded.end());
        }
        self.exit_stub(stub);
        Ok(())
    }

    fn conditional(&mut self, index: usize, listed: &ListedInstruction, target: Address) -> Result<()> {
        let decoded = &listed.decoded;
        let other_way = if listed.taken { decoded.end() } else { target };
        let stub = self.add_exit(index, ExitKind::Branch, Some(other_way))?;
        if decoded.instruction.is_jcc_short_or_near() {
            // iced lists the conditions in the CPU's order, in which the lowest bit inverts one.
            let condition = decoded.instruction.condition_code() as u8 - ConditionCode::o as u8;
            let jump = self.code.jump_if(condition ^ u8::from(listed.taken));
            self.add_side_exit(jump, stub);
            return Ok(());
        }
        // `loop` and `jrcxz` have no opposite, and reach only 127 bytes. So they jump over, or to, a long jump to the
        // stub.
        let bytes = decoded.bytes();
        let when_taken = self.code.relative(&bytes[..bytes.len() - 1], 1);
        let stays = if listed.taken {
            when_taken
        } else {
            self.reach(Progress::Retired(index as u16 + 1));
            let when_not_taken = self.code.short_jump();
            self.code.bind(when_taken);
            when_not_taken
        };
        self.reach(Progress::Leaving(stub.id));
        self.leave_to(stub);
        self.code.bind(stays);
        Ok(())
    }

    /// Does all of an indirect branch but the jump, and leaves its target in R10.
    fn indirect_branch(&mut self, index: usize, decoded: &Decoded) -> Result<ExitStub> {
        let stub = self.add_exit(index, ExitKind::Branch, None)?;
        if operand::names(&decoded.instruction, R10) {
            self.restore(R10);
        }
        self.spill(Rcx);
        self.spill(R10);
        match decoded.instruction.code() {
            Code::Retnq => self.code.pop_r10(),
            Code::Retnq_imm16 => {
                self.code.load_r10_from_stack();
                self.code.release_stack(8 + u32::from(decoded.instruction.immediate16()));
            }
            // Loading the target changes nothing of the program's, so it makes no progress.
            _ => self.relocate(&operand::target_to_r10(&decoded.instruction), None, self.state.progress)?,
        }
        if decoded.transfer == ControlTransfer::IndirectCall {
            self.push_return_address(decoded.end());
        }
        self.reach(Progress::Leaving(stub.id));
        Ok(stub)
    }

    /// Logs an exit just before the `syscall`, and leaves the instruction itself to the shared routine.
    fn syscall(&mut self, index: usize, decoded: &Decoded) -> Result<()> {
        let stub = self.add_exit(index, ExitKind::FallThrough, Some(decoded.address()))?;
        self.hold_log_in_r11();
        self.restore(R10);
        self.spill(Rcx);
        self.code.constant(Rcx, decoded.end().0);
        self.code.store(Slot::TARGET, Rcx);
        self.log_exit(stub);
        self.reach(Progress::BeforeSyscall);
        self.code.jump_to(self.routine(Routine::Syscall));
        Ok(())
    }

    /// Emits an instruction with the meaning that it has at its own address. `done` is the progress once it has run.
    ///
    /// `original` has its bytes, unless the instruction is of our making.
    fn relocate(
        &mut self,
        instruction: &Instruction,
        original: Option<&Decoded>,
        done: Progress,
    ) -> Result<()> {
        if operand::names(instruction, R11) {
            self.hold_program_value_in_r11();
            self.r11_changed |= operand::has_as_operand(instruction, R11);
        }
        if !operand::accesses_through_gs(instruction) && self.relocate_directly(instruction, original) {
            return Ok(());
        }
        let spare = operand::spare_register(instruction);
        self.spill(spare);
        if instruction.is_ip_rel_memory_operand() {
            self.code.constant(spare, instruction.ip_rel_memory_address());
        } else {
            self.code.load(spare, Slot::PROGRAM_GS);
            if let Some(base) = Gpr::from_iced(instruction.memory_base()) {
                self.code.add(spare, base);
            }
        }
        let bytes = operand::encode(&operand::through_register(instruction, spare), self.code.address())
            .with_context(|| format!("the instruction at {:#x} cannot be moved", instruction.ip()))?;
        self.code.put(&bytes);
        self.reach(done);
        self.restore(spare);
        Ok(())
    }

    /// Emits an instruction without a spare register, if that can be done. The cheapest ways come first.
    fn relocate_directly(&mut self, instruction: &Instruction, original: Option<&Decoded>) -> bool {
        let here = self.code.address();
        let data = instruction.ip_rel_memory_address();
        let distance = i32::try_from(data.wrapping_sub(here.0 + instruction.len() as u64).cast_signed());
        match (original, distance) {
            (Some(original), _) if !instruction.is_ip_rel_memory_operand() => self.code.put(original.bytes()),
            (Some(original), Ok(distance)) if instruction.memory_base() == Register::RIP => {
                self.code.put_with_displacement(
                    original.bytes(),
                    original.displacement_offset.into(),
                    distance,
                );
            }
            _ if instruction.code() == Code::Lea_r64_m => {
                self.code.constant(Gpr::ALL[instruction.op0_register().number()], data);
            }
            _ => {
                let as_absolute = || operand::encode(&operand::absolute(instruction)?, here);
                let Some(bytes) = operand::encode(instruction, here).or_else(as_absolute) else {
                    return false;
                };
                self.code.put(&bytes);
            }
        }
        true
    }

    /// Leaves the fragment if memory no longer holds these instructions, which are adjacent.
    fn check_unchanged(&mut self, index: usize, instructions: &[ListedInstruction]) -> Result<()> {
        let start = instructions[0].decoded.address();
        let bytes = builder::bytes_of(instructions);
        self.spill(Rcx);
        self.spill(Rax);
        let forbidding_keys = instructions.iter().fold(0, |bits, listed| bits | listed.forbidding_keys);
        if forbidding_keys != 0 {
            let stub = self.add_exit(index, ExitKind::CodeUnreadable, Some(start))?;
            self.spill(Rdx);
            self.code.test_protection_keys(forbidding_keys);
            self.restore(Rdx);
            let may_read = self.code.jump_if_rcx_zero();
            self.leave_to(stub);
            self.code.bind(may_read);
        }
        let stub = self.add_exit(index, ExitKind::CodeChanged, Some(start))?;
        // The widest load that fits is used throughout. The last overlaps the one before, so none reads beyond the
        // code.
        let width = 1 << bytes.len().min(8).ilog2();
        for offset in (0..bytes.len()).step_by(width).map(|offset| offset.min(bytes.len() - width)) {
            let mut expected = [0; 8];
            expected[..width].copy_from_slice(&bytes[offset..offset + width]);
            self.code.load_rax_from(start.plus(offset as u64), width);
            let is_same = self.jump_if_equal(Rax, u64::from_le_bytes(expected));
            self.leave_to(stub);
            self.code.bind(is_same);
        }
        self.restore(Rcx);
        self.restore(Rax);
        Ok(())
    }

    /// Pushes in one instruction. Two half stores would not be forwarded to the load of the return.
    fn push_return_address(&mut self, address: Address) {
        match i32::try_from(address.0) {
            Ok(small) => self.code.push_small(small),
            Err(_) => self.return_addresses.push((self.code.push_from(), address)),
        }
    }

    /// Compares without the flags, by adding the value's negative into RCX. RCX must be spilled.
    fn jump_if_equal(&mut self, register: Gpr, value: u64) -> Unresolved {
        self.code.constant(Rcx, value.wrapping_neg());
        self.code.add(Rcx, register);
        self.code.jump_if_rcx_zero()
    }

    fn routine(&self, routine: Routine) -> CacheAddress {
        routine.address(self.placement.routines)
    }
}
