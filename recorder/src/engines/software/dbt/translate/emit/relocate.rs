//! Emits an instruction so that it does what it would at its own address, with the program's own registers.

use anyhow::{Context, Result};
use iced_x86::{Code, Instruction, Register};
use ptrec_raw::Address;

use super::Emitter;
use crate::engines::software::dbt::runtime::Gpr::{self, R10, R11};
use crate::engines::software::dbt::runtime::{Progress, Slot};
use crate::engines::software::dbt::translate::common::PaddedBytes;
use crate::engines::software::dbt::translate::list::{Form, ListedInstruction};
use crate::engines::software::dbt::translate::operand;
use crate::engines::software::shared::instruction::Decoded;

impl Emitter<'_> {
    /// Emits an instruction that is no branch. `done` is the progress once it has run.
    #[inline(always)]
    pub(super) fn ordinary_instruction(&mut self, listed: &ListedInstruction, done: Progress) -> Result<()> {
        if listed.form == Form::Plain {
            self.out.code.put_padded(&listed.padded_bytes, listed.retired.length());
            return Ok(());
        }
        self.moved_instruction(listed, done)
    }

    /// Loads an indirect jump's or call's target into R10, and leaves RCX spilled too.
    pub(super) fn load_target(&mut self, listed: &ListedInstruction) -> Result<()> {
        if listed.form != Form::Other {
            self.spill_for_lookup();
            let (bytes, length) = as_load_of_r10(listed);
            let Form::Relative { modrm } = listed.form else {
                self.out.code.put_padded(&bytes, length);
                return Ok(());
            };
            if self.out.code.put_relative(&bytes[..length], MODRM_OF_LOAD, data_of(listed, modrm)) {
                return Ok(());
            }
        }
        let instruction = listed.decode().instruction;
        if operand::names(&instruction, R10) {
            self.restore(R10);
        }
        self.spill_for_lookup();
        // Loading the target changes nothing of the program's, so it makes no progress.
        self.relocate(&operand::target_to_r10(&instruction), None, self.state.progress)
    }

    fn moved_instruction(&mut self, listed: &ListedInstruction, done: Progress) -> Result<()> {
        if let Form::Relative { modrm } = listed.form
            && self.out.code.put_relative(listed.bytes(), modrm.into(), data_of(listed, modrm))
        {
            return Ok(());
        }
        let decoded = listed.decode();
        if operand::names(&decoded.instruction, R10) {
            self.restore(R10);
        }
        self.relocate(&decoded.instruction, Some(&decoded), done)
    }

    /// The way for any instruction. `original` has its bytes, unless the instruction is of our making.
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
            self.out.code.constant(spare, instruction.ip_rel_memory_address());
        } else {
            self.out.code.load(spare, Slot::PROGRAM_GS);
            if let Some(base) = Gpr::from_iced(instruction.memory_base()) {
                self.out.code.add(spare, base);
            }
        }
        let bytes = operand::encode(&operand::through_register(instruction, spare), self.out.code.address())
            .with_context(|| format!("the instruction at {:#x} cannot be moved", instruction.ip()))?;
        self.out.code.put(&bytes);
        self.reach(done);
        self.restore(spare);
        Ok(())
    }

    /// Emits an instruction without a spare register, if that can be done. The cheapest ways come first.
    fn relocate_directly(&mut self, instruction: &Instruction, original: Option<&Decoded>) -> bool {
        let here = self.out.code.address();
        let data = instruction.ip_rel_memory_address();
        let distance = i32::try_from(data.wrapping_sub(here.0 + instruction.len() as u64).cast_signed());
        match (original, distance) {
            (Some(original), _) if !instruction.is_ip_rel_memory_operand() => {
                self.out.code.put(original.bytes())
            }
            (Some(original), Ok(distance)) if instruction.memory_base() == Register::RIP => {
                self.out.code.put_with_displacement(
                    original.bytes(),
                    original.displacement_offset.into(),
                    distance,
                );
            }
            _ if instruction.code() == Code::Lea_r64_m => {
                self.out.code.constant(Gpr::ALL[instruction.op0_register().number()], data);
            }
            _ => {
                let as_absolute = || operand::encode(&operand::absolute(instruction)?, here);
                let Some(bytes) = operand::encode(instruction, here).or_else(as_absolute) else {
                    return false;
                };
                self.out.code.put(&bytes);
            }
        }
        true
    }
}

/// The address of the operand of an instruction whose form is [`Form::Relative`].
fn data_of(listed: &ListedInstruction, modrm: u8) -> Address {
    let displacement = std::array::from_fn(|index| listed.padded_bytes[usize::from(modrm) + 1 + index]);
    listed.end().plus(i64::from(i32::from_le_bytes(displacement)).cast_unsigned())
}

const MODRM_OF_LOAD: usize = 2;

/// The bytes and the length of `mov r10, operand`, for a common `jmp operand` or `call operand`.
fn as_load_of_r10(branch: &ListedInstruction) -> (PaddedBytes, usize) {
    const BRANCH_OPCODE: u8 = 0xff;
    let (rex, operand) = match branch.bytes() {
        [BRANCH_OPCODE, operand @ ..] => (0, operand),
        with_rex => (with_rex[0], &with_rex[2..]),
    };
    let mut bytes = PaddedBytes::default();
    // REX.W and REX.R, and the bits that extend the operand's index and base.
    bytes[..MODRM_OF_LOAD].copy_from_slice(&[0x4c | rex & 3, 0x8b]);
    bytes[MODRM_OF_LOAD..][..operand.len()].copy_from_slice(operand);
    bytes[MODRM_OF_LOAD] = operand[0] & 0xc7 | R10.low_bits() << 3;
    (bytes, MODRM_OF_LOAD + operand.len())
}
