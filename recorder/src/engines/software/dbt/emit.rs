//! Translates a path into a fragment, and notes the program's state at each of its instructions.
//!
//! A fragment is laid out as: a word that links it into a chain of the indirect table, an entry that compares R10 with
//! its address, the path itself, its side exits, and constants.

use anyhow::{Context, Result};
use iced_x86::{Code, ConditionCode, Instruction, Register};
use ptrec_raw::Address;

use super::area::{OVERRUN_BYTES, Slot};
use super::assembler::{Assembler, Offset, Unbound};
use super::operand;
use super::path::{self, End, Path, PathStep};
use super::point::{Place, Point, R10, R11, RAX, RCX, RDX, Spilled};
use super::routes::{Branch, Exit};
use super::runtime::{self, Routine};
use super::script::{ExitId, ExitWriter};
use crate::engines::software::code::Stability;
use crate::engines::software::instruction::{Decoded, Flow};

/// Exits that go forward within a region of this size do not look at the log's limit. They cannot form a cycle.
const UNCHECKED_REGION: u64 = 4096;
const _: () = assert!(UNCHECKED_REGION as usize * 4 + 2 * runtime::syscall_record::BYTES < OVERRUN_BYTES);

pub const CHAIN_LINK: Offset = Offset(0);
pub const INDIRECT_ENTRY: Offset = Offset(8);

/// Where a fragment goes, and what it refers to.
pub struct Site {
    pub address: Address,
    pub runtime: Address,
    pub table: Address,
}

pub struct Emitted {
    pub bytes: Vec<u8>,
    pub entry: Offset,
    pub points: Vec<(Offset, Point)>,
    /// Each direct exit's target, and the displacement that links it.
    pub links: Vec<(Address, Offset)>,
}

struct Emitter<'a> {
    code: Assembler,
    site: Site,
    exits: ExitWriter<'a>,
    path: &'a Path,
    state: Point,
    /// Whether R11 may differ from its slot, while it holds the program's value.
    r11_changed: bool,
    side_exits: Vec<SideExit>,
    constants: Vec<(Unbound, u64)>,
    emitted: Emitted,
}

#[derive(Clone, Copy)]
struct Way {
    id: ExitId,
    kind: WayKind,
}

#[derive(Clone, Copy)]
enum WayKind {
    Direct(Address),
    /// R10 holds the target.
    Indirect,
    /// The code is no longer what was translated, or may not be.
    Stale,
}

/// An exit that is assembled after the path.
struct SideExit {
    jump: Unbound,
    exit: Way,
    spilled: Spilled,
    r11_changed: bool,
}

pub fn emit(path: &Path, site: Site, exits: ExitWriter) -> Result<Emitted> {
    let mut emitter = Emitter {
        code: Assembler::new(site.address),
        site,
        exits,
        path,
        state: Point { place: Place::InR10, spilled: Spilled::USUAL.with(RCX).with(R10) },
        r11_changed: false,
        side_exits: Vec::with_capacity(8),
        constants: Vec::new(),
        emitted: Emitted {
            bytes: Vec::new(),
            entry: Offset(0),
            points: Vec::with_capacity(64 + 2 * path.steps.len()),
            links: Vec::with_capacity(8),
        },
    };
    emitter.indirect_entry();
    emitter.body()?;
    let mut sides = std::mem::take(&mut emitter.side_exits).into_iter().peekable();
    while let Some(side) = sides.next() {
        emitter.code.bind(side.jump);
        if sides.peek().is_none_or(|next| next.exit.id != side.exit.id) {
            (emitter.state.spilled, emitter.r11_changed) = (side.spilled, side.r11_changed);
            emitter.leave(side.exit);
        }
    }
    for (push, value) in std::mem::take(&mut emitter.constants) {
        emitter.code.bind(push);
        emitter.code.put(&value.to_le_bytes());
    }
    Ok(Emitted { bytes: emitter.code.bytes, ..emitter.emitted })
}

