//! Stores the values from which the converter derives a fragment's addresses.

use super::Emitter;
use crate::engines::software::dbt::runtime::Gpr::{R11, Rcx};
use crate::engines::software::dbt::runtime::{Progress, Slot};
use crate::engines::software::dbt::translate::addresses::Source;
use crate::engines::software::dbt::translate::code_writer::CodeWriter;

impl Emitter<'_> {
    /// Stores what the plan logs before or after the instruction with this index.
    pub(super) fn log_values(&mut self, index: usize, is_after: bool) {
        while let Some((logged, rest)) = self.to_log.split_first()
            && (logged.instruction, logged.is_after) == (index, is_after)
        {
            self.to_log = rest;
            self.reach(Progress::Retired(index as u16 + u16::from(is_after)));
            self.hold_log_in_r11();
            match logged.source {
                Source::Register(R11) => {
                    self.log_through_rcx(logged.value, |code| code.load(Rcx, Slot::of(R11)))
                }
                Source::Register(register) => {
                    self.restore(register);
                    self.out.code.log_register(logged.value, register);
                }
                Source::Mask(mask, elements) => {
                    self.log_through_rcx(logged.value, |code| code.load_mask_into_rcx(mask, elements));
                }
                Source::Vector(vector) => self.out.code.log_vector(logged.value, vector),
            }
        }
    }

    fn log_through_rcx(&mut self, value: usize, load: impl FnOnce(&mut CodeWriter)) {
        self.spill(Rcx);
        load(&mut self.out.code);
        self.out.code.log_register(value, Rcx);
        self.restore(Rcx);
    }
}
