//! The assembly that is being written, and what is known about its registers.
//!
//! A random address would fault. So each register has *bounds* that hold whatever the data, or none, and an operand is
//! made only from registers whose bounds keep it within one of two *arenas* of random bytes.

use std::fmt;

pub const ARENA_BYTES: i64 = 48 << 10;
/// A 32-bit address reaches this one. The stack is at its end.
pub const LOW_ARENA: i64 = 0x1000_0000;
pub const HIGH_ARENA: i64 = 0x2345_6789_0000;
pub const STACK_BYTES: i64 = 4 << 10;
pub const FS_BASE: i64 = LOW_ARENA - 0x1238;
pub const GS_BASE: i64 = HIGH_ARENA + 0x2000;

/// A general register, by its number in the encoding.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Register(usize);

pub const RAX: Register = Register(0);
pub const RCX: Register = Register(1);
pub const RDX: Register = Register(2);
pub const RBX: Register = Register(3);
pub const RSP: Register = Register(4);
pub const RBP: Register = Register(5);
pub const RSI: Register = Register(6);
pub const RDI: Register = Register(7);
pub const R10: Register = Register(10);
pub const R11: Register = Register(11);

impl Register {
    /// All that a program may fill with what it likes.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..16).map(Self).filter(|register| *register != RSP)
    }

    /// The name of its low bits.
    pub fn low(self, bits: u32) -> String {
        let stem = ["ax", "cx", "dx", "bx", "sp", "bp", "si", "di"].get(self.0);
        match (stem, bits) {
            (Some(stem), 64) => format!("r{stem}"),
            (Some(stem), 32) => format!("e{stem}"),
            (Some(stem), 16) => (*stem).to_owned(),
            (Some(stem), _) => format!("{}l", stem.trim_end_matches('x')),
            (None, 64) => format!("r{}", self.0),
            (None, 32) => format!("r{}d", self.0),
            (None, 16) => format!("r{}w", self.0),
            (None, _) => format!("r{}b", self.0),
        }
    }
}

impl fmt::Display for Register {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.low(64))
    }
}

/// The least and the greatest value that a register may have, as signed numbers.
pub type Bounds = (i64, i64);

pub struct Source {
    pub random: fastrand::Rng,
    /// Whether to leave out what makes `soft` stop the thread: faults, and the instructions that it steps. Each stop packs
    /// the log, and only a chunk that gets full is sampled for hot paths.
    pub never_stops: bool,
    pub text: String,
    pub bounds: [Option<Bounds>; 16],
    /// Most instructions name these, so that values flow from one to the next.
    pub favourites: Vec<Register>,
    labels: u32,
}

/// Adds a line. Semicolons part instructions.
macro_rules! emit {
    ($source:expr, $($format:tt)+) => {{
        let line = format!($($format)+);
        $source.text += &format!("    {line}\n");
    }};
}
pub(super) use emit;

impl Source {
    pub fn new(mut random: fastrand::Rng, never_stops: bool) -> Self {
        // The translator borrows the first three.
        let mut favourites = vec![RCX, R10, R11];
        favourites.extend(random.choose_multiple(Register::all(), 3));
        Self { random, never_stops, text: String::new(), bounds: [None; 16], favourites, labels: 0 }
    }

    pub fn one_in(&mut self, chances: u32) -> bool {
        self.random.u32(..chances) == 0
    }

    pub fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    /// Any register but RSP and these.
    pub fn register_besides(&mut self, taken: &[Register]) -> Register {
        loop {
            let favourite = self.favourites[self.random.usize(..self.favourites.len())];
            let register = if self.one_in(4) { Register(self.random.usize(..16)) } else { favourite };
            if register != RSP && !taken.contains(&register) {
                return register;
            }
        }
    }

    pub fn register(&mut self) -> Register {
        self.register_besides(&[])
    }

    pub fn new_label(&mut self) -> String {
        self.labels += 1;
        format!("label{}", self.labels)
    }

    pub fn bounds_of(&self, register: Register) -> Option<Bounds> {
        const STACK_TOP: i64 = LOW_ARENA + ARENA_BYTES;
        if register == RSP { Some((STACK_TOP - STACK_BYTES, STACK_TOP)) } else { self.bounds[register.0] }
    }

    pub fn set_bounds(&mut self, register: Register, bounds: Option<Bounds>) {
        self.bounds[register.0] = bounds;
    }

    pub fn forget(&mut self, registers: &[Register]) {
        registers.iter().for_each(|register| self.set_bounds(*register, None));
    }

    pub fn forget_all(&mut self) {
        self.bounds = [None; 16];
    }
}
