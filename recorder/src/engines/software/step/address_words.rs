//! Works out a stepped instruction's address words from the thread's real registers.
//!
//! Nothing is derived or left out here, so this is what the translator's recipes are tested against.

use std::io;

use iced_x86::{Instruction, Register};
use ptrec_trace::operand::{Extent, low_bits};
use ptrec_x86::{AddressForm, Detail, LINE_BYTES, MemoryUse, TILE_ROWS};

use crate::engines::software::shared::interruptions::Words;
use crate::linux::{Registers, Tracee, VectorRegisters, save_area_bytes};

/// DF, which makes string instructions go down.
const DIRECTION_FLAG: u64 = 1 << 10;

/// A thread's registers just before a step.
pub struct RegistersBefore {
    general: Registers,
    /// They are read only for an instruction that needs them.
    vectors: Option<VectorRegisters>,
}

impl RegistersBefore {
    pub fn read(tracee: Tracee, instruction: &Instruction, general: Registers) -> io::Result<Self> {
        let is_masked = |used: &MemoryUse| matches!(used.detail, Detail::Mask(_) | Detail::Gather { .. });
        let needs_vectors = ptrec_x86::memory_uses(instruction).iter().flatten().any(is_masked);
        Ok(Self { general, vectors: needs_vectors.then(|| tracee.vector_registers()).transpose()? })
    }

    /// The words of an instruction that has left the registers `after`. `None` if they cannot be known.
    pub fn words(&self, uses: &[MemoryUse], after: &Registers) -> Option<Words> {
        let mut words = Words::new();
        for used in uses {
            self.add_words(used, after, &mut words)?;
        }
        Some(words)
    }

    fn add_words(&self, used: &MemoryUse, after: &Registers, words: &mut Words) -> Option<()> {
        let MemoryUse { operand, form, detail } = used;
        let size = u64::from(operand.size);
        let scaled = |index: u64| index.wrapping_mul(form.scale.into());
        let indexed = scaled(self.value(form.index));
        let address = self.address(form, indexed);
        let active = |mask| match operand.extent {
            Extent::Masked { elements } | Extent::Packed { elements } | Extent::Gathered { elements } => {
                Some(self.vectors.as_ref()?.bits_of(mask) & low_bits(elements.into()))
            }
            _ => None,
        };
        match *detail {
            Detail::None => words.push(address),
            Detail::WholeLine => words.push(address & !u64::from(LINE_BYTES - 1)),
            Detail::BitNumber(register) => {
                let bit = sign_extend(self.value(register), register.size());
                let element = bit.div_euclid(8 * i64::from(operand.size)).cast_unsigned();
                words.push(self.address(form, indexed.wrapping_add(element.wrapping_mul(size))));
            }
            Detail::Repeated => {
                let turns =
                    self.general.rcx.wrapping_sub(after.rcx) & low_bits(if form.is_32_bit { 32 } else { 64 });
                let step = if self.general.eflags & DIRECTION_FLAG == 0 { size } else { size.wrapping_neg() };
                words.extend([address, turns.wrapping_mul(step)]);
            }
            Detail::Mask(mask) => words.extend([address, active(mask)?]),
            Detail::Gather { mask, index_bytes } => {
                words.push(active(mask)?);
                let indexes = self.vectors.as_ref()?.bytes_of(form.index);
                for index in indexes.chunks(index_bytes.into()).take(operand.word_count() - 1) {
                    let number = index.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte));
                    words.push(self.address(form, scaled(sign_extend(number, index.len()).cast_unsigned())));
                }
            }
            Detail::SaveArea(format) => {
                let bytes = save_area_bytes(format, self.general.rax as u32);
                words.extend([address, address.wrapping_add(bytes - size)]);
            }
            Detail::TileRows => {
                words.extend(
                    [0, TILE_ROWS - 1].map(|row| self.address(form, indexed.wrapping_mul(row.into()))),
                );
            }
        }
        Some(())
    }

    /// The linear address, with `indexed` in place of the scaled index.
    fn address(&self, form: &AddressForm, indexed: u64) -> u64 {
        let offset = self.value(form.base).wrapping_add(indexed).wrapping_add(form.displacement);
        let segment = match form.segment {
            Register::FS => self.general.fs_base,
            Register::GS => self.general.gs_base,
            _ => 0,
        };
        segment.wrapping_add(offset & low_bits(if form.is_32_bit { 32 } else { 64 }))
    }

    /// The value of a general register of any width, and 0 for anything else.
    fn value(&self, register: Register) -> u64 {
        if !register.is_gpr() {
            return 0;
        }
        let mut general = self.general;
        *general.general(register.full_register().number()) & low_bits(8 * register.size() as u32)
    }
}

fn sign_extend(number: u64, bytes: usize) -> i64 {
    let unused = 64 - 8 * bytes;
    (number << unused).cast_signed() >> unused
}
