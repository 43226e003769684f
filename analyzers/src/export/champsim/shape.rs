//! The registers of a record, from which ChampSim tells dependencies and the kinds of branch.

use iced_x86::{InstructionInfoFactory, OpAccess, Register};
use ptrec_trace::{Encoding, Flow};

use crate::code::decode;

// ChampSim tells the kinds of branch apart by how they use these three.
const STACK_POINTER: u8 = 6;
const FLAGS: u8 = 25;
const INSTRUCTION_POINTER: u8 = 26;
/// Stands for the memory operand of an indirect branch that names no register.
const SOME_REGISTER: u8 = 1;

/// Bytes 8 to 15 of a record. All but `branch_taken` depend only on the encoding.
pub type Shape = [u8; 8];

pub fn shape(encoding: &Encoding) -> Shape {
    let (written, read) = registers(encoding);
    let others: Vec<u8> =
        read.iter().copied().filter(|it| ![STACK_POINTER, FLAGS].contains(it)).take(2).collect();
    let target = if others.is_empty() { vec![SOME_REGISTER] } else { others };
    let jumps = vec![INSTRUCTION_POINTER];
    let calls = vec![INSTRUCTION_POINTER, STACK_POINTER];
    // A branch must use exactly the registers by which ChampSim knows its kind.
    let (written, read) = match encoding.flow {
        Flow::Jump => (jumps, Vec::new()),
        Flow::IndirectJump => (jumps, target),
        Flow::Conditional => (jumps, vec![INSTRUCTION_POINTER, FLAGS]),
        Flow::Call => (calls.clone(), calls),
        Flow::IndirectCall => (calls.clone(), [calls, target].concat()),
        Flow::Return => (calls, vec![STACK_POINTER]),
        Flow::Next | Flow::Syscall | Flow::FarCall | Flow::FarReturn | Flow::FarJump => (written, read),
    };
    let mut shape = [0; 8];
    shape[0] = written.contains(&INSTRUCTION_POINTER).into();
    for (slot, register) in shape[2..4].iter_mut().zip(written) {
        *slot = register;
    }
    for (slot, register) in shape[4..].iter_mut().zip(read) {
        *slot = register;
    }
    shape
}

/// The registers that an instruction writes and reads.
fn registers(encoding: &Encoding) -> (Vec<u8>, Vec<u8>) {
    let Some(instruction) = decode(encoding) else { return (Vec::new(), Vec::new()) };
    let mut factory = InstructionInfoFactory::new();
    let used = factory.info(&instruction).used_registers();
    // Any other register goes by iced's number, which for a full register lies above ChampSim's special ones.
    let number = |register: Register| match register.full_register() {
        Register::RSP => Some(STACK_POINTER),
        other => Some(other as u8)
            .filter(|&number| number > INSTRUCTION_POINTER && !other.is_segment_register() && !other.is_ip()),
    };
    let list = |other_access: [OpAccess; 2], uses_flags: bool| {
        let own = used
            .iter()
            .filter(|it| !other_access.contains(&it.access()))
            .filter_map(|it| number(it.register()));
        let mut list: Vec<u8> = own.chain(uses_flags.then_some(FLAGS)).collect();
        list.dedup();
        list
    };
    (
        list([OpAccess::Read, OpAccess::CondRead], instruction.rflags_modified() != 0),
        list([OpAccess::Write, OpAccess::CondWrite], instruction.rflags_read() != 0),
    )
}
