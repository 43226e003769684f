//! What is known of the general registers at one place in a fragment.
//!
//! Each register holds some *quantity* plus a constant. A quantity is a number that the fragment has not logged, or one
//! that a slot of the recipe has, or a formula over other quantities. Registers may share one. So once a register is
//! logged, all that were copied from it or that it was copied from are known too. A formula becomes an operation of the
//! recipe only when an address needs it.

use ptrec_raw::addresses::{Operation, Recipe, Slot, Sum};

use crate::engines::software::dbt::runtime::Gpr;

/// A register that would take more operations than this to derive is logged, which costs about as much.
const MOST_OPERATIONS_FOR_A_REGISTER: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
struct QuantityId(usize);

#[derive(Clone, Copy)]
enum Quantity {
    Unlogged,
    InSlot(InSlot),
    Formula { base: Term, index: Term, factor: i32, shaping: Shaping },
}

/// A quantity plus a constant.
#[derive(Clone, Copy)]
pub struct Term {
    quantity: QuantityId,
    offset: u64,
}

/// The number in a slot plus a constant.
#[derive(Clone, Copy, Default)]
pub struct InSlot {
    pub slot: Slot,
    pub offset: u64,
}

/// What an [`Operation`] does to its sum.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Shaping {
    pub left: u8,
    pub right: u8,
    pub mask: u64,
}

pub struct KnownRegisters {
    quantities: Vec<Quantity>,
    registers: [Term; 16],
}

impl Term {
    pub const ZERO: Self = Self::constant(0);

    pub const fn constant(value: u64) -> Self {
        Self { quantity: QuantityId(0), offset: value }
    }

    pub fn as_constant(self) -> Option<u64> {
        (self.quantity == Self::ZERO.quantity).then_some(self.offset)
    }

    pub fn plus(self, constant: u64) -> Self {
        Self { offset: self.offset.wrapping_add(constant), ..self }
    }
}

impl InSlot {
    pub fn of(slot: Slot) -> Self {
        Self { slot, offset: 0 }
    }

    pub fn plus(self, constant: u64) -> Self {
        Self { offset: self.offset.wrapping_add(constant), ..self }
    }

    pub fn plus_scaled(self, index: Self, factor: i32) -> Sum {
        let constant = self.offset.wrapping_add(times(index.offset, factor));
        Sum { base: self.slot, index: index.slot, factor, constant }
    }

    pub fn as_sum(self) -> Sum {
        self.plus_scaled(Self::default(), 0)
    }
}

impl Shaping {
    pub const NONE: Self = Self::masked(u64::MAX);
    pub const LOW_32_BITS: Self = Self::masked(u32::MAX as u64);

    pub const fn masked(mask: u64) -> Self {
        Self { left: 0, right: 0, mask }
    }

    /// Takes the low bytes for a signed number, and shifts that right.
    pub fn signed(bytes: usize, shift: u8) -> Self {
        let unused = 64 - 8 * bytes as u8;
        Self { left: unused, right: unused + shift, mask: u64::MAX }
    }

    /// Adds the operation that does this to a sum. `None` if the recipe is full.
    pub fn add_to(self, recipe: &mut Recipe, sum: Sum) -> Option<InSlot> {
        let slot = Slot::of_result(recipe.operations.len())?;
        recipe.operations.push(self.operation_on(sum));
        Some(InSlot::of(slot))
    }

    fn operation_on(self, sum: Sum) -> Operation {
        Operation { sum, left: self.left, right: self.right, mask: self.mask }
    }
}

impl KnownRegisters {
    /// Nothing is known at a fragment's start.
    pub fn new() -> Self {
        let mut quantities = Vec::with_capacity(64);
        quantities.push(Quantity::InSlot(InSlot::default()));
        let mut known = Self { quantities, registers: [Term::ZERO; 16] };
        for register in Gpr::ALL {
            known.forget(register);
        }
        known
    }

    pub fn get(&self, register: Gpr) -> Term {
        self.registers[register.number()]
    }

    pub fn set(&mut self, register: Gpr, term: Term) {
        self.registers[register.number()] = term;
    }

    /// The register has been given a value that we do not follow.
    pub fn forget(&mut self, register: Gpr) {
        let term = self.add(Quantity::Unlogged);
        self.set(register, term);
    }

    /// `base + index * factor`, shaped.
    pub fn formula(&mut self, base: Term, index: Term, factor: i32, shaping: Shaping) -> Term {
        let plain = match (base.as_constant(), index.as_constant()) {
            (_, Some(index)) => Some(base.plus(times(index, factor))),
            (Some(base), _) if factor == 1 => Some(index.plus(base)),
            _ => None,
        };
        match plain.map(|term| (term, term.as_constant())) {
            Some((_, Some(sum))) => Term::constant(shaping.operation_on(Sum::default()).apply_to(sum)),
            Some((term, _)) if shaping == Shaping::NONE => term,
            _ => self.add(Quantity::Formula { base, index, factor, shaping }),
        }
    }

    /// Whether the register follows cheaply from what has been logged.
    pub fn can_derive(&self, register: Gpr) -> bool {
        self.budget_left(self.get(register), MOST_OPERATIONS_FOR_A_REGISTER).is_some()
    }

    /// The register's present value has been logged into a slot.
    pub fn note_logged(&mut self, register: Gpr, slot: Slot) {
        let Term { quantity, offset } = self.get(register);
        self.quantities[quantity.0] = Quantity::InSlot(InSlot { slot, offset: offset.wrapping_neg() });
    }

    /// Adds the operations that give a term. `None` if it rests on what is not logged, or the recipe is full.
    pub fn derive(&mut self, term: Term, recipe: &mut Recipe) -> Option<InSlot> {
        let in_slot = match self.quantities[term.quantity.0] {
            Quantity::Unlogged => return None,
            Quantity::InSlot(in_slot) => in_slot,
            Quantity::Formula { base, index, factor, shaping } => {
                let sum = self.derive(base, recipe)?.plus_scaled(self.derive(index, recipe)?, factor);
                shaping.add_to(recipe, sum)?
            }
        };
        self.quantities[term.quantity.0] = Quantity::InSlot(in_slot);
        Some(in_slot.plus(term.offset))
    }

    /// What is left of a budget of operations after deriving a term, if it can be derived within that.
    fn budget_left(&self, term: Term, budget: usize) -> Option<usize> {
        match self.quantities[term.quantity.0] {
            Quantity::Unlogged => None,
            Quantity::InSlot(_) => Some(budget),
            Quantity::Formula { base, index, .. } => {
                self.budget_left(index, self.budget_left(base, budget.checked_sub(1)?)?)
            }
        }
    }

    fn add(&mut self, quantity: Quantity) -> Term {
        self.quantities.push(quantity);
        Term { quantity: QuantityId(self.quantities.len() - 1), offset: 0 }
    }
}

fn times(number: u64, factor: i32) -> u64 {
    number.wrapping_mul(i64::from(factor).cast_unsigned())
}
