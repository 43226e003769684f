//! Follows a value backward to where it came from.
//!
//! A *trail* is a place that holds the value at this point: a register, or a stack slot that it was reloaded from. Going
//! backward, the instruction that wrote the place replaces the trail with one for each of its inputs. A sum or a `cmov`
//! has two, and without values nothing tells which is the bad one, so both are followed and both are reported.
//!
//! A load ends a trail, unless it is a reload: it reads a stack slot, whose last write was a spill of a register by this
//! thread. Had anything else written the slot, such as `strcpy`, a syscall or another thread, that write is the answer.
//!
//! A signal's handler that returned left the registers as they were, so its instructions are passed over.

use std::ops::{ControlFlow, Range};

use anyhow::Result;
use iced_x86::{Instruction, Mnemonic, Register};
use ptrec_trace::operand::OperandTable;
use ptrec_trace::{AccessKind, Address, Flow, InstructionId, Marker, MarkerKind, Trace};

use super::data_flow::{self, Inputs, Role, bit_of};
use super::fault::Fault;
use super::last_write::WriteSearch;
use super::origin::{Load, PointerKind, Source, Trails, Way};
use super::rewind::{Earlier, Execution, Rewinder, rewind};
use crate::analysis::memory::ThreadPoint;
use crate::code::decode;
use crate::linux::{call_name, is_sigreturn, result_text, signal_name};

/// No more values are followed at once. Offsets give way to pointers.
const MOST_TRAILS: usize = 8;
/// Going this far back takes some seconds.
const MOST_INSTRUCTIONS: u64 = 500_000_000;
/// A trace does not say where a stack lies, so a slot is what lies this near to the stack pointer at the fault.
const STACK_REACH: u64 = 1 << 20;
/// Where a signal's frame holds the general registers and RIP, counted from the handler's return address.
const SAVED_REGISTERS: Range<u64> = 48..48 + 17 * 8;

/// `None` if no value chose the address, as after a direct jump to where there is no code.
pub fn follow(
    trace: &Trace,
    operands: &OperandTable,
    death: ThreadPoint,
    fault: &Fault,
    stack_pointer: Address,
    search: &mut WriteSearch,
) -> Result<Option<Trails>> {
    let mut follower = Follower {
        trace,
        death,
        stack_pointer,
        search,
        decoded: vec![None; trace.encodings().len()],
        awaits_branch: matches!(fault, Fault::Fetch),
        registers: Vec::new(),
        slots: Vec::new(),
        handlers: Vec::new(),
        syscall: String::new(),
        found: Trails { kind: PointerKind::Data, origins: Vec::new(), has_more: false },
    };
    match fault {
        Fault::Address(inputs) => follower.follow_registers(inputs, &Way::START),
        Fault::Branch { instruction, read } => {
            follower.follow_branch(&Execution {
                instruction: *instruction,
                id: None,
                number: death.number,
                read: read.clone(),
            });
        }
        Fault::Fetch => {}
    }
    if follower.flow().is_continue() {
        rewind(trace, operands, death, &mut follower)?;
    }
    follower.give_up("it was set before the trace of this thread begins");
    Ok(Some(follower.found).filter(|found| !found.origins.is_empty()))
}

/// A value that was loaded from the stack.
struct Slot {
    load: Load,
    reload: Instruction,
    way: Way,
}

struct Follower<'a, 's> {
    trace: &'a Trace,
    death: ThreadPoint,
    stack_pointer: Address,
    search: &'a mut WriteSearch<'s>,
    /// For each encoding that has been met, the registers that it changes.
    decoded: Vec<Option<u16>>,
    /// Whether the branch that led to the fault has yet to come.
    awaits_branch: bool,
    registers: Vec<(Register, Way)>,
    slots: Vec<Slot>,
    /// For each handler that is being passed over, where its frame holds the registers, once that is known.
    handlers: Vec<Option<Range<Address>>>,
    /// The name and result of the syscall whose markers came last.
    syscall: String,
    found: Trails,
}

