//! Which value a fault blames: the registers of an address, or the target of a branch.

use std::ops::Range;

use iced_x86::{
    Decoder, DecoderOptions, Instruction, InstructionInfoFactory, OpAccess, Register, UsedMemory,
};
use ptrec_trace::{Address, FatalSignal};

use super::data_flow::{self, Inputs};
use crate::analysis::marker_text::unretired_address;
use crate::linux::signal_name;

/// The `si_code` of a general protection fault, which comes without an address.
const SI_KERNEL: i32 = 0x80;
/// No operand with a size of its own is longer. A `rep` faults at its current element.
const LONGEST_OPERAND: u64 = 64;

pub enum Fault {
    /// The faulting instruction's address was made from these registers.
    Address(Inputs),
    /// The last branch retired, and there is no code where it led.
    Fetch,
    /// The CPU refused the branch itself, since its target is no canonical address. `read` is where it read that.
    Branch { instruction: Instruction, read: Option<Range<Address>> },
}

impl Fault {
    /// `None` unless a pointer is to blame.
    pub fn of(signal: &FatalSignal) -> Option<Self> {
        if signal.code <= 0 || !matches!(&*signal_name(signal.number), "SIGSEGV" | "SIGBUS") {
            return None;
        }
        let rip = unretired_address(signal)?;
        let page_fault = signal.fault_address.filter(|_| signal.code != SI_KERNEL);
        if !is_canonical(rip.0) || page_fault == Some(rip) {
            return Some(Self::Fetch);
        }
        let instruction = Decoder::with_ip(64, &signal.instruction, rip.0, DecoderOptions::NONE).decode();
        let mut factory = InstructionInfoFactory::new();
        let operands = factory.info(&instruction).used_memory();
        let is_at_fault = |operand: &&UsedMemory| match (address_of(operand, signal), page_fault) {
            (Some(address), Some(fault)) => fault.0.wrapping_sub(address) < LONGEST_OPERAND,
            (Some(address), None) => !is_canonical(address),
            (None, _) => true,
        };
        let mut blamed: Vec<&UsedMemory> = operands.iter().filter(is_at_fault).collect();
        if blamed.is_empty() && page_fault.is_none() && data_flow::branch_target(&instruction).is_some() {
            let read = operands.iter().find(|operand| operand.access() == OpAccess::Read);
            let read = read.and_then(|operand| address_of(operand, signal));
            let read = read.map(|start| Address(start)..Address(start.saturating_add(8)));
            return Some(Self::Branch { instruction, read });
        }
        // An operand may be misaligned, or longer than most.
        if blamed.is_empty() {
            blamed.extend(operands);
        }
        let mut inputs = Inputs::default();
        for operand in blamed {
            inputs.add_address(operand.base(), operand.index(), operand.scale());
        }
        // An overflow of the stack, or an address that the instruction holds itself, involves no pointer.
        let has_pointer = inputs.registers.iter().any(|(register, _)| *register != Register::RSP);
        has_pointer.then_some(Self::Address(inputs))
    }
}

/// `None` if that takes a vector register, or the base of FS or GS.
fn address_of(operand: &UsedMemory, signal: &FatalSignal) -> Option<u64> {
    operand.virtual_address(0, |register, _, _| match register {
        Register::ES | Register::CS | Register::SS | Register::DS => Some(0),
        _ => register.is_gpr().then(|| signal.registers.general[register.full_register().number()]),
    })
}

/// With four levels of page tables. With five, the CPU faults on the page, and gives the address.
fn is_canonical(address: u64) -> bool {
    matches!(address.cast_signed() >> 47, 0 | -1)
}
