//! Facts about x86 that the recorder, the converter and the reports must agree on.
//!
//! This crate is internal to ptrec and promises no stable interface.
#![forbid(unsafe_code)]

mod detail;
mod encoding;
mod length;
mod level;
mod masking;
mod operands;

pub use detail::{Detail, Mask, SaveFormat};
pub use encoding::{decode, flow_of};
pub use length::measure;
pub use level::Level;
pub use operands::{
    AddressForm, LINE_BYTES, MemoryUse, MemoryUses, TILE_ROWS, memory_uses, memory_uses_among, operands_of,
};

/// The CPU refuses a longer instruction, however many prefixes it has.
pub const MAX_INSTRUCTION_LENGTH: usize = ptrec_trace::Encoding::MAX_LENGTH;

/// The length of `syscall`, `sysenter` and `int 0x80`. Linux restarts a syscall by moving RIP back by this much.
pub const SYSCALL_LENGTH: u64 = 2;

/// The size of the smallest page.
pub const PAGE_SIZE: u64 = 4096;
