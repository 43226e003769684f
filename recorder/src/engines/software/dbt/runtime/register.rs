//! The general-purpose registers.

use iced_x86::Register;

/// A 64-bit register, with the CPU's number for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[rustfmt::skip]
pub enum Gpr {
    Rax, Rcx, Rdx, Rbx, Rsp, Rbp, Rsi, Rdi,
    R8, R9, R10, R11, R12, R13, R14, R15,
}

impl Gpr {
    pub const ALL: [Self; 16] = {
        use Gpr::*;
        [Rax, Rcx, Rdx, Rbx, Rsp, Rbp, Rsi, Rdi, R8, R9, R10, R11, R12, R13, R14, R15]
    };

    /// `None` unless it is a 64-bit general-purpose register.
    pub fn from_iced(register: Register) -> Option<Self> {
        register.is_gpr64().then(|| Self::ALL[register.number()])
    }

    /// The register that a general-purpose register of any width is a part of.
    pub fn containing(part: Register) -> Option<Self> {
        Self::from_iced(part.full_register())
    }

    pub fn to_iced(self) -> Register {
        Register::RAX + self as u32
    }

    pub const fn number(self) -> usize {
        self as usize
    }

    /// The three bits of its number that go into an opcode, a ModRM byte or a SIB byte.
    pub fn low_bits(self) -> u8 {
        self as u8 & 7
    }

    /// The bit of its number that goes into a REX prefix.
    pub fn high_bit(self) -> u8 {
        self as u8 >> 3
    }
}
