//! The code that ran.

use serde::{Deserialize, Serialize};

use crate::{Address, EncodingId, MachineId, ModuleId, SymbolsId};

/// The CPU mode in which bytes are decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Mode {
    Bits16,
    Bits32,
    Bits64,
}

impl Mode {
    /// Returns 16, 32 or 64.
    pub const fn bits(self) -> u32 {
        16 << self as u32
    }
}

/// Where control goes after an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Flow {
    /// To the next instruction: this is no branch.
    Next,
    /// `jcc`, `loop` and `jrcxz`.
    Conditional,
    /// A direct `jmp`.
    Jump,
    /// A direct `call`.
    Call,
    /// A `jmp` through a register or memory.
    IndirectJump,
    /// A `call` through a register or memory.
    IndirectCall,
    /// A near `ret`.
    Return,
    /// `syscall`, `sysenter` and `int 0x80`.
    Syscall,
    /// `int3`, any other `int`, a far `call` and `vmcall`.
    FarCall,
    /// `iret`, `sysret`, `sysexit`, `erets`, `eretu` and a far `ret`.
    FarReturn,
    /// A far `jmp`, `vmlaunch` and `vmresume`.
    FarJump,
}

impl Flow {
    /// Returns whether the instruction's bytes hold its target.
    pub const fn is_direct(self) -> bool {
        matches!(self, Self::Conditional | Self::Jump | Self::Call)
    }
}

/// An instruction's bytes, wherever they ran. A trace holds each once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Encoding {
    bytes: [u8; Self::MAX_LENGTH],
    length: u8,
    /// The mode in which it ran.
    pub mode: Mode,
    /// Its kind of branch.
    pub flow: Flow,
    /// Whether the converter knew its length and flow, but no name for it.
    pub unknown: bool,
    /// A direct branch's target, relative to the next instruction. It is 0 for any other instruction.
    pub displacement: i32,
}

impl Encoding {
    /// No x86 instruction is longer.
    pub const MAX_LENGTH: usize = 15;

    /// Gives `None` if no instruction has as many bytes as `code`.
    #[doc(hidden)]
    pub fn new(code: &[u8], mode: Mode, flow: Flow, displacement: i32, unknown: bool) -> Option<Self> {
        let mut bytes = [0; Self::MAX_LENGTH];
        bytes.get_mut(..code.len())?.copy_from_slice(code);
        let length = code.len() as u8;
        (length > 0).then_some(Self { bytes, length, mode, flow, unknown, displacement })
    }

    /// Returns the instruction's bytes.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..usize::from(self.length)]
    }

    #[doc(hidden)]
    #[inline]
    pub fn at(&self, address: Address, encoding: EncodingId, module: ModuleId) -> Instruction {
        let Self { length, mode, flow, displacement, .. } = *self;
        Instruction { address, encoding, module, length, mode, flow, displacement }
    }
}

/// An encoding at an address. Where code changed, several share an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    /// The address at which it ran.
    pub address: Address,
    /// Its bytes, for [`Trace::encoding`](crate::Trace::encoding).
    pub encoding: EncodingId,
    /// The module that held it, for [`Trace::module`](crate::Trace::module).
    pub module: ModuleId,
    /// Its length in bytes.
    pub length: u8,
    /// The mode in which it ran.
    pub mode: Mode,
    /// Its kind of branch.
    pub flow: Flow,
    displacement: i32,
}

impl Instruction {
    /// Returns the address just after the instruction.
    #[inline]
    pub fn end(&self) -> Address {
        self.address.plus(self.length.into())
    }

    /// Returns where a direct branch goes when it is taken, and `None` for any other instruction.
    #[inline]
    pub fn direct_target(&self) -> Option<Address> {
        let target = self.end().plus(i64::from(self.displacement) as u64);
        let mask = if self.mode == Mode::Bits64 { u64::MAX } else { u32::MAX.into() };
        self.flow.is_direct().then_some(Address(target.0 & mask))
    }
}

/// Code from one source at one load address. Processes that load a file at the same address share the module.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Module {
    /// The file's path, or a name such as `[vdso]`, `[kernel]` or `[generated]`.
    pub path: Vec<u8>,
    /// Where its bytes came from.
    pub kind: ModuleKind,
    /// The machine on which it ran.
    pub machine: MachineId,
    /// The address at which the file's offset 0 would lie. It is 0 for kernel and generated code.
    pub bias: u64,
    /// Its function and line tables, for [`Trace::symbols`](crate::Trace::symbols).
    pub symbols: Option<SymbolsId>,
}

impl Module {
    /// Returns the offset of an address in the module's file, for
    /// [`Symbols::link_address`](crate::symbols::Symbols::link_address).
    #[inline]
    pub fn offset_of(&self, address: Address) -> u64 {
        address.0.wrapping_sub(self.bias)
    }
}

/// Where a module's bytes came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ModuleKind {
    /// A file, or the vDSO.
    #[default]
    File,
    /// Memory that a process wrote for itself, such as a JIT compiler's output.
    Generated,
    /// The running kernel, one of its modules, or code that it generated.
    Kernel,
}
