//! The registers, memory and pointers of a call that is being followed.

use ptrec_trace::AccessKind;
use ptrec_trace::operand::{Extent, MemoryOperand};
use rustc_hash::FxHashMap;

use super::effect::{Effect, GENERAL_REGISTERS, Operation, Place, REGISTERS, Slot, Sum};
use super::memory::Memory;
use super::value::{Input, Rounding, Value};
use super::{PointerId, Rules};
use crate::reports::diverge::code::FileId;

/// No program is linked lower. A larger constant may be the address of a table, and the input an index into it.
const LARGEST_OFFSET: u64 = 1 << 20;
/// A call that follows a long list meets a pointer at each node. Those past this many must not move.
const MOST_POINTERS: usize = 1 << 19;
/// Further from its start, a call has switched to another stack.
const DEEPEST_STACK: u64 = 1 << 28;

/// An instruction's operand in memory.
#[derive(Clone, Copy, Default)]
pub struct Location {
    pub address: u64,
    pub size: u64,
    /// Whether it is the same place in every call that passes.
    pub is_certain: bool,
}

pub struct State {
    registers: [Value; REGISTERS],
    pub memory: Memory,
    ids: FxHashMap<(Input, Rounding), PointerId>,
    /// By id.
    pub pointers: Vec<Input>,
    syscalls: u32,
    /// The stack pointer at the call's start, once an access has shown it, and the lowest address used below it.
    frames: Option<(u64, u64)>,
}

impl State {
    pub fn new(file: FileId) -> Self {
        let register = |index| {
            if index < GENERAL_REGISTERS { Value::input(Input::Register(index as u8)) } else { Value::DATA }
        };
        let own = Input::Module(file);
        Self {
            registers: std::array::from_fn(register),
            memory: Memory::default(),
            ids: FxHashMap::from_iter([((own, Rounding::default()), PointerId::OWN_MODULE)]),
            pointers: vec![Input::None, Input::None, own],
            syscalls: 0,
            frames: None,
        }
    }

    #[inline]
    pub fn sum(&self, sum: &Sum) -> Value {
        let register = |slot: Slot| self.registers[usize::from(slot.0)];
        let value = sum.base.map_or(sum.fixed, |base| register(base).plus(sum.fixed));
        match sum.index.map(register) {
            None => value,
            Some(index) if sum.scale == 1 => value.plus(index),
            Some(index) => value.plus(product(index, Value::constant(sum.scale))),
        }
    }

    /// The pointer that an operand's address is an offset from, which may be new.
    #[inline]
    pub fn pointer_of(
        &mut self,
        address: &Value,
        operand: MemoryOperand,
        words: &[u64],
        rules: Rules,
    ) -> PointerId {
        let pointer = match address.sole_input().or_else(|| address.thread_local_base()) {
            Some(input) => self
                .ids
                .get(&(input, address.rounding))
                .copied()
                .or_else(|| self.add_pointer(input, address, operand, words, rules)),
            None => self.pointer_among_terms(address),
        };
        let word = words[usize::from(matches!(operand.extent, Extent::Gathered { .. }))];
        let Some(pointer) = pointer else { return self.pointer_by_place(address, word) };
        if address.added[0] == Input::STACK
            && let Some((start, lowest)) = &mut self.frames
            && start.wrapping_sub(word) < DEEPEST_STACK
        {
            *lowest = word.min(*lowest);
            self.memory.stack = word;
        }
        pointer
    }

    #[cold]
    fn add_pointer(
        &mut self,
        input: Input,
        address: &Value,
        operand: MemoryOperand,
        words: &[u64],
        rules: Rules,
    ) -> Option<PointerId> {
        let is_near = address.constant.cast_signed().unsigned_abs() < LARGEST_OFFSET;
        let may_move = match input {
            Input::STACK | Input::Segment(_) | Input::Module(_) => true,
            _ => is_near && !rules.same_buffers && !rules.pinned.contains(&input),
        };
        // The first word must be the address, and it holds anything if the operand touches nothing.
        let shows_address = operand.extent != Extent::Bounded && operand.accesses(words).next().is_some();
        if !may_move || !shows_address || self.pointers.len() == MOST_POINTERS {
            return None;
        }
        if (input, address.rounding) == (Input::STACK, Rounding::default()) {
            let start = words[0].wrapping_sub(address.constant);
            self.frames = Some((start, start));
        }
        let id = PointerId(self.pointers.len() as u32);
        self.pointers.push(input);
        self.ids.insert((input, address.rounding), id);
        Some(id)
    }