impl Follower<'_, '_> {
    fn flow(&self) -> ControlFlow<()> {
        let is_done = self.registers.is_empty() && self.slots.is_empty() && !self.awaits_branch;
        if is_done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn end_slots(&mut self) {
        for Slot { load, way, .. } in std::mem::take(&mut self.slots) {
            self.found.end(way, Source::Load(load));
        }
    }

    fn give_up(&mut self, why: &str) {
        self.end_slots();
        let branch = std::mem::take(&mut self.awaits_branch).then_some(Way::START);
        if branch.is_some() {
            self.found.kind = PointerKind::BranchTarget;
        }
        for way in std::mem::take(&mut self.registers).into_iter().map(|(_, way)| way).chain(branch) {
            self.found.end(way, Source::Unknown(why.to_owned()));
        }
    }

    fn has_room_for(&mut self, way: &Way) -> bool {
        let limit = if way.role == Role::Pointer { MOST_TRAILS } else { MOST_TRAILS / 2 };
        // Once there is no room for its origin, an offset is not worth a long walk.
        let is_wanted = way.role == Role::Pointer || !self.found.has_more;
        let has_room = is_wanted && self.registers.len() + self.slots.len() < limit;
        self.found.has_more |= !has_room;
        has_room
    }

    fn follow_registers(&mut self, inputs: &Inputs, way: &Way) {
        for &(register, role) in &inputs.registers {
            let way = way.as_role(role);
            if register == Register::RSP {
                self.found.end(way, Source::StackPointer);
            } else if !register.is_gpr() {
                self.found.end(way, Source::Unknown("it came from a vector or special register".to_owned()));
            } else if let Some((_, known)) = self.registers.iter_mut().find(|(it, _)| *it == register) {
                if way.role < known.role {
                    *known = way;
                }
            } else if self.has_room_for(&way) {
                self.registers.push((register, way));
            }
        }
    }

    /// Replaces a trail with those of the inputs of the instruction that made its value.
    fn follow_inputs(&mut self, execution: &Execution, inputs: &Inputs, mut way: Way) {
        let Execution { instruction, id, number, read } = execution;
        match (inputs.memory.map(|role| way.as_role(role)), read.clone()) {
            (Some(way), Some(bytes)) => {
                // A return address is never a spilled value.
                let is_slot = instruction.mnemonic() != Mnemonic::Ret
                    && bytes.start.0.abs_diff(self.stack_pointer.0) < STACK_REACH;
                let load = Load { instruction: *id, number: *number, bytes };
                let is_followed = |slot: &Slot| slot.load.bytes == load.bytes && slot.way.role <= way.role;
                if !is_slot {
                    self.found.end(way, Source::Load(load));
                } else if !self.slots.iter().any(is_followed) && self.has_room_for(&way) {
                    self.slots.push(Slot { load, reload: *instruction, way });
                }
            }
            (Some(mut way), None) => {
                way.end_with(*id, *number);
                self.found.end(way, Source::Unknown("its load's address is unknown".to_owned()));
            }
            (None, _) if inputs.registers.is_empty() => {
                way.end_with(*id, *number);
                return self.found.end(way, Source::Constant);
            }
            (None, _) => {}
        }
        way.add(*id, *number);
        self.follow_registers(inputs, &way);
    }

    fn follow_branch(&mut self, branch: &Execution) {
        let Some(inputs) = data_flow::branch_target(&branch.instruction) else { return };
        let returns = branch.instruction.mnemonic() == Mnemonic::Ret;
        self.found.kind = if returns { PointerKind::ReturnAddress } else { PointerKind::BranchTarget };
        self.follow_inputs(branch, &inputs, Way::START);
    }

    /// The instruction made the last write to the slot, as far as this thread's instructions go.
    fn follow_slot(&mut self, slot: Slot, earlier: Earlier) -> Result<()> {
        let Slot { load, reload, mut way } = slot;
        let fills_slot =
            matches!(earlier.accesses(AccessKind::Write)[..], [only] if only.range() == load.bytes);
        let store = earlier.decode().filter(|_| fills_slot && self.handlers.is_empty());
        let spill = store.and_then(|store| Some((data_flow::spilled(&store.instruction)?, store)));
        let between = earlier.number..load.number;
        match spill {
            Some((inputs, store))
                if self.search.is_undisturbed(self.death.thread, between, &load.bytes)? =>
            {
                if data_flow::saves_and_restores(&store.instruction, &reload) {
                    way.saves += 1;
                    self.follow_registers(&inputs, &way);
                } else {
                    way.add(load.instruction, load.number);
                    self.follow_inputs(&store, &inputs, way);
                }
            }
            _ => self.found.end(way, Source::Load(load)),
        }
        Ok(())
    }

    #[inline]
    fn changed_registers(&mut self, id: InstructionId) -> u16 {
        let encoding = self.trace.instruction(id).encoding;
        *self.decoded[encoding.index()].get_or_insert_with(|| {
            decode(self.trace.encoding(encoding)).as_ref().map_or(u16::MAX, data_flow::changed_registers)
        })
    }

    fn follow_changes(&mut self, earlier: Earlier, changed: Vec<(Register, Way)>) {
        let execution = earlier.decode();
        for (register, mut way) in changed {
            let source = match &execution {
                Some(it) if !data_flow::enters_kernel(&it.instruction) => {
                    self.follow_inputs(it, &data_flow::inputs_of(&it.instruction, register), way);
                    continue;
                }
                Some(_) if register == Register::RAX => Source::Syscall(self.syscall.clone()),
                Some(_) => Source::Unknown("a syscall overwrote its register".to_owned()),
                None => Source::Unknown("an instruction ran whose effect is unknown".to_owned()),
            };
            way.end_with(Some(earlier.id), earlier.number);
            self.found.end(way, source);
        }
    }

    /// The handler's last return pops the address at the start of its frame.
    fn pass_handler(&mut self, earlier: Earlier) {
        let depth = self.handlers.len() - 1;
        if self.handlers[depth].is_none() && earlier.instruction().flow == Flow::Return {
            let frame = earlier.accesses(AccessKind::Read).first().map(|access| access.address);
            self.handlers[depth] =
                frame.map(|it| it.plus(SAVED_REGISTERS.start)..it.plus(SAVED_REGISTERS.end));
        }
        if earlier.words.is_none() || self.handlers[0].as_ref().is_some_and(|saved| earlier.writes_to(saved))
        {
            self.give_up("a signal's handler may have changed the registers that it returned to");
        }
    }
}

impl Rewinder for Follower<'_, '_> {
    #[inline]
    fn instruction(&mut self, earlier: Earlier) -> Result<ControlFlow<()>> {
        if self.death.number - earlier.number > MOST_INSTRUCTIONS {
            self.give_up("it was set more than 500 million instructions before");
        }
        if earlier.words.is_none() {
            self.end_slots();
        }
        // Both kinds of trail are taken out first, since those that replace them are older than this instruction.
        let mut slots = Vec::new();
        while let Some(index) = self.slots.iter().position(|slot| earlier.writes_to(&slot.load.bytes)) {
            slots.push(self.slots.remove(index));
        }
        if !self.handlers.is_empty() {
            self.pass_handler(earlier);
        } else if std::mem::take(&mut self.awaits_branch) {
            if let Some(branch) = earlier.decode() {
                self.follow_branch(&branch);
            }
        } else {
            let bits = self.changed_registers(earlier.id);
            let is_changed = |register: Register| bits & bit_of(register) != 0;
            if self.registers.iter().any(|(register, _)| is_changed(*register)) {
                let changed = self.registers.extract_if(.., |(register, _)| is_changed(*register)).collect();
                self.follow_changes(earlier, changed);
            }
        }
        for slot in slots {
            self.follow_slot(slot, earlier)?;
        }
        Ok(self.flow())
    }

    fn marker(&mut self, marker: &Marker) -> ControlFlow<()> {
        match &marker.kind {
            MarkerKind::SyscallResult { call, value } => {
                self.syscall = format!("{} returned {}", call_name(*call), result_text(*value));
            }
            MarkerKind::Syscall { call, .. } if is_sigreturn(*call) => self.handlers.push(None),
            MarkerKind::Signal { number, .. } if self.handlers.is_empty() => {
                self.give_up(&format!("it was set before the handler of {} began", signal_name(*number)));
            }
            MarkerKind::Signal { .. } => _ = self.handlers.pop(),
            MarkerKind::Gap(gap) if !gap.lacks_only_addresses() => {
                self.give_up(&format!("it may have been set in a gap ({})", gap.cause));
            }
            MarkerKind::Filtered => {
                self.give_up("it may have been set by instructions that were left out on request")
            }
            MarkerKind::Exec { .. } => self.give_up("it was set before the program began"),
            _ => {}
        }
        self.flow()
    }
}
