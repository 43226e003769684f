//! What an instruction does to pointers, in a form that is quick to follow.
//!
//! Only the few instructions that copy values or do pointer arithmetic are followed. Whatever any other one writes is
//! data, so an instruction that is missing here can make calls differ, and never makes them look alike.

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};
use ptrec_trace::Flow;
use ptrec_trace::operand::Extent;
use ptrec_x86::{AddressForm, Detail, memory_uses};

use super::value::{Input, Value};
use crate::code::decode;
use crate::reports::diverge::code::StaticInstruction;

/// The general registers, and then the lowest eight bytes of each vector register, in which code may park a pointer.
pub const REGISTERS: usize = GENERAL_REGISTERS + 32;
pub const GENERAL_REGISTERS: usize = 16;
/// No pointer is aligned to more than a huge page.
const LARGEST_ALIGNMENT: u64 = 1 << 21;

/// An index into a table of [`REGISTERS`].
#[derive(Clone, Copy)]
pub struct Slot(pub u8);

impl Slot {
    pub const STACK_POINTER: Self = Self(4);

    fn of(register: Register) -> Option<Self> {
        let number = register.full_register().number() as u8;
        let vector = register.is_vector_register().then_some(GENERAL_REGISTERS as u8 + number);
        register.is_gpr().then_some(number).or(vector).map(Self)
    }
}

/// `fixed + base + index * scale`
#[derive(Clone, Copy)]
pub struct Sum {
    pub fixed: Value,
    pub base: Option<Slot>,
    pub index: Option<Slot>,
    pub scale: u64,
}

impl Sum {
    const DATA: Self = Self { fixed: Value::DATA, base: None, index: None, scale: 1 };

    /// `module` is where the instruction's file was loaded.
    fn of(form: AddressForm, instruction: &Instruction, module: Input) -> Self {
        if form.is_32_bit {
            return Self::DATA;
        }
        let mut fixed = Value::constant(form.displacement);
        if instruction.is_ip_rel_memory_operand() && form.base == Register::None {
            fixed = fixed.plus(Value::input(module));
        }
        if form.segment != Register::None {
            fixed = fixed.plus(Value::input(Input::Segment(form.segment.number() as u8)));
        }
        let index = Slot::of(form.index).filter(|_| form.index.is_gpr64());
        if index.is_none() && form.index != Register::None {
            fixed = fixed.plus_data();
        }
        Self { fixed, base: Slot::of(form.base), index, scale: form.scale.into() }
    }
}

/// Where a value comes from or goes to.
#[derive(Clone, Copy)]
pub enum Place {
    Register(Slot),
    /// The instruction's one operand that is read, or that is written.
    Memory,
    Constant(u64),
}

#[derive(Clone, Copy)]
pub enum Operation {
    Copy(Place),
    /// From 32 bits.
    SignExtend(Place),
    Add(Place, Place),
    Subtract(Place, Place),
    Multiply(Place, Place),
    Round(Place, u64),
    LowBits(Place, u64),
    Choose(Place, Place),
    /// A string instruction moves its pointer on.
    Advance(Place),
    Address(Sum),
    SyscallResult,
}

pub struct Assignment {
    pub target: Place,
    pub operation: Operation,
    /// Whether the result has 32 bits, and so is no pointer.
    pub is_short: bool,
}

pub struct Effect {
    /// The address of each memory operand.
    pub addresses: Vec<Sum>,
    /// At most two. All read before any writes.
    pub assignments: Vec<Assignment>,
    /// A bit for each other register that it writes.
    pub overwrites: u64,
    pub stack_change: i32,
}

impl Effect {
    pub fn of(known: &StaticInstruction) -> Self {
        Self::decoded(known).unwrap_or_else(|| Self {
            addresses: vec![Sum::DATA; known.operands.len()],
            assignments: Vec::new(),
            overwrites: (1 << REGISTERS) - 1,
            stack_change: 0,
        })
    }

    fn decoded(known: &StaticInstruction) -> Option<Self> {
        let instruction = decode(known.encoding)?;
        let uses = memory_uses(&instruction)?;
        if !uses.iter().map(|used| &used.operand).eq(known.operands) {
            return None;
        }
        let sum = |mut form: AddressForm| {
            // The instruction was decoded as if at address 0.
            if instruction.is_ip_rel_memory_operand() && form.base == Register::None {
                form.displacement = form.displacement.wrapping_add(known.offset);
            }
            Sum::of(form, &instruction, Input::Module(known.file))
        };
        let addresses = uses.iter().map(|used| {
            let mut address = sum(used.form);
            if matches!(used.detail, Detail::BitNumber(_) | Detail::WholeLine | Detail::TileRows) {
                address.fixed = address.fixed.plus_data();
            }
            address
        });
        let assignments = match known.encoding.flow {
            Flow::Syscall => vec![assign(Register::RAX, Operation::SyscallResult)],
            _ if instruction.is_string_instruction() => advance_pointers(&instruction),
            _ if uses.iter().any(|used| used.operand.extent != Extent::Whole) => Vec::new(),
            _ => assignments(&instruction, sum).unwrap_or_default(),
        };
        let stack_change = instruction.stack_pointer_increment();
        let mut overwrites = written_registers(&instruction);
        if stack_change != 0 && instruction.mnemonic() != Mnemonic::Enter {
            overwrites &= !(1 << Slot::STACK_POINTER.0);
        }
        for assignment in &assignments {
            if let Place::Register(slot) = assignment.target {
                overwrites &= !(1 << slot.0);
            }
        }
        Some(Self { addresses: addresses.collect(), assignments, overwrites, stack_change })
    }
}

