//! Memory operands of every form, which stay within an arena.

use std::fmt;

use super::arithmetic::SMALL;
use super::source::{
    ARENA_BYTES, FS_BASE, GS_BASE, HIGH_ARENA, LOW_ARENA, RSP, Register, STACK_BYTES, Source, emit,
};

/// An operand stays this far from an arena's ends and the stack. So there is room for its size, and for a vector's indexes.
const MARGIN: i64 = 2 << 10;
/// How many addresses that leaves.
const ROOM: i64 = ARENA_BYTES - STACK_BYTES - 2 * MARGIN;

/// GS is the last, since some of its operands are stepped.
const SEGMENTS: [(&str, i64); 6] = [("", 0), ("", 0), ("", 0), ("", 0), ("fs:", FS_BASE), ("gs:", GS_BASE)];

#[derive(Clone, Copy, PartialEq)]
pub enum Index {
    Any,
    /// Its elements must be within the range of a signed byte.
    Vector(&'static str, u32),
}

pub struct Operand {
    text: String,
    pub registers: Vec<Register>,
}

impl fmt::Display for Operand {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl Source {
    /// An operand for the next instruction, with what must come before to keep it in an arena.
    pub fn operand(&mut self, index: Index) -> Operand {
        if index == Index::Any && self.one_in(8) {
            let offset = MARGIN + self.random.i64(0..ROOM);
            let text = match self.random.u32(..if self.never_stops { 5 } else { 6 }) {
                0..3 => format!("[rip + arena + {offset}]"),
                3 => format!("[eip + arena + {offset}]"),
                4 => format!("ds:[{}]", LOW_ARENA + offset),
                _ => format!("gs:[{}]", HIGH_ARENA + offset - GS_BASE),
            };
            return Operand { text, registers: Vec::new() };
        }
        loop {
            if let Some(operand) = self.try_operand(index) {
                return operand;
            }
        }
    }

    fn segment(&mut self) -> (&'static str, i64) {
        self.choose(&SEGMENTS[..SEGMENTS.len() - usize::from(self.never_stops)])
    }

    fn try_operand(&mut self, kind: Index) -> Option<Operand> {
        let (segment, segment_base) = self.segment();
        let bits = if self.one_in(8) { 32 } else { 64 };
        let base = if self.one_in(10) { RSP } else { self.register() };
        let index = (kind == Index::Any && self.one_in(2)).then(|| self.register());
        let base = Some(base).filter(|_| (index.is_none() && kind == Index::Any) || !self.one_in(8));
        let scale = self.choose(&[1, 2, 4, 8]);

        if let Some(index) = index {
            self.make_small(index);
        }
        let mut arena = self.choose(&[LOW_ARENA, HIGH_ARENA]);
        if let Some(base) = base.filter(|base| *base != RSP && Some(*base) != index) {
            match self
                .bounds_of(base)
                .filter(|(least, greatest)| greatest.abs_diff(*least) <= 8 * SMALL as u64)
            {
                Some((least, _)) if least.abs_diff(HIGH_ARENA) < 1 << 30 => arena = HIGH_ARENA,
                Some((least, _)) if least.unsigned_abs() < 1 << 30 => {}
                _ => self.point_at(base, arena + ARENA_BYTES / 2 - segment_base),
            }
        }

        let of =
            |register: Option<Register>| register.map_or(Some((0, 0)), |register| self.bounds_of(register));
        let (of_base, of_index) = (of(base)?, of(index)?);
        let least = segment_base + of_base.0 + scale * of_index.0;
        let spread = segment_base + of_base.1 + scale * of_index.1 - least;
        let allowed = arena + MARGIN - least..arena + MARGIN + ROOM - spread - least;
        let short = self.choose(&[0, 0, 8, -8, 1, 64, 127, -128]);
        let displacement = if allowed.contains(&short) { short } else { self.random.i64(allowed) };
        // A 32-bit address has no sign, and the segment's base is added to it afterwards.
        let offsets = [0, spread].map(|above| least + displacement + above - segment_base);
        if i32::try_from(displacement).is_err()
            || (bits == 32 && offsets.iter().any(|it| u32::try_from(*it).is_err()))
        {
            return None;
        }

        let registers = Vec::from_iter(base.into_iter().chain(index));
        if bits == 32 && registers.first().is_some_and(|first| *first != RSP) {
            // The upper half must not matter.
            emit!(self, "btc {}, 45", registers[0]);
            self.forget(&registers[..1]);
        }
        let mut terms = Vec::from_iter(base.map(|base| base.low(bits)));
        terms.extend(index.map(|index| format!("{scale} * {}", index.low(bits))));
        if let Index::Vector(width, number) = kind {
            terms.push(format!("{scale} * {width}mm{number}"));
        }
        Some(Operand { text: format!("{segment}[{} + {displacement}]", terms.join(" + ")), registers })
    }

    /// An operand at a multiple of 64. A locked access that crosses a cache line may be punished by the kernel.
    pub fn aligned_operand(&mut self) -> Operand {
        let register = self.register();
        self.point_into_arena(register);
        emit!(self, "and {register}, -64");
        self.forget(&[register]);
        Operand { text: format!("[{register}]"), registers: vec![register] }
    }

    pub fn point_into_arena(&mut self, register: Register) {
        let arena = self.choose(&[LOW_ARENA, HIGH_ARENA]);
        self.point_at(register, arena + ARENA_BYTES / 2);
    }

    /// An operand with any address at all, which only a prefetch can have. It shows every bit of its registers.
    pub fn wild_operand(&mut self) -> String {
        let (segment, bits) = (self.segment().0, self.choose(&[64, 64, 64, 32]));
        let (base, index, scale) =
            (self.register().low(bits), self.register().low(bits), self.choose(&[1, 2, 4, 8]));
        match self.random.u32(..3) {
            0 => format!("{segment}[{base}]"),
            1 => format!("{segment}[{base} + {scale} * {index}]"),
            _ => format!("{segment}[{scale} * {index} + {}]", self.random.i32(..)),
        }
    }
}