impl Emitter<'_> {
    fn indirect_entry(&mut self) {
        self.code.put(&self.routine(Routine::IndirectMiss).0.to_le_bytes());
        self.mark();
        let same = self.jump_if_equal(R10, self.path.start.0);
        self.code.jump_through(self.site.address.plus(CHAIN_LINK.0.into()));
        self.code.bind(same);
        self.at(Place::Step(0));
        self.restore(RCX);
        self.restore(R10);
        self.emitted.entry = self.code.offset();
    }

    fn body(&mut self) -> Result<()> {
        let (steps, mut checked_until) = (self.path.steps.as_slice(), 0);
        for (index, step) in steps.iter().enumerate() {
            self.at(Place::Step(index as u16));
            if step.stability != Stability::Fixed && index >= checked_until {
                checked_until = index + path::checked_together(&steps[index..]);
                self.check_unchanged(index, &steps[index..checked_until])?;
            }
            match self.path.end {
                End::Syscall if index + 1 == steps.len() => self.syscall(index, &step.decoded)?,
                End::Branch if index + 1 == steps.len() => self.last_branch(index, &step.decoded)?,
                _ => self.step(index, step)?,
            }
        }
        if let End::At(next) = self.path.end {
            let exit = self.exit(steps.len(), Branch::None, Some(next))?;
            self.leave(exit);
        }
        Ok(())
    }

    fn step(&mut self, index: usize, step: &PathStep) -> Result<()> {
        let (decoded, done) = (&step.decoded, Place::Step(index as u16 + 1));
        match decoded.flow {
            Flow::Conditional(target) => self.conditional(index, step, target)?,
            Flow::Jump(_) => {}
            Flow::Call(_) => self.push(decoded.end()),
            Flow::IndirectJump | Flow::IndirectCall | Flow::Return => {
                let exit = self.indirect(index, decoded)?;
                let expected = self.jump_if_equal(R10, self.path.address_after(index).0);
                let other = self.code.jump();
                self.side_exit(other, exit);
                self.code.bind(expected);
                self.at(done);
                // R10 is seldom used, so it waits in its slot until it is.
                self.restore(RCX);
            }
            _ => {
                if operand::names(&decoded.instruction, R10) {
                    self.restore(R10);
                }
                self.copy(&decoded.instruction, Some(decoded), done)?;
            }
        }
        Ok(())
    }

    fn last_branch(&mut self, index: usize, decoded: &Decoded) -> Result<()> {
        let exit = match decoded.flow {
            Flow::Jump(target) | Flow::Call(target) => self.exit(index, Branch::Step, Some(target))?,
            _ => self.indirect(index, decoded)?,
        };
        if matches!(decoded.flow, Flow::Call(_)) {
            self.push(decoded.end());
        }
        self.leave(exit);
        Ok(())
    }

    fn conditional(&mut self, index: usize, step: &PathStep, target: Address) -> Result<()> {
        let (decoded, bytes) = (&step.decoded, step.decoded.bytes());
        let other_way = if step.taken { decoded.end() } else { target };
        let exit = self.exit(index, Branch::Step, Some(other_way))?;
        if decoded.instruction.is_jcc_short_or_near() {
            let condition = decoded.instruction.condition_code() as u8 - ConditionCode::o as u8;
            let jump = self.code.jump_if(condition ^ u8::from(step.taken));
            self.side_exit(jump, exit);
            return Ok(());
        }
        // `loop` and `jrcxz` have no opposite, and reach only 127 bytes.
        let mut stays = self.code.relative(&bytes[..bytes.len() - 1], 1);
        if !step.taken {
            self.at(Place::Step(index as u16 + 1));
            let taken = std::mem::replace(&mut stays, self.code.short_jump());
            self.code.bind(taken);
        }
        self.at(Place::Leaving(exit.id));
        let jump = self.code.jump();
        self.side_exit(jump, exit);
        self.code.bind(stays);
        Ok(())
    }

    /// Does all of an indirect branch but the jump, and leaves its target in R10.
    fn indirect(&mut self, index: usize, decoded: &Decoded) -> Result<Way> {
        let exit = self.exit(index, Branch::Step, None)?;
        if operand::names(&decoded.instruction, R10) {
            self.restore(R10);
        }
        self.spill(RCX);
        self.spill(R10);
        match decoded.instruction.code() {
            Code::Retnq => self.code.pop_r10(),
            Code::Retnq_imm16 => {
                self.code.load_r10_from_stack();
                self.code.release_stack(8 + u32::from(decoded.instruction.immediate16()));
            }
            _ => self.copy(&operand::target_to_r10(&decoded.instruction), None, self.state.place)?,
        }
        if decoded.flow == Flow::IndirectCall {
            self.push(decoded.end());
        }
        self.at(Place::Leaving(exit.id));
        Ok(exit)
    }

    fn syscall(&mut self, index: usize, decoded: &Decoded) -> Result<()> {
        let exit = self.exit(index, Branch::None, Some(decoded.address()))?;
        self.hold_log_in_r11();
        self.restore(R10);
        self.spill(RCX);
        self.code.constant(RCX, decoded.end().0);
        self.code.store(Slot::TARGET, RCX);
        self.code.write_log(exit.id.0);
        self.code.advance_log();
        self.at(Place::BeforeSyscall);
        self.code.jump_to(self.routine(Routine::Syscall));
        Ok(())
    }

    /// Emits an instruction with the meaning that it has at its own address. After it, the program is at `done`.
    fn copy(&mut self, instruction: &Instruction, original: Option<&Decoded>, done: Place) -> Result<()> {
        if operand::names(instruction, R11) {
            self.hold_program_value_in_r11();
            self.r11_changed |= (0..instruction.op_count())
                .any(|n| instruction.op_register(n).full_register() == Register::R11);
        }
        let is_relative = instruction.is_ip_rel_memory_operand();
        if !operand::reads_through_gs(instruction) && self.copy_directly(instruction, original) {
            return Ok(());
        }
        let spare = operand::spare_register(instruction);
        self.spill(spare);
        if is_relative {
            self.code.constant(spare, instruction.ip_rel_memory_address());
        } else {
            self.code.load(spare, Slot::PROGRAM_GS);
            if instruction.memory_base() != Register::None {
                self.code.add(spare, instruction.memory_base().number() as u8);
            }
        }
        let changed = operand::encode(&operand::through_register(instruction, spare), self.code.address());
        self.code.put(
            &changed
                .with_context(|| format!("the instruction at {:#x} cannot be moved", instruction.ip()))?,
        );
        self.at(done);
        self.restore(spare);
        Ok(())
    }

    /// Emits an instruction without a spare register, if that can be done.
    fn copy_directly(&mut self, instruction: &Instruction, original: Option<&Decoded>) -> bool {
        let (here, target) = (self.code.address(), instruction.ip_rel_memory_address());
        let distance = i32::try_from(target.wrapping_sub(here.0 + instruction.len() as u64).cast_signed());
        match (original, distance) {
            (Some(original), _) if !instruction.is_ip_rel_memory_operand() => self.code.put(original.bytes()),
            (Some(original), Ok(distance)) if instruction.memory_base() == Register::RIP => {
                let field = self.code.bytes.len() + usize::from(original.displacement_offset);
                self.code.put(original.bytes());
                self.code.bytes[field..field + 4].copy_from_slice(&distance.to_le_bytes());
            }
            _ if instruction.code() == Code::Lea_r64_m => {
                self.code.constant(instruction.op0_register().number() as u8, target)
            }
            _ => match operand::encode(instruction, here)
                .or_else(|| operand::encode(&operand::absolute(instruction)?, here))
            {
                Some(bytes) => self.code.put(&bytes),
                None => return false,
            },
        }
        true
    }

    /// Leaves the fragment if memory no longer holds these steps.
    fn check_unchanged(&mut self, index: usize, steps: &[PathStep]) -> Result<()> {
        let (start, bytes) = (steps[0].decoded.address(), path::bytes_of(steps));
        self.spill(RCX);
        self.spill(RAX);
        let forbidding_keys = steps.iter().fold(0, |bits, step| bits | step.forbidding_keys);
        if forbidding_keys != 0 {
            let exit = self.exit(index, Branch::Unreadable, Some(start))?;
            self.spill(RDX);
            self.code.test_protection_keys(forbidding_keys);
            self.restore(RDX);
            let may_read = self.code.jump_if_rcx_zero();
            let forbidden = self.code.jump();
            self.side_exit(forbidden, exit);
            self.code.bind(may_read);
        }
        let exit = self.exit(index, Branch::Stale, Some(start))?;
        // The last word overlaps the one before, so that no byte beyond the code is read.
        let width = 1 << bytes.len().min(8).ilog2();
        let offsets = (0..bytes.len()).step_by(width).map(|offset| offset.min(bytes.len() - width));
        for offset in offsets {
            let mut expected = [0; 8];
            expected[..width].copy_from_slice(&bytes[offset..offset + width]);
            self.code.load_rax_from(start.plus(offset as u64), width);
            let same = self.jump_if_equal(RAX, u64::from_le_bytes(expected));
            let changed = self.code.jump();
            self.side_exit(changed, exit);
            self.code.bind(same);
        }
        self.restore(RCX);
        self.restore(RAX);
        Ok(())
    }

    /// Logs an exit whose path has retired, and goes on to its target.
    fn leave(&mut self, exit: Way) {
        self.at(Place::Leaving(exit.id));
        if !matches!(exit.kind, WayKind::Indirect) {
            [RAX, RCX, R10].into_iter().for_each(|register| self.restore(register));
        }
        self.hold_log_in_r11();
        self.code.write_log(exit.id.0);
        self.code.advance_log();
        self.at(if matches!(exit.kind, WayKind::Indirect) { Place::InR10 } else { Place::LastExit });
        match exit.kind {
            WayKind::Direct(target) => self.link(target),
            // The supervisor makes room in the log if need be.
            WayKind::Stale => self.code.jump_to(self.routine(Routine::DirectMiss)),
            WayKind::Indirect => {
                self.code.compare_log_with_limit();
                let full = self.code.jump_if_rcx_zero();
                self.code.jump_through_table(self.site.table);
                self.code.bind(full);
                self.code.jump_to(self.routine(Routine::NextChunk));
            }
        }
    }

    fn link(&mut self, target: Address) {
        let start = self.path.start;
        let may_loop = target <= start || target.0 / UNCHECKED_REGION != start.0 / UNCHECKED_REGION;
        let full = may_loop.then(|| {
            self.spill(RCX);
            self.code.compare_log_with_limit();
            let full = self.code.jump_if_rcx_zero();
            self.restore(RCX);
            full
        });
        let link = self.code.patchable_jump_to(self.routine(Routine::DirectMiss));
        self.emitted.links.push((target, link));
        if let Some(full) = full {
            self.code.bind(full);
            self.state.spilled = self.state.spilled.with(RCX);
            self.mark();
            self.spill(R10);
            self.code.constant(R10, target.0);
            self.code.jump_to(self.routine(Routine::NextChunk));
        }
    }

    fn exit(&mut self, steps: usize, branch: Branch, target: Option<Address>) -> Result<Way> {
        let exit = Exit { fragment: self.exits.fragment, steps: steps as u16, branch, target };
        let id =
            self.exits.add(exit).context("it has run more distinct code than the soft engine can hold")?;
        let kind = if matches!(branch, Branch::Stale | Branch::Unreadable) {
            WayKind::Stale
        } else {
            target.map_or(WayKind::Indirect, WayKind::Direct)
        };
        Ok(Way { id, kind })
    }

    fn side_exit(&mut self, jump: Unbound, exit: Way) {
        self.side_exits.push(SideExit {
            jump,
            exit,
            spilled: self.state.spilled,
            r11_changed: self.r11_changed,
        });
    }

    /// Pushes a return address in one instruction, so that a later load of it is forwarded.
    fn push(&mut self, address: Address) {
        match i32::try_from(address.0) {
            Ok(small) => self.code.push_small(small),
            Err(_) => self.constants.push((self.code.push_from(), address.0)),
        }
    }

    /// Needs RCX spilled.
    fn jump_if_equal(&mut self, register: u8, value: u64) -> Unbound {
        self.code.constant(RCX, value.wrapping_neg());
        self.code.add(RCX, register);
        self.code.jump_if_rcx_zero()
    }

    fn hold_program_value_in_r11(&mut self) {
        if self.state.spilled.has(R11) {
            self.code.store(Slot::LOG, R11);
            self.state.spilled = self.state.spilled.with(Spilled::LOG);
            self.restore(R11);
            self.r11_changed = false;
        }
    }

    fn hold_log_in_r11(&mut self) {
        if !self.state.spilled.has(R11) {
            if self.r11_changed {
                self.code.store(Slot::register(R11), R11);
            }
            self.code.load(R11, Slot::LOG);
            self.state.spilled = self.state.spilled.with(R11).without(Spilled::LOG);
            self.mark();
        }
    }

    fn spill(&mut self, register: u8) {
        if self.state.spilled.has(register) {
            return;
        }
        self.code.store(Slot::register(register), register);
        self.state.spilled = self.state.spilled.with(register);
        self.mark();
    }

    fn restore(&mut self, register: u8) {
        if !self.state.spilled.has(register) {
            return;
        }
        self.code.load(register, Slot::register(register));
        self.state.spilled = self.state.spilled.without(register);
        self.mark();
    }

    fn at(&mut self, place: Place) {
        self.state.place = place;
        self.mark();
    }

    fn mark(&mut self) {
        let (offset, points) = (self.code.offset(), &mut self.emitted.points);
        points.pop_if(|(last, _)| *last == offset);
        points.push((offset, self.state));
    }

    fn routine(&self, routine: Routine) -> Address {
        self.site.runtime.plus(runtime::offset_of(routine))
    }
}