    /// The only term that is known to be a pointer. The others are then an index.
    #[inline]
    fn pointer_among_terms(&self, address: &Value) -> Option<PointerId> {
        let known = |input| {
            let with = |rounding| self.ids.get(&(input, rounding)).copied();
            (input != Input::None).then(|| with(address.rounding).or_else(|| with(Rounding::default())))?
        };
        known(address.added[0]).xor(known(address.added[1])).filter(|_| known(address.subtracted).is_none())
    }

    /// For an address whose pointer was lost, as in a copy through a vector. The call's own frames move with the stack.
    fn pointer_by_place(&self, address: &Value, word: u64) -> PointerId {
        let is_in_frames = self.frames.is_some_and(|(start, lowest)| (lowest..start).contains(&word));
        let is_static = address.added.iter().any(|input| matches!(input, Input::Module(_)))
            || address.constant.cast_signed().unsigned_abs() >= LARGEST_OFFSET;
        match self.ids.get(&(Input::STACK, Rounding::default())) {
            Some(&stack) if is_in_frames => stack,
            _ if is_static => PointerId::NONE,
            _ => PointerId::UNKNOWN,
        }
    }

    /// Returns whether it has seen to the instruction's store.
    #[inline]
    pub fn execute(&mut self, effect: &Effect, read: Location, written: Location) -> bool {
        let mut results = [Value::DATA; 2];
        for (assignment, result) in effect.assignments.iter().zip(&mut results) {
            *result = self.evaluate(&assignment.operation, read);
            if assignment.is_short {
                *result =
                    result.as_constant().map_or(Value::DATA, |it| Value::constant(u64::from(it as u32)));
            }
        }
        let stack_pointer = &mut self.registers[usize::from(Slot::STACK_POINTER.0)].constant;
        *stack_pointer = stack_pointer.wrapping_add_signed(effect.stack_change.into());
        let mut overwrites = effect.overwrites;
        while overwrites != 0 {
            self.registers[overwrites.trailing_zeros() as usize] = Value::DATA;
            overwrites &= overwrites - 1;
        }
        let mut has_stored = false;
        for (assignment, result) in effect.assignments.iter().zip(results) {
            match assignment.target {
                Place::Register(slot) => self.registers[usize::from(slot.0)] = result,
                Place::Memory if written.is_certain => {
                    self.memory.store(written.address, written.size, result);
                    has_stored = true;
                }
                Place::Memory | Place::Constant(_) => {}
            }
        }
        has_stored
    }

    #[inline]
    fn evaluate(&mut self, operation: &Operation, read: Location) -> Value {
        let value = |place: &Place| match *place {
            Place::Register(slot) => self.registers[usize::from(slot.0)],
            Place::Constant(constant) => Value::constant(constant),
            Place::Memory if read.is_certain => self.memory.load(read.address, read.size),
            Place::Memory => Value::DATA,
        };
        match operation {
            Operation::Copy(source) => value(source),
            Operation::SignExtend(source) => value(source)
                .as_constant()
                .map_or(Value::DATA, |short| Value::constant(i64::from(short as i32).cast_unsigned())),
            Operation::Add(left, right) => value(left).plus(value(right)),
            Operation::Subtract(left, right) => value(left).minus(value(right)),
            Operation::Multiply(left, right) => product(value(left), value(right)),
            Operation::Round(source, mask) => value(source).rounded(*mask),
            Operation::LowBits(source, mask) => value(source).low_bits(*mask),
            Operation::Choose(left, right) => value(left).or_else(value(right)),
            Operation::Advance(pointer) => value(pointer).plus_data(),
            Operation::Address(sum) => self.sum(sum),
            Operation::SyscallResult => {
                self.syscalls = self.syscalls.wrapping_add(1);
                Value::input(Input::Syscall(self.syscalls))
            }
        }
    }

    pub fn store_data(&mut self, operands: &[MemoryOperand], mut words: &[u64]) {
        for operand in operands {
            for access in operand.accesses(words).filter(|access| access.kind == AccessKind::Write) {
                self.memory.store(access.address.0, access.size, Value::DATA);
            }
            words = &words[operand.word_count()..];
        }
    }
}

#[inline]
fn product(left: Value, right: Value) -> Value {
    let constants = left.as_constant().zip(right.as_constant());
    constants.map_or(Value::DATA, |(left, right)| Value::constant(left.wrapping_mul(right)))
}