fn written_registers(instruction: &Instruction) -> u64 {
    let mut factory = InstructionInfoFactory::new();
    let used = factory.info(instruction).used_registers().iter();
    let written = used.filter(|used| !matches!(used.access(), OpAccess::Read | OpAccess::CondRead));
    let vectors = if instruction.is_save_restore_instruction() {
        (1 << REGISTERS) - (1 << GENERAL_REGISTERS)
    } else {
        0
    };
    written.filter_map(|used| Slot::of(used.register())).fold(vectors, |all, slot| all | 1 << slot.0)
}

fn is_thread_pointer(form: AddressForm) -> bool {
    (form.segment, form.base, form.index, form.displacement)
        == (Register::FS, Register::None, Register::None, 0)
}

fn place_of(register: Register) -> Place {
    Slot::of(register).map_or(Place::Constant(0), Place::Register)
}

fn assign(target: Register, operation: Operation) -> Assignment {
    Assignment { target: place_of(target), operation, is_short: false }
}

fn advance_pointers(instruction: &Instruction) -> Vec<Assignment> {
    let pointers = instruction.op_kinds().filter_map(|kind| match kind {
        OpKind::MemorySegRSI => Some(Register::RSI),
        OpKind::MemoryESRDI => Some(Register::RDI),
        _ => None,
    });
    pointers.map(|pointer| assign(pointer, Operation::Advance(place_of(pointer)))).collect()
}

/// `None` if the instruction is not followed.
fn assignments(instruction: &Instruction, sum: impl Fn(AddressForm) -> Sum) -> Option<Vec<Assignment>> {
    use Mnemonic::*;
    let mnemonic = instruction.mnemonic();
    // An operand's place, and whether it has 32 bits. Narrower ones are not followed.
    let operand = |index| {
        let register = instruction.op_register(index);
        match instruction.op_kind(index) {
            OpKind::Register if register.is_xmm() && matches!(mnemonic, Movq | Vmovq) => {
                Some((place_of(register), false))
            }
            OpKind::Register if register.is_gpr32() || register.is_gpr64() => {
                Some((place_of(register), register.is_gpr32()))
            }
            OpKind::Memory => match instruction.memory_size().size() {
                size @ (4 | 8) => Some((Place::Memory, size == 4)),
                _ => None,
            },
            _ => Some((Place::Constant(instruction.try_immediate(index).ok()?), false)),
        }
    };
    let source = |index| Some(operand(index)?.0);
    match mnemonic {
        Cdqe => return Some(vec![assign(Register::RAX, Operation::SignExtend(place_of(Register::RAX)))]),
        Leave if instruction.code() == iced_x86::Code::Leaveq => {
            let above_frame = Operation::Add(place_of(Register::RBP), Place::Constant(8));
            let caller = Operation::Copy(Place::Memory);
            return Some(vec![assign(Register::RSP, above_frame), assign(Register::RBP, caller)]);
        }
        _ if instruction.op_count() == 0 => return None,
        _ => {}
    }
    let (mut target, is_short) = operand(0)?;
    let is_with_itself = instruction.op1_kind() == OpKind::Register
        && instruction.op0_register() == instruction.op1_register();
    let immediate = instruction.try_immediate(1).ok();
    let is_alignment = |size: u64| !is_short && size.is_power_of_two() && size <= LARGEST_ALIGNMENT;
    let operation = match mnemonic {
        // The psABI keeps the base of FS at its own address.
        Mov if instruction.op1_kind() == OpKind::Memory
            && is_thread_pointer(AddressForm::written_in(instruction)) =>
        {
            Operation::Address(sum(AddressForm::written_in(instruction)))
        }
        Mov | Movq | Vmovq => Operation::Copy(source(1)?),
        Movsxd => Operation::SignExtend(source(1)?),
        Lea => Operation::Address(sum(AddressForm {
            segment: Register::None,
            ..AddressForm::written_in(instruction)
        })),
        Xor | Sub if is_with_itself => Operation::Copy(Place::Constant(0)),
        Add => Operation::Add(target, source(1)?),
        Sub => Operation::Subtract(target, source(1)?),
        Inc => Operation::Add(target, Place::Constant(1)),
        Dec => Operation::Subtract(target, Place::Constant(1)),
        Neg => Operation::Subtract(Place::Constant(0), target),
        Shl => Operation::Multiply(target, Place::Constant(1 << immediate.filter(|bits| *bits < 32)?)),
        Imul if instruction.op_count() == 2 => Operation::Multiply(target, source(1)?),
        Imul if instruction.op_count() == 3 => Operation::Multiply(source(1)?, source(2)?),
        And if is_alignment(immediate?.wrapping_add(1)) => Operation::LowBits(target, immediate?),
        And => Operation::Round(target, immediate.filter(|mask| is_alignment(mask.wrapping_neg()))?),
        Or => Operation::Round(target, immediate.filter(|mask| is_alignment(mask.wrapping_add(1)))?),
        Cmova | Cmovae | Cmovb | Cmovbe | Cmove | Cmovne | Cmovg | Cmovge | Cmovl | Cmovle | Cmovs
        | Cmovns => Operation::Choose(target, source(1)?),
        Push => Operation::Copy(std::mem::replace(&mut target, Place::Memory)),
        Pop => Operation::Copy(Place::Memory),
        Xchg => {
            let other = source(1)?;
            let copy = |target, source| Assignment { target, operation: Operation::Copy(source), is_short };
            return Some(vec![copy(target, other), copy(other, target)]);
        }
        _ => return None,
    };
    Some(vec![Assignment { target, operation, is_short }])
}
