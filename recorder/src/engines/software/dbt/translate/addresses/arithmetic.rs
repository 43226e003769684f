//! Follows what an instruction does to the general registers.
//!
//! Only RSP and the integer arithmetic that addresses are commonly made with are followed. Any other register that an
//! instruction may write is forgotten, and is logged if an address needs it.

use iced_x86::{Code, Instruction, Mnemonic, OpAccess, OpKind, Register, UsedRegister};
use ptrec_trace::operand::low_bits;
use ptrec_x86::AddressForm;

use super::known::{KnownRegisters, Shaping, Term};
use crate::engines::software::dbt::runtime::Gpr;

pub fn follow(known: &mut KnownRegisters, instruction: &Instruction, used: &[UsedRegister]) {
    let result = result_of(known, instruction);
    let only_reads = |access| matches!(access, OpAccess::Read | OpAccess::CondRead);
    for written in used.iter().filter(|used| !only_reads(used.access())) {
        if let Some(register) = Gpr::containing(written.register()) {
            known.forget(register);
        }
    }
    if let Some((register, term)) = result {
        known.set(register, term);
    }
}

/// The one register whose new value can be said, if there is one.
fn result_of(known: &mut KnownRegisters, instruction: &Instruction) -> Option<(Gpr, Term)> {
    use Mnemonic::*;
    let destination = instruction.op0_register();
    match instruction.mnemonic() {
        Pop if Gpr::containing(destination) == Some(Gpr::Rsp) => None,
        Push | Pop | Call | Ret | Pushfq | Popfq => {
            let increment = i64::from(instruction.stack_pointer_increment());
            Some((Gpr::Rsp, known.get(Gpr::Rsp).plus(increment.cast_unsigned())))
        }
        Leave if instruction.code() == Code::Leaveq => Some((Gpr::Rsp, known.get(Gpr::Rbp).plus(8))),
        Cdqe => Some((Gpr::Rax, known.formula(known.get(Gpr::Rax), Term::ZERO, 0, Shaping::signed(4, 0)))),
        // A narrower write keeps the rest of its register.
        _ if destination.is_gpr64() || destination.is_gpr32() => {
            let (base, index, factor, mut shaping) = formula_of(known, instruction)?;
            shaping.mask &= low_bits(8 * destination.size() as u32);
            Some((Gpr::containing(destination)?, known.formula(base, index, factor, shaping)))
        }
        _ => None,
    }
}

/// The first operand's new value as `base + index * factor`, shaped, before it is cut to the operand's width.
fn formula_of(known: &KnownRegisters, instruction: &Instruction) -> Option<(Term, Term, i32, Shaping)> {
    use Mnemonic::*;
    let operand = |number: u32| match instruction.op_kind(number) {
        OpKind::Register => low_part(known, instruction.op_register(number)),
        _ => instruction.try_immediate(number).ok().map(Term::constant),
    };
    let sum = |base, index, factor| Some((base, index, factor, Shaping::NONE));
    let shaped = |term, shaping| Some((term, Term::ZERO, 0, shaping));
    let bytes = instruction.op0_register().size();
    let bits = 8 * bytes as u8;
    // A shift by 0 is left alone, since it may or may not clear the upper half.
    let count = || Some(instruction.try_immediate(1).ok()? as u8 % bits).filter(|&count| count != 0);
    let source = instruction.op1_register();
    match instruction.mnemonic() {
        Mov => sum(operand(1)?, Term::ZERO, 0),
        Xor | Sub if source == instruction.op0_register() => sum(Term::ZERO, Term::ZERO, 0),
        Add => sum(operand(0)?, operand(1)?, 1),
        Sub => sum(operand(0)?, operand(1)?, -1),
        Inc => sum(operand(0)?, Term::constant(1), 1),
        Dec => sum(operand(0)?, Term::constant(1), -1),
        Neg => sum(Term::ZERO, operand(0)?, -1),
        Not => sum(Term::constant(u64::MAX), operand(0)?, -1),
        Imul if instruction.op_count() == 3 => sum(Term::ZERO, operand(1)?, instruction.immediate(2) as i32),
        And => shaped(operand(0)?, Shaping::masked(operand(1)?.as_constant()?)),
        Shl | Sal => shaped(operand(0)?, Shaping { left: count()?, ..Shaping::NONE }),
        Shr => shaped(
            operand(0)?,
            Shaping { left: 0, right: count()?, mask: low_bits((bits - count()?).into()) },
        ),
        Sar => shaped(operand(0)?, Shaping::signed(bytes, count()?)),
        Movzx => shaped(operand(1)?, Shaping::masked(low_bits(8 * source.size() as u32))),
        Movsx | Movsxd => shaped(operand(1)?, Shaping::signed(source.size(), 0)),
        Lea => {
            let form = AddressForm::written_in(instruction);
            let [base, index] =
                [form.base, form.index].map(|register| low_part(known, register).unwrap_or(Term::ZERO));
            let shaping = if form.is_32_bit { Shaping::LOW_32_BITS } else { Shaping::NONE };
            Some((base.plus(form.displacement), index, form.scale.into(), shaping))
        }
        _ => None,
    }
}

/// A term whose low bytes are those of a general register. Its other bytes may be anything.
fn low_part(known: &KnownRegisters, register: Register) -> Option<Term> {
    let is_high_byte = matches!(register, Register::AH | Register::CH | Register::DH | Register::BH);
    Gpr::containing(register).filter(|_| !is_high_byte).map(|register| known.get(register))
}
