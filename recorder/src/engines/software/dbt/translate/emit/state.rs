//! Keeps `Emitter::state` true: where each register's value is, and how far the program has come.

use super::Emitter;
use crate::engines::software::dbt::runtime::Gpr::{self, R10, R11, Rcx};
use crate::engines::software::dbt::runtime::{Progress, RecoveryPoint, Slot};
use crate::engines::software::dbt::translate::code_writer::FragmentOffset;

impl Emitter<'_> {
    pub(super) fn hold_program_value_in_r11(&mut self) {
        if self.state.spilled.has(R11) {
            self.out.code.store(Slot::LOG_POSITION, R11);
            self.state.spilled = self.state.spilled.with_log_position();
            self.restore(R11);
            self.r11_changed = false;
        }
    }

    #[inline]
    pub(super) fn hold_log_in_r11(&mut self) {
        if !self.state.spilled.has(R11) {
            if self.r11_changed {
                self.out.code.store(Slot::of(R11), R11);
            }
            self.out.code.load(R11, Slot::LOG_POSITION);
            self.state.spilled = self.state.spilled.with(R11).without_log_position();
            self.note_point();
        }
    }

    pub(super) fn spill(&mut self, register: Gpr) {
        if !self.state.spilled.has(register) {
            self.out.code.store(Slot::of(register), register);
            self.state.spilled = self.state.spilled.with(register);
            self.note_point();
        }
    }

    pub(super) fn spill_for_lookup(&mut self) {
        self.spill(Rcx);
        self.spill(R10);
    }

    #[inline]
    pub(super) fn restore(&mut self, register: Gpr) {
        if self.state.spilled.has(register) {
            self.out.code.load(register, Slot::of(register));
            self.state.spilled = self.state.spilled.without(register);
            self.note_point();
        }
    }

    /// The program has come this far by the next instruction that is emitted.
    #[inline]
    pub(super) fn reach(&mut self, progress: Progress) {
        self.state.progress = progress;
        self.note_point();
    }

    /// Makes the present state the recovery point of the next instruction that is emitted.
    #[inline]
    pub(super) fn note_point(&mut self) {
        if let Some(points) = &mut self.out.points {
            add_point(points, self.out.code.offset(), self.state);
        }
    }
}

#[cold]
fn add_point(
    points: &mut Vec<(FragmentOffset, RecoveryPoint)>,
    offset: FragmentOffset,
    point: RecoveryPoint,
) {
    points.pop_if(|(last, _)| *last == offset);
    points.push((offset, point));
}
