//! Code that a store can change compares itself with memory before it runs.

use iced_x86::{Code, InstructionInfoFactory, OpAccess, Register};

use super::Emitter;
use crate::engines::software::dbt::pack::ExitKind;
use crate::engines::software::dbt::runtime::Gpr::{Rax, Rcx, Rdx};
use crate::engines::software::dbt::translate::list::{self, ListedInstruction};
use crate::engines::software::shared::code::Stability;
use crate::engines::software::shared::instruction::ControlTransfer;

impl Emitter<'_> {
    /// Leaves the fragment if memory no longer holds these instructions, which are adjacent.
    pub(super) fn check_unchanged(&mut self, index: usize, instructions: &[ListedInstruction]) {
        let start = instructions[0].address();
        let bytes = list::bytes_of(instructions);
        self.spill(Rcx);
        self.spill(Rax);
        let forbidding_keys = instructions.iter().fold(0, |bits, listed| bits | listed.forbidding_keys);
        if forbidding_keys != 0 {
            let stub = self.add_exit(index, ExitKind::CodeUnreadable, Some(start));
            self.spill(Rdx);
            self.out.code.test_protection_keys(forbidding_keys);
            self.restore(Rdx);
            let may_read = self.out.code.jump_if_rcx_zero();
            self.leave_to(stub);
            self.out.code.bind(may_read);
        }
        let stub = self.add_exit(index, ExitKind::CodeChanged, Some(start));
        // The widest load that fits is used throughout. The last overlaps the one before, so none reads beyond the
        // code.
        let width = 1 << bytes.len().min(8).ilog2();
        for offset in (0..bytes.len()).step_by(width).map(|offset| offset.min(bytes.len() - width)) {
            let mut expected = [0; 8];
            expected[..width].copy_from_slice(&bytes[offset..offset + width]);
            self.out.code.load_rax_from(start.plus(offset as u64), width);
            let is_same = self.jump_if_equal(Rax, u64::from_le_bytes(expected));
            self.leave_to(stub);
            self.out.code.bind(is_same);
        }
        self.restore(Rcx);
        self.restore(Rax);
    }
}

/// How many of these instructions can be compared with memory at once, just before the first runs.
///
/// They must be adjacent. A store may change the next instruction, and a serializing instruction makes other threads'
/// changes take effect, so either is the last.
pub(super) fn checked_together(instructions: &[ListedInstruction]) -> usize {
    let mut analyzer = InstructionInfoFactory::new();
    let is_last = |listed: &ListedInstruction| {
        let instruction = &listed.decode().instruction;
        let writes = |access| !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess);
        let may_reach_code = |base| base != Register::RSP || listed.stability == Stability::OnStack;
        let memory = analyzer.info(instruction).used_memory();
        listed.retired.is_taken()
            || !matches!(listed.transfer, ControlTransfer::Next | ControlTransfer::Conditional(_))
            || matches!(instruction.code(), Code::Cpuid | Code::Serialize)
            || memory.iter().any(|used| writes(used.access()) && may_reach_code(used.base()))
    };
    instructions.iter().position(is_last).map_or(instructions.len(), |last| last + 1)
}
